"""A live transaction: one message's own, open while its handler runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import asyncpg

from semel.dedupe.model import Commit, Fenced, Reply, TransactionEnded, Write
from semel.dedupe.postgres.commits import Committer
from semel.dedupe.postgres.database import Connection, Database, drop, is_lost, is_outage
from semel.dedupe.postgres.live import LiveConnections
from semel.dedupe.statements import ends_transaction, leaves_trace
from semel.errors import SemelError, UsageError

# By SQLSTATE: a COMMIT met the guard; a write came after a ROLLBACK.
_ENDED = ("SE001", "25006")
_FENCED = "SE002"


class PostgresTransaction:
    def __init__(
        self,
        database: Database,
        committer: Committer,
        pool: LiveConnections,
        connection: Connection,
    ) -> None:
        self._db = database
        self._committer = committer
        self._pool = pool
        self._connection = connection
        self._fault: SemelError | None = None
        self._left_trace = False
        self._committing = False
        self._released = False

    async def apply(self, writes: Sequence[Write]) -> None:
        with self._running(*(statement for statement, _ in writes)):
            await self._committer.send(self._connection, writes)

    async def execute(self, statement: str, args: Sequence[Any]) -> int:
        with self._running(statement):
            status = await self._connection.execute(statement, *args)
        count = status.rpartition(" ")[2]
        return int(count) if count.isdecimal() else 0

    async def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        # An argument that cannot be encoded aborts nothing, though earlier rows have been sent.
        with self._running(statement):
            await self._connection.execute("savepoint semel_many")
            try:
                await self._connection.executemany(statement, rows)
            except Exception as error:
                if not is_outage(error, self._connection):
                    await self._connection.execute("rollback to semel_many")
                raise
            await self._connection.execute("release semel_many")

    async def fetch(self, statement: str, args: Sequence[Any]) -> list[Any]:
        with self._running(statement):
            return await self._connection.fetch(statement, *args)

    async def fetchval(self, statement: str, args: Sequence[Any]) -> Any:
        with self._running(statement):
            return await self._connection.fetchval(statement, *args)

    async def query(self, statement: str, args: Sequence[Any]) -> Reply:
        with self._running(statement):
            # Unnamed, so that nothing stays on the connection, or on a pooler's.
            prepared = await self._connection.prepare(statement, name="")
            rows = await prepared.fetch(*args)
        columns = [(column.name, column.type.oid) for column in prepared.get_attributes()]
        count = (prepared.get_statusmsg() or "").rpartition(" ")[2]
        return Reply(columns, rows, int(count) if count.isdecimal() else -1)

    def connection(self) -> Connection:
        self._left_trace = True
        self._tell_driver(inside=True)
        return self._connection

    async def commit(self, commit: Commit) -> None:
        if commit.writes:
            await self.apply(commit.writes)
        try:
            with self._running():
                fence = await self._committer.finish_one(self._connection, commit, self._left_trace)
                reset = self._committer.reset + self._db.read_only if self._left_trace else ""
                begin = "" if reset else self._pool.next_begin
                self._committing = True
                await self._connection.execute(f"{fence} close semel_guard; commit; {reset}{begin}")
        except asyncpg.InFailedSQLTransactionError:
            raise UsageError(
                "a statement failed and the handler went on, so PostgreSQL aborted the "
                "transaction. Let the error out, or run that statement in a savepoint."
            ) from None
        except asyncpg.InvalidCursorNameError:
            self._fault = TransactionEnded()
            raise self._fault from None
        except asyncpg.PostgresError as error:
            if error.sqlstate == _FENCED:
                raise Fenced from None
            raise
        await self._release(begun=bool(begin))

    async def rollback(self) -> None:
        if not self._released:
            if is_lost(self._connection):
                self._fault = self._fault or self._db.fault(ConnectionError("connection lost"))
            elif not self._connection.is_in_transaction() and not self._committing:
                self._fault = self._fault or TransactionEnded()
            if self._fault:
                drop(self._connection)  # with whatever was set outside the transaction
            await self._release()
        if self._fault:
            raise self._fault

    async def _release(self, *, begun: bool = False) -> None:
        self._released = True
        if self._left_trace and not is_lost(self._connection):
            self._tell_driver(inside=False)
        await self._pool.release(self._connection, begun=begun)

    @contextmanager
    def _running(self, *statements: str) -> Iterator[None]:
        """Guard the driver's calls. A fault here sticks, even if the handler swallows it."""
        if self._released:
            raise asyncpg.InterfaceError("this message's transaction is over")
        if any(map(ends_transaction, statements)):
            self._fault = TransactionEnded()
        if self._fault:
            raise self._fault
        self._left_trace |= any(map(leaves_trace, statements))
        try:
            if not self._connection.is_in_transaction():
                raise TransactionEnded
            yield
            if not self._committing and not self._connection.is_in_transaction():
                raise TransactionEnded
        except Exception as error:
            if isinstance(error, TransactionEnded) or getattr(error, "sqlstate", "") in _ENDED:
                self._fault = TransactionEnded()
            elif is_outage(error, self._connection):
                self._fault = self._db.fault(error)
                drop(self._connection)
            else:
                raise
            raise self._fault from error

    def _tell_driver(self, *, inside: bool) -> None:
        """asyncpg's `transaction()` makes a savepoint only in a transaction that it knows of."""
        driver: Any = self._connection
        driver._con._top_xact = driver.transaction() if inside else None
