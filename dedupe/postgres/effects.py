"""Shared commits: the staged writes of many messages in one transaction."""

import time
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import asyncpg

from semel.dedupe.model import Commit, Fenced, Write
from semel.dedupe.postgres.commits import Committer
from semel.dedupe.postgres.database import (
    Connection,
    Database,
    ddl_lock,
    is_lost,
    is_outage,
    lock_id,
)
from semel.dedupe.postgres.live import LiveConnections
from semel.dedupe.postgres.transaction import PostgresTransaction
from semel.dedupe.statements import leaves_trace
from semel.errors import Unavailable

# Both by a commit's place in its batch.
Group = dict[int, Commit]
Errors = dict[int, Exception]

_TURNS = 60.0
"""For how many seconds after a deadlock this process's groups run one at a time."""
_CHECKED_GROUP = 32
"""Each check of deferred constraints repeats the earlier ones, so such groups are kept small."""


class PostgresEffects:
    dialect = "postgresql"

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
        for group in _groups(commits):
            errors |= await self._commit(group)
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
            try:
                return await self._transact(connection, group)
            except Exception as error:
                if isinstance(error, asyncpg.DeadlockDetectedError):
                    self._turns_until = time.monotonic() + _TURNS
                failure = error
                # A deadlock or a lock wait can come from one message, which must not stall others.
                if _may_pass(error) and not is_lost(connection):
                    failure = Unavailable(f"{self._db.name} put off a staged write ({error}).")
                elif is_outage(error, connection):
                    raise
        if len(group) > 1:
            return {}
        # The fence comes last, so a commit that is sent again may first collide with its own rows.
        [(place, commit)] = group.items()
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
        connection = await self._live.acquire()
        return PostgresTransaction(self._db, self._committer, self._live, connection)

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        # Concurrent CREATE TABLE IF NOT EXISTS fails on a unique violation, hence the lock.
        async with self._db.transaction("setup", ddl_lock()) as connection:
            await connection.execute(statement, *args)


def _may_pass(error: Exception) -> bool:
    """By SQLSTATE: a deadlock or conflict, a lock wait, resources, a link to another server."""
    return (getattr(error, "sqlstate", None) or "").startswith(("40", "55P03", "53", "08"))


def _groups(commits: Sequence[Commit]) -> Iterator[Group]:
    """Neighbours go together, but for those whose writes the others would feel."""
    for alone, neighbours in groupby(enumerate(commits), lambda pair: _must_be_alone(pair[1])):
        if alone:
            yield from ({place: commit} for place, commit in neighbours)
        else:
            yield dict(neighbours)


def _must_be_alone(commit: Commit) -> bool:
    return any(leaves_trace(statement) for statement, _ in commit.writes)
