"""What shared commits and a handler's transaction do alike: send writes, and make records done."""

import re
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from sqlite3 import Connection
from typing import Any
from uuid import UUID

from semel.dedupe.formats import id_bytes, instant_of
from semel.dedupe.model import Cancel, Commit, Fenced, Outgoing, Write
from semel.dedupe.sql_outbox import app_of
from semel.dedupe.sqlite.database import Database, later, now
from semel.dedupe.sqlite.records import SqliteOrdering
from semel.dedupe.statements import refuse_transaction_control, verb
from semel.errors import UsageError


class Committer:
    def __init__(self, database: Database) -> None:
        self._app = database.app
        self._sql = database.scripts(__file__)
        self._ordering = SqliteOrdering(database)

    def check(self, write: Write) -> None:
        statement, _ = write
        refuse_transaction_control(statement)
        if verb(statement) in ("pragma", "attach", "detach"):
            raise UsageError(
                f"a staged {verb(statement).upper()} would reach the writes of other messages. "
                "Run it with ctx.db.execute."
            )

    def send(self, connection: Connection, writes: Iterable[Write]) -> None:
        for write in writes:
            self.check(write)
            connection.execute(write[0], bound(*write)).fetchall()

    def publish(self, connection: Connection, outgoing: Iterable[Outgoing | Cancel]) -> None:
        for one in outgoing:
            if isinstance(one, Cancel):
                connection.execute(self._sql["cancel"], (self._app, id_bytes(one.message_id)))
            else:
                connection.execute(self._sql["publish"], outbox_row(self._app, one))

    def finish(self, connection: Connection, commit: Commit) -> bool:
        """Make the records done, then write and publish. False, with nothing done, if fenced out.

        If another member of its batch is fenced out, it raises, and the caller must roll back.
        """
        if commit.others or commit.successors:
            self._ordering.promote(connection, commit)
        at = now()
        for member in (commit, *commit.others):
            claim = member.claim
            fence = at, later(at, member.ttl), claim.key, claim.token
            if not connection.execute(self._sql["finish"], fence).rowcount:
                if member is commit:
                    return False
                raise Fenced
            self._ordering.move_up(connection, claim)
        self.send(connection, commit.writes)
        self.publish(connection, commit.outgoing)
        return True


def outbox_row(app: str, one: Outgoing) -> tuple[Any, ...]:
    at = now()
    due_at = max(later(at, one.delay) or at, instant_of(one.at) or at)
    message = one.topic, id_bytes(one.message_id), one.envelope
    return app_of(app, one), *message, at, due_at, one.order_key


_QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/"""
_PARAMETER = re.compile(rf"{_QUOTED}|(?<!\w)\$(\d+)(::)?", re.DOTALL)


def bound(statement: str, args: Sequence[Any]) -> Sequence[Any] | dict[str, Any]:
    """To SQLite `$1` is a name: given a sequence, it would bind `$2, $1` the wrong way round."""
    names, args = _names(statement), list(map(_bindable, args))
    if not names:
        return args
    if len(args) != len(names):
        raise sqlite3.ProgrammingError(
            f"the statement takes {len(names)} arguments, and {len(args)} were given"
        )
    return dict(zip(names, args, strict=True))


def _bindable(value: Any) -> Any:
    if isinstance(value, Decimal):
        # As text it would compare as greater than any sum, and as a float it would be rounded.
        raise UsageError(
            "SQLite has no exact decimals. Pass whole cents, or str(value) for a text column; "
            "or test on PostgreSQL, with Harness(store=) or crashtest --scratch."
        )
    return str(value) if isinstance(value, UUID) else value


@lru_cache(maxsize=1024)
def _names(statement: str) -> tuple[str, ...]:
    highest = 0
    for number, cast in _PARAMETER.findall(statement):
        if cast:
            raise UsageError(f"SQLite has no ${number}::type. Write cast(${number} as type).")
        highest = max(highest, int(number or 0))
    return tuple(str(number + 1) for number in range(highest))


def split(script: str) -> Iterator[str]:
    """A script's statements. The driver's own `executescript` would commit before it began."""
    statement = ""
    for piece in re.split(r"(?<=;)", script):
        statement += piece
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    if statement.strip():
        yield statement
