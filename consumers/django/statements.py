"""What a handler's SQL does to PostgreSQL, beyond the writes that its text shows."""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any, TypeVar

from django.db import Error

from semel.dedupe.statements import leaves_trace, statements_in, verb

T = TypeVar("T")

_READ_ONLY = "25006"
_MAY_WRITE = re.compile(
    # Anything like a call, but for the words that the ORM's plain queries put before a bracket.
    r"""\b(?:into|analy[sz]e)\b|"\s*\(|\b(?!(?:and|or|not|in|where|on|from|count)\b)\w+\s*\(""",
    re.IGNORECASE,
)
_LOCKS_ROWS = re.compile(r"\bfor\s+(?:no\s+)?(?:key\s+)?(?:update|share)\b", re.IGNORECASE)
_LOCAL = re.compile(r"\s*(?:lock|set\s+(?:local|constraints|transaction))\b", re.IGNORECASE)
_SESSION_LOCK = re.compile(r"\bpg_(try_)?advisory_(un)?lock(_shared)?(?=\s*\()", re.IGNORECASE)


def run_as_read(
    connection: Any, sql: str, execute: Callable[[], T], if_write: Callable[[], T]
) -> T:
    """Run what looks like a read. If the server says that it is none, undo it and call `if_write`.

    Only the server knows what the function in `select transfer(1, 2)` does.
    """
    if connection.vendor != "postgresql" or not _may_hide_write(sql):
        return execute()

    def send(statement: str) -> None:
        with connection.wrap_database_errors:
            driver.cursor().execute(statement)

    driver = connection.connection
    begin, end, undo = "begin read only", "commit", "rollback"
    if driver.info.transaction_status or not driver.autocommit:
        connection.validate_no_broken_transaction()
        begin, end = "savepoint semel_read; set transaction read only", "release semel_read"
        undo = f"rollback to semel_read; {end}"
    send(begin)
    try:
        result = execute()
        send(end)
        return result
    except BaseException as error:
        with suppress(Error):
            send(undo)
        cause = error.__cause__
        if _READ_ONLY not in (getattr(cause, "sqlstate", None), getattr(cause, "pgcode", None)):
            raise
    return if_write()


@lru_cache(maxsize=1024)
def _may_hide_write(sql: str) -> bool:
    """A read-only transaction would also refuse to lock rows, which is no write."""
    return not _LOCKS_ROWS.search(sql) and any(
        verb(one) in ("select", "with", "values", "explain") and _MAY_WRITE.search(one)
        for one in statements_in(sql)
    )


@lru_cache(maxsize=1024)
def outlasts_transaction(sql: str) -> bool:
    """Whether it may leave a setting, a temporary table or a lock to the connection's next user."""
    return "advisory_lock" in sql.lower() or any(
        verb(one) and leaves_trace(one) and not _LOCAL.match(one) for one in statements_in(sql)
    )


@lru_cache(maxsize=1024)
def with_locks_until_commit(sql: str) -> str | None:
    """If it takes or frees an advisory lock, a statement that holds it until the transaction ends.

    Code that locks around its `atomic()` expects to have committed by the time it unlocks. An
    unlock becomes a second try for the same lock, which answers true as the unlock would.
    """

    def for_transaction(call: re.Match[str]) -> str:
        return f"pg_{'try_' if call[1] or call[2] else ''}advisory_xact_lock{call[3] or ''}"

    changed, count = _SESSION_LOCK.subn(for_transaction, sql)
    return changed if count else None
