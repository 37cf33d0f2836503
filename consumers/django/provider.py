"""A worker's Django connections, each lent to one `def` handler at a time."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from django.db import Error, connections

from semel.api import threads
from semel.api.definition import Definition
from semel.api.handler import Handler
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.contract import Store
from semel.django.guards import Run, follow_threads, running, warn_of_celery_calls, watch_orm
from semel.django.transactions import DjangoTransaction, close, close_obsolete
from semel.drivers.urls import redacted
from semel.errors import Unavailable, UsageError

if TYPE_CHECKING:
    from semel.django.project import DjangoDefinition

T = TypeVar("T")

_CONNECT_TIMEOUT = 10
_JITTER = 0.05
"""Seconds by which a rate-limited run may be late without delaying the next."""


class DjangoProvider:
    """Django ties a connection to a thread. These belong to none, so their number has a bound."""

    def __init__(self, app: "DjangoDefinition", store: Store) -> None:
        self._app = app
        self._store = store
        self._room = asyncio.Semaphore(1 if store.effects.dialect == "sqlite" else app.pool_size)
        self._idle: list[Any] = []
        self._is_closed = False
        self._in_line: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._next_start: defaultdict[str, float] = defaultdict(float)
        """Both by the name of a rate-limited handler."""
        watch_orm()  # even if INSTALLED_APPS lacks this app
        follow_threads()
        warn_of_celery_calls()

    @classmethod
    @asynccontextmanager
    async def open(cls, app: Definition, store: Store) -> AsyncIterator[Self]:
        provider = cls(app, store)  # type: ignore[arg-type]
        await provider._check_database()
        before = threads.around.set(partial(_in_thread, None))  # for on_dead hooks
        try:
            yield provider
        finally:
            threads.around.reset(before)
            provider._is_closed = True
            for connection in provider._idle:
                await threads.call_bare(close, connection)

    async def run(
        self, handler: Handler, work: UnitOfWork, call: Callable[[], Awaitable[Any]]
    ) -> None:
        run = Run(work, self._app.alias)
        if not handler.signature.is_async:
            with work.deadline.paused():  # waiting for a connection is no fault of the handler's
                work.transaction = run.transaction = await self._begin_at_rate(handler, work)
        before = running.set(run), threads.around.set(partial(_in_thread, run.transaction))
        try:
            await call()
        except Exception as error:
            if run.transaction:
                run.transaction.notice(error)
            raise
        finally:
            running.reset(before[0])
            threads.around.reset(before[1])

    async def _begin_at_rate(self, handler: Handler, work: UnitOfWork) -> DjangoTransaction:
        """Runs whose turns came while no connection was free must not all start at once."""
        if not handler.interval:
            return await self.begin(work)
        async with self._in_line[handler.name]:
            due = self._next_start[handler.name]
            await asyncio.sleep(due - time.monotonic() - _JITTER)
            transaction = await self.begin(work)
            self._next_start[handler.name] = max(due, time.monotonic()) + handler.interval
            return transaction

    async def begin(self, work: UnitOfWork) -> DjangoTransaction:
        guest = self._store.effects.guest()
        await self._room.acquire()
        try:
            await guest.take_turn()
            connection = self._idle.pop() if self._idle else self._new_connection()
        except BaseException:
            guest.end_turn()
            self._room.release()
            raise
        return DjangoTransaction(work, connection, guest, self._take_back)

    def _take_back(self, connection: Any | None) -> None:
        """None stands for one that has been given up."""
        if connection and self._is_closed:
            asyncio.get_running_loop().run_in_executor(None, close, connection)
        elif connection:
            self._idle.append(connection)
        self._room.release()

    def _new_connection(self) -> Any:
        """It connects on first use."""
        connection = connections.create_connection(self._app.alias)
        given = connection.settings_dict
        options = {name: value for name, value in given["OPTIONS"].items() if name != "pool"}
        if connection.vendor == "sqlite":
            options["transaction_mode"] = "IMMEDIATE"
        else:
            options.setdefault("connect_timeout", _CONNECT_TIMEOUT)
        # Django's default age, zero, is meant for the end of a request.
        age = given["CONN_MAX_AGE"] or None
        own = {"OPTIONS": options, "AUTOCOMMIT": True, "CONN_MAX_AGE": age}
        connection.settings_dict = given | own
        connection.inc_thread_sharing()
        return connection

    async def _check_database(self) -> None:
        """In another database, the fence would never find its record."""

        def ask(query: str) -> Any:
            try:
                with connection.cursor() as cursor:
                    cursor.execute(query)
                    return cursor.fetchone()[0]
            except Error as error:
                words = str(error).partition("\n")[0]
                raise Unavailable(
                    f"{name} is unavailable ({words}). Check its settings."
                ) from error
            finally:
                close(connection)

        connection, name = self._new_connection(), f"DATABASES[{self._app.alias!r}]"
        is_alike = connection.vendor == self._store.effects.dialect
        guest = self._store.effects.guest()
        if not (is_alike and await guest.is_same_database(partial(threads.call_bare, ask))):
            raise UsageError(
                f"store {redacted(self._app.url('store'))} is not the database of {name}, so the "
                "two could not commit together. Remove --store or SEMEL['STORE'], or correct it."
            )


def _in_thread(transaction: DjangoTransaction | None, function: Callable[[], T]) -> T:
    try:
        return transaction.run(function) if transaction else function()
    finally:
        close_obsolete()
