"""Order. The file has one writer at a time, so nothing joins a lane while its head leaves."""

from collections.abc import Sequence
from sqlite3 import Connection, Row
from typing import Any

from semel.dedupe.formats import id_bytes
from semel.dedupe.model import BlockedKey, Claim, ClaimRefusal, ClaimRequest, Record, refusal
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.rows import now, value_of


class SqliteOrdering:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def enqueue(self, requests: Sequence[ClaimRequest]) -> list[ClaimRefusal | None]:
        def enqueue(connection: Connection) -> list[ClaimRefusal | None]:
            return [self._enqueue(connection, each) for each in requests]

        return await self._db.main.write(enqueue) if requests else []

    def _enqueue(self, connection: Connection, request: ClaimRequest) -> ClaimRefusal | None:
        if self._append(connection, request):
            return None
        args = {"key": request.key, "envelope": request.envelope, "now": now()}
        [(state, content, expired)] = connection.execute(self._sql["judge"], args)
        if expired:
            connection.execute(self._sql["delete"], args)
            return self._enqueue(connection, request)
        seen = refusal(request, state, content, abandoned=False)
        if seen is ClaimRefusal.RUNNING:
            connection.execute(self._sql["hand_over"], args)
        return seen

    def _append(self, connection: Connection, request: ClaimRequest) -> bool:
        at, ordering_key = now(), (self._db.app, request.handler, request.ordering_key)
        [(last,)] = connection.execute(self._sql["last_place"], ordering_key)
        message = request.key, id_bytes(request.message_id), request.content, request.envelope
        place, due_at = (1, at) if last is None else (last + 1, None)
        row = (
            *ordering_key,
            *message,
            at,
            at,
            None if request.ordering_key is None else place,
            due_at,
        )
        return bool(connection.execute(self._sql["append"], row).rowcount)

    def move_up(self, connection: Connection, left: Claim | Record) -> None:
        """If a record was the head of a lane until this transaction, make the next one due."""
        if left.ordering_key is not None:
            connection.execute(
                self._sql["move_up"], (now(), self._db.app, left.handler, left.ordering_key)
            )

    async def blocked(self, limit: int) -> list[BlockedKey]:
        rows = await self._db.main.read(self._sql["blocked"], app=self._db.app, limit=limit)
        return list(map(_hold, rows))

    async def head(self, handler: str, ordering_key: str) -> Record | None:
        sql = self._sql["head"]
        rows = await self._db.main.read(
            sql, app=self._db.app, handler=handler, ordering_key=ordering_key
        )
        return value_of(Record, rows[0]) if rows else None


def _hold(row: Row) -> BlockedKey:
    def hold(behind: int, **head: Any) -> BlockedKey:
        return BlockedKey(Record(**head), behind)

    return value_of(hold, row)
