"""Order: each lane is a list of keys. Its head leaves it through `leave_lane` in the prelude."""

from collections.abc import Sequence
from typing import Any

from semel.dedupe.model import BlockedKey, ClaimRefusal, ClaimRequest, Record
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import arrival_row, record_of


class RedisOrdering:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def enqueue(self, requests: Sequence[ClaimRequest]) -> list[ClaimRefusal | None]:
        answers = await self._lua.each("enqueue", map(arrival_row, requests))
        return [ClaimRefusal(answer.decode()) if answer else None for answer in answers]

    async def blocked(self, limit: int) -> list[BlockedKey]:
        start, longest = "-", []
        while start:
            start, rows = await self._lua.run("blocked", start=start)
            longest += rows
            longest.sort(key=_longest_then_oldest)
            del longest[limit:]
        return [BlockedKey(record_of(head), behind) for behind, head in longest]

    async def head(self, handler: str, ordering_key: str) -> Record | None:
        row = await self._lua.run("head", handler=handler, ordering_key=ordering_key)
        return record_of(row) if row else None


def _longest_then_oldest(row: list[Any]) -> tuple[int, int]:
    behind, head = row
    return -behind, head[b"changed_at"]
