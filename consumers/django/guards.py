"""Every statement of the ORM passes here, so that no handler writes outside its transaction."""

import inspect
import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from semel.api.orm.django_writes import Execute, changes_data, text_of, watch_connections
from semel.api.unit_of_work import UnitOfWork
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
        from django.db import connections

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
    if not (run := running.get()):
        return execute(sql, params, many, context)
    connection, call = context["connection"], partial(execute, sql, params, many, context)
    text = text_of(sql, connection)
    if run.transaction and run.transaction.django is connection:
        return run.transaction.watch(text, call)
    if changes_data(text) and connection.alias not in _allowed.get():
        raise _refusal(run, connection.alias)
    try:
        return call()
    except Exception as error:
        # No request ends here, so nothing else would ever replace this thread's connection.
        may_be_lost = connection.errors_occurred and not connection.in_atomic_block
        if may_be_lost and not connection.is_usable():
            connection.close()
            raise _lost(connection.alias, error) from error
        raise


def _lost(alias: str, error: Exception) -> Unavailable:
    words = str(error).partition("\n")[0]
    return Unavailable(f"database {alias!r} is unavailable ({words}). Check that it is running.")


def _refusal(run: Run, alias: str) -> NonRetryable:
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
    return run.work.mark_failed(NonRetryable("failed", text))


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
