"""All that the store holds, for rewinds and erasures."""

from collections.abc import Sequence
from typing import Any

from semel.dedupe.formats import instant_of, span_of, storable
from semel.dedupe.model import ClaimRequest, Record
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import request_row


class RedisContents:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def sizes(self, cursor: bytes) -> tuple[dict[bytes, int], bytes]:
        cursor, rows = await self._lua.run("sizes", cursor=cursor or b"0")
        sizes = {bytes.fromhex(key.decode()): size for key, size in rows}
        return sizes, b"" if cursor == b"0" else cursor

    async def unsent(self, ids: Sequence[int]) -> dict[int, bytes]:
        envelopes = zip(ids, await self._lua.each("unsent", ids), strict=True)
        return {id: envelope for id, envelope in envelopes if envelope is not False}

    async def redact(self, records: Sequence[Record]) -> int:
        rows = (
            _as_read(one, message_id=one.message_id, topic=storable(one.topic), history=one.history)
            for one in records
        )
        return sum(await self._lua.each("redact", rows))

    async def discard(self, records: Sequence[Record], ttl: float | None) -> int:
        rows = (_as_read(one, life=one.life) for one in records)
        return sum(await self._lua.each("discard", rows, ttl=span_of(ttl)))

    async def forget(self, records: Sequence[Record]) -> int:
        return sum(await self._lua.each("forget", map(_as_read, records)))

    async def keep(self, requests: Sequence[ClaimRequest], ttl: float | None) -> None:
        await self._lua.each("keep", map(request_row, requests), ttl=span_of(ttl))

    async def withdraw(self, records: Sequence[Record]) -> bool:
        key = {"handler": records[0].handler, "ordering_key": records[0].ordering_key}
        return bool(await self._lua.run("withdraw", **key, records=list(map(_as_read, records))))

    async def compact(self) -> str:
        return (
            "Redis keeps old values in its append-only file until BGREWRITEAOF, in its snapshot "
            "until BGSAVE, and in its slow log and backups."
        )


def _as_read(record: Record, **more: Any) -> dict[str, Any]:
    return {"key": record.key.hex(), "changed_at": instant_of(record.changed_at)} | more
