"""What SQLite adds to `sql_contents`.

Steps are in the side file. They go before their record's change is committed, so a crash between
the two leaves no step that nothing leads to.
"""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from semel.dedupe import sql_contents
from semel.dedupe.model import Record
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.roles import SqliteTables


class SqliteContents(sql_contents.SqlContents[SqliteTables]):
    def __init__(self, database: Database) -> None:
        super().__init__(SqliteTables(database, database.main, sql_contents.__file__, __file__))
        self._db = database
        self._run = self._tables.run

    async def discard(self, records: Sequence[Record], ttl: float | None) -> int:
        def discard(main: Connection) -> int:
            rows = sql_contents.discard_rows(records, ttl)
            count = sum(len(self._run(main, "discard_record", *row)) for row in rows)
            self._run(main, "renumber", *self._ordering_key_of(records))
            return count

        return await self._db.main.write(discard)

    async def withdraw(self, records: Sequence[Record]) -> bool:
        key = self._ordering_key_of(records)

        def withdraw(main: Connection) -> bool:
            is_whole = sql_contents.are_all_of_key(self._run(main, "records_of_key", *key), records)
            return is_whole and bool(self._dropping_steps(main, "withdraw_records", [key]))

        return await self._db.main.write(withdraw)

    async def compact(self) -> str:
        stale = await self._db.read_both(lambda both: self._run(both, "stale_steps"))

        def drop_stale_steps(main: Connection) -> None:
            # Asked again under the lock: an import commits its steps ahead of their record.
            lives = [(row["record"], row["life"]) for row in stale]
            gone = [life for life in lives if not self._run(main, "has_life", *life)]
            self._on_side("drop_steps_of_life", gone)

        await self._db.main.write(drop_stale_steps)
        for file in (self._db.side, self._db.main):
            async with file.turns:
                await file.writer.rewrite()
        return "The store's files have been rewritten. Backups of them stay as they were."

    async def _change_and_drop_steps(self, name: str, rows: Sequence[Sequence[Any]]) -> int:
        if not rows:
            return 0
        return await self._db.main.write(lambda main: self._dropping_steps(main, name, rows))

    def _dropping_steps(self, main: Connection, name: str, rows: Sequence[Sequence[Any]]) -> int:
        keys = [(changed["key"],) for row in rows for changed in self._run(main, name, *row)]
        self._on_side("delete_steps", keys)
        return len(keys)

    def _on_side(self, name: str, rows: Sequence[Sequence[Any]]) -> None:
        self._db.side.write_blocking(lambda side: [self._run(side, name, *row) for row in rows])
