"""One run of a handler, up to its commit."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from functools import partial

from semel.dedupe.model import Claim, Commit, Fenced
from semel.errors import SemelError, Unavailable
from semel.events import handling
from semel.reading import Reading
from semel.runtime.batcher import Batcher
from semel.runtime.braking import Braking
from semel.runtime.calling import Middleware, call
from semel.runtime.claimed import Claimed
from semel.runtime.claims import Claims
from semel.runtime.deadlines import Deadline
from semel.runtime.floor import Floor
from semel.runtime.work import Work, Workplace
from semel.text import one_line


class Released(SemelError):
    """The worker is stopping, or a brake is on, so the claim goes back unspent."""


class Attempts:
    """Runs one handler."""

    def __init__(
        self,
        braking: Braking,
        middleware: Sequence[Middleware],
        place: Workplace,
        claims: Claims,
        floor: Floor,
    ) -> None:
        self.braking = braking
        self.handler = braking.handler
        self._middleware = middleware
        self._place = place
        self._claims = claims
        self._floor = floor
        self._gate = floor.gates[self.handler.name]
        self._commits = Batcher(self._commit_all)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """The whole floor, for a suspect. Its turn comes first: others must not wait for that."""
        await self.braking.wait_for_turn(self._floor)
        async with self._floor.alone():
            yield

    async def run(self, claimed: Claimed) -> Work:
        """Run the handler and commit its work, or undo the work and raise the cause.

        A suspect must be `alone`.
        """
        reading = claimed.read(self._place.limits)
        work = Work(self._place, claimed.claim, reading.message, claimed.subject)
        run = self._run_in_time if claimed.is_suspect else self._run_behind_gate
        try:
            commit = await run(claimed, work, reading)
        except Exception:
            if self.handler.breaker:  # or it would see failures as in a row that were not
                await self._after_earlier_commits()
            raise
        if work.transaction:  # it has committed by itself, within the handler's timeout
            return work
        if error := await self._commits.submit(commit, len(claimed.sealed)):
            raise error
        return work

    async def close(self) -> None:
        await self._commits.close()
        await self.braking.close()

    async def _run_behind_gate(self, claimed: Claimed, work: Work, reading: Reading) -> Commit:
        await self._gate.enter()
        try:
            if self.handler.interval:
                await self.braking.wait_for_turn(self._floor)
            return await self._run_in_time(claimed, work, reading)
        finally:
            # Before a shared commit, or `concurrency` would bound how many messages share one.
            self._gate.leave()

    async def _check_in(self, claim: Claim) -> None:
        """The last look before the handler runs, as much may have changed while it waited."""
        admitted = await self.braking.admit()
        if not await self._claims.is_current(claim):
            raise Fenced
        if claim.deaths and admitted and not self._floor.stopping:
            await self._claims.expose(claim)
        if self._floor.stopping or not admitted:
            raise Released

    async def _run_in_time(self, claimed: Claimed, work: Work, reading: Reading) -> Commit:
        await self._check_in(work.claim)
        began = time.monotonic()
        work.deadline = deadline = Deadline(
            self._floor.deadlines, self.handler.timeout, work.give_up
        )
        inside = handling.set(work.subject)
        self._place.events.emit("began", work.subject)
        try:
            # Only now: validation runs the user's code too, and may kill the process.
            await call(self.handler, self._middleware, work, reading.argument())
            work.check_open()  # it may have swallowed its cancellation
            await work.end()
            self._place.events.emit("handled", work.subject, work.outgoing)
            commit = _commit_of(claimed, work)
            if work.transaction:
                await work.transaction.commit(commit)
            return commit
        except BaseException as error:
            deadline.stop()
            self._place.events.emit("raised", work.subject, error)
            cause = self._late(error, began) if deadline.expired else error
            cause = await work.undo(cause, 0 if self._floor.out_of_grace else self.handler.timeout)
            if self._floor.abandoned:
                raise asyncio.CancelledError from None
            if isinstance(cause, Exception):
                raise cause from cause.__cause__
            # SystemExit, or a cancellation that came from something the handler awaited.
            raise RuntimeError(f"the handler raised {type(cause).__name__}") from cause
        finally:
            deadline.stop()
            handling.reset(inside)

    def _late(self, error: BaseException, began: float) -> Exception:
        """Why the deadline cut a handler short."""
        if self._floor.out_of_grace:
            return Released()
        if self._place.link.last_fault > began:
            return Unavailable("the handler timed out during an outage of the store.")
        late = TimeoutError(f"the handler ran past its timeout of {self.handler.timeout:g} s")
        late.__cause__ = error  # its traceback shows where the handler was
        return late

    def _after_earlier_commits(self) -> Awaitable[object]:
        return self._commits.submit(None)

    async def _commit_all(self, line: list[Commit | None]) -> list[Exception | None]:
        commit_all = partial(self._place.store.effects.commit, [one for one in line if one])
        errors = iter(await self._place.link.call(commit_all))
        return [next(errors) if one else None for one in line]


def _commit_of(claimed: Claimed, work: Work) -> Commit:
    # For a store with no rollback, whose commit must itself park a message that fails halfway.
    if_partial = one_line(claimed.subject.topic), claimed.sealed, claimed.leaves_lane
    unsent = work.writes[work.sent :]
    return Commit(claimed.claim, claimed.handler.ttl, unsent, work.outgoing, *if_partial)
