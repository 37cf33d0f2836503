"""A Redis that may turn out to be a Cluster, where each request goes to the node of its key.

redis-py's cluster client keeps the map of slots. The commands go through `RedisServer`'s own pools,
since WAIT vouches only for the writes of its own connection, which that client does not lend.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import chain, count
from typing import Any, TypeVar

from redis import exceptions
from redis.asyncio import Redis
from redis.asyncio.cluster import ClusterNode, NodesManager
from redis.crc import key_slot
from redis.exceptions import AskError, MovedError, RedisClusterException, RedisError, ResponseError

from semel.drivers.redis import Command, RedisServer
from semel.drivers.redis_options import Address
from semel.errors import UsageError

T = TypeVar("T")

_MOST_REDIRECTS = 5


class RedisNodes(RedisServer):
    """Replies stay as Redis sent them: redis-py's dicts drop a field whose name repeats."""

    def __init__(self, role: str, url: str, lease: float = 15.0) -> None:
        super().__init__(role, url, lease)
        self.client.response_callbacks.clear()
        self._encoder = self.client.connection_pool.get_encoder()  # type: ignore[no-untyped-call]
        self._is_cluster = False if self.url.service else len(self.url.hosts) > 1 or None
        options = self.lookup_options
        seeds = [ClusterNode(*host, **options) for host in self.url.hosts]
        self._map = NodesManager(seeds, False, options, dynamic_startup_nodes=False)
        self._is_map_stale = True
        self._last_failed: str | None = None
        self._nodes: dict[Address, Redis] = {}

    async def is_cluster(self) -> bool:
        if self._is_cluster is None:
            hello = []
            with suppress(ResponseError):  # as from a proxy. Unlike INFO, HELLO needs no right.
                hello = await self._run(("HELLO", 2), self.client)
            mode = dict(zip(hello[::2], hello[1::2], strict=True)).get(b"mode")
            if mode == b"sentinel":
                raise UsageError(
                    f"{self.name} is a sentinel. Write redis+sentinel://host:port/service/0."
                )
            self._is_cluster = mode == b"cluster"
        return self._is_cluster

    async def call(self, key: str, command: Command) -> Any:
        if await self.is_cluster():
            return await self._route(key, partial(self._run, command))
        return await self._run(command, self.client)

    async def write_each(self, commands: Sequence[Command]) -> list[Any]:
        """As `write`, for commands whose first argument is their key. Each key keeps its order."""
        if not await self.is_cluster():
            return await self.write(commands)
        by_key: dict[str, list[Command]] = {}
        for command in commands:
            by_key.setdefault(command[1], []).append(command)
        writes = (self._route(key, partial(self._transact, own)) for key, own in by_key.items())
        replies = {}
        # All must have ended before an error is raised, or the next try could overtake them.
        results = await asyncio.gather(*writes, return_exceptions=True)
        for key, result in zip(by_key, results, strict=True):
            if isinstance(result, BaseException):
                raise result
            replies[key] = iter(result)
        return [next(replies[command[1]]) for command in commands]

    async def primaries(self) -> dict[str, Redis]:
        """A client of each, by the name that it has in a report."""
        if not await self.is_cluster():
            return {self.name: self.client}
        await self._refresh()
        nodes = self._map.get_nodes_by_server_type("primary")
        return {f"{self.name}, node {one.name}": self._node(_address(one)) for one in nodes}

    def expire(self) -> None:
        super().expire()
        self._is_map_stale = True

    async def close(self) -> None:
        await super().close()
        for nodes in ("nodes_cache", "startup_nodes"):
            with suppress(RedisError, OSError):
                await self._map.aclose(nodes)

    async def _route(self, key: str, request: Callable[[Redis, bool], Awaitable[T]]) -> T:
        """A node that redirects a request has not run it, so it is safe to send it on."""
        if self._is_map_stale:
            await self._refresh()
        try:
            host, port = _address(self._map.get_node_from_slot(key_slot(self._encoder.encode(key))))
        except RedisClusterException:
            raise exceptions.ConnectionError(f"no node serves the slot of {key!r}") from None
        asking = False
        for _ in range(_MOST_REDIRECTS):
            try:
                return await request(self._node((host, port)), asking)
            except AskError as redirect:
                host, port = redirect.host or host, redirect.port
                asking = not isinstance(redirect, MovedError)
                self._is_map_stale |= not asking
            except (exceptions.ConnectionError, exceptions.TimeoutError, asyncio.CancelledError):
                # A caller with less patience than the socket would ask a silent node for ever.
                self._last_failed, self._is_map_stale = f"{host}:{port}", True
                raise
        raise exceptions.ConnectionError(f"the nodes disagree about the slot of {key!r}")

    async def _run(self, command: Command, client: Redis, asking: bool = False) -> Any:
        if not asking:
            return await client.execute_command(*command)  # type: ignore[no-untyped-call]
        _, reply = await self.send([("ASKING",), command], client)
        if isinstance(reply, RedisError):
            raise reply
        return reply

    async def _transact(self, commands: list[Command], client: Redis, asking: bool) -> list[Any]:
        """All or none: a slot that moves between two of them would let the later one go first."""
        batch = [*[("ASKING",)] * asking, ("MULTI",), *commands, ("EXEC",)]
        *queued, replies = await self.write(batch, client)
        if refusal := next(
            (one for one in (*queued, replies) if isinstance(one, RedisError)), None
        ):
            return [refusal] * len(commands)
        return list(replies)

    async def _refresh(self) -> None:
        known = [_address(node) for node in self._map.nodes_cache.values()]
        try:
            await self._map.initialize(known, self._last_failed)
        except RedisClusterException as error:
            # It wraps the last node's own error, and twice if that was a reply.
            cause: BaseException | None = error
            while isinstance(cause, RedisClusterException):
                cause = cause.__cause__ or cause.__context__
            raise cause or exceptions.ConnectionError(error) from None
        except IndexError:  # It looks for a first primary.
            raise exceptions.ConnectionError("the cluster has assigned no slots") from None
        self._is_map_stale = False
        for gone in self._nodes.keys() - map(_address, self._map.nodes_cache.values()):
            if client := self._nodes.pop(gone, None):
                await self.close_client(client)

    def _node(self, address: Address) -> Redis:
        if address not in self._nodes:
            self._nodes[address] = self.new_client(address)
            self._nodes[address].response_callbacks.clear()
        return self._nodes[address]


@cache
def in_slot_of(key: str, name: str) -> str:
    """`name`, with a hash tag that puts it in the slot of `key`."""
    # The key itself serves as the tag, unless a stray brace spoils that. Then some number does.
    names = chain([f"{name}{{{key}}}"], (f"{{{number}}}{name}" for number in count()))
    return next(one for one in names if key_slot(one.encode()) == key_slot(key.encode()))


def _address(node: ClusterNode) -> Address:
    return node.host, int(node.port)
