"""A handler's writes: staged ones in a shared commit, and others in a transaction of their own."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any, TypeVar, cast

from semel.dedupe.model import Commit, Fenced, Reply, Write
from semel.dedupe.sqlite import guest
from semel.dedupe.sqlite.commits import Committer, bound, split
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.guard import Guard, GuardedConnection
from semel.dedupe.statements import quoted, refuse_transaction_control
from semel.drivers.sqlite import begin, is_busy, is_outage
from semel.errors import UnknownError

T = TypeVar("T")
Answers = list[Exception | None]

_INSTRUCTIONS_BETWEEN_CHECKS = 1_000_000


class SqliteEffects:
    dialect = "sqlite"
    can_roll_back = True

    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)
        self._guest_sql = database.scripts(guest.__file__)
        self._committer = Committer(database)

    def check(self, write: Write) -> None:
        self._committer.check(write)

    async def commit(self, commits: Sequence[Commit]) -> Answers:
        def commit(connection: Connection) -> Answers:
            # Only COMMIT checks a deferred key, and a later message could hide the violation.
            apart = connection.execute(self._sql["has_deferred"]).fetchall()
            groups = [[one] for one in commits] if apart else [commits]
            return [answer for group in groups for answer in self._commit(connection, group)]

        if not commits:
            return []
        async with self._db.main.turns:
            return await self._db.main.writer.run(commit)

    def _commit(self, connection: Connection, group: Sequence[Commit]) -> Answers:
        """Commit a group; if it cannot go as one, its halves, down to the message at fault."""
        begin(connection)
        try:
            with connection:
                done = [self._committer.finish(connection, commit) for commit in group]
            return [None if is_done else Fenced() for is_done in done]
        except Exception as error:
            if is_outage(error):
                raise
            if len(group) == 1:
                return [error]
        half = len(group) // 2
        return self._commit(connection, group[:half]) + self._commit(connection, group[half:])

    async def begin(self) -> "SqliteTransaction":
        await self._db.main.turns.acquire()
        transaction = SqliteTransaction(self._db, self._committer)
        await transaction.open()
        return transaction

    def guest(self) -> guest.SqliteGuest:
        return guest.SqliteGuest(self._db, self._committer, self._guest_sql)

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        def execute(connection: Connection) -> None:
            for each in [statement] if args else split(statement):
                refuse_transaction_control(each)
                connection.execute(each, bound(each, args)).fetchall()

        try:
            await self._db.main.write(execute)
        except UnknownError as error:  # the statement is the user's, and so is its error
            raise error.__cause__ or error from None


class SqliteTransaction:
    """One message's own. It starts with this process's turn at the file, and gives that up last."""

    _connection: GuardedConnection
    observer: Callable[[str], None] | None = None

    def __init__(self, database: Database, committer: Committer) -> None:
        self._db = database
        self._committer = committer
        self._guard = Guard(database.name)

    async def open(self) -> None:
        try:
            while not await self._db.for_handlers.run(self._begin):
                pass
        except BaseException:
            await self._release()
            raise

    def _begin(self, connection: Connection) -> bool:
        self._connection = cast(GuardedConnection, connection)
        try:
            begin(connection, patience=0.1)  # brief, so that a cancelled wait ends soon
        except sqlite3.OperationalError as error:
            if is_busy(error):
                return False
            raise
        self._connection.guard = self._guard
        connection.set_progress_handler(self._guard.over.is_set, _INSTRUCTIONS_BETWEEN_CHECKS)
        return True

    async def apply(self, writes: Sequence[Write]) -> None:
        await self._run(lambda connection: self._committer.send(connection, writes))

    async def execute(self, statement: str, args: Sequence[Any]) -> int:
        return (await self.query(statement, args)).count

    async def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        def executemany(connection: Connection) -> None:
            # The driver would keep the rows before one that fails.
            connection.execute("savepoint semel_many")
            try:
                connection.executemany(statement, (bound(statement, row) for row in rows))
            except Exception:
                connection.execute("rollback to semel_many")
                raise
            finally:
                connection.execute("release semel_many")

        await self._run(executemany)

    async def copy(
        self, table: str, columns: Sequence[str] | None, rows: Sequence[Sequence[Any]]
    ) -> None:
        names = f"({', '.join(map(quoted, columns))})" if columns else ""
        marks = ", ".join("?" * len(rows[0]))
        await self.executemany(f"insert into {quoted(table)} {names} values ({marks})", rows)

    async def fetch(self, statement: str, args: Sequence[Any]) -> list[Any]:
        def fetch(connection: Connection) -> list[Any]:
            return connection.execute(statement, bound(statement, args)).fetchall()

        return await self._run(fetch)

    async def fetchval(self, statement: str, args: Sequence[Any]) -> Any:
        rows = await self.fetch(statement, args)
        return rows[0][0] if rows else None

    async def query(self, statement: str, args: Sequence[Any]) -> Reply:
        def query(connection: Connection) -> Reply:
            before, count = connection.total_changes, 0
            cursor = connection.execute(statement, bound(statement, args))
            rows = cursor.fetchall()
            if connection.total_changes != before:
                # The driver's own count misses a statement that starts with WITH.
                [(count,)] = connection.execute("select changes()")
            columns = [(column[0], None) for column in cursor.description or ()]
            return Reply(columns, rows, count, cursor.lastrowid)

        return await self._run(query)

    def connection(self) -> Connection:
        self._guard.left_trace = True
        self._guard.observer = self.observer
        return self._connection

    async def commit(self, commit: Commit) -> None:
        def finish(connection: Connection) -> None:
            if not self._committer.finish(connection, commit):
                raise Fenced
            Connection.commit(connection)

        await self._run(finish)
        await self._release()

    async def rollback(self) -> None:
        await self._release()
        if self._guard.fault:
            raise self._guard.fault

    async def _run(self, work: Callable[[Connection], T]) -> T:
        def run(_: Connection) -> T:
            self._guard.refuse_if_over()  # by then the connection may be another message's
            return work(self._connection)

        return await self._db.for_handlers.run(run)

    async def _release(self) -> None:
        if self._guard.over.is_set():
            return
        self._guard.over.set()  # which also stops a statement that is still running
        try:
            await asyncio.shield(asyncio.wrap_future(self._db.for_handlers.submit(self._end)))
        finally:
            self._db.main.turns.release()

    def _end(self, connection: Connection) -> None:
        with self._guard.lock:
            Connection.rollback(connection)
        if self._guard.left_trace:
            self._db.for_handlers.forget()
        else:
            cast(GuardedConnection, connection).guard = None
            connection.set_progress_handler(None, 0)
