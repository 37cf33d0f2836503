"""Seeing what Django's ORM writes, and warning where a handler's transaction does not cover it."""

import logging
import re
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any, TypeAlias

from semel.api.events import handling
from semel.api.guards import is_in_step, is_write
from semel.dedupe.statements import ends_transaction, statements_in

log = logging.getLogger("semel")

Execute: TypeAlias = Callable[[Any, Any, bool, dict[str, Any]], Any]
Wrapper: TypeAlias = Callable[[Execute, Any, Any, bool, dict[str, Any]], Any]
"""What Django calls around each statement."""

_in_plain_app = ContextVar("semel.in_plain_app", default=False)

_EXPORT = re.compile(r"\s*copy\b.*\bto\s+stdout\b", re.IGNORECASE | re.DOTALL)
_UNWRAPPED = {
    # The methods of a cursor that Django keeps from wrappers, and the statement that each sends.
    "callproc": 'select "{}"()',
    "copy": "{}",
    "copy_expert": "{}",
    "copy_from": "copy {} from stdin",
    "executescript": "{}",
}


@cache
def watch_connections(wrapper: Wrapper) -> None:
    """Have Django call this for the statements of every connection that opens from now on."""
    from django.db.backends.signals import connection_created

    def add(connection: Any, **details: Any) -> None:
        # In front: a block of `connection.execute_wrapper` that is open now will remove the last.
        if wrapper not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, wrapper)
        for kind in type(connection.make_debug_cursor(None)).__mro__[:-1]:
            _watch_methods(kind, wrapper)

    connection_created.connect(add, weak=False)


@cache
def _watch_methods(kind: type, wrapper: Wrapper) -> None:
    """Of one of Django's classes of cursor. The first leaves those it lacks to the driver."""
    for name in _UNWRAPPED:
        if kind.__base__ is object or name in vars(kind):
            setattr(kind, name, _WatchedMethod(name, vars(kind).get(name), wrapper))


class _WatchedMethod:
    """Not a function, since a cursor must still lack the methods that its driver lacks."""

    def __init__(self, name: str, djangos: Any, wrapper: Wrapper) -> None:
        self._name, self._djangos, self._wrapper = name, djangos, wrapper

    def __get__(self, cursor: Any, kind: type | None = None) -> Any:
        if cursor is None:
            return self
        name, djangos = self._name, self._djangos
        method = djangos.__get__(cursor, kind) if djangos else getattr(cursor.cursor, name)

        def call(*args: Any, **keywords: Any) -> Any:
            first = next(iter((*args, *keywords.values())), "")
            is_sql = isinstance(first, str | bytes) or hasattr(first, "as_string")
            sql = _UNWRAPPED[name].format(text_of(first, cursor.db) if is_sql else "copy")
            context = {"connection": cursor.db, "cursor": cursor}
            return self._wrapper(lambda *_: method(*args, **keywords), sql, None, False, context)

        return call


def text_of(sql: Any, connection: Any) -> str:
    """A cursor also takes bytes, and psycopg's composed statements."""
    if isinstance(sql, str):
        return sql
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    return str(sql.as_string(connection.connection))


@lru_cache(maxsize=1024)
def changes_data(sql: str) -> bool:
    """As far as its text shows. On SQLite `atomic` sends a BEGIN, which changes none."""
    return any(
        is_write(one) and not (ends_transaction(one) or _EXPORT.match(one))
        for one in statements_in(sql)
    )


def warn_of_orm_writes(is_plain_app: bool) -> None:
    """For a worker, in the context that its handlers inherit."""
    _in_plain_app.set(is_plain_app)
    if is_plain_app and "django.db" in sys.modules:
        watch_connections(_notice)


def _notice(execute: Execute, sql: Any, params: Any, many: bool, context: dict[str, Any]) -> Any:
    is_watched = (ref := handling.get()) and _in_plain_app.get() and not is_in_step()
    if ref and is_watched and changes_data(text_of(sql, context["connection"])):
        _warn(ref.handler, context["connection"].alias)
    return execute(sql, params, many, context)


@cache
def _warn(handler: str, alias: str) -> None:
    log.warning(
        "handler %r writes to database %r through Django's ORM, outside its message's "
        "transaction, so a retry or a crash CAN REPEAT THE WRITE. Add 'semel.django' to "
        "INSTALLED_APPS, and register the handler with `from semel.django import app`.",
        handler,
        alias,
    )
