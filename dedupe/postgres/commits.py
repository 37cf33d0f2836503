"""What shared and live transactions do alike: send writes, and make records done."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from semel.dedupe.model import Commit, Fenced, Outgoing, Write
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.faults import Kind, kind_of
from semel.dedupe.postgres.lanes import PostgresLanes
from semel.dedupe.postgres.rows import columns
from semel.dedupe.statements import refuse_transaction_control
from semel.dedupe.texts import id_bytes
from semel.errors import UsageError


class Committer:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._app = database.app
        self._sql = database.scripts(__file__)
        self._lanes = PostgresLanes(database)
        self.reset = self._sql["reset"].replace("{session_name}", database.session_name)

    def check(self, write: Write) -> None:
        refuse_transaction_control(write[0])

    async def send(self, connection: Connection, writes: Iterable[Write]) -> None:
        """Neighbouring writes of one statement go together. The order never changes."""
        for statement, run in groupby(writes, itemgetter(0)):
            refuse_transaction_control(statement)
            # Always `executemany`: it takes one statement only, so none can hide a COMMIT.
            await connection.executemany(statement, [args for _, args in run])

    async def publish(self, connection: Connection, outgoing: Iterable[Outgoing]) -> None:
        rows = ((one.topic, id_bytes(one.message_id), one.envelope, one.delay) for one in outgoing)
        if arrays := columns(rows):
            await connection.execute(self._sql["publish"], self._app, *arrays)

    async def finish(
        self, connection: Connection, commits: Sequence[Commit], left_trace: bool
    ) -> list[bool]:
        """Fill the outbox and make the records done: False for each that was fenced out."""
        if left_trace:
            await connection.execute("reset role")  # a handler's may have no right to these tables
        await self.publish(connection, (one for commit in commits for one in commit.outgoing))
        fences = [(one.claim.key, one.claim.token, one.ttl) for one in commits]
        fences.sort(key=itemgetter(0))  # locks in key order cannot deadlock
        claims = [commit.claim for commit in commits]
        rows = await self._lanes.leave_in(connection, claims, self._sql["finish"], *columns(fences))
        # Each row answers once, since a token is used up by the first commit that carries it.
        done = dict.fromkeys(map(tuple, rows), True)
        return [done.pop((one.claim.key, one.claim.token), False) for one in commits]

    async def check_configuration(self, commit: Commit, error: Exception) -> None:
        """Raise `UsageError` if the table or right that a commit lacked is one that semel needs."""
        if kind_of(error) is Kind.CONFIGURATION:
            try:
                await self._db.fetch(self._sql["finish"], [], [], [])
                if commit.outgoing:
                    await self._db.fetch(self._sql["publish"], self._app, [], [], [], [])
            except UsageError as wrong:
                self._db.halt(wrong)
                raise

    async def finish_one(self, connection: Connection, commit: Commit, left_trace: bool) -> str:
        """As `finish`, raising `Fenced`. Returns what is left of it, to be sent with the COMMIT."""
        claim = commit.claim
        if left_trace or claim.lane is not None:
            if await self.finish(connection, [commit], left_trace) == [False]:
                raise Fenced
            return ""
        await self.publish(connection, commit.outgoing)
        ttl = "null" if commit.ttl is None else float(commit.ttl)
        return self._sql["finish_one"].format(key=claim.key.hex(), token=int(claim.token), ttl=ttl)
