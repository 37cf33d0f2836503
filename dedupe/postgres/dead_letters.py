"""Dead letters."""

from collections.abc import Sequence
from typing import Any

import asyncpg
from msgspec.structs import astuple

from semel.dedupe.formats import id_bytes, storable
from semel.dedupe.model import ClaimRequest, Filter, Group, Move, Note, Record
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.dedupe.postgres.rows import as_read, columns, value_of


class PostgresDeadLetters:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._ordering = PostgresOrdering(database)
        self._sql = database.scripts(__file__)

    async def add(self, letters: Sequence[Record]) -> list[bool]:
        if not letters:
            return []
        arrays = columns(
            (
                *(one.key, one.handler, id_bytes(one.message_id), one.content, one.life),
                *(one.changed_at, one.attempts, one.crashes, storable(one.topic), one.reason),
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
        args = letter.key, letter.changed_at, envelope, letter.envelope
        return bool(await self._db.fetch(self._sql["edit"], *args))

    async def move(
        self, letter: Record, requests: Sequence[ClaimRequest], ttl: float | None, note: Note | None
    ) -> Move:
        try:
            async with self._db.transaction() as connection:
                # The lanes' lock also makes the writers of a handler's notes take turns.
                await self._ordering.lock_to_append(connection, {one.handler for one in requests})
                if refusal := await self._refusal(connection, letter, requests, note):
                    return refusal
                for request in requests:
                    await self._ordering.append(connection, [request])
                await connection.execute(self._sql["mark_moved"], letter.key, ttl)
                if note:
                    row = note.key, self._db.app, note.handler, id_bytes(note.message_id)
                    await connection.execute(self._sql["write_note"], *row, note.after, ttl)
        except asyncpg.UniqueViolationError:  # a claim has just taken the key
            return Move.TAKEN
        return Move.DONE

    async def _refusal(
        self,
        connection: Connection,
        letter: Record,
        requests: Sequence[ClaimRequest],
        note: Note | None,
    ) -> Move | None:
        args = letter.key, letter.changed_at, letter.envelope
        if not await connection.fetch(self._sql["lock_unchanged"], *args):
            return Move.STALE
        keys = [one.key for one in (*requests, note) if one]
        await connection.execute(self._sql["delete_expired"], keys)
        rows = await connection.fetch(self._sql["histories"], keys)
        histories = {row["key"]: row["history"] for row in rows}
        if note and histories.pop(note.key, None) != note.before:
            return Move.STALE
        return Move.TAKEN if histories else None

    async def discard(self, letters: Sequence[Record], ttl: float | None) -> int:
        return len(
            await self._ordering.leave(letters, self._sql["discard"], *as_read(letters), ttl)
        )

    def _matching(self, where: Filter) -> tuple[Any, ...]:
        return (
            *(self._db.app, where.handler, storable(where.topic), where.reason),
            *(storable(where.error), id_bytes(where.message_id), where.since, where.until),
            *(storable(where.whole_error), where.unresolved),
        )
