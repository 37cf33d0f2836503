"""semel's part in a transaction on the user's own connection, of psycopg or psycopg2."""

import asyncio
import os
import re
import secrets
import socket
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

from semel.dedupe.formats import pending, scripts_in
from semel.dedupe.model import Commit, Fenced, Outgoing, TransactionEnded
from semel.dedupe.postgres import watchdog
from semel.dedupe.postgres.commits import Committer
from semel.dedupe.postgres.database import PROMPTLY, Database, ddl_lock
from semel.dedupe.postgres.driver import Backend
from semel.dedupe.postgres.faults import COMMIT_REFUSED, FENCED, Kind, exceeded, kind_of, sqlstate
from semel.dedupe.postgres.transaction import ABORTED
from semel.dedupe.sql_outbox import ordered, outgoing_in
from semel.dedupe.statements import QUOTED
from semel.drivers.scripts import sql_beside
from semel.errors import SemelError, UsageError

_PARAMETER = re.compile(rf"{QUOTED.pattern}|(?<![\w$])\$(\d+)", QUOTED.flags)
_NO_SUCH_CURSOR = "34000"
_IN_FAILED_TRANSACTION = "25P02"
_IDLE = 0
"""libpq's status of a connection that is in no transaction."""


class PostgresGuest:
    def __init__(self, database: Database, committer: Committer, sql: dict[str, str]) -> None:
        self._db = database
        self._committer = committer
        self._sql = sql
        self._tag = secrets.randbits(62)
        self._is_finishing = False

    async def take_turn(self) -> None:
        pass

    def end_turn(self) -> None:
        pass

    def prepare(self, connection: Any) -> None:
        """Have the kernel give up on a server that has been silent for two leases."""
        lease = self._db.options.lease
        limits = {
            "TCP_KEEPIDLE": max(1, round(lease)),
            "TCP_KEEPINTVL": max(1, round(lease / 3)),
            "TCP_KEEPCNT": 3,
            "TCP_USER_TIMEOUT": round(2000 * max(1, lease)),
        }
        with suppress(OSError), _socket_of(connection) as own:  # a Unix socket has none of these
            for name, value in limits.items():
                if hasattr(socket, name):
                    own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def enter(self, connection: Any) -> None:
        names = {"session_name": self._db.session_name, "tag": self._tag}
        enter = self._sql["enter"].format_map(names)
        if not hasattr(connection, "pgconn") or self.is_inside(connection):
            connection.cursor().execute(enter)
        elif level := connection.isolation_level:
            _send(connection, f"begin isolation level {level.name.replace('_', ' ')}; {enter}")
        else:
            _send(connection, f"begin; {enter}")

    def is_inside(self, connection: Any) -> bool:
        return bool(connection.info.transaction_status != _IDLE)

    def execute(self, connection: Any, statement: str, args: Sequence[Any]) -> Any:
        text, count = _for_psycopg(statement)
        if count != len(args):
            raise UsageError(
                f"the statement takes {count} arguments, and {len(args)} were given. "
                "Write its parameters as $1, $2 and so on."
            )
        for number, one in enumerate(args, 1):
            if isinstance(one, Decimal):  # written in as 10, it would make `$1 / 4` a whole number
                text = text.replace(f"(%({number})s)", f"(%({number})s::numeric)")
        cursor = connection.cursor()
        if args:
            arrays = (list(one) if type(one) is tuple else one for one in args)
            cursor.execute(text, {str(number): one for number, one in enumerate(arrays, 1)})
        else:
            cursor.execute(statement)
        return cursor

    def finish(self, connection: Any, commit: Commit) -> None:
        self._is_finishing = True
        for write in self._committer.publishing([commit]):
            self.execute(connection, *write)
        *ahead, (fence, args) = self._committer.fence([commit])
        if ahead:  # the first is the ordering lock
            isolation = self.execute(connection, *ahead.pop(0)).fetchone()[0]
            if isolation in ("repeatable read", "serializable"):
                raise UsageError(
                    f"the handler's transaction runs at {isolation}, which would hide the next "
                    "message of an ordering key. Use read committed, or remove order_by."
                )
        for write in ahead:
            self.execute(connection, *write)
        if args:
            self.execute(connection, fence, args)
        last = f"{'' if args else fence} {self._sql['leave']}"
        with self._waiting_for_standby(connection):
            if hasattr(connection, "pgconn"):  # psycopg 3 notices a COMMIT in the text
                _send(connection, f"{last}; commit")
            else:
                connection.cursor().execute(last)
                connection.commit()

    @contextmanager
    def _waiting_for_standby(self, connection: Any) -> Iterator[None]:
        """A COMMIT whose wait for the standby is cancelled succeeds, with only a warning."""
        warnings: list[str] = []

        def hear(notice: Any) -> None:
            if (notice.source_file, notice.severity_nonlocalized) == ("syncrep.c", "WARNING"):
                warnings.append(notice.message_primary)

        if hasattr(connection, "pgconn"):
            connection.add_notice_handler(hear)
            try:
                yield
            finally:
                connection.remove_notice_handler(hear)
        else:  # psycopg2 keeps only the text
            connection.notices.clear()
            yield
            warnings += [one for one in connection.notices if "synchronous replication" in one]
        for warning in warnings:
            raise self._db.fault(ConnectionError(warning))

    def judge(self, connection: Any, error: BaseException) -> SemelError | None:
        code, kind = sqlstate(error), kind_of(error)
        is_lost = connection is None or connection.closed
        if code == FENCED:
            return Fenced()
        if code == COMMIT_REFUSED or (code == _NO_SUCH_CURSOR and self._is_finishing):
            return TransactionEnded()
        if code == _IN_FAILED_TRANSACTION and self._is_finishing:
            return UsageError(ABORTED)
        if kind is Kind.LIMIT and not self._is_finishing:
            return UsageError(exceeded(error)) if is_lost else None
        if is_lost or kind in (Kind.OUTAGE, Kind.LIMIT):
            return self._db.fault(ConnectionError(error))
        return None

    async def cut(self, connection: Any) -> None:
        with suppress(Exception), _socket_of(connection) as own:  # it may be closed by now
            own.shutdown(socket.SHUT_RDWR)
        # A server that is running a statement, or waiting for a lock, would not notice.
        end = sql_beside(watchdog.__file__)["end_orphan"]
        with suppress(SemelError, TimeoutError):
            async with (
                asyncio.timeout(PROMPTLY),
                self._db.transaction(setup="set local role none") as other,
            ):
                await other.execute(end, *Backend(tag=self._tag))

    async def is_same_database(self, ask: Callable[[str], Awaitable[Any]]) -> bool:
        [(own,)] = await self._db.fetch(self._sql["whereabouts"])
        return bool(own == await ask(self._sql["whereabouts"]))

    def migrate(self, connection: Any) -> None:
        db, folder = self._db, Path(__file__).parent
        sql = db.scripts(str(folder / "store.py"))
        self.execute(connection, ddl_lock(), ())
        found = self.execute(connection, sql["exists"], [db.options.schema])
        has_schema, has_tables = found.fetchone()
        applied = dict(
            self.execute(connection, sql["applied"], ()).fetchall() if has_tables else ()
        )
        if not has_schema:
            self.execute(connection, f"create schema {db.schema}", ())
        for script in pending(db.name, applied, scripts_in(folder / "migrations")):
            connection.cursor().execute(db.in_schema(script))

    def clear(self, connection: Any) -> None:
        if self.execute(connection, "select to_regnamespace($1)", [self._db.schema]).fetchone()[0]:
            self.execute(connection, self._sql["clear"], (self._db.app, ordered(self._db.app)))

    def take_outbox(self, connection: Any) -> list[Outgoing]:
        apps = self._db.app, ordered(self._db.app)
        return outgoing_in(self.execute(connection, self._sql["take_outbox"], apps))


def _send(connection: Any, statements: str) -> None:
    """Through psycopg 3's libpq. Its cursor would spend a round trip on BEGIN, and far more CPU."""
    with connection.lock:
        result = connection.pgconn.exec_(statements.encode())
    if result.error_message:
        raise import_module("psycopg.errors").error_from_result(result)


def _socket_of(connection: Any) -> socket.socket:
    """A second handle, which the caller closes."""
    return socket.socket(fileno=os.dup(connection.fileno()))


@lru_cache(maxsize=1024)
def _for_psycopg(statement: str) -> tuple[str, int]:
    """The statement with psycopg's placeholders, and how many arguments it takes."""
    numbers = [0]

    def placeholder(found: re.Match[str]) -> str:
        if not found[2]:
            return found[0]
        numbers.append(int(found[2]))
        return f"(%({numbers[-1]})s)"  # the value is written in, and -1::text would not parse

    return _PARAMETER.sub(placeholder, statement.replace("%", "%%")), max(numbers)
