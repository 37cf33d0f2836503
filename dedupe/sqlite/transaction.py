"""A live transaction: one message's own, open while its handler runs. It has the file to itself."""

import asyncio
import sqlite3
from collections.abc import Callable, Sequence
from sqlite3 import Connection
from typing import Any, TypeVar, cast

from semel.dedupe.model import Commit, Fenced, Reply, Write
from semel.dedupe.sqlite.commits import Committer
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.guard import Guard, GuardedConnection
from semel.dedupe.sqlite.statements import bound
from semel.drivers.sqlite import begin, is_busy

T = TypeVar("T")

_INSTRUCTIONS_BETWEEN_CHECKS = 1_000_000


class SqliteTransaction:
    """It starts with this process's turn at the file, and gives that up when it ends."""

    _connection: GuardedConnection
    observer: Callable[[str], None] | None = None
    """Is shown each statement, once the driver's connection has been asked for."""

    def __init__(self, database: Database, committer: Committer) -> None:
        self._db = database
        self._committer = committer
        self._guard = Guard(database.name)

    async def open(self) -> None:
        try:
            while not await self._db.live.run(self._begin):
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

        return await self._db.live.run(run)

    async def _release(self) -> None:
        if self._guard.over.is_set():
            return
        self._guard.over.set()  # which also stops a statement that is still running
        try:
            await asyncio.shield(asyncio.wrap_future(self._db.live.submit(self._end)))
        finally:
            self._db.main.turns.release()

    def _end(self, connection: Connection) -> None:
        with self._guard.lock:
            Connection.rollback(connection)
        if self._guard.left_trace:
            self._db.live.forget()
        else:
            cast(GuardedConnection, connection).guard = None
            connection.set_progress_handler(None, 0)
