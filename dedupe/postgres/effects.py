"""Shared commits: the staged writes of many messages in one transaction."""

import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

import asyncpg

from semel.dedupe.model import Commit, Fenced, TransactionEnded, Write
from semel.dedupe.postgres import guest
from semel.dedupe.postgres.commits import RESET_ROLE, Committer
from semel.dedupe.postgres.database import Database, cause_of, ddl_lock, lock_id
from semel.dedupe.postgres.driver import drop, is_lost, session_of
from semel.dedupe.postgres.faults import COMMIT_REFUSED, FENCED, Kind, exceeded, kind_of, sqlstate
from semel.dedupe.postgres.pipeline import Pipeline
from semel.dedupe.postgres.transaction import HandlerConnections, PostgresTransaction
from semel.dedupe.statements import leaves_trace, refuse_transaction_control
from semel.errors import Unavailable, UsageError

# Both by a commit's place in its batch.
Group = dict[int, Commit]
Errors = dict[int, Exception]

_CONTENDED = 60.0
"""For how many seconds a deadlock or a lock timeout changes how this process's groups wait."""
_BRIEF_WAIT = "set local lock_timeout = '100ms'"
_OF_ONE_WRITE = ("40", "55P03", "53", "08")
"""Outages that can come from one message, which must not stall the others: a deadlock, a lock
wait, resources, a link to another server."""
_STALE_CHECKS = (COMMIT_REFUSED, "42704", "42809", "3F000")
"""The deferred constraints have changed, or one that the checks name is gone or not deferrable."""
_IDLE = ("25P03", "08P01")
"""Limits on idle time. No handler runs during a shared commit, so this worker had stalled."""


