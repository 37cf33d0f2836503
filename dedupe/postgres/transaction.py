"""A handler's transaction: one message's own, open while its handler runs."""

from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

import asyncpg

from semel.dedupe.model import Commit, Fenced, Reply, TransactionEnded, Write
from semel.dedupe.postgres.commits import Committer
from semel.dedupe.postgres.database import Connection, Database, cause_of
from semel.dedupe.postgres.driver import drop, is_lost, nest_transactions, session_of
from semel.dedupe.postgres.faults import COMMIT_REFUSED, FENCED, Kind, exceeded, kind_of, sqlstate
from semel.dedupe.statements import ends_transaction, leaves_trace, quoted, statements_in, verb
from semel.errors import SemelError, Unavailable, UsageError

ABORTED = (
    "a statement failed and the handler went on, so PostgreSQL aborted the transaction. "
    "Let the error propagate, or run that statement in a savepoint."
)
_BEGIN_DEADLINE = 60


class LockUnavailable(Unavailable, asyncpg.LockNotAvailableError):
    """Costs no attempt, and a handler that asked for NOWAIT can still catch the driver's error."""


class HandlerConnections:
    """Connections that are given out with a handler's transaction already begun.

    While handlers wait, each COMMIT also begins the next transaction, which saves a round trip.
    """

    def __init__(self, database: Database, begin: str) -> None:
        self._db = database
        self._begin = begin

    @property
    def next_begin(self) -> str:
        """What to send after a COMMIT. A pooler must get its connection back for other clients."""
        is_awaited = self._db.pools.has_waiters("handlers") and not self._db.behind_pooler
        return self._begin if is_awaited else ""

    async def acquire(self) -> Connection:
        connection = await self._db.acquire("handlers")
        if connection.is_in_transaction():
            return connection
        session, begin = session_of(connection), f"{self._begin};{self._db.tag(connection)}"
        try:
            # Behind a pooler, this waits for one of its connections to the server.
            await connection.execute(begin, timeout=_BEGIN_DEADLINE)
        except Exception as error:
            cause = cause_of(error, connection, session)
            drop(connection)
            if isinstance(cause, asyncpg.FeatureNotSupportedError):  # READ WRITE, on a standby
                cause = ConnectionError(cause)
            raise self._db.fault(cause) from error
        except BaseException:
            drop(connection)
            raise
        return connection

    async def release(self, connection: Connection, *, begun: bool = False) -> None:
        """`begun` says that `next_begin` has run on it."""
        if begun and self._db.pools.has_waiters("handlers"):
            self._db.pools.release("handlers", connection)
        else:
            await self._db.release("handlers", connection)


