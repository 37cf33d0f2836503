"""semel's part in a transaction on the user's own connection, of sqlite3."""

import asyncio
import sqlite3
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from pathlib import Path
from sqlite3 import Connection, Cursor
from typing import Any

from semel.dedupe.formats import pending, scripts_in
from semel.dedupe.model import Commit, Fenced, Outgoing, TransactionEnded
from semel.dedupe.sql_outbox import ordered, outgoing_in
from semel.dedupe.sqlite.commits import Committer, bound, split
from semel.dedupe.sqlite.database import Database
from semel.drivers.sqlite import is_outage, unavailable
from semel.errors import SemelError

_INSTRUCTIONS_BETWEEN_CHECKS = 1_000_000


class SqliteGuest:
    def __init__(self, database: Database, committer: Committer, sql: dict[str, str]) -> None:
        self._db = database
        self._committer = committer
        self._sql = sql
        self._has_turn = False
        self._is_cut = threading.Event()

    async def take_turn(self) -> None:
        await self._db.main.turns.acquire()
        self._has_turn = True

    def end_turn(self) -> None:
        if self._has_turn:
            self._has_turn = False
            self._db.main.turns.release()

    def prepare(self, connection: Connection) -> None:
        connection.execute("pragma synchronous = full")  # an acknowledgement follows each commit
        connection.execute("pragma temp_store = memory")
        connection.execute(self._sql["create_guard"])

    def enter(self, connection: Connection) -> None:
        connection.set_progress_handler(self._is_cut.is_set, _INSTRUCTIONS_BETWEEN_CHECKS)
        connection.execute(self._sql["set_guard"])

    def is_inside(self, connection: Connection) -> bool:
        return connection.in_transaction

    def execute(self, connection: Connection, statement: str, args: Sequence[Any]) -> Cursor:
        return connection.execute(statement, bound(statement, args))

    def finish(self, connection: Connection, commit: Commit) -> None:
        if not connection.execute(self._sql["lift_guard"]).rowcount:
            raise TransactionEnded
        if not self._committer.finish(connection, commit):
            raise Fenced

    def judge(self, connection: Connection, error: BaseException) -> SemelError | None:
        return unavailable(self._db.name, error) if is_outage(error) else None

    async def cut(self, connection: Connection) -> None:
        def cut() -> None:
            # Not `close`, which can crash a thread that is reading rows.
            with suppress(sqlite3.ProgrammingError):  # that thread has closed it
                connection.execute("pragma query_only = on")
                connection.rollback()

        self._is_cut.set()  # which stops a long statement
        await asyncio.to_thread(cut)

    async def is_same_database(self, ask: Callable[[str], Awaitable[Any]]) -> bool:
        [(own,)] = await self._db.main.read(self._sql["whereabouts"])
        return bool(theirs := await ask(self._sql["whereabouts"])) and Path(own).samefile(theirs)

    def migrate(self, connection: Connection) -> None:
        """The main file only. The side file is semel's alone, and a worker makes it."""
        applied = self._applied(connection)
        scripts = pending(self._db.name, applied, scripts_in(Path(__file__).parent / "migrations"))
        for statement in split("".join(scripts)):
            connection.execute(self._db.in_schema(statement))

    def clear(self, connection: Connection) -> None:
        if self._applied(connection):
            connection.execute(self._sql["clear_records"], [self._db.app])
            connection.execute(self._sql["clear_outbox"], [self._db.app, ordered(self._db.app)])

    def take_outbox(self, connection: Connection) -> list[Outgoing]:
        apps = self._db.app, ordered(self._db.app)
        return outgoing_in(connection.execute(self._sql["take_outbox"], apps))

    def _applied(self, connection: Connection) -> dict[int, str]:
        sql = self._db.scripts(str(Path(__file__).with_name("store.py")))
        table = f"{self._db.options.schema}_migrations"
        exists = connection.execute(sql["exists"], [table]).fetchall()
        return dict(connection.execute(sql["applied"]).fetchall() if exists else ())
