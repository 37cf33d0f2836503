"""SQLAlchemy's dialects for asyncpg and sqlite3, on a driver that is a message's transaction.

SQLAlchemy never holds the real connection, so it can neither commit it nor leave anything on it.
"""

import json
import sqlite3
from collections.abc import Callable, Coroutine, Iterator, Sequence
from itertools import islice
from types import SimpleNamespace
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from sqlalchemy import URL, Engine, NullPool
from sqlalchemy.util import LRUCache

from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.contract import Effects
from semel.dedupe.model import Reply
from semel.dedupe.statements import verb
from semel.errors import UsageError

Wait = Callable[[Coroutine[Any, Any, Any]], Any]

_READS = ("select", "show", "pragma")
_JSON = (114, 199, 3802, 3807)
"""PostgreSQL's ids for json, jsonb and their arrays."""
_ERRORS = {
    "IntegrityConstraintViolationError": "IntegrityError",
    "SyntaxOrAccessError": "ProgrammingError",
    "ObjectNotInPrerequisiteStateError": "OperationalError",
    "OperatorInterventionError": "OperationalError",
    "PostgresError": "DatabaseError",
}
"""asyncpg's exceptions, and the DBAPI's that SQLAlchemy is to raise for them."""


class Owner(Protocol):
    """Whom an engine works for."""

    work: UnitOfWork
    wait: Wait

    def abandon(self) -> None:
        """SQLAlchemy takes statements for undone which are still in the transaction."""

    @property
    def flushing(self) -> bool: ...


class Connection:
    """What SQLAlchemy takes for a DBAPI connection."""

    def __init__(self, owner: Owner) -> None:
        self.owner = owner
        self._wrote = False

    def cursor(self) -> "Cursor":
        return Cursor(self)

    def commit(self) -> None:
        self._wrote = False

    def rollback(self) -> None:
        if self._wrote:
            self.owner.abandon()

    close = rollback

    async def run(self, statement: str, rows: Sequence[Sequence[Any]]) -> Reply:
        work, writes = self.owner.work, verb(statement) not in _READS
        self._wrote |= writes
        call = "" if self.owner.flushing else "the session"  # what is flushed has been counted
        async with work.statement(call, statement, flush=False) as transaction:
            if len(rows) == 1:
                reply = await transaction.query(statement, rows[0])
            else:
                await transaction.executemany(statement, rows)
                reply = Reply()
        if writes:
            work.worker.events.emit("wrote", work.ref)
        return reply


class Cursor:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.arraysize = 1
        self._rows: Iterator[tuple[Any, ...]] = iter(())

    def execute(self, statement: str, args: Sequence[Any] = ()) -> None:
        self.executemany(statement, [args])

    def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        reply: Reply = self.connection.owner.wait(self.connection.run(statement, rows))
        self.description = [(*column, *[None] * 5) for column in reply.columns] or None
        self.rowcount, self.lastrowid = reply.count, reply.last_id
        # On its own connections, SQLAlchemy has asyncpg decode JSON.
        is_json = [kind in _JSON for _, kind in reply.columns]
        self._rows = (tuple(map(_decoded, row, is_json)) for row in reply.rows)

    def fetchone(self) -> tuple[Any, ...] | None:
        return next(self._rows, None)

    def fetchmany(self, size: int | None = None) -> list[tuple[Any, ...]]:
        return list(islice(self._rows, size or self.arraysize))

    def fetchall(self) -> list[tuple[Any, ...]]:
        return list(self._rows)

    def close(self) -> None:
        self._rows = iter(())

    async def _async_soft_close(self) -> None:
        """SQLAlchemy calls this on the cursor of any async driver. The rows are already here."""


def _decoded(value: Any, is_json: bool) -> Any:
    if not is_json or value is None:
        return value
    if isinstance(value, list):
        return [_decoded(item, True) for item in value]
    return json.loads(value)


def _adapted(base: Any, **traits: Any) -> Any:
    """A subclass of SQLAlchemy's dialect that works on a `Connection`, with these attributes."""

    class Dialect(base):  # type: ignore[misc]
        supports_statement_cache = True
        supports_sane_multi_rowcount = supports_server_side_cursors = has_terminate = False

        def is_disconnect(self, *details: object) -> bool:
            return False  # the transaction raises `Unavailable` for that

        def get_driver_connection(self, connection: Connection) -> Connection:
            return connection

        def set_isolation_level(self, *details: object) -> None:
            raise UsageError(
                "a handler's session cannot choose an isolation level. "
                "Lock the rows that it depends on, with with_for_update()."
            )

    for name, trait in traits.items():
        setattr(Dialect, name, trait)
    return Dialect


def _postgresql() -> Any:
    import asyncpg
    from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
    from sqlalchemy.dialects.postgresql.base import PGExecutionContext

    driver = SimpleNamespace(
        Error=(asyncpg.PostgresError, asyncpg.InterfaceError),
        Binary=bytes,
        paramstyle="numeric_dollar",
        asyncpg=asyncpg,
    )
    return _adapted(
        PGDialect_asyncpg,
        execution_ctx_cls=PGExecutionContext,
        dbapi_exception_translation_map=_ERRORS,
    )(dbapi=driver)


def _sqlite() -> Any:
    from sqlalchemy.dialects.sqlite.pysqlite import SQLiteDialect_pysqlite

    return _adapted(SQLiteDialect_pysqlite, is_async=True)(dbapi=sqlite3)


class Engines:
    """Makes an engine for each attempt on one store. They share what is slow to work out."""

    def __init__(self, name: str) -> None:
        self._dialect = _postgresql() if name == "postgresql" else _sqlite()
        self._url = URL.create(name)
        self._options = {"compiled_cache": LRUCache[Any, Any](500)}
        self._knows_server = False

    def make(self, owner: Owner) -> Engine:
        def connect() -> Connection:
            if not self._knows_server:
                with self._engine(lambda: Connection(owner)).connect() as connection:
                    self._dialect.initialize(connection)
                self._knows_server = True
            return Connection(owner)

        return self._engine(connect)

    def _engine(self, connect: Callable[[], Any]) -> Engine:
        pool = NullPool(connect, reset_on_return=None)
        return Engine(pool, self._dialect, self._url, execution_options=self._options)


_by_store: WeakKeyDictionary[Effects, Engines] = WeakKeyDictionary()


def engine_for(owner: Owner) -> Engine:
    effects = owner.work.worker.store.effects
    if effects not in _by_store:
        _by_store[effects] = Engines(effects.dialect or "")
    return _by_store[effects].make(owner)
