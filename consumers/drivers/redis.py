"""A Redis client that never resends a command, and whose faults are semel's."""

import asyncio
import sys
from asyncio import CancelledError
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.asyncio.sentinel import SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.exceptions import AskError, NoScriptError, RedisError, ResponseError

from semel.drivers.redis_errors import CROWDED, TLS, TooFewReplicas, kind_of, words_of
from semel.drivers.redis_options import Address, parse
from semel.drivers.redis_sentinel import Sentinels
from semel.drivers.urls import redacted
from semel.errors import SemelError, Unavailable, UnknownError, UsageError

Command = Sequence[Any]

_DEFAULTS = {
    "max_connections": 64,
    "timeout": 30.0,  # for a free connection
    "socket_keepalive": True,
    "driver_info": None,  # sending it would hide the words of a server that refuses the client
    "protocol": 2,
    "retry": Retry(NoBackoff(), 0),
}
_SHORTEST_DEADLINE = 1.5
_LONGEST_CONNECT = 5.0
_LONGEST_BRIEF_WAIT = 2.0


class RedisServer:
    """One primary, in the `role` of broker or store. Replies are RESP2, with bytes for text.

    A connection that leaves a request unanswered for a `lease` is taken for dead.
    """

    def __init__(self, role: str, url: str, lease: float = 15.0) -> None:
        self.name = f"{role} {redacted(url)}"
        self._pools: list[_Pool] = []
        self._short_of_replicas: set[Redis] = set()
        deadline = max(lease, _SHORTEST_DEADLINE)
        deadlines = {
            "socket_timeout": deadline,
            "socket_connect_timeout": min(deadline, _LONGEST_CONNECT),
        }
        try:
            self.url = parse(url)
            self._options: dict[str, Any] = _DEFAULTS | deadlines | self.url.options
            self.socket_timeout: float = self._options["socket_timeout"]
            self._brief_wait = min(self.socket_timeout / 2, _LONGEST_BRIEF_WAIT)
            self._sentinels = self._find_sentinels()
            self.client = self.new_client()
            connection = self._pools[0].make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name}: {words_of(error)}. Correct the URL.") from error
        if isinstance(connection, SSLConnection):
            try:  # now, since later a file that cannot be read would pass for a server that is down
                connection.ssl_context.get()
            except (OSError, ValueError) as error:
                raise UsageError(f"{self.name}: {words_of(error)}. {TLS.remedy}") from error
        self.max_connections = self._pools[0].max_connections

    @property
    def lookup_options(self) -> dict[str, Any]:
        """For asking where a primary is. Others know it too, so a silent host is soon given up."""
        brief = dict.fromkeys(("socket_timeout", "socket_connect_timeout"), self._brief_wait)
        return {k: v for k, v in self._options.items() if k not in ("db", "timeout")} | brief

    def _find_sentinels(self) -> Sentinels | None:
        if not self.url.service:
            return None
        options = self.lookup_options | self.url.sentinel_login
        options["ssl"] = bool(options.pop("connection_class", None))
        return Sentinels(self.name, self.url.service, self.url.hosts, options)

    def new_client(self, address: Address | None = None) -> Redis:
        """A client with a pool of its own, so that its users cannot starve those of `client`."""
        options = self._options.copy()
        if self._sentinels:
            options["ssl"] = bool(options.pop("connection_class", None))
            self._pools.append(_SentinelPool(self.url.service, self._sentinels, **options))  # type: ignore[no-untyped-call]
        else:
            host, port = address or self.url.hosts[0]
            self._pools.append(_Pool(host=host, port=port, **options))
        return Redis.from_pool(self._pools[-1])

    async def send(self, commands: Sequence[Command], client: Redis | None = None) -> list[Any]:
        """Each command's reply or error. An error that calls for sending it again is raised."""
        pipeline = (client or self.client).pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies = await pipeline.execute(raise_on_error=False)
        for error in (reply for reply in replies if isinstance(reply, RedisError)):
            kind = kind_of(error)
            if isinstance(error, AskError | NoScriptError) or (kind and kind.is_outage):
                raise error
        return replies

    async def write(self, commands: Sequence[Command], client: Redis | None = None) -> list[Any]:
        """As `send`, for writes that must outlast a failover. If that is in doubt, it raises."""
        client = client or self.client
        before = await self._sentinels.before_write() if self._sentinels else None
        if client in self._short_of_replicas:
            # Or each try would leave one more copy of a message on the primary.
            await self._replicate([], client)
        replies = await (self._replicate if self.url.wait_replicas else self.send)(commands, client)
        if self._sentinels and before:
            await self._sentinels.after_write(before)
        return replies

    async def _replicate(self, commands: Sequence[Command], client: Redis) -> list[Any]:
        needed, milliseconds = self.url.wait_replicas, max(1, round(self._brief_wait * 1000))
        *replies, confirmed = await self.send([*commands, ("WAIT", needed, milliseconds)], client)
        if isinstance(confirmed, RedisError):
            raise confirmed
        if confirmed < needed:
            self._short_of_replicas.add(client)
            raise TooFewReplicas(
                f"{confirmed} of {needed} replicas confirmed a write in {self._brief_wait:g} s"
            )
        self._short_of_replicas.discard(client)
        return replies

    @contextmanager
    def faults(self, *, users: bool = False) -> Iterator[None]:
        """Raise each error as its kind. The reply to a `users` command passes, unless an outage."""
        try:
            with _keeping_cancellation():
                yield
        except SemelError:
            raise
        except Exception as error:
            kind, words = kind_of(error), words_of(error)
            if kind and kind.is_outage:
                if kind is not CROWDED:
                    self.expire()
                raise Unavailable(f"{self.name} is unavailable ({words}). {kind.remedy}") from error
            if kind and kind.raised_as and not (users and isinstance(error, ResponseError)):
                raise UsageError(f"{self.name}: {words}. {kind.remedy}") from error
            if users:
                raise
            raise UnknownError(
                f"{self.name} gave an unexpected error ({words}). Check Redis's log."
            ) from error

    def expire(self) -> None:
        """Trust no open connection: the address may lead to another server by now."""
        for pool in self._pools:
            pool.expire()

    async def close_client(self, client: Redis) -> None:
        self._pools = [pool for pool in self._pools if pool is not client.connection_pool]
        with suppress(RedisError, OSError):
            await client.aclose()

    async def close(self) -> None:
        """Never raises, and a later command connects again."""
        for each in filter(None, (*self._pools, self._sentinels)):
            with suppress(RedisError, OSError):
                await each.aclose()


class _Pool(BlockingConnectionPool):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._trusted: set[AbstractConnection] = set()

    def expire(self) -> None:
        """Have each connection connect anew before its next use."""
        self._trusted.clear()

    async def ensure_connection(self, connection: AbstractConnection) -> None:
        if connection not in self._trusted:
            await connection.disconnect(nowait=True)
            self._trusted.add(connection)
        await super().ensure_connection(connection)


class _SentinelPool(SentinelConnectionPool, _Pool):  # type: ignore[misc]
    async def get_master_address(self) -> Address:
        """Unlike redis-py's, this never waits for connections to a silent primary to close."""
        address: Address = await self.sentinel_manager.discover_master(self.service_name)
        if address != self.master_address:
            self.master_address = address
            self.expire()
        return address

    async def ensure_connection(self, connection: AbstractConnection) -> None:
        await self.get_master_address()
        await super().ensure_connection(connection)


@contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """redis-py sends through `wait_for`, which on Python 3.11 can swallow a cancellation."""
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    finally:
        if task and task.cancelling() > before and not isinstance(sys.exception(), CancelledError):
            raise CancelledError
