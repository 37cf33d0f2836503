"""What slows each handler on all workers."""

from datetime import datetime

from semel.dedupe.model import Brake
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import fields_of, row_of
from semel.dedupe.times import time_of


class RedisBrakes:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def read(self) -> tuple[dict[str, Brake], datetime]:
        rows, now = await self._lua.run("read")
        return {handler.decode(): Brake(**fields_of(row)) for handler, row in rows}, time_of(now)

    async def swap(self, handler: str, brake: Brake) -> bool:
        return bool(await self._lua.run("swap", handler=handler, brake=row_of(brake)))