class PostgresTransaction:
    observer: Callable[[str], None] | None = None
    """Is shown each statement, once the driver's connection has been asked for."""

    def __init__(
        self,
        database: Database,
        committer: Committer,
        pool: HandlerConnections,
        connection: Connection,
    ) -> None:
        self._db = database
        self._committer = committer
        self._pool = pool
        self._connection = connection
        self._session = session_of(connection)
        self._fault: SemelError | None = None
        self._reads_before = self._session.reads
        self._left_trace = False
        self._committing = False
        self._has_own_idle_limit = False
        """The ordering lock sets one. If that strikes, the worker has stalled, not the handler."""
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
        with self._running(statement):
            await self._all_or_none(partial(self._connection.executemany, statement, rows))

    async def copy(
        self, table: str, columns: Sequence[str] | None, rows: Sequence[Sequence[Any]]
    ) -> None:
        async def copy() -> None:
            if columns is None:  # the driver would drop a row's spare values without a word
                empty = await self._connection.prepare(f"table {quoted(table)} limit 0", name="")
                if (width := len(empty.get_attributes())) != len(rows[0]):
                    raise UsageError(
                        f"ctx.db.copy: table {table!r} has {width} columns, and the rows have "
                        f"{len(rows[0])} values. Pass columns=."
                    )
            schema, _, name = table.rpartition(".")
            await self._connection.copy_records_to_table(
                name, records=rows, columns=columns, schema_name=schema or None
            )

        with self._running():
            await self._all_or_none(copy)

    async def _all_or_none(self, send: Callable[[], Awaitable[None]]) -> None:
        """An argument that cannot be encoded aborts nothing, though earlier rows have been sent."""
        await self._connection.execute("savepoint semel_many")
        try:
            await send()
        except Exception as error:
            if not is_lost(self._connection) and not isinstance(error, OSError):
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
        with self._running():
            nest_transactions(self._connection, inside=True)
        self._session.guard = self._admit
        return self._connection

    async def commit(self, commit: Commit) -> None:
        if commit.writes:
            await self.apply(commit.writes)
        self._session.guard = None
        is_ordered = any(one.claim.ordering_key is not None for one in (commit, *commit.others))
        self._has_own_idle_limit = is_ordered and not is_lost(self._connection)
        try:
            with self._running(own=True):
                fence = await self._committer.finish_one(self._connection, commit, self._left_trace)
                reset = self._committer.reset + self._db.read_only if self._left_trace else ""
                begin = "" if reset else self._pool.next_begin
                self._committing = True
                await self._connection.execute(f"{fence} close semel_guard; commit; {reset}{begin}")
        except asyncpg.InFailedSQLTransactionError:
            raise UsageError(ABORTED) from None
        except asyncpg.InvalidCursorNameError:
            self._fault = TransactionEnded()
            raise self._fault from None
        except asyncpg.PostgresError as error:
            if error.sqlstate == FENCED:
                raise Fenced from None
            await self._committer.check_configuration(commit, error)
            raise
        await self._release(begun=bool(begin))

    async def rollback(self) -> None:
        if not self._released:
            if is_lost(self._connection):
                self._fault = self._fault or self._judge(ConnectionError("the connection was lost"))
            elif not self._connection.is_in_transaction() and not self._committing:
                self._fault = self._fault or TransactionEnded()
            if self._fault:
                drop(self._connection)  # with whatever was set outside the transaction
            await self._release()
            if self._session.cut_for and self._session.reads == self._reads_before:
                # Its last statement got no answer at all, so a timeout was the server's fault.
                self._fault = self._fault or self._db.fault(ConnectionError(self._session.cut_for))
        if self._fault:
            raise self._fault

    async def _release(self, *, begun: bool = False) -> None:
        self._released = True
        self._session.guard = None
        if self._left_trace and not is_lost(self._connection):
            nest_transactions(self._connection, inside=False)
        await self._pool.release(self._connection, begun=begun)

    def _admit(self, statement: str) -> None:
        """Nothing may be sent that would run outside the transaction, and commit by itself.

        The server sees to that too, but behind a pooler it cannot be told to.
        """
        if _commits_or_rolls_back(statement) or not self._connection.is_in_transaction():
            self._fault = self._fault or TransactionEnded()
        if self._fault:
            raise self._fault
        if self.observer:
            self.observer(statement)

    @contextmanager
    def _running(self, *statements: str, own: bool = False) -> Iterator[None]:
        """Guard the driver's calls. A fault here sticks, even if the handler swallows it."""
        if self._released:
            raise asyncpg.InterfaceError("this message's transaction is over")
        if any(ends_transaction(one) or _commits_or_rolls_back(one) for one in statements):
            self._fault = TransactionEnded()
        if self._fault:
            raise self._fault
        self._reads_before = self._session.reads
        self._left_trace |= any(map(leaves_trace, statements))
        try:
            if not self._connection.is_in_transaction():
                raise TransactionEnded
            yield
            if not self._committing and not self._connection.is_in_transaction():
                raise TransactionEnded
        except Exception as error:
            if isinstance(error, asyncpg.LockNotAvailableError) and not own:
                raise LockUnavailable(*error.args) from error
            self._fault = self._judge(error, own=own)
            if not self._fault:
                if kind_of(error) is Kind.LIMIT:  # under its own class, which a handler may catch
                    error.args = (exceeded(error),)
                raise
            drop(self._connection)
            raise self._fault from error

    def _judge(self, error: Exception, *, own: bool = False) -> SemelError | None:
        """The fault that has ended the transaction, or None if only a statement has failed."""
        if isinstance(error, TransactionEnded) or sqlstate(error) == COMMIT_REFUSED:
            return TransactionEnded()
        if isinstance(error, asyncpg.ReadOnlySQLTransactionError):
            return None  # it began as READ WRITE, so this is the handler's doing
        cause = cause_of(error, self._connection, self._session)
        kind = kind_of(cause)
        if kind is Kind.LIMIT and is_lost(self._connection) and not self._has_own_idle_limit:
            return UsageError(exceeded(cause))
        if kind is Kind.OUTAGE or (kind is Kind.LIMIT and own):
            return self._db.fault(cause)
        return None


@lru_cache(maxsize=1024)
def _commits_or_rolls_back(text: str) -> bool:
    """Whether any statement does, of the several that a text without arguments may hold."""
    statements = statements_in(text) if ";" in text else [text]
    return any(ends_transaction(one) and verb(one) not in ("begin", "start") for one in statements)
