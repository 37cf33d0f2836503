"""Every statement of the ORM passes here, so that no handler writes outside its transaction."""

import inspect
import logging
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
from importlib import import_module
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar, cast

from django.db import Error, connections

from semel.api import threads
from semel.api.guards import is_in_step
from semel.api.orm.django_writes import Execute, changes_data, text_of, watch_connections
from semel.api.unit_of_work import UnitOfWork
from semel.django.statements import run_as_read, with_locks_until_commit
from semel.errors import NonRetryable, Unavailable, UsageError

if TYPE_CHECKING:
    from semel.django.transactions import DjangoTransaction

F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("semel")


@dataclass(slots=True)
class Run:
    """One attempt of a handler of the project's app."""

    work: UnitOfWork
    alias: str
    """The store's database."""
    transaction: "DjangoTransaction | None" = None
    """An async handler has none."""


running: ContextVar[Run | None] = ContextVar("semel.django.running", default=None)
_allowed: ContextVar[frozenset[str]] = ContextVar("semel.django.allowed", default=frozenset())


class allow_repeated_writes:
    """Let a handler write to these databases outside its transaction. A retry repeats such a write.

    Use it as a decorator or in a `with` statement.
    """

    def __init__(self, *aliases: str) -> None:
        for alias in aliases or [None]:
            if not (isinstance(alias, str) and alias in connections):
                raise UsageError(
                    f"allow_repeated_writes: DATABASES has no alias {alias!r}. "
                    f"Choose from {', '.join(map(repr, connections))}."
                )
        self._aliases = aliases

    def __enter__(self) -> None:
        self._before = _allowed.set(_allowed.get().union(self._aliases))

    def __exit__(self, *exception: object) -> None:
        _allowed.reset(self._before)

    def __call__(self, function: F) -> F:
        def plain(*args: Any, **keywords: Any) -> Any:
            with allow_repeated_writes(*self._aliases):
                return function(*args, **keywords)

        async def awaited(*args: Any, **keywords: Any) -> Any:
            with allow_repeated_writes(*self._aliases):
                return await function(*args, **keywords)

        return cast(F, wraps(function)(awaited if inspect.iscoroutinefunction(function) else plain))


def watch_orm() -> None:
    watch_connections(_watch)


def _watch(execute: Execute, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    if not threads.around.get() and not running.get():  # a view, say, and not a worker's hook
        return execute(sql, params, many, context)
    connection, call = context["connection"], partial(execute, sql, params, many, context)
    run, text = running.get(), text_of(sql, connection)
    if run and run.transaction and run.transaction.django is connection:
        if locking := with_locks_until_commit(text):
            text, call = locking, partial(execute, locking, params, many, context)
        return run.transaction.watch(text, call)
    try:
        if not run or connection.alias in _allowed.get():
            return call()
        refuse = partial(_refuse, run, connection.alias)
        return refuse() if changes_data(text) else run_as_read(connection, text, call, refuse)
    except Error as error:
        # No request ends here, so nothing else would ever replace this thread's connection.
        may_be_lost = connection.errors_occurred and not connection.in_atomic_block
        if may_be_lost and not connection.is_usable():
            connection.close()
            if run:
                raise _lost(connection.alias, error) from error
        raise


def _lost(alias: str, error: Exception) -> Unavailable:
    words = str(error).partition("\n")[0]
    return Unavailable(f"database {alias!r} is unavailable ({words}). Check that it is running.")


def _refuse(run: Run, alias: str) -> NoReturn:
    if alias != run.alias:
        place, remedy = f"to database {alias!r}", f"Write to {run.alias!r}"
    elif run.transaction:
        place, remedy = "from another thread", "Write in the handler's own thread"
    else:
        place, remedy = "from an async handler", "Make the handler a plain `def`"
    text = (
        f"an ORM write {place} was refused: it is outside the message's transaction, so a retry "
        f"could repeat it. {remedy}, or accept repeats with allow_repeated_writes({alias!r})."
    )
    if run.work.ended:  # too late to fail the attempt
        log.error("handler %r, message %r: %s", run.work.ref.handler, run.work.ref.message_id, text)
    raise run.work.mark_failed(NonRetryable("failed", text))


def warn_of_celery_calls() -> None:
    """A former task often calls another, which no transaction of ours can take back."""
    if "celery" in sys.modules:
        import_module("celery.signals").before_task_publish.connect(_notice_call, weak=False)


def _notice_call(sender: str, **details: Any) -> None:
    if (run := running.get()) and not is_in_step():
        _warn_of_call(run.work.ref.handler, sender)


@cache
def _warn_of_call(handler: str, task: str) -> None:
    log.warning(
        "handler %r sends Celery task %r before its transaction commits, so the task may not see "
        "its writes, and a retry or a crash CAN SEND IT AGAIN. Use app.publish_sync and a handler, "
        "or send it in a ctx.step.",
        handler,
        task,
    )


@cache
def follow_threads() -> None:
    """Have the threads and pools that a handler uses know which run they work for.

    Python passes no context on to them, and has no hook for it, so their methods are wrapped.
    """
    start = threading.Thread.start
    submit: Any = ThreadPoolExecutor.submit

    @wraps(start)
    def start_within_run(self: threading.Thread) -> None:
        if running.get():
            vars(self)["run"] = _within_run(self.run)
        start(self)

    @wraps(submit)
    def submit_within_run(self: ThreadPoolExecutor, call: Any, /, *args: Any, **named: Any) -> Any:
        if not running.get():
            return submit(self, call, *args, **named)
        call, before = _within_run(call), running.set(None)  # a new thread will serve others too
        try:
            return submit(self, call, *args, **named)
        finally:
            running.reset(before)

    threading.Thread.start = start_within_run  # type: ignore[method-assign]
    ThreadPoolExecutor.submit = submit_within_run  # type: ignore[method-assign, assignment]


def _within_run(function: Callable[..., Any]) -> Callable[..., Any]:
    run, allowed = running.get(), _allowed.get()

    def call(*args: Any, **keywords: Any) -> Any:
        before = running.set(run), _allowed.set(allowed)
        try:
            return function(*args, **keywords)
        finally:
            running.reset(before[0])
            _allowed.reset(before[1])

    return call
