"""Dead letters."""

from collections.abc import Sequence
from typing import Any

from msgspec.structs import astuple

from semel.dedupe.model import Filter, Group, Record
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.lanes import PostgresLanes
from semel.dedupe.postgres.rows import as_read, columns, value_of
from semel.dedupe.texts import id_bytes, storable


class PostgresLetters:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._lanes = PostgresLanes(database)
        self._sql = database.scripts(__file__)

    async def add(self, letters: Sequence[Record]) -> list[bool]:
        if not letters:
            return []
        arrays = columns(
            (
                *(one.key, one.handler, id_bytes(one.message_id), one.content, one.life),
                *(one.changed_at, one.attempts, one.deaths, storable(one.topic), one.reason),
                *(storable(one.error), one.envelope, one.history),
            )
            for one in letters
        )
        async with self._db.transaction() as connection:
            rows = await connection.fetch(self._sql["add"], self._db.app, *arrays)
            keys = {key for (key,) in rows}
            # Of several letters with one key, the first was added.
            first = {one.key: one for one in reversed(letters) if one.key in keys}
            await self._add_steps(connection, list(first.values()))
        return [first.pop(one.key, None) is not None for one in letters]

    async def _add_steps(self, connection: Connection, letters: Sequence[Record]) -> None:
        await connection.execute(self._sql["delete_steps"], [one.key for one in letters])
        if steps := [(one.key, one.life, *astuple(step)) for one in letters for step in one.steps]:
            await connection.executemany(self._sql["add_step"], steps)

    async def page(self, where: Filter, after: Record | None, limit: int) -> list[Record]:
        start = (after.changed_at, after.key) if after else (None, b"")
        rows = await self._db.fetch(self._sql["page"], *self._matching(where), *start, limit)
        return [value_of(Record, row) for row in rows]

    async def summary(self, where: Filter) -> list[Group]:
        rows = await self._db.fetch(self._sql["summary"], *self._matching(where))
        return [Group(*row) for row in rows]

    async def replay(self, letters: Sequence[Record]) -> int:
        return len(await self._db.fetch(self._sql["replay"], *as_read(letters)))

    async def edit(self, letter: Record, envelope: bytes) -> bool:
        sql = self._sql["edit"]
        return bool(await self._db.fetch(sql, letter.key, letter.changed_at, envelope))

    async def discard(self, letters: Sequence[Record], ttl: float | None) -> int:
        return len(await self._lanes.leave(letters, self._sql["discard"], *as_read(letters), ttl))

    def _matching(self, where: Filter) -> tuple[Any, ...]:
        return (
            *(self._db.app, where.handler, storable(where.topic), where.reason),
            *(storable(where.error), id_bytes(where.message_id), where.since, where.until),
            *(storable(where.whole_error), where.unresolved),
        )
