"""Order. The file has one writer at a time, so nothing joins a lane while its head leaves."""

from collections.abc import Sequence
from sqlite3 import Connection, Row
from typing import Any

from semel.dedupe.decisions import refusal
from semel.dedupe.model import Arrival, Claim, Hold, Record, Seen
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.rows import now, value_of
from semel.dedupe.texts import id_bytes


class SqliteLanes:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def enqueue(self, arrivals: Sequence[Arrival]) -> list[Seen | None]:
        def enqueue(connection: Connection) -> list[Seen | None]:
            return [self._enqueue(connection, each) for each in arrivals]

        return await self._db.main.write(enqueue) if arrivals else []

    def _enqueue(self, connection: Connection, arrival: Arrival) -> Seen | None:
        if self._append(connection, arrival):
            return None
        args = {"key": arrival.key, "envelope": arrival.envelope, "now": now()}
        [(state, content, expired)] = connection.execute(self._sql["judge"], args)
        if expired:
            connection.execute(self._sql["delete"], args)
            return self._enqueue(connection, arrival)
        seen = refusal(arrival, state, content, abandoned=False)
        if seen is Seen.RUNNING:
            connection.execute(self._sql["hand_over"], args)
        return seen

    def _append(self, connection: Connection, arrival: Arrival) -> bool:
        at, lane = now(), (self._db.app, arrival.handler, arrival.lane)
        [(last,)] = connection.execute(self._sql["last_place"], lane)
        message = arrival.key, id_bytes(arrival.message_id), arrival.content, arrival.envelope
        place, due_at = (1, at) if last is None else (last + 1, None)
        row = *lane, *message, at, at, None if arrival.lane is None else place, due_at
        return bool(connection.execute(self._sql["append"], row).rowcount)

    def move_up(self, connection: Connection, left: Claim | Record) -> None:
        """If a record was the head of a lane until this transaction, make the next one due."""
        if left.lane is not None:
            connection.execute(self._sql["move_up"], (now(), self._db.app, left.handler, left.lane))

    async def holds(self, limit: int) -> list[Hold]:
        rows = await self._db.main.read(self._sql["holds"], app=self._db.app, limit=limit)
        return list(map(_hold, rows))

    async def head(self, handler: str, lane: str) -> Record | None:
        sql = self._sql["head"]
        rows = await self._db.main.read(sql, app=self._db.app, handler=handler, lane=lane)
        return value_of(Record, rows[0]) if rows else None


def _hold(row: Row) -> Hold:
    def hold(behind: int, **head: Any) -> Hold:
        return Hold(Record(**head), behind)

    return value_of(hold, row)
