"""Handlers' transactions as savepoints within a test's own transaction.

Handlers run as in production, with every guard. Only their connection differs, and their records,
which are in the harness's scratch store.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any, TypeVar

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from semel.api import threads
from semel.api.handler import Handler
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.contract import Store
from semel.dedupe.model import Commit
from semel.django.project import DjangoDefinition
from semel.django.provider import DjangoProvider
from semel.django.transactions import DjangoTransaction

T = TypeVar("T")


class _Nested:
    """Makes a backend's connection share the driver's connection of the test.

    To its user it is in autocommit, so `on_commit` and `durable` behave as they do in production.
    The methods with an underscore are those that Django has each backend implement.
    """

    connection: Any
    execute_wrappers: list[Any]
    wrap_database_errors: Any
    outer: Any
    """The test's connection."""
    _is_open = False

    def connect(self) -> None:
        self.outer.cursor().close()  # which connects, or says that the test may not
        self.connection, self.autocommit = self.outer.connection, True
        self.execute_wrappers[:0] = [  # semel's guards are among them
            one for one in self.outer.execute_wrappers if one not in self.execute_wrappers
        ]

    def _set_autocommit(self, autocommit: bool) -> None:
        if not autocommit:
            self._start_transaction_under_autocommit()

    def _start_transaction_under_autocommit(self) -> None:
        self._send("begin", "savepoint semel_test")
        self._is_open = True

    def _commit(self) -> None:
        if self._is_open:
            self._send("commit", "release savepoint semel_test")
            self._is_open = False

    def _rollback(self) -> None:
        if self._is_open:
            self._is_open = False
            undo = "rollback to savepoint semel_test", "release savepoint semel_test"
            self._send("rollback", *undo)

    _close = _rollback
    close = BaseDatabaseWrapper.close  # SQLite's own does nothing for a database in memory

    def _send(self, outermost: str, *nested: str) -> None:
        """A `TransactionTestCase` has no transaction to nest in."""
        with self.wrap_database_errors:
            for statement in nested if self.outer.in_atomic_block else [outermost]:
                self.outer.connection.cursor().execute(statement)


@cache
def _nested_kind(backend: type) -> type:
    return type(backend.__name__, (_Nested, backend), {})


def nested_in(outer: Any) -> Any:
    """A connection that sees what the test has written, and that any thread may use."""
    settings = outer.settings_dict | {"AUTOCOMMIT": True}
    connection = _nested_kind(outer.__class__)(settings, outer.alias)
    connection.outer = outer
    connection.force_debug_cursor = outer.force_debug_cursor
    connection.inc_thread_sharing()
    return connection


class SharedConnections:
    """The test's connections, for the threads that run the app's code."""

    def __init__(self, outers: Mapping[str, Any]) -> None:
        self.outers = outers
        self.is_free = asyncio.Event()
        """Set while the test waits for handlers, and so makes no queries itself."""
        self.turn = asyncio.Lock()
        """Savepoints on one connection must not interleave."""
        self._loop = asyncio.get_running_loop()

    def adopt(self) -> None:
        """Have this thread's queries go to them."""
        for alias, outer in self.outers.items():
            connections[alias] = nested_in(outer)

    def call(self, function: Callable[[], T]) -> T:
        """As `adopt`, for one call on a thread that also serves others."""
        before = {alias: connections[alias] for alias in self.outers}
        self.adopt()
        try:
            return function()
        finally:
            for alias, connection in before.items():
                connections[alias] = connection

    def call_in_turn(self, function: Callable[[], T]) -> T:
        """For a hook, which has no handler's turn."""
        asyncio.run_coroutine_threadsafe(self.turn.acquire(), self._loop).result()
        try:
            return self.call(function)
        finally:
            self._loop.call_soon_threadsafe(self.turn.release)


class NestedProvider(DjangoProvider):
    def __init__(self, app: DjangoDefinition, store: Store, shared: SharedConnections) -> None:
        super().__init__(app, store)
        self._shared = shared

    async def run(
        self, handler: Handler, work: UnitOfWork, call: Callable[[], Awaitable[Any]]
    ) -> None:
        def call_on_shared() -> Awaitable[Any]:
            threads.around.set(self._shared.call)
            return call()

        if not handler.signature.is_async:
            return await super().run(handler, work, call)
        with work.deadline.paused():  # its ctx.db and ctx.stage must reach the test's tables too
            work.transaction = await self.begin(work)
        return await super().run(handler, work, call_on_shared)

    async def begin(self, work: UnitOfWork) -> DjangoTransaction:
        def give_back(_: object) -> None:
            outer.queries_log.extend(connection.queries_log)  # for assertNumQueries
            shared.turn.release()

        shared = self._shared
        await shared.is_free.wait()
        await shared.turn.acquire()
        connection = nested_in(outer := shared.outers[self._app.alias])
        guest: Any = _Guest(self._app, self._store, connection)
        transaction = _Transaction(work, connection, guest, give_back)
        transaction.shared = shared
        return transaction


class _Transaction(DjangoTransaction):
    shared: SharedConnections

    def _lend(self, function: Callable[[], T]) -> T:
        return self.shared.call(partial(super()._lend, function))


class _Guest:
    """As the database's own guest, but the fence and the outbox are in the scratch store."""

    def __init__(self, app: DjangoDefinition, store: Store, connection: Any) -> None:
        own = app.unconnected_guest()
        self.is_inside, self.execute, self.judge = own.is_inside, own.execute, own.judge
        self._store = store
        self._connection = connection
        self._loop = threads.Bridge("the harness")

    def prepare(self, driver: Any) -> None:
        pass

    def enter(self, driver: Any) -> None:
        pass

    def end_turn(self) -> None:
        pass

    def finish(self, driver: Any, commit: Commit) -> None:
        # A commit would check the deferred constraints, and releasing a savepoint does not.
        self.execute(driver, "savepoint semel_check", ())
        try:
            nested_in(self._connection.outer).check_constraints()
        finally:
            self.execute(driver, "rollback to savepoint semel_check", ())
        [error] = self._loop.wait(self._store.effects.commit([commit]))
        if error:
            raise error

    async def cut(self, driver: Any) -> None:
        def cut() -> None:
            if hasattr(driver, "cancel"):
                driver.cancel()
            with suppress(Error):
                self._connection._rollback()

        await asyncio.to_thread(cut)
