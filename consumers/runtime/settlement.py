"""Using a claim up: one attempt, after which its record is `done`, `waiting` or `dead`."""

import asyncio
from collections.abc import Callable, Mapping
from functools import partial

from msgspec.structs import replace

from semel.dedupe.model import Claim, Commit, Fenced, Park, PartialCommit
from semel.envelope import unseal, with_failure
from semel.errors import seconds
from semel.events import Subject
from semel.handler import DEFAULTS
from semel.outcomes import (
    CRASHED,
    DONE,
    KILLS_ITS_WORKER,
    RELEASED,
    Dead,
    Done,
    Waiting,
    after_failure,
    behind_breaker,
    trips_breaker,
)
from semel.runtime.attempt import Attempts, Released
from semel.runtime.claimed import Claimed
from semel.runtime.claims import Claims
from semel.runtime.work import Workplace
from semel.text import one_line

_WORTH_A_TIMER = 5.0
"""Polling finds a longer wait's end soon enough."""
_SLACK = 0.002
"""A timer may fire a little early, when the store would have nothing due yet."""


class Settlement:
    """Each method raises `Fenced` if the claim turns out to be lost."""

    def __init__(
        self,
        attempts: Mapping[str, Attempts],
        place: Workplace,
        claims: Claims,
        wake_due: Callable[[], None],
        wake_relay: Callable[[], None],
    ) -> None:
        self._place = place
        self._claims = claims
        self._wake_due = wake_due
        self._wake_relay = wake_relay
        self._attempts = attempts

    async def run_and_settle(self, claimed: Claimed) -> Done | Waiting | Dead:
        attempts = self._attempts[claimed.handler.name]
        if claimed.claim.deaths >= CRASHED:
            return await self._park(claimed, KILLS_ITS_WORKER)
        if claimed.is_suspect:
            async with attempts.alone():  # until it is settled, or it could be blamed for another
                return await self._attempt(claimed, attempts)
        return await self._attempt(claimed, attempts)

    async def forget(self, loose: Claim) -> None:
        """Remove a replayed loose letter, by making it done.

        If an operator changed the message, copies of the original will not find its record. They
        would come to this key, so it stays taken.
        """
        envelope = unseal(loose.envelope or b"")
        ttl: float | None = 0
        if envelope.assigned_id or envelope.original is not None:
            attempts = self._attempts.get(loose.handler)
            usual = seconds(DEFAULTS["ttl"] or 0, "ttl")
            ttl = attempts.braking.handler.ttl if attempts else usual
        commit = partial(self._place.store.effects.commit, [Commit(loose, ttl)])
        await self._place.link.call(commit)

    async def keep(self, loose: Claim, subject: Subject, dead: Dead) -> None:
        """Make a replayed loose letter dead again."""
        await self._store(_park_of(loose, subject, loose.envelope or b"", dead))

    async def _attempt(self, claimed: Claimed, attempts: Attempts) -> Done | Waiting | Dead:
        handler, claim = claimed.handler, claimed.claim
        try:
            work = await attempts.run(claimed)
        except Fenced:
            raise
        except Released:
            return await self._park(claimed, RELEASED)
        except Exception as error:
            outcome = after_failure(error, claim, handler.retry)
            if trips_breaker(outcome) and await attempts.braking.count(failed=True):
                outcome = behind_breaker(outcome, claim, handler.retry)
            if isinstance(error, PartialCommit):  # the commit itself has parked it
                return outcome
            return await self._park(claimed, outcome)
        if work.outgoing:
            self._wake_relay()
        if handler.breaker:
            await attempts.braking.count(failed=False)
        return DONE

    async def _park(self, claimed: Claimed, outcome: Waiting | Dead) -> Waiting | Dead:
        park = _park_of(claimed.claim, claimed.subject, claimed.sealed, outcome)
        if isinstance(outcome, Dead):
            park = replace(park, leaves_lane=claimed.leaves_lane)
        await self._store(park)
        if isinstance(outcome, Waiting) and outcome.delay < _WORTH_A_TIMER:
            asyncio.get_running_loop().call_later(outcome.delay + _SLACK, self._wake_due)
        return outcome

    async def _store(self, park: Park) -> None:
        if not await self._claims.park(park):
            raise Fenced


def _park_of(claim: Claim, subject: Subject, sealed: bytes, outcome: Waiting | Dead) -> Park:
    park = partial(Park, claim, one_line(subject.topic), sealed, error=outcome.error)
    if isinstance(outcome, Waiting) and not outcome.spent:
        put_off = outcome.put_off or claim.deferred_for > 0  # a release does not reset that clock
        return park(
            claim.attempts, claim.deaths, claim.history, delay=outcome.delay, deferred=put_off
        )
    # A worker's death is no attempt, and a run that ends in an error clears all suspicion.
    attempts = claim.attempts + (outcome is not KILLS_ITS_WORKER)
    step = outcome.changed_step if isinstance(outcome, Dead) else None
    history = with_failure(claim.history, attempts, outcome.error or "", outcome.cause, step)
    if isinstance(outcome, Waiting):
        return park(attempts, deaths=0, history=history, delay=outcome.delay)
    return park(attempts, deaths=0, history=history, reason=outcome.reason)
