"""Shared commits: the staged writes of many messages in one transaction."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import asyncpg

from semel.dedupe.model import Commit, Fenced, Write
from semel.dedupe.postgres.commits import Committer
from semel.dedupe.postgres.database import Connection, Database, cause_of, ddl_lock, lock_id
from semel.dedupe.postgres.driver import drop, is_lost, session_of
from semel.dedupe.postgres.faults import Kind, exceeded, kind_of, sqlstate
from semel.dedupe.postgres.live import LiveConnections
from semel.dedupe.postgres.transaction import PostgresTransaction
from semel.dedupe.statements import leaves_trace
from semel.errors import Unavailable, UsageError

# Both by a commit's place in its batch.
Group = dict[int, Commit]
Errors = dict[int, Exception]

_TURNS = 60.0
"""For how many seconds after a deadlock this process's groups run one at a time."""
_OF_ONE_WRITE = ("40", "55P03", "53", "08")
"""Outages that can come from one message, which must not stall the others: a deadlock, a lock
wait, resources, a link to another server."""
_IDLE = ("25P03", "08P01")
"""Limits on idle time. No handler runs during a shared commit, so this worker had stalled."""
_CHECKED_GROUP = 32
"""Each check of deferred constraints repeats the earlier ones, so such groups are kept small."""


class PostgresEffects:
    dialect = "postgresql"
    can_roll_back = True

    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)
        self._committer = Committer(database)
        self._live = LiveConnections(database, self._sql["begin_live"])
        self._turn = lock_id(f"{database.options.schema} commits {database.app}")
        self._turns_until = 0.0

    def check(self, write: Write) -> None:
        self._committer.check(write)

    async def commit(self, commits: Sequence[Commit]) -> list[Exception | None]:
        errors: Errors = {}
        try:
            for group in _groups(commits):
                errors |= await self._commit(group)
        except UsageError as error:
            self._db.halt(error)
            raise
        return [errors.get(place) for place in range(len(commits))]

    async def _commit(self, group: Group) -> Errors:
        """Commit a group; if it cannot go as one, its halves, down to the message at fault."""
        errors = await self._attempt(group)
        if errors is None:
            return {}
        rest = [(place, commit) for place, commit in group.items() if place not in errors]
        half = len(rest) // 2
        for part in filter(None, (rest[:half], rest[half:])):
            errors |= await self._commit(dict(part))
        return errors

    async def _attempt(self, group: Group) -> Errors | None:
        """Commit all and return None, or commit nothing and return the errors known so far."""
        async with self._db.borrow("commits") as connection:
            session = session_of(connection)
            try:
                return await self._transact(connection, group)
            except Exception as error:
                if isinstance(error, asyncpg.DeadlockDetectedError):
                    self._turns_until = time.monotonic() + _TURNS
                failure = cause_of(error, connection, session)
                if kind_of(failure) is Kind.LIMIT:
                    if sqlstate(failure) in _IDLE:
                        raise
                    failure = UsageError(exceeded(failure))
                elif kind_of(failure) is Kind.OUTAGE:
                    if is_lost(connection) or not sqlstate(error).startswith(_OF_ONE_WRITE):
                        raise
                    failure = Unavailable(f"{self._db.name} put off a staged write ({error}).")
                if is_lost(connection):
                    drop(connection)
        if len(group) > 1:
            return {}
        # The fence comes last, so a commit that is sent again may first collide with its own rows.
        [(place, commit)] = group.items()
        await self._committer.check_configuration(commit, failure)
        claim = commit.claim
        is_held = await self._db.fetch(self._sql["still_held"], claim.key, claim.token)
        return {place: failure if is_held else Fenced()}

    async def _transact(self, connection: Connection, group: Group) -> Errors | None:
        """As `_attempt`, raising what the database does."""
        commits = list(group.values())
        await self._begin_group(connection)
        if len(commits) == 1 or not await connection.fetchval(self._sql["has_deferred"]):
            writes = (write for commit in commits for write in commit.writes)
            await self._committer.send(connection, writes)
        elif len(commits) <= _CHECKED_GROUP:
            for commit in commits:
                await self._committer.send(connection, commit.writes)
                await connection.execute(self._sql["check_deferred"])
        else:
            return {}  # to be halved
        left_trace = _must_be_alone(commits[0])
        fence = ""
        if len(commits) == 1:  # as on an idle worker, where each round trip shows
            fence = await self._committer.finish_one(connection, commits[0], left_trace)
        elif not all(done := await self._committer.finish(connection, commits, left_trace)):
            return {place: Fenced() for place, ok in zip(group, done, strict=True) if not ok}
        reset = self._committer.reset if left_trace else ""
        await connection.execute(f"{fence} commit; {reset}")
        return None

    async def _begin_group(self, connection: Connection) -> None:
        # Every group shares this lock, so one that takes it outright has the tables to itself.
        sharing = "_shared" if time.monotonic() > self._turns_until else ""
        turn = f"select pg_advisory_xact_lock{sharing}({self._turn})"
        await connection.execute(f"{self._db.begin}{self._sql['limit_waits']}{turn}")

    async def begin(self) -> PostgresTransaction:
        try:
            connection = await self._live.acquire()
        except UsageError as error:
            self._db.halt(error)
            raise
        return PostgresTransaction(self._db, self._committer, self._live, connection)

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        # Concurrent CREATE TABLE IF NOT EXISTS fails on a unique violation, hence the lock.
        async with self._db.borrow("setup") as connection:
            await connection.execute(self._db.begin + ddl_lock())
            try:
                await connection.execute(statement, *args)
                await connection.execute("commit")
                return
            except Exception as error:
                if is_lost(connection) or kind_of(error) is Kind.OUTAGE:
                    raise
                failure = error
        raise failure  # the user's own, as the driver raised it


def _groups(commits: Sequence[Commit]) -> Iterator[Group]:
    """Neighbours go together, but for those whose writes the others would feel."""
    for alone, neighbours in groupby(enumerate(commits), lambda pair: _must_be_alone(pair[1])):
        if alone:
            yield from ({place: commit} for place, commit in neighbours)
        else:
            yield dict(neighbours)


def _must_be_alone(commit: Commit) -> bool:
    return any(leaves_trace(statement) for statement, _ in commit.writes)
