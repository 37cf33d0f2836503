"""The outbox."""

import asyncio
from collections.abc import Sequence
from sqlite3 import Connection

from semel.dedupe.formats import id_bytes, storable
from semel.dedupe.model import OutboxCounts, Outgoing, Queued, Write
from semel.dedupe.sqlite.database import Database, later, now, value_of

_POLL = 0.05


class SqliteOutbox:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)
        self._newest: int | None = None

    def addition(self, outgoing: Outgoing) -> Write:
        at = now()
        message = outgoing.topic, id_bytes(outgoing.message_id), outgoing.envelope
        return self._sql["addition"], (self._db.app, *message, at, later(at, outgoing.delay))

    async def added(self) -> None:
        table = f"{self._db.options.schema}_outbox"
        while True:
            [(newest,)] = await self._db.main.read(self._sql["newest"], table=table)
            if newest != self._newest:
                self._newest = newest
                return
            await asyncio.sleep(_POLL)

    async def take(self, limit: int, hold: float) -> list[Queued]:
        def take(connection: Connection) -> list[Queued]:
            at = now()
            args = {"app": self._db.app, "now": at, "limit": limit, "due_at": later(at, hold)}
            taken = [value_of(Queued, row) for row in connection.execute(self._sql["take"], args)]
            return sorted(taken, key=lambda message: message.id)

        any_due = await self._db.main.read(self._sql["any_due"], app=self._db.app, now=now())
        return await self._db.main.write(take) if any_due else []

    async def remove(self, ids: Sequence[int]) -> int:
        rows = [(id, self._db.app) for id in ids]
        return await self._db.main.change_each(self._sql["remove"], rows)

    async def refuse(self, refusals: Sequence[tuple[int, str, float]]) -> None:
        rows = [(storable(error), later(now(), delay), id) for id, error, delay in refusals]
        await self._db.main.change_each(self._sql["refuse"], rows)

    async def hurry(self) -> None:
        await self._db.main.change(self._sql["hurry"], app=self._db.app, now=now())

    async def page(self, after: int, limit: int) -> list[Queued]:
        args = {"app": self._db.app, "after": after, "limit": limit}
        rows = await self._db.main.read(self._sql["page"], **args)
        return [value_of(Queued, row) for row in rows]

    async def counts(self) -> OutboxCounts:
        [row] = await self._db.main.read(self._sql["counts"], app=self._db.app)
        return value_of(OutboxCounts, row)
