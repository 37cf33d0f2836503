"""The messages that are neither done nor dead."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any

from semel.dedupe.formats import instant_of
from semel.dedupe.model import Claim, Filter, Record
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import LAST_KEY, fence, record_of, row_of


class RedisUnfinished:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def running(self, where: Filter) -> list[Record]:
        keys = await self._lua.run("running", where=row_of(where))
        rows = await self._lua.each("if_running", keys, where=row_of(where))
        return sorted(map(record_of, filter(None, rows)), key=lambda one: (one.changed_at, one.key))

    async def claims(self) -> dict[tuple[str, str], int]:
        rows = await self._lua.run("claims")
        return {(handler.decode(), owner.decode()): count for handler, owner, count in rows}

    async def handlers(self) -> list[str]:
        return sorted(map(bytes.decode, await self._lua.run("handlers")))

    async def waiting(
        self, where: Filter, size: int, due_after: datetime | None = None
    ) -> AsyncIterator[Record]:
        after: Any = [instant_of(due_after) or 0, LAST_KEY]
        while after:
            after, rows = await self._lua.run(
                "waiting", where=row_of(where), after=after, size=size
            )
            for row in rows:
                yield record_of(row)

    async def behind(self, where: Filter, size: int) -> AsyncIterator[Record]:
        cursor, seen = None, set[bytes]()  # SSCAN may name a member twice
        while cursor != b"0":
            cursor, rows = await self._lua.run("behind", where=row_of(where), cursor=cursor)
            for record in map(record_of, rows):
                if record.key not in seen:
                    seen.add(record.key)
                    yield record

    async def hurry(self, waiting: Sequence[Record]) -> int:
        rows = ({"key": one.key.hex(), "changed_at": instant_of(one.changed_at)} for one in waiting)
        return sum(await self._lua.each("hurry", rows))

    async def revoke(self, record: Record) -> None:
        await self._lua.run("revoke", key=record.key.hex(), life=record.life)

    async def aborted(self) -> list[Record]:
        return list(map(record_of, await self._lua.run("aborted")))

    async def lost(self, claims: Sequence[Claim]) -> list[Claim]:
        answers = await self._lua.each("lost", map(fence, claims))
        return [claim for claim, is_lost in zip(claims, answers, strict=True) if is_lost]
