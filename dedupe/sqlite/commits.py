"""What shared and live transactions do alike: send writes, and make records done."""

from collections.abc import Iterable
from sqlite3 import Connection

from semel.dedupe.formats import id_bytes
from semel.dedupe.model import Commit, Outgoing, Write
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.ordering import SqliteOrdering
from semel.dedupe.sqlite.rows import later, now
from semel.dedupe.sqlite.statements import bound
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

    def publish(self, connection: Connection, outgoing: Iterable[Outgoing]) -> None:
        for one in outgoing:
            at = now()
            message = one.topic, id_bytes(one.message_id), one.envelope
            times = at, later(at, one.delay)
            connection.execute(self._sql["publish"], (self._app, *message, *times))

    def finish(self, connection: Connection, commit: Commit) -> bool:
        """Make the record done, then write and publish. False, with nothing done, if fenced out."""
        at, claim = now(), commit.claim
        fence = at, later(at, commit.ttl), claim.key, claim.token
        if not connection.execute(self._sql["finish"], fence).rowcount:
            return False
        self._ordering.move_up(connection, claim)
        self.send(connection, commit.writes)
        self.publish(connection, commit.outgoing)
        return True
