"""Shared commits: the staged writes of many messages in one transaction."""

from collections.abc import Sequence
from sqlite3 import Connection
from typing import Any

from semel.dedupe.model import Commit, Fenced, Write
from semel.dedupe.sqlite.commits import Committer
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.statements import bound, split
from semel.dedupe.sqlite.transaction import SqliteTransaction
from semel.dedupe.statements import refuse_transaction_control
from semel.drivers.sqlite import begin, is_outage
from semel.errors import UnknownError

Answers = list[Exception | None]


class SqliteEffects:
    dialect = "sqlite"
    can_roll_back = True

    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)
        self._committer = Committer(database)

    def check(self, write: Write) -> None:
        self._committer.check(write)

    async def commit(self, commits: Sequence[Commit]) -> Answers:
        def commit(connection: Connection) -> Answers:
            # Only COMMIT checks a deferred key, and a later message could hide the violation.
            apart = connection.execute(self._sql["has_deferred"]).fetchall()
            groups = [[one] for one in commits] if apart else [commits]
            return [answer for group in groups for answer in self._commit(connection, group)]

        if not commits:
            return []
        async with self._db.main.turns:
            return await self._db.main.writer.run(commit)

    def _commit(self, connection: Connection, group: Sequence[Commit]) -> Answers:
        """Commit a group; if it cannot go as one, its halves, down to the message at fault."""
        begin(connection)
        try:
            with connection:
                done = [self._committer.finish(connection, commit) for commit in group]
            return [None if is_done else Fenced() for is_done in done]
        except Exception as error:
            if is_outage(error):
                raise
            if len(group) == 1:
                return [error]
        half = len(group) // 2
        return self._commit(connection, group[:half]) + self._commit(connection, group[half:])

    async def begin(self) -> SqliteTransaction:
        await self._db.main.turns.acquire()
        transaction = SqliteTransaction(self._db, self._committer)
        await transaction.open()
        return transaction

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        def execute(connection: Connection) -> None:
            for each in [statement] if args else split(statement):
                refuse_transaction_control(each)
                connection.execute(each, bound(each, args)).fetchall()

        try:
            await self._db.main.write(execute)
        except UnknownError as error:  # the statement is the user's, and so is its error
            raise error.__cause__ or error from None
