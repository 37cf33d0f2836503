"""What slows each handler on all workers. It is in the side file."""

from datetime import datetime
from typing import Any

from semel.dedupe.formats import time_of
from semel.dedupe.model import FlowControl
from semel.dedupe.sqlite.database import Database, now, row_of, value_of


class SqliteFlowControls:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def read(self) -> tuple[dict[str, FlowControl], datetime]:
        rows = await self._db.side.read(self._sql["read"], app=self._db.app)
        return dict(value_of(_by_handler, row) for row in rows), time_of(now())

    async def swap(self, handler: str, brake: FlowControl) -> bool:
        args = row_of(brake, app=self._db.app, handler=handler)
        return bool(await self._db.side.change(self._sql["swap"], **args))


def _by_handler(handler: str, paused: int, **fields: Any) -> tuple[str, FlowControl]:
    return handler, FlowControl(paused=bool(paused), **fields)
