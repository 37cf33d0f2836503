"""What slows each handler on all workers."""

from datetime import datetime

from semel.dedupe.formats import time_of
from semel.dedupe.model import FlowControl
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import fields_of, row_of


class RedisFlowControls:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def read(self) -> tuple[dict[str, FlowControl], datetime]:
        rows, now = await self._lua.run("read")
        return {handler.decode(): FlowControl(**fields_of(row)) for handler, row in rows}, time_of(
            now
        )

    async def swap(self, handler: str, brake: FlowControl) -> bool:
        return bool(await self._lua.run("swap", handler=handler, brake=row_of(brake)))