class PostgresEffects:
    dialect = "postgresql"
    can_roll_back = True

    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)
        self._guest_sql = database.scripts(guest.__file__)
        self._committer = Committer(database)
        self._connections = HandlerConnections(database, self._sql["begin_for_handler"])
        self._turn = lock_id(f"{database.options.schema} commits {database.app}")
        self._turns_until = 0.0
        self._brief_waits_until = 0.0
        self._deferred_checks: list[str] | None = None
        """As the catalog last gave them. Each group confirms them before it commits."""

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
        """Commit a group; if it cannot go as one, its parts, down to the message at fault."""
        if len(group) > 1 and self._deferred_checks is None:
            [(self._deferred_checks,)] = await self._db.fetch(self._sql["deferred_checks"])
            if self._deferred_checks is None:
                return await self._commit_each([{place: one} for place, one in group.items()])
        failure, suspect = await self._attempt(group)
        if failure is None:
            return {}
        if len(group) == 1:
            # The fence comes last, so a commit that is sent again may first meet its own rows.
            [(place, commit)] = group.items()
            if sqlstate(failure) == FENCED:
                return {place: Fenced()}
            await self._committer.check_configuration(commit, failure)
            return await self._fenced(group) or {place: failure}
        if sqlstate(failure) == FENCED and (errors := await self._fenced(group)):
            rest = {place: commit for place, commit in group.items() if place not in errors}
            return errors | await self._commit_each([rest])
        return await self._commit_each(_parts(group, suspect))

    async def _commit_each(self, groups: Iterable[Group]) -> Errors:
        errors: Errors = {}
        for group in filter(None, groups):
            errors |= await self._commit(group)
        return errors

    async def _fenced(self, group: Group) -> Errors:
        keys = [commit.claim.key for commit in group.values()]
        tokens = dict(map(tuple, await self._db.fetch(self._sql["still_held"], keys)))
        return {
            place: Fenced()
            for place, commit in group.items()
            if tokens.get(commit.claim.key) != commit.claim.token
        }

    async def _attempt(self, group: Group) -> tuple[Exception | None, int | None]:
        """Commit all or nothing. Returns the error, and the place whose statement met it."""
        async with self._db.borrow("commits") as connection:
            try:
                statements, places = self._script(group, self._db.begin(connection))
            except TransactionEnded as error:
                return error, None
            session = session_of(connection)
            pipeline = Pipeline(connection)
            try:
                await pipeline.run(statements)
                return None, None
            except Exception as error:
                suspect = places.get(pipeline.completed)
                self._learn_from(error, of_a_write=suspect is not None)
                if isinstance(error, TimeoutError) and not is_lost(connection):
                    drop(connection)  # the statements' times add up, so a part may yet be in time
                    return Unavailable(f"{self._db.name} took too long for staged writes."), None
                failure = cause_of(error, connection, session)
                if kind_of(failure) is Kind.LIMIT:
                    if sqlstate(failure) in _IDLE:
                        raise
                    failure = UsageError(exceeded(failure))
                elif kind_of(failure) is Kind.OUTAGE:
                    if is_lost(connection) or not sqlstate(error).startswith(_OF_ONE_WRITE):
                        raise
                    failure = Unavailable(f"{self._db.name} deferred a staged write ({error}).")
                if is_lost(connection):
                    drop(connection)
                return failure, suspect

    def _learn_from(self, error: Exception, of_a_write: bool) -> None:
        now = time.monotonic()
        if isinstance(error, asyncpg.DeadlockDetectedError):
            self._turns_until = now + _CONTENDED
        elif isinstance(error, asyncpg.LockNotAvailableError):
            # Brief waits would hide a deadlock between groups, so these take turns meanwhile.
            # They do not prolong themselves, or a row that is often locked would never be got.
            if of_a_write and now > self._brief_waits_until:
                self._turns_until = self._brief_waits_until = now + _CONTENDED
        elif sqlstate(error) in _STALE_CHECKS:
            self._deferred_checks = None

    def _script(self, group: Group, begin: str) -> tuple[list[Write], dict[int, int]]:
        """A group's whole transaction, and the place that each message's statement belongs to."""
        commits, now = list(group.values()), time.monotonic()
        is_brief, left_trace = now < self._brief_waits_until, _must_be_alone(commits[0])
        # Every group shares this lock, so one that takes it exclusively has the tables to itself.
        sharing = "_shared" if now > self._turns_until else ""
        turn = f"select pg_advisory_xact_lock{sharing}({self._turn})"
        limits = self._sql["limit_waits"]
        script = _split(f"{begin}{limits}{turn};{_BRIEF_WAIT if is_brief else ''}")
        checks = [(sql, ()) for sql in self._deferred_checks or () if len(commits) > 1]
        places: dict[int, int] = {}
        for place, commit in group.items():
            for write in commit.writes and (*commit.writes, *checks):
                refuse_transaction_control(write[0])
                places[len(script)] = place
                script.append(write)
        if len(commits) > 1 and places:
            script.append((self._sql["confirm_checks"], (self._deferred_checks,)))
        script += _split(f"{limits if is_brief else ''}{RESET_ROLE if left_trace else ''}")
        script += self._committer.publishing(commits) + self._committer.fence(commits)
        script += _split(f"commit; {self._committer.reset if left_trace else ''}")
        return script, places

    async def begin(self) -> PostgresTransaction:
        try:
            connection = await self._connections.acquire()
        except UsageError as error:
            self._db.halt(error)
            raise
        return PostgresTransaction(self._db, self._committer, self._connections, connection)

    def guest(self) -> guest.PostgresGuest:
        return guest.PostgresGuest(self._db, self._committer, self._guest_sql)

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        # Concurrent CREATE TABLE IF NOT EXISTS fails on a unique violation, hence the lock.
        async with self._db.borrow("setup") as connection:
            await connection.execute(self._db.begin(connection) + ddl_lock())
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


def _parts(group: Group, suspect: int | None) -> list[Group]:
    """The suspect goes alone, since it may have failed only through a message that is fenced out.

    What follows it is halved, so that many failures do not each send all the rest again.
    """
    members = list(group.items())
    start = 0 if suspect is None else list(group).index(suspect)
    rest = start + (suspect is not None)
    cuts = 0, start, rest, (rest + len(members)) // 2, len(members)
    return [dict(members[low:high]) for low, high in pairwise(cuts)]


def _split(own_sql: str) -> list[Write]:
    return [(statement, ()) for statement in own_sql.split(";") if statement.strip()]


def _must_be_alone(commit: Commit) -> bool:
    return any(leaves_trace(statement) for statement, _ in commit.writes)
