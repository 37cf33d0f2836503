"""The store as a whole: its roles, its format and its settings."""

import sqlite3
from datetime import datetime
from pathlib import Path
from sqlite3 import Connection

from semel.dedupe.formats import listing, pending, scripts_in, span_of, time_of
from semel.dedupe.model import StoreOptions
from semel.dedupe.sql_outbox import ordered
from semel.dedupe.sql_roles import SqlFlowControls
from semel.dedupe.sqlite.commits import split
from semel.dedupe.sqlite.contents import SqliteContents
from semel.dedupe.sqlite.database import Database, File, now
from semel.dedupe.sqlite.effects import SqliteEffects
from semel.dedupe.sqlite.records import SqliteOrdering, SqliteRecords
from semel.dedupe.sqlite.roles import (
    BothFiles,
    SqliteDeadLetters,
    SqliteHandlers,
    SqliteOrphans,
    SqliteOutbox,
    SqliteSchedules,
    SqliteSteps,
    SqliteTables,
    SqliteWorkers,
)
from semel.dedupe.sqlite.unfinished import SqliteUnfinished
from semel.errors import UsageError

_MIGRATIONS = Path(__file__).parent / "migrations"


class SqliteStore:
    def __init__(self, url: str, options: StoreOptions) -> None:
        self._db = database = Database(url, options)
        self._sql = database.scripts(__file__)
        main, side = SqliteTables(database, database.main), SqliteTables(database, database.side)
        self.unfinished = SqliteUnfinished(main, side)
        self.records = SqliteRecords(database, self.unfinished.carry_over)
        self.effects = SqliteEffects(database)
        self.dead_letters = SqliteDeadLetters(BothFiles(database, database.main))
        self.ordering = SqliteOrdering(database)
        self.flow_control = SqlFlowControls(side)
        self.steps = SqliteSteps(side)
        self.outbox = SqliteOutbox(main)
        self.schedules = SqliteSchedules(main)
        self.workers = SqliteWorkers(main, side)
        self.orphans = SqliteOrphans(main, side)
        self.contents = SqliteContents(database)
        self.handlers = SqliteHandlers(main, side)

    def forbid_creation(self) -> None:
        self._db.forbid_creation()

    async def migrate(self) -> None:
        if sqlite3.sqlite_version_info < (3, 35):
            raise UsageError(
                f"{self._db.name}: this Python has SQLite {sqlite3.sqlite_version}. "
                "Use one with SQLite 3.35 or later."
            )
        await self._migrate(self._db.main, scripts_in(_MIGRATIONS))
        await self._migrate(self._db.side, scripts_in(_MIGRATIONS / "side"))

    async def _migrate(self, file: File, scripts: dict[int, str]) -> None:
        def yet_to_run(connection: Connection) -> list[str]:
            table = f"{self._db.options.schema}_migrations"
            exists = connection.execute(self._sql["exists"], (table,)).fetchall()
            rows = connection.execute(self._sql["applied"]).fetchall() if exists else []
            return pending(self._db.name, dict(rows), scripts)

        def migrate(connection: Connection) -> None:
            for statement in split("".join(yet_to_run(connection))):
                connection.execute(self._db.in_schema(statement))

        if await file.reader.run(yet_to_run):
            await file.write(migrate)

    def schema(self) -> str:
        """Of the main file. The side file is semel's alone, and `migrate` makes it."""
        return self._db.in_schema(listing(scripts_in(_MIGRATIONS)))

    async def diagnose(self) -> list[str]:
        """Durability is a setting of each connection, and semel makes its own."""
        await self._db.main.read("select 1")  # a file that cannot be used says so here
        return []

    async def now(self) -> datetime:
        return time_of(now())

    async def advance(self, seconds: float) -> None:
        args = {"app": self._db.app, "ordered": ordered(self._db.app), "span": span_of(seconds)}

        def advance(connection: Connection) -> None:
            connection.execute(self._sql["advance_outbox"], args)
            keys = connection.execute(self._sql["advance_records"], args)
            sql, rows = self._sql["advance_steps"], [args | {"key": key} for (key,) in keys]
            self._db.side.write_blocking(lambda side: side.executemany(sql, rows))

        await self._db.main.write(advance)
        await self._db.side.change(self._sql["advance_flow_controls"], **args)
        await self._db.side.change(self._sql["advance_gone_workers"], **args)

    async def close(self) -> None:
        await self._db.close()
