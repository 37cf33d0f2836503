"""What keeps a handler from ending its transaction, even through the driver's connection.

This is no SQLite authorizer: the statement cache would bypass one, and its callback can deadlock
the interpreter when a timed-out handler's thread is still using the connection.
"""

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, NoReturn, Self

from semel.dedupe.model import TransactionEnded
from semel.dedupe.statements import ends_transaction, leaves_trace
from semel.drivers.sqlite import is_outage, unavailable
from semel.errors import SemelError


class Guard:
    """Watches the statements of one transaction. A fault sticks, even if the handler hides it."""

    def __init__(self, store: str) -> None:
        self.fault: SemelError | None = None
        self.left_trace = False
        self.observer: Callable[[str], None] | None = None
        self.over = threading.Event()
        self.lock = threading.RLock()
        self._store = store

    @contextmanager
    def running(self, connection: sqlite3.Connection, statement: str) -> Iterator[None]:
        with self.lock:
            self.refuse_if_over()
            if self.fault or ends_transaction(statement) or not connection.in_transaction:
                self.refuse()
            self.left_trace |= leaves_trace(statement)
            try:
                yield
                if self.observer:
                    self.observer(statement)
            except sqlite3.Error as error:
                if is_outage(error):
                    self.fault = unavailable(self._store, error)
                elif connection.in_transaction or self.over.is_set():
                    raise
                self.refuse()  # as after INSERT OR ROLLBACK, which passes every savepoint

    def refuse_if_over(self) -> None:
        if self.over.is_set():
            raise sqlite3.ProgrammingError("this message's transaction is over")

    def refuse(self) -> NoReturn:
        self.fault = self.fault or TransactionEnded()
        raise self.fault


class GuardedCursor(sqlite3.Cursor):
    connection: "GuardedConnection"

    def execute(self, sql: str, parameters: Any = (), /) -> Self:
        with self.connection.running(sql):
            return super().execute(sql, parameters)

    def executemany(self, sql: str, rows: Any, /) -> Self:
        with self.connection.running(sql):
            return super().executemany(sql, rows)

    def executescript(self, script: str, /) -> NoReturn:
        self.connection.executescript(script)


class GuardedConnection(sqlite3.Connection):
    guard: Guard | None = None

    def running(self, statement: str) -> AbstractContextManager[None]:
        return self.guard.running(self, statement) if self.guard else nullcontext()

    def cursor(self, factory: Any = GuardedCursor) -> Any:
        return super().cursor(factory)

    def execute(self, sql: str, parameters: Any = (), /) -> sqlite3.Cursor:
        return super().cursor(GuardedCursor).execute(sql, parameters)

    def executemany(self, sql: str, rows: Any, /) -> sqlite3.Cursor:
        return super().cursor(GuardedCursor).executemany(sql, rows)

    def _refuse(self, *_: object) -> NoReturn:
        if self.guard:
            self.guard.refuse()
        raise TransactionEnded

    # Each of these commits or rolls back.
    commit = rollback = executescript = __enter__ = _refuse

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("isolation_level", "autocommit"):  # as does setting these
            self._refuse()
        super().__setattr__(name, value)

    def close(self) -> None:
        if self.guard and not self.guard.over.is_set():
            self.guard.refuse()
        super().close()

    def __del__(self) -> None:
        with suppress(sqlite3.ProgrammingError):  # from one that failed to open
            super().close()
