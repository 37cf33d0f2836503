"""A message's transaction on a Django connection: `atomic()`, with the fence as its last statement.

The connection is lent to whichever thread runs the handler, one of its steps or a call of `ctx.db`.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

from django.db import Error, close_old_connections, connections, transaction
from msgspec.structs import replace

from semel.api import threads
from semel.api.events import handling
from semel.api.guards import is_in_step
from semel.api.orm.django_writes import Execute, changes_data, text_of
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.guests import Guest
from semel.dedupe.model import Commit, Reply, Row, TransactionEnded, Write
from semel.dedupe.statements import ends_transaction, quoted, verb
from semel.django.statements import outlasts_transaction, run_as_read
from semel.errors import SemelError, Unavailable, UsageError

T = TypeVar("T")

log = logging.getLogger("semel")

_TO_ROLL_BACK = 5.0
_LEFT_OPEN = "the handler left an atomic() block open. Use `with`."


class DjangoTransaction:
    """It begins with its first use. A fault that ends it sticks, even if the handler hides it."""

    observer: Callable[[str], None] | None = None

    def __init__(
        self, work: UnitOfWork, connection: Any, guest: Guest, give_back: Callable[[Any], None]
    ) -> None:
        """`give_back` is called once, on the event loop: with the connection, if it is sound."""
        self.django = connection
        self._work = work
        self._guest = guest
        self._give_back: Callable[[Any], None] | None = give_back
        self._block: Any = None
        """Django's `atomic`, while it is open."""
        self._driver: Any = None
        self._fault: SemelError | None = None
        self._lock = threading.Lock()
        self._users = 0
        """How many threads have the connection."""
        self._is_committing = self._is_over = self._is_given_up = False
        self._has_left_trace = False
        """If so, the connection is closed afterwards, as Django closes a request's."""

    # In a thread

    def run(self, function: Callable[[], T]) -> T:
        """Call a function that has this transaction as Django's current one."""
        return self._lend(partial(self._begun, function))

    def _lend(self, function: Callable[[], T]) -> T:
        alias = self.django.alias
        with self._lock:
            if not self._give_back or self._is_given_up:
                raise self._work.guards.used_after_end()
            self._users += 1
        own, connections[alias] = connections[alias], self.django
        try:
            return function()
        finally:
            connections[alias] = own
            self._stop_using()

    def _stop_using(self) -> None:
        with self._lock:
            self._users -= 1
            is_last = self._is_given_up and not self._users
        if is_last:
            close(self.django)

    def _begun(self, function: Callable[[], T]) -> T:
        if not (self._block or self._fault or self._is_over):
            try:
                self._begin()
            except Error as error:
                fault = self._guest.judge(self.django.connection, error.__cause__ or error)
                self._fail(fault or UsageError(f"the transaction could not begin: {error}"))
        self._check()
        return function()

    def _begin(self) -> None:
        connection = self.django
        if connection.close_at is not None and connection.close_at < time.monotonic():
            connection.close()
        if connection.connection:
            try:
                return self._enter()
            except Error:  # it has broken while idle, and nothing has run on it
                close(connection)
        connection.in_atomic_block = False  # as `connect` sets it, which Django would not reach
        connection.ensure_connection()
        with connection.wrap_database_errors:
            self._guest.prepare(connection.connection)
        return self._enter()

    def _enter(self) -> None:
        self._driver, block = self.django.connection, transaction.atomic(self.django.alias)
        self.django.queries_log.clear()
        block.__enter__()
        with self.django.wrap_database_errors:
            self._guest.enter(self._driver)
        self._block = block

    def watch(self, sql: str, execute: Callable[[], T]) -> T:
        """Run a statement of the ORM, after the writes that were staged before it."""
        if not (self._block or self._is_over):  # SQLite's BEGIN
            return execute()
        if changes_data(sql):
            return self._write(sql, execute)
        self._prepare_for(sql)
        if is_in_step():
            write = partial(self._write, sql, execute)
            execute = partial(run_as_read, self.django, sql, execute, write)
        result = self._judged(execute)
        if verb(sql) in ("savepoint", "release", "rollback"):
            self._work.guards.follow_savepoints(sql, has_run=True)
        return result

    def _write(self, sql: str, execute: Callable[[], T]) -> T:
        self._work.add_effect("the ORM")
        self._prepare_for(sql)
        result = self._judged(execute)
        self._work.worker.events.emit("wrote", self._work.ref)
        return result

    def _prepare_for(self, sql: str) -> None:
        work = self._work
        self._check(sql)
        self._has_left_trace |= outlasts_transaction(sql)
        is_undoing = verb(sql) == "rollback" or self.django.needs_rollback
        if work.sent < len(work.writes) and not is_undoing:
            writes, work.sent = work.writes[work.sent :], len(work.writes)
            try:
                self._apply(writes)
            except Exception as error:
                raise work.mark_failed(error) from error.__cause__

    def _check(self, sql: str = "") -> None:
        if self._fault:
            raise self._fault
        if self._is_over:
            raise self._work.guards.used_after_end()
        self._check_intact(sql)

    def _check_intact(self, sql: str = "") -> None:
        if self.django.closed_in_transaction:
            self._fail(
                UsageError(
                    "the handler closed Django's connection, which undid its writes. Remove "
                    "connection.close() or close_old_connections(): semel replaces broken ones."
                )
            )
        if ends_transaction(sql) or not self._guest.is_inside(self._driver):
            self._fail(TransactionEnded())

    def _judged(self, execute: Callable[[], T]) -> T:
        """A handler may catch a deadlock, as any Django code may, but not a lost connection."""
        try:
            return execute()
        except Error as error:
            if getattr(self._driver, "closed", False) or not self._guest.is_inside(self._driver):
                self.notice(error)
            raise

    def notice(self, error: Exception) -> None:
        """Learn whether the error that ends an attempt is an outage, which costs no attempt."""
        cause = error.__cause__ if isinstance(error, Error) else error
        is_drivers = isinstance(cause, self.django.Database.Error)
        is_explained = self._fault or self._is_given_up or self.django.closed_in_transaction
        if cause and is_drivers and not is_explained:
            self._fault = self._guest.judge(self._driver, cause)
            if self._fault:
                self._fault.__cause__ = error

    def _fail(self, fault: SemelError) -> NoReturn:
        self._fault = fault
        raise self._work.mark_failed(fault)

    def _execute(self, statement: str, args: Sequence[Any]) -> tuple[int, list[Any]]:
        def execute() -> tuple[int, list[Any]]:
            with self.django.wrap_database_errors:
                cursor = self._guest.execute(self._driver, statement, args)
                names = [column[0] for column in cursor.description or ()]
                rows = [Row.named(row, names) for row in cursor.fetchall()] if names else []
            return max(cursor.rowcount, 0), rows

        self._check(statement)
        self._has_left_trace |= outlasts_transaction(statement)
        self.django.validate_no_broken_transaction()
        return self._judged(execute)

    def _apply(self, writes: Sequence[Write]) -> None:
        for write in writes:
            self._execute(*write)

    def _all_or_none(self, writes: Sequence[Write]) -> None:
        self._execute("savepoint semel_many", ())
        try:
            self._apply(writes)
        except Exception:
            self._execute("rollback to semel_many", ())
            raise
        self._execute("release semel_many", ())

    def _commit(self, commit: Commit) -> list[Callable[[], Any]]:
        """Returns the callbacks of `on_commit`."""
        self.check_may_commit()
        self._apply(commit.writes)
        self._is_committing = True
        with self.django.wrap_database_errors:
            self._guest.finish(self._driver, replace(commit, writes=()))
        # Django would call them at once, and let their errors out as if the commit had failed.
        callbacks, self.django.run_on_commit = self.django.run_on_commit, []
        self._leave()
        return [callback for _, callback, _ in callbacks]

    def check_may_commit(self) -> None:
        if self.django.atomic_blocks[-1] is not self._block:
            raise UsageError(_LEFT_OPEN)
        if self.django.needs_rollback:
            raise UsageError(
                "the handler returned, but its transaction is marked for rollback, by an error "
                "that it caught or by set_rollback. Let the error propagate, or put a "
                "nested transaction.atomic() around what may fail."
            ) from self.django.rollback_exc

    def _leave(self) -> None:
        block, self._block, self._is_over = self._block, None, True
        block.__exit__(None, None, None)

    def _roll_back(self) -> None:
        if not self._is_committing:  # a COMMIT that fails has ended the transaction too
            self._check_intact()
        if self.django.atomic_blocks[-1] is not self._block:
            raise UsageError(_LEFT_OPEN)
        self.django._rollback()  # first, since `atomic` would hide a lost connection
        self.django.set_rollback(True)
        self._leave()

    def _after_commit(self, callbacks: list[Callable[[], Any]]) -> None:
        def notice(execute: Execute, sql: Any, *more: Any) -> Any:
            self._has_left_trace |= outlasts_transaction(text_of(sql, self.django))
            return execute(sql, *more)

        ref = self._work.ref
        handling.set(None)  # so that they may publish
        for callback in callbacks:
            try:
                with self.django.execute_wrapper(notice):
                    callback()
            except Exception:
                text = "handler %r, message %r: an on_commit callback failed; the message is done"
                log.exception(text, ref.handler, ref.message_id)
        close_obsolete()

    # On the event loop

    async def _call(self, function: Callable[..., T], *args: Any) -> T:
        result: T = await threads.call_bare(self.run, partial(function, *args))
        return result

    async def apply(self, writes: Sequence[Write]) -> None:
        await self._call(self._apply, writes)

    async def execute(self, statement: str, args: Sequence[Any]) -> int:
        return (await self._call(self._execute, statement, args))[0]

    async def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        await self._call(self._all_or_none, [(statement, tuple(row)) for row in rows])

    async def copy(
        self, table: str, columns: Sequence[str] | None, rows: Sequence[Sequence[Any]]
    ) -> None:
        names = f"({', '.join(map(quoted, columns))})" if columns else ""
        marks = ", ".join(f"${number + 1}" for number in range(len(rows[0])))
        await self.executemany(f"insert into {quoted(table)} {names} values ({marks})", rows)

    async def fetch(self, statement: str, args: Sequence[Any]) -> list[Any]:
        return (await self._call(self._execute, statement, args))[1]

    async def fetchval(self, statement: str, args: Sequence[Any]) -> Any:
        rows = await self.fetch(statement, args)
        return rows[0][0] if rows else None

    async def query(self, statement: str, args: Sequence[Any]) -> Reply:
        raise NotImplementedError("a handler that takes a session is refused at registration")

    def connection(self) -> Any:
        """Django's, so that its statements are watched as the ORM's are."""
        return self.django

    async def commit(self, commit: Commit) -> None:
        try:
            callbacks = await self._call(self._commit, commit)
        except Error as error:
            self.notice(error)
            raise
        self._guest.end_turn()
        try:
            if callbacks:
                await threads.call_bare(self._lend, partial(self._after_commit, callbacks))
            if self._has_left_trace:
                await self._give_up()
        except (asyncio.CancelledError, Exception):
            text = "handler %r, message %r: on_commit was cut short; the message is done"
            log.exception(text, self._work.ref.handler, self._work.ref.message_id)
            await self._give_up()
        self._release()

    async def rollback(self) -> None:
        try:
            if self._give_back and (not await self._has_rolled_back() or self._has_left_trace):
                await self._give_up()
        finally:
            self._release()
        if self._fault:
            raise self._fault

    async def _has_rolled_back(self) -> bool:
        """If not, the connection is of no further use."""
        with self._lock:
            if self._users and not (self._block or self._is_over or self._fault):
                self._fault = Unavailable("the database did not begin the transaction in time.")
            self._is_over = True
            if self._users or self._fault:
                return False
        try:
            async with asyncio.timeout(_TO_ROLL_BACK):
                if self._block:
                    await threads.call_bare(self._lend, self._roll_back)
        except Exception as error:
            self.notice(error)
            return False
        return True

    async def _give_up(self) -> None:
        """A thread cannot be stopped, so its transaction is ended under it."""
        with self._lock:
            self._is_given_up = True
            is_in_use = self._users > 0
            self._users += 1  # sqlite3 crashes if that thread closes the connection during the cut
        if is_in_use and self._driver:
            await self._guest.cut(self._driver)
        await threads.call_bare(self._stop_using)

    def _release(self) -> None:
        with self._lock:
            give_back, self._give_back = self._give_back, None
            is_sound = not (self._is_given_up or self._users or self.django.in_atomic_block)
        if give_back:
            self._guest.end_turn()
            give_back(self.django if is_sound else None)


def close(connection: Any) -> None:
    """In a thread. The database rolls back whatever is open."""
    with suppress(Error):
        connection.close()
    connection.connection = None


def close_obsolete() -> None:
    """Do with this thread's connections what Django does at the end of a request."""
    with suppress(Error):
        close_old_connections()
