"""Using a claim up: its message ends `done`, or the store holds it as `waiting` or `dead`."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from semel.dedupe.model import Claim, Commit, Fenced, Park, PartialCommit
from semel.envelope import unseal, with_failure
from semel.events import Subject
from semel.handler import Handler
from semel.outcomes import (
    CRASHED,
    DONE,
    KILLS_ITS_WORKER,
    RELEASED,
    SUSPECT,
    Dead,
    Done,
    Waiting,
    after_failure,
    behind_breaker,
    trips_breaker,
)
from semel.reading import Reading
from semel.runtime.attempt import Attempts, Released
from semel.runtime.claims import Claims
from semel.runtime.floor import Floor, Gate
from semel.runtime.work import Work, Workplace
from semel.text import one_line


class Settlement:
    """Each method raises `Fenced` if the claim turns out to be lost."""

    def __init__(
        self,
        attempts: Mapping[str, Attempts],
        place: Workplace,
        claims: Claims,
        floor: Floor,
        wake_due: Callable[[], None],
        wake_relay: Callable[[], None],
    ) -> None:
        self._place = place
        self._claims = claims
        self._floor = floor
        self._wake_due = wake_due
        self._wake_relay = wake_relay
        self._attempts = attempts

    async def run(
        self,
        handler: Handler,
        claim: Claim,
        subject: Subject,
        envelope: bytes,
        read: Reading | None,
    ) -> Done | Waiting | Dead:
        """`read` is the envelope as already read, if it has been."""
        if claim.deaths >= CRASHED:
            return await self.park(claim, subject, envelope, KILLS_ITS_WORKER)
        if claim.deaths < SUSPECT:
            gate = self._floor.gates[handler.name]
            return await self._run(handler, claim, subject, envelope, read, gate)
        await self._attempts[handler.name].braking.wait_for_turn(self._floor)
        async with self._floor.alone():
            return await self._run(handler, claim, subject, envelope, read, Gate(1))

    async def _run(
        self,
        handler: Handler,
        claim: Claim,
        subject: Subject,
        envelope: bytes,
        read: Reading | None,
        gate: Gate,
    ) -> Done | Waiting | Dead:
        attempts = self._attempts[handler.name]
        try:
            read = read or Reading(handler, unseal(envelope), self._place.limits)
            read.message.id = claim.message_id or ""
            work = Work(self._place, claim, read.message, subject)
            await attempts.run(work, read, envelope, gate)
        except Fenced:
            raise
        except Released:
            return await self.park(claim, subject, envelope, RELEASED)
        except Exception as error:
            outcome = after_failure(error, claim, handler.retry)
            if trips_breaker(outcome) and await attempts.braking.count(failed=True):
                outcome = behind_breaker(outcome, claim, handler.retry)
            if isinstance(error, PartialCommit):  # the commit itself has parked it
                return outcome
            return await self.park(claim, subject, envelope, outcome)
        if work.outgoing:
            self._wake_relay()
        if handler.breaker:
            await attempts.braking.count(failed=False)
        return DONE

    async def park(
        self, claim: Claim, subject: Subject, envelope: bytes, outcome: Waiting | Dead
    ) -> Waiting | Dead:
        skips = bool(claim.lane) and self._attempts[claim.handler].handler.on_dead == "skip"
        if not await self._claims.park(_park_of(claim, subject, envelope, outcome, skips)):
            raise Fenced
        if isinstance(outcome, Waiting) and outcome.delay < _WORTH_A_TIMER:
            asyncio.get_running_loop().call_later(outcome.delay + 0.002, self._wake_due)
        return outcome

    async def forget(self, claim: Claim) -> None:
        """Remove a loose letter, by making it done for no time at all."""
        commit = partial(self._place.store.effects.commit, [Commit(claim, ttl=0)])
        await self._place.link.call(commit)


_WORTH_A_TIMER = 5.0
"""Polling finds a longer wait's end soon enough."""


def _park_of(
    claim: Claim, subject: Subject, envelope: bytes, outcome: Waiting | Dead, skips: bool
) -> Park:
    park = partial(Park, claim, one_line(subject.topic), envelope, error=outcome.error)
    if isinstance(outcome, Waiting) and not outcome.spent:
        put_off = outcome.put_off or claim.deferred_for > 0  # a release does not reset that clock
        return park(
            claim.attempts, claim.deaths, claim.history, delay=outcome.delay, deferred=put_off
        )
    # A worker's death is no attempt, and a run that ends in an error clears all suspicion.
    attempts = claim.attempts + (outcome is not KILLS_ITS_WORKER)
    history = with_failure(claim.history, attempts, outcome.error or "", outcome.cause)
    if isinstance(outcome, Waiting):
        return park(attempts, 0, history, delay=outcome.delay)
    return park(attempts, 0, history, reason=outcome.reason, leaves_lane=skips)
