"""Dead letters."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from semel.dedupe.formats import instant_of, span_of, time_of
from semel.dedupe.model import ClaimRequest, Filter, Group, Move, Note, Record
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import LAST_KEY, as_read, record_of, request_row, row_of


class RedisDeadLetters:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def add(self, dead_letters: Sequence[Record]) -> list[bool]:
        unset = dict.fromkeys(["owner", "due_at", "expires_at", "size", "ordering_key"])
        rows = (
            row_of(one, key=one.key.hex(), steps=list(map(row_of, one.steps)), **unset)
            for one in dead_letters
        )
        return await self._lua.each("add", rows)

    async def page(self, where: Filter, after: Record | None, limit: int) -> list[Record]:
        return await self._page(where, after, limit, unresolved=False)

    async def unresolved(
        self, handler: str | None, after: Record | None, limit: int
    ) -> list[Record]:
        while not await self._lua.run("is_examined"):  # 0.1.0 has stored dead letters
            await self._lua.run("examine")
        return await self._page(Filter(handler), after, limit, unresolved=True)

    async def _page(
        self, where: Filter, after: Record | None, limit: int, *, unresolved: bool
    ) -> list[Record]:
        start, stop = _bounds(where, after)
        asked = {"where": row_of(where), "stop": stop, "unresolved": unresolved}
        rows: list[Any] = []
        while start and len(rows) < limit:
            start, more = await self._lua.run("page", **asked, start=start, limit=limit - len(rows))
            rows += more
        return list(map(record_of, rows))

    async def summary(self, where: Filter) -> list[Group]:
        start, stop = _bounds(where, None)
        groups: dict[tuple[str, str, str | None], Group] = {}
        while start:
            start, rows = await self._lua.run(
                "summary", where=row_of(where), start=start, stop=stop
            )
            for handler, reason, cause, error, count, first, last in rows:
                name = handler.decode(), reason.decode(), cause.decode() if cause else None
                group = Group(*name, error.decode(), count, time_of(first), time_of(last))
                groups[name] = groups[name].joined(group) if name in groups else group
        return list(groups.values())

    async def set_causes(self, dead_letters: Sequence[Record]) -> None:
        rows = (as_read(one) | {"cause": one.cause} for one in dead_letters)
        await self._lua.each("set_cause", rows)

    async def replay(self, dead_letters: Sequence[Record]) -> int:
        return sum(await self._lua.each("replay", map(as_read, dead_letters)))

    async def edit(self, dead_letter: Record, envelope: bytes) -> bool:
        return bool(
            await self._lua.run("edit", dead_letter=as_read(dead_letter), envelope=envelope)
        )

    async def move(
        self,
        dead_letter: Record,
        requests: Sequence[ClaimRequest],
        ttl: float | None,
        note: Note | None,
    ) -> Move:
        answer = await self._lua.run(
            "move",
            dead_letter=as_read(dead_letter),
            requests=list(map(request_row, requests)),
            ttl=span_of(ttl),
            note=note and row_of(note, key=note.key.hex(), rival=None),
            rival=note and note.rival and request_row(note.rival),
        )
        return Move(answer.decode())

    async def discard(self, dead_letters: Sequence[Record], ttl: float | None) -> int:
        return sum(await self._lua.each("discard", map(as_read, dead_letters), ttl=span_of(ttl)))


def _bounds(where: Filter, after: Record | None) -> tuple[str, str]:
    """The part of the index to look at, as ZRANGE BYLEX takes it."""
    starts = [_place(where.since, "")] if where.since else []
    if after and after.changed_at:
        starts.append(_place(after.changed_at, after.key.hex()))
    return max(starts, default="-"), _place(where.until, LAST_KEY) if where.until else "+"


def _place(time: datetime, key: str) -> str:
    return f"({instant_of(time):018d}{key}"
