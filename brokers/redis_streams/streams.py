"""One server's streams and their groups: creating, measuring and trimming them."""

import asyncio
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from redis.exceptions import ResponseError

from semel.brokers.contract import Backlog, Subscription
from semel.brokers.topics import has_wildcard
from semel.drivers.redis_cluster import RedisNodes
from semel.drivers.redis_errors import code_of
from semel.drivers.scripts import named_scripts
from semel.errors import Unavailable, UsageError

Group = dict[bytes, Any]

POLL = 0.5
"""Seconds between looks for leases that have run out, and so the longest that a read waits."""
_COUNTED_EXACTLY = 200
_LUA = named_scripts(Path(__file__).with_name("streams.lua"))
_GONE = "NOGROUP", "ERR no such key", "ERR The XGROUP subcommand requires the key to exist"


class _Gone(Unavailable):
    """The stream or the group does not exist."""


class Streams:
    def __init__(self, url: str, lease: float) -> None:
        self.server = RedisNodes("broker", url, lease)
        self.name = self.server.name
        # A read that blocks holds a connection, and acknowledgements must always find one.
        is_patient = self.server.socket_timeout >= 2 * POLL
        self._blocking = asyncio.Semaphore(self.server.max_connections * 3 // 4 * is_patient)

    async def call(self, stream: str, *command: Any) -> Any:
        """Run a command on `stream`. A missing stream or group is an outage: both can return."""
        with self.server.faults():
            try:
                return await self.server.call(stream, command)
            except ResponseError as error:
                code = code_of(error)
                if code == "WRONGTYPE":
                    raise UsageError(self.not_a_stream(stream)) from error
                if code in _GONE:
                    raise _Gone(
                        f"{self.name}: stream {stream!r} or its group is gone. "
                        "Check that Redis persists its data and that nothing deletes the stream."
                    ) from error
                if code == "BUSYGROUP":
                    return None  # Another worker has just created the group.
                raise

    async def read(self, stream: str, command: Sequence[Any], sources: Sequence[Any]) -> Any:
        """Run XREAD or XREADGROUP, and wait up to `POLL` if there is nothing.

        The wait is in Redis, which ends it at the next entry, while connections can be spared.
        """
        if self._blocking.locked():
            if not (reply := await self.call(stream, *command, "STREAMS", *sources)):
                await asyncio.sleep(POLL)
            return reply
        async with self._blocking:
            wait = "BLOCK", round(POLL * 1000)
            return await self.call(stream, *command, *wait, "STREAMS", *sources)

    async def wait_for_entry(self, stream: str, beyond: bytes) -> None:
        await self.read(stream, ("XREAD", "COUNT", 1), (stream, beyond))

    async def is_cluster(self) -> bool:
        with self.server.faults():
            return await self.server.is_cluster()

    def not_a_stream(self, key: str) -> str:
        return f"{self.name}: key {key!r} is not a stream. Choose another topic, or delete the key."

    async def declare(self, subscription: Subscription) -> None:
        for topic in subscription.topics:
            if has_wildcard(topic):
                raise UsageError(
                    f"topic {topic!r} has a wildcard, and Redis Streams has none. "
                    "List each stream by its name."
                )
        group = subscription.queue
        if subscription.ordered and len(subscription.topics) > 1:
            raise UsageError(
                f"queue {group!r} has order_by and several topics, and Redis keeps no order "
                "between streams. Publish what must stay in order to one topic."
            )
        for stream in subscription.topics:
            # A look first: a full Redis refuses XGROUP CREATE, yet lets workers drain it.
            if await self.group(stream, group):
                continue
            if subscription.foreign:
                raise UsageError(
                    f"{self.name}: stream {stream!r} has no group {group!r}. "
                    "Create it with XGROUP CREATE, or drop queue= to let semel make its own."
                )
            await self.call(stream, "EVAL", _LUA["create"], 1, stream, group, subscription.start)

    async def loss(self, stream: str, group: str) -> str | None:
        """A warning, if the stream has been trimmed past entries that the group has yet to read."""
        if count := await self.call(stream, "EVAL", _LUA["skipped"], 1, stream, group):
            return (
                f"stream {stream!r} lost {count} entries before group {group!r} read them, so they "
                "will never be handled. Replace MAXLEN, XTRIM and XDEL with App(trim=True)."
            )
        return None

    async def backlog(self, subscription: Subscription) -> Backlog | None:
        groups = {
            stream: group
            for stream in subscription.topics
            if (group := await self.group(stream, subscription.queue))
        }
        ready = [await self._unread(stream, group) for stream, group in groups.items()]
        pending = [group[b"pending"] for group in groups.values()]
        return Backlog(sum(ready), sum(pending)) if groups else None

    async def remove(self, subscription: Subscription) -> None:
        for stream in subscription.topics:
            if await self.group(stream, subscription.queue):
                await self.call(stream, "XGROUP", "DESTROY", stream, subscription.queue)

    async def trim(self, stream: str, age: float) -> None:
        """Delete the entries that are `age` seconds old, and ahead of all that some group needs."""
        needed = []
        # Cursors before pending lists: an entry moves from one to the other, and is seen in either.
        for group in await self._groups(stream):
            needed.append(rank(group[b"last-delivered-id"]) + 1)
            if oldest := (await self.call(stream, "XPENDING", stream, group[b"name"]))[1]:
                needed.append(rank(oldest))
        if needed and age:
            needed.append(max(await self.clock(stream) - math.ceil(age * 1000), 0) * 2**64)
        if needed:
            await self.call(stream, "XTRIM", stream, "MINID", entry_id_of(min(needed)))

    async def clock(self, stream: str) -> int:
        """Milliseconds since 1970, by the clock that gives the stream's entries their ids."""
        return int(await self.call(stream, "EVAL", _LUA["clock"], 1, stream))

    async def _groups(self, stream: str) -> list[Group]:
        try:
            groups = await self.call(stream, "XINFO", "GROUPS", stream)
        except _Gone:
            return []
        return [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in groups]

    async def group(self, stream: str, name: str) -> Group | None:
        groups = await self._groups(stream)
        return next((group for group in groups if group[b"name"] == name.encode()), None)

    async def _unread(self, stream: str, group: Group) -> int:
        """`lag` is unknown or too high after deletions, so the entries decide on zero."""
        lag = group.get(b"lag")
        page = 1 if lag else _COUNTED_EXACTLY
        after = b"(" + group[b"last-delivered-id"]
        seen = len(await self.call(stream, "XRANGE", stream, after, "+", "COUNT", page))
        if seen < page:
            return seen
        length: int = await self.call(stream, "XLEN", stream)
        return min(lag or length, length)


def rank(entry_id: bytes) -> int:
    """An entry id as one number, which sorts as Redis sorts the ids."""
    milliseconds, _, sequence = entry_id.partition(b"-")
    return int(milliseconds) * 2**64 + int(sequence)


def entry_id_of(rank: int) -> str:
    return "{}-{}".format(*divmod(rank, 2**64))
