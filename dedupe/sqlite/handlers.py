"""The handlers that have run here, and what each has left unfinished."""

from collections.abc import Sequence

import orjson

from semel.dedupe.model import Counts, Registration
from semel.dedupe.sqlite.database import Database, row_of


class SqliteHandlers:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def remember(self, handlers: Sequence[Registration]) -> None:
        # A worker that has nothing new to say can start while another's transaction is open.
        news = set(handlers).difference(await self.known())
        rows = [row_of(one, app=self._db.app, topics=orjson.dumps(one.topics)) for one in news]
        await self._db.main.change_each(self._sql["remember"], rows)

    async def known(self) -> list[Registration]:
        rows = await self._db.main.read(self._sql["known"], app=self._db.app)
        return [
            Registration(name, tuple(orjson.loads(topics)), queue, bool(foreign), *rest)
            for name, topics, queue, foreign, *rest in rows
        ]

    async def forget(self, name: str) -> None:
        await self._db.side.change(self._sql["forget_brake"], app=self._db.app, name=name)
        await self._db.main.change(self._sql["forget"], app=self._db.app, name=name)

    async def counts(self) -> dict[str, Counts]:
        [(workers,)] = await self._db.side.read(self._sql["workers"])
        rows = await self._db.main.read(self._sql["counts"], app=self._db.app, workers=workers)
        return {handler: Counts(*counts) for handler, *counts in rows}
