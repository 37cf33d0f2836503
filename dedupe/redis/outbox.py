"""The outbox."""

import asyncio
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from semel.dedupe.formats import span_of, storable, time_of
from semel.dedupe.model import OutboxCounts, Outgoing, Queued, Write
from semel.dedupe.redis.database import MOST_ITEMS, Database
from semel.dedupe.redis.rows import fields_of, value_of
from semel.errors import UsageError


class RedisOutbox:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    def addition(self, outgoing: Outgoing) -> Write:
        raise UsageError(
            "tx= cannot be used with a Redis store, which has no transaction for a producer to "
            "join. Publish without tx=, or use a PostgreSQL or SQLite store."
        )

    async def added(self) -> None:
        """Never returns, since there is no `addition`."""
        await asyncio.Event().wait()

    async def take(self, limit: int, hold: float) -> list[Queued]:
        due = await self._lua.run("due", limit=limit)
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
        cursor = await self._lua.run("hurry", cursor=b"0")
        while cursor != b"0":
            cursor = await self._lua.run("hurry", cursor=cursor)

    async def page(self, after: int, limit: int) -> list[Queued]:
        rows: list[Any] = []
        while room := min(limit - len(rows), MOST_ITEMS):
            after, more = await self._lua.run("page", after=after, limit=room)
            rows += more
            if not after:
                break
        return list(map(_queued, rows))

    async def counts(self) -> OutboxCounts:
        size, refused, oldest = await self._lua.run("counts")
        return OutboxCounts(size, refused, time_of(oldest) if oldest else None)


def _queued(row: dict[bytes, Any]) -> Queued:
    return value_of(Queued, fields_of(row), "error")
