"""One server's streams and their groups: creating, measuring and trimming them."""

from typing import Any

from redis.exceptions import ResponseError

from semel.brokers.contract import Backlog, Subscription
from semel.brokers.topics import has_wildcard
from semel.drivers.redis import RedisServer
from semel.errors import Unavailable, UsageError

Group = dict[bytes, Any]

_COUNTED_EXACTLY = 200


class _Gone(Unavailable):
    """The stream or the group does not exist."""


class Streams:
    def __init__(self, url: str) -> None:
        self.server = RedisServer("broker", url)
        self.name = self.server.name
        # Replies stay as Redis sent them: redis-py's dicts drop a field whose name repeats.
        self.server.client.response_callbacks.clear()

    async def call(self, stream: str, *command: Any) -> Any:
        """Run a command on `stream`. A missing stream or group is an outage: both can return."""
        try:
            with self.server.faults():
                return await self.server.client.execute_command(*command)  # type: ignore[no-untyped-call]
        except ResponseError as error:
            if "WRONGTYPE" in str(error):
                raise UsageError(self.not_a_stream(stream)) from error
            if any(mark in str(error) for mark in ("NOGROUP", "no such key", "key to exist")):
                raise _Gone(
                    f"{self.name}: stream {stream!r} or its group is gone. "
                    "Check that Redis persists its data and that nothing deletes the stream."
                ) from error
            if "BUSYGROUP" in str(error):
                return None  # Another worker has just created the group.
            raise UsageError(
                f"{self.name} refused {command[0]} on {stream!r} ({error}). "
                "Use Redis 7 or later, not in cluster mode, with streams and scripts allowed."
            ) from error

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
            if await self._group(stream, group):
                continue
            if subscription.foreign:
                raise UsageError(
                    f"{self.name}: stream {stream!r} has no group {group!r}. "
                    "Create it with XGROUP CREATE, or drop queue= to let semel make its own."
                )
            start = "$" if subscription.start == "new" else "0"
            await self.call(stream, "XGROUP", "CREATE", stream, group, start, "MKSTREAM")

    async def backlog(self, subscription: Subscription) -> Backlog | None:
        groups = {
            stream: group
            for stream in subscription.topics
            if (group := await self._group(stream, subscription.queue))
        }
        ready = [await self._unread(stream, group) for stream, group in groups.items()]
        pending = [group[b"pending"] for group in groups.values()]
        return Backlog(sum(ready), sum(pending)) if groups else None

    async def remove(self, subscription: Subscription) -> None:
        for stream in subscription.topics:
            if await self._group(stream, subscription.queue):
                await self.call(stream, "XGROUP", "DESTROY", stream, subscription.queue)

    async def trim(self, stream: str) -> None:
        """Delete the entries before the oldest that some group has yet to acknowledge."""
        needed = []
        # Cursors before pending lists: an entry moves from one to the other, and is seen in either.
        for group in await self._groups(stream):
            needed.append(rank(group[b"last-delivered-id"]) + 1)
            if oldest := (await self.call(stream, "XPENDING", stream, group[b"name"]))[1]:
                needed.append(rank(oldest))
        if needed:
            milliseconds, sequence = divmod(min(needed), 2**64)
            await self.call(stream, "XTRIM", stream, "MINID", f"{milliseconds}-{sequence}")

    async def _groups(self, stream: str) -> list[Group]:
        try:
            groups = await self.call(stream, "XINFO", "GROUPS", stream)
        except _Gone:
            return []
        return [dict(zip(fields[::2], fields[1::2], strict=True)) for fields in groups]

    async def _group(self, stream: str, name: str) -> Group | None:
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
