"""The outbox."""

import asyncio
from collections.abc import Sequence

import asyncpg

from semel.dedupe.formats import id_bytes, storable
from semel.dedupe.model import OutboxCounts, Outgoing, Queued, Write
from semel.dedupe.postgres.database import PROMPTLY, Database
from semel.dedupe.postgres.rows import columns, value_of
from semel.errors import SemelError


class PostgresOutbox:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)
        self._listener: asyncpg.Connection[asyncpg.Record] | None = None
        self._announced = asyncio.Event()

    def addition(self, outgoing: Outgoing) -> Write:
        message = outgoing.topic, id_bytes(outgoing.message_id), outgoing.envelope
        return self._sql["addition"], (self._db.app, *message, outgoing.delay, self._db.app)

    async def added(self) -> None:
        if not self._db.behind_pooler and (not self._listener or self._listener.is_closed()):
            await self._listen()
        await self._announced.wait()
        self._announced.clear()

    async def _listen(self) -> None:
        def announce(connection: object, pid: int, channel: str, app: object) -> None:
            if app == self._db.app:
                self._announced.set()

        await self._db.fetch("select")  # the first use is what finds a pooler
        if self._db.behind_pooler:
            return  # it carries no notifications: there the relay's own polling finds the messages
        try:
            self._listener = await self._db.connect()
            self._listener.add_termination_listener(lambda _: self._announced.set())
            async with asyncio.timeout(PROMPTLY):
                await self._listener.add_listener("semel_outbox", announce)
        except BaseException as error:
            self.close()  # also when cancelled, or it would pass for one that listens
            if isinstance(error, Exception) and not isinstance(error, SemelError):
                raise self._db.fault(error) from error
            raise
        self._announced.set()  # for what was added while nobody listened

    async def take(self, limit: int, hold: float) -> list[Queued]:
        rows = await self._db.fetch(self._sql["take"], self._db.app, limit, hold)
        return [value_of(Queued, row) for row in rows]

    async def remove(self, ids: Sequence[int]) -> int:
        return len(await self._db.fetch(self._sql["remove"], self._db.app, ids))

    async def refuse(self, refusals: Sequence[tuple[int, str, float]]) -> None:
        if arrays := columns((id, storable(error), delay) for id, error, delay in refusals):
            await self._db.fetch(self._sql["refuse"], *arrays)

    async def hurry(self) -> None:
        await self._db.fetch(self._sql["hurry"], self._db.app)

    async def page(self, after: int, limit: int) -> list[Queued]:
        rows = await self._db.fetch(self._sql["page"], self._db.app, after, limit)
        return [value_of(Queued, row) for row in rows]

    async def counts(self) -> OutboxCounts:
        [row] = await self._db.fetch(self._sql["counts"], self._db.app)
        return OutboxCounts(*row)

    def close(self) -> None:
        if self._listener:
            self._listener.terminate()
