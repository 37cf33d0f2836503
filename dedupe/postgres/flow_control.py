"""What slows each handler on all workers."""

from datetime import datetime

from msgspec.structs import astuple

from semel.dedupe.model import FlowControl
from semel.dedupe.postgres.database import Database


class PostgresFlowControls:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def read(self) -> tuple[dict[str, FlowControl], datetime]:
        rows = await self._db.fetch(self._sql["read"], self._db.app)
        brakes = {
            handler: FlowControl(*fields) for _, handler, *fields in rows if handler is not None
        }
        return brakes, rows[0]["now"]

    async def swap(self, handler: str, brake: FlowControl) -> bool:
        sql = self._sql["create" if brake.version == 1 else "swap"]
        return bool(await self._db.fetch(sql, self._db.app, handler, *astuple(brake)))
