"""What PostgreSQL adds to `sql_contents`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

from semel.dedupe import sql_contents
from semel.dedupe.model import Record
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.dedupe.postgres.roles import PostgresTables
from semel.dedupe.sql_roles import Fields


class PostgresContents(sql_contents.SqlContents[PostgresTables]):
    def __init__(self, database: Database) -> None:
        super().__init__(PostgresTables(database, sql_contents.__file__, __file__))
        self._db = database
        self._ordering = PostgresOrdering(database)

    async def discard(self, records: Sequence[Record], ttl: float | None) -> int:
        rows, sql = sql_contents.discard_rows(records, ttl), self._tables.sql
        if records[0].ordering_key is None:
            return await self._tables.change_each("discard_record", rows)
        async with self._locked_key(records) as (connection, _):
            discarded = await connection.fetchmany(sql["discard_record"], rows)
            await connection.execute(sql["renumber"], *self._ordering_key_of(records))
        return len(discarded)

    async def withdraw(self, records: Sequence[Record]) -> bool:
        async with self._locked_key(records) as (connection, rows):
            if is_whole := sql_contents.are_all_of_key(rows, records):
                sql = self._dropping_steps("withdraw_records")
                await connection.execute(sql, *self._ordering_key_of(records))
        return is_whole

    @asynccontextmanager
    async def _locked_key(
        self, records: Sequence[Record]
    ) -> AsyncIterator[tuple[Connection, list[Fields]]]:
        """A transaction in which no record joins or leaves their ordering key."""
        async with self._db.transaction() as connection:
            await self._ordering.lock_to_append(connection, [records[0].handler])
            rows = await connection.fetch(
                self._tables.sql["records_of_key"], *self._ordering_key_of(records)
            )
            yield connection, [dict(row.items()) for row in rows]

    async def compact(self) -> str:
        async with self._db.borrow("setup") as connection:  # which may take long
            await connection.execute(self._tables.sql["drop_stale_steps"])
        tables = ", ".join(
            f"{self._db.options.schema}.{one}" for one in ("records", "steps", "outbox")
        )
        return (
            "PostgreSQL keeps old rows in its files and statistics until "
            f"`vacuum (full, analyze) {tables}`, and in its WAL and backups."
        )

    async def _change_and_drop_steps(self, name: str, rows: Sequence[Sequence[Any]]) -> int:
        if not rows:
            return 0
        async with self._db.borrow("control") as connection:
            return len(await connection.fetchmany(self._dropping_steps(name), rows))

    def _dropping_steps(self, name: str) -> str:
        return self._tables.sql["and_drop_steps"].replace("{change}", self._tables.sql[name])
