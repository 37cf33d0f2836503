"""What shared commits and a handler's transaction do alike: send writes, and make records done."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import itemgetter

from semel.dedupe.formats import id_bytes
from semel.dedupe.model import Commit, Write, net_effect
from semel.dedupe.postgres.database import Connection, Database
from semel.dedupe.postgres.faults import Kind, kind_of
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.dedupe.postgres.rows import columns
from semel.dedupe.sql_outbox import app_of
from semel.dedupe.statements import refuse_transaction_control
from semel.errors import UsageError

RESET_ROLE = "reset role"
"""A role that a handler has taken may have no right to semel's tables."""


class Committer:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._app = database.app
        self._sql = database.scripts(__file__)
        self._ordering = PostgresOrdering(database)
        self.reset = self._sql["reset"].replace("{session_name}", database.session_name)

    def check(self, write: Write) -> None:
        refuse_transaction_control(write[0])

    async def send(self, connection: Connection, writes: Iterable[Write]) -> None:
        """Neighbouring writes of one statement go together. The order never changes."""
        for statement, run in groupby(writes, itemgetter(0)):
            refuse_transaction_control(statement)
            # Always `executemany`: it takes one statement only, so none can hide a COMMIT.
            await connection.executemany(statement, [args for _, args in run])

    def publishing(self, commits: Sequence[Commit]) -> list[Write]:
        """The statements that change the outbox, if there is anything to change."""
        cancelled, added = net_effect(one for commit in commits for one in commit.outgoing)
        writes: list[Write] = []
        if cancelled:
            writes.append((self._sql["cancel"], (self._app, list(map(id_bytes, cancelled)))))
        if added:
            arrays = columns(
                (
                    *(app_of(self._app, one), one.topic, id_bytes(one.message_id), one.envelope),
                    *(one.order_key, one.delay, one.at),
                )
                for one in added
            )
            writes.append((self._sql["publish"], tuple(arrays)))
        return writes

    def fence(self, commits: Sequence[Commit]) -> list[Write]:
        """The statements that make the records done, or raise FENCED if any claim has been lost."""
        members = [one for commit in commits for one in (commit, *commit.others)]
        lock = self._ordering.lock_to_leave([one.claim for one in members])
        if len(members) == 1 and not lock:
            return [(self._finish_one(commits[0]), ())]
        fences = [(one.claim.key, one.claim.token, one.ttl) for one in members]
        fences.sort(key=itemgetter(0))  # locks in key order cannot deadlock
        finish, arrays = self._sql["finish_all"], tuple(columns(fences))
        if not lock:
            return [(finish, arrays)]
        promotions = [self._ordering.promotion(one) for one in commits if one.followers]
        return [lock, *promotions, (self._ordering.with_successors(finish), arrays)]

    async def check_configuration(self, commit: Commit, error: Exception) -> None:
        """Raise `UsageError` if the table or right that a commit lacked is one that semel needs."""
        if kind_of(error) is Kind.CONFIGURATION:
            try:
                await self._db.fetch(self._sql["finish"], [], [], [])
                if commit.outgoing:
                    await self._db.fetch(self._sql["publish"], *[[]] * 7)
                    await self._db.fetch(self._sql["cancel"], self._app, [])
            except UsageError as wrong:
                self._db.halt(wrong)
                raise

    async def finish_one(self, connection: Connection, commit: Commit, left_trace: bool) -> str:
        """Fill the outbox and make the records done, or raise FENCED.

        Returns what is left of that, to be sent with the COMMIT.
        """
        if left_trace:
            await connection.execute(RESET_ROLE)
        if commit.outgoing:
            await self.send(connection, self.publishing([commit]))
        if commit.claim.ordering_key is None and not commit.others:
            return self._finish_one(commit)
        fence = self.fence([commit])
        if len(fence) > 1:  # it begins with the ordering lock, whose answer must be checked
            await self._ordering.lock(connection, fence.pop(0))
        for statement, args in fence:
            await connection.execute(statement, *args)
        return ""

    def _finish_one(self, commit: Commit) -> str:
        claim = commit.claim
        ttl = "null" if commit.ttl is None else float(commit.ttl)
        return self._sql["finish_one"].format(key=claim.key.hex(), token=int(claim.token), ttl=ttl)
