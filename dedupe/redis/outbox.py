"""The outbox."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from operator import attrgetter
from typing import Any

from semel.dedupe.formats import span_of, storable, time_of
from semel.dedupe.model import OutboxCounts, Outgoing, Queued, Write
from semel.dedupe.redis.database import MOST_ITEMS, Database
from semel.dedupe.redis.rows import fields_of, value_of
from semel.errors import UsageError

_NO_TRANSACTION = (
    "tx= cannot be used with a Redis store, which has no transaction for a producer to join."
)
_OTHER_STORE = "or use a PostgreSQL or SQLite store."


class RedisOutbox:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    def addition(self, outgoing: Outgoing) -> Write:
        raise UsageError(f"{_NO_TRANSACTION} Publish without tx=, {_OTHER_STORE}")

    def cancellation(self, message_id: str) -> Write:
        raise UsageError(f"{_NO_TRANSACTION} Cancel without tx=, {_OTHER_STORE}")

    async def cancel(self, message_id: str) -> None:
        await self._lua.run("cancel", message_id=message_id)

    async def tidy(self) -> None:
        """Bring the indexes of timers up to date with what workers of 0.1.0 have done."""
        while await self._lua.run("tidy"):
            pass

    async def added(self) -> None:
        """Never returns, since there is no `addition`."""
        await asyncio.Event().wait()

    async def take(self, limit: int, hold: float) -> list[Queued]:
        due, is_tidy = await self._lua.run("due", limit=limit)
        if not is_tidy:
            await self.tidy()
        taken = await self._lua.each("take", due, hold=span_of(hold))
        return sorted(map(_queued, filter(None, taken)), key=attrgetter("id"))

    async def remove(self, ids: Sequence[int]) -> int:
        return sum(await self._lua.each("remove", ids))

    async def refuse(self, refusals: Sequence[tuple[int, str, float]]) -> None:
        rows = (
            {"id": id, "error": storable(error), "delay": span_of(delay)}
            for id, error, delay in refusals
        )
        await self._lua.each("refuse", rows)

    async def hurry(self) -> None:
        await self._lua.each("hurry", await self._refused())

    async def page(self, after: int, limit: int, *, refused: bool = False) -> list[Queued]:
        if refused:
            ids = sorted(id for id in await self._refused() if id > after)[:limit]
            return list(map(_queued, filter(None, await self._lua.each("queued", ids))))
        rows: list[Any] = []
        while room := min(limit - len(rows), MOST_ITEMS):
            after, more = await self._lua.run("page", after=after, limit=room)
            rows += more
            if not after:
                break
        return list(map(_queued, rows))

    async def _refused(self) -> set[int]:
        ids: set[int] = set()
        for ordered in False, True:
            cursor = None
            while cursor != b"0":
                cursor, members = await self._lua.run("refused", cursor=cursor, ordered=ordered)
                ids.update(map(int, members))
        return ids

    async def find(self, message_id: str) -> list[Queued]:
        rows, after = [], None
        while after is not False:
            after, more = await self._lua.run("find", message_id=message_id, after=after)
            rows += more
        return sorted(map(_queued, rows), key=attrgetter("id"))

    async def timers(self, size: int) -> AsyncIterator[Queued]:
        after = None
        while after is not False:
            after, rows = await self._lua.run("timers", after=after, size=min(size, MOST_ITEMS))
            for row in rows:
                yield _queued(row)

    async def counts(self) -> OutboxCounts:
        size, refused, oldest, *more = await self._lua.run("counts")
        return OutboxCounts(size, refused, time_of(oldest) if oldest else None, *more)


def _queued(row: dict[bytes, Any]) -> Queued:
    return value_of(Queued, fields_of(row), "error", "due_at")
