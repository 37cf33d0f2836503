"""Seeing what Django's ORM writes, and warning where a handler's transaction does not cover it."""

import logging
import sys
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeAlias

from semel.api.events import handling
from semel.api.guards import is_in_step, is_write
from semel.dedupe.statements import ends_transaction

log = logging.getLogger("semel")

Execute: TypeAlias = Callable[[Any, Any, bool, dict[str, Any]], Any]
Wrapper: TypeAlias = Callable[[Execute, Any, Any, bool, dict[str, Any]], Any]
"""What Django calls around each statement."""

_in_plain_app = ContextVar("semel.in_plain_app", default=False)


@cache
def watch_connections(wrapper: Wrapper) -> None:
    """Have Django call this for the statements of every connection that opens from now on."""
    from django.db.backends.signals import connection_created

    def add(connection: Any, **details: Any) -> None:
        # In front: a block of `connection.execute_wrapper` that is open now will remove the last.
        if wrapper not in connection.execute_wrappers:
            connection.execute_wrappers.insert(0, wrapper)

    connection_created.connect(add, weak=False)


def text_of(sql: Any, connection: Any) -> str:
    """A cursor also takes bytes, and psycopg's composed statements."""
    if isinstance(sql, str):
        return sql
    if isinstance(sql, bytes):
        return sql.decode(errors="replace")
    return str(sql.as_string(connection.connection))


def changes_data(sql: str) -> bool:
    return is_write(sql) and not ends_transaction(sql)  # on SQLite, `atomic` sends a BEGIN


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
