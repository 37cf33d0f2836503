"""`tx=`: changing the outbox through a producer's own connection or session."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache, partial
from typing import Any

from semel.api.definition import Definition
from semel.dedupe import store_for
from semel.dedupe.contract import Store
from semel.dedupe.model import Cancel, Outgoing, StoreOptions
from semel.drivers.urls import redacted
from semel.errors import UsageError

_NUMBERED = re.compile(r"\$(\d+)")
_UNDEFINED = "42P01", "42703"
"""A table or a column."""
_UNDEFINED_IN_SQLITE = re.compile(r"no such (table|column|index)|table \S+ has no column")


class OutboxChange:
    """One statement, which is the caller's to commit. semel itself connects to nothing."""

    def __init__(self, app: Definition, change: Outgoing | Cancel) -> None:
        self._url = app.url("store")
        store = _unconnected(self._url, StoreOptions(app.name, schema=app.schema))
        self._dialect = store.effects.dialect
        if isinstance(change, Cancel):
            self._call = "cancel"
            self._sql, self._args = store.outbox.cancellation(change.message_id)
        else:
            self._call = "publish"
            self._sql, self._args = store.outbox.addition(change)

    async def run(self, tx: Any) -> None:
        if not (send := self._awaitable(tx)):
            # Not on a thread: sqlite3 and Django tie a connection to the one that opened it.
            self.run_blocking(tx)
            return
        with self._faults():
            await send()

    def run_blocking(self, tx: Any) -> None:
        if self._awaitable(tx):
            raise UsageError(
                f"app.{self._call}_sync: tx= got a {type(tx).__name__}, which is async. "
                f"Use `await app.{self._call}`."
            )
        with self._faults():
            if _is_a(tx, "sqlalchemy", "Session", "scoped_session"):
                self._by_sqlalchemy(tx.connection())
            elif _is_a(tx, "sqlalchemy", "Connection"):
                self._by_sqlalchemy(tx)
            elif _is_a(tx, "sqlite3", "Connection"):
                self._by_cursor(tx, "sqlite", "?")
            elif _is_a(tx, "psycopg", "Connection") or _is_a(tx, "psycopg2", "connection"):
                self._by_cursor(tx, "postgresql", "%s")
            elif _is_a(tx, "django", "ConnectionProxy", "BaseDatabaseWrapper"):
                self._by_cursor(tx, tx.vendor, "%s")
            else:
                raise UsageError(
                    f"tx= got a {type(tx).__name__}. Pass what holds your transaction: a "
                    "session or connection of SQLAlchemy, Django, asyncpg, psycopg or sqlite3."
                )

    def _awaitable(self, tx: Any) -> Callable[[], Any] | None:
        if _is_a(tx, "sqlalchemy", "async_scoped_session"):
            tx = tx()
        if _is_a(tx, "sqlalchemy", "AsyncSession", "AsyncConnection"):
            return partial(tx.run_sync, self.run_blocking)
        if _is_a(tx, "asyncpg", "Connection", "PoolConnectionProxy"):
            return partial(tx.execute, self._statement("postgresql", r"$\1"), *self._args)
        if _is_a(tx, "psycopg", "AsyncConnection"):
            return partial(tx.execute, self._statement("postgresql", "%s"), self._args)
        return None

    def _by_sqlalchemy(self, connection: Any) -> None:
        from sqlalchemy import text

        named = {f"p{number}": value for number, value in enumerate(self._args, 1)}
        connection.execute(text(self._statement(connection.dialect.name, r":p\1")), named).close()

    def _by_cursor(self, connection: Any, dialect: str, placeholder: str) -> None:
        with closing(connection.cursor()) as cursor:
            cursor.execute(self._statement(dialect, placeholder), self._args)

    def _statement(self, dialect: str, placeholder: str) -> str:
        """With the driver's placeholders. Unnumbered ones do, since the numbers come in order."""
        if dialect != self._dialect:
            raise UsageError(
                f"tx= is on {dialect}, and the store is {redacted(self._url)}. "
                "Make the store the database that your transaction writes to."
            )
        return _NUMBERED.sub(placeholder, self._sql)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not _lacks_table(error):
                raise
            raise UsageError(
                f"tx= is on a database that has no outbox, or that of an older semel. Connect to "
                f"store {redacted(self._url)}, and run `semel setup` first."
            ) from error


def _is_a(value: object, package: str, *names: str) -> bool:
    """As `isinstance`, without importing a package that the app may not have."""
    return any(
        kind.__name__ in names and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


def _lacks_table(error: BaseException | None) -> bool:
    if error is None or isinstance(error, UsageError):
        return False
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    missing = code in _UNDEFINED or bool(_UNDEFINED_IN_SQLITE.match(str(error)))
    return missing or _lacks_table(error.__cause__)


@lru_cache(maxsize=16)
def _unconnected(url: str, options: StoreOptions) -> Store:
    return store_for(url, options)
