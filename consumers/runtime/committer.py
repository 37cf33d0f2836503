"""Using a claim up: its record becomes `done` with the handler's effects, `waiting` or `dead`."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from semel.api.policies import after_failure, behind_breaker, trips_breaker
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import Claim, Commit, Fenced, PartialCommit, Reschedule
from semel.drivers.reconnect import BatchRequest
from semel.drivers.text import one_line
from semel.errors import SemelError, UnknownError
from semel.messages.causes import cause_of
from semel.messages.envelope import NO_FAILURES, with_failure
from semel.messages.outcomes import DONE, KILLS_ITS_WORKER, RELEASED, Dead, Done, Waiting
from semel.messages.type_names import name_of
from semel.runtime.batcher import Batcher
from semel.runtime.flow_control import FlowController
from semel.runtime.job import Advance, Attempt, ClaimLost, Job, Runtime, Settled

_WORTH_A_TIMER = 5.0
"""Polling finds a longer wait's end soon enough."""
_SLACK = 0.002
"""A timer may fire a little early, when the store would have nothing due yet."""


class Released(SemelError):
    """The worker is stopping, or flow control holds the handler, so the claim goes back unspent."""


class Crashed(SemelError):
    """The message has killed too many workers to be run again."""


class Committer:
    """Commits one handler's jobs, many in one transaction, and stores those that have failed."""

    def __init__(self, runtime: Runtime, controller: FlowController, advance: Advance) -> None:
        self._runtime = runtime
        self._controller = controller
        self._handler = controller.handler
        self._advance = advance
        self._commit_all = BatchRequest(runtime.reconnector, runtime.store.effects.commit)
        self._to_commit: Batcher[tuple[Job, Attempt], None] = Batcher(
            self._commit_shared, runtime.spawn
        )
        self._may_fail_halfway = not runtime.store.effects.can_roll_back

    async def end_work(
        self, jobs: list[Job], work: UnitOfWork, successors: Sequence[Claim]
    ) -> Attempt:
        """Commit the handler's own transaction, or else leave its writes for a shared one."""
        ttl = self._handler.ttl
        commit = Commit(work.claim, ttl, work.writes[work.sent :], work.outgoing)
        if self._handler.batch:
            others = [Commit(job.claim, ttl) for job in jobs[1:] if job.claim]
            commit = replace(commit, others=others, successors=successors)
        if self._may_fail_halfway:
            commit = self._with_envelopes(commit, jobs)
        if not work.transaction:
            return Attempt(commit)
        await work.transaction.commit(commit)
        if commit.outgoing:
            self._runtime.wake_relay()
        return Attempt()

    def _with_envelopes(self, commit: Commit, jobs: list[Job]) -> Commit:
        """A commit that can fail halfway must itself make the dead letters.

        Of several members with one ordering key, only the last can hold back the key.
        """
        members = [commit, *commit.others]
        last = {one.claim.ordering_key: one for one in members}
        first, *others = (
            replace(
                one,
                topic=one_line(job.ref.topic),
                envelope=job.encoded(),
                leaves_ordering_key=self._leaves_ordering_key(one.claim)
                or last[one.claim.ordering_key] is not one,
            )
            for one, job in zip(members, jobs, strict=True)
        )
        return replace(first, others=others) if others else first

    async def commit(self, attempts: list[Attempt]) -> None:
        """Commit what these have staged, and give each the error that it meets."""
        staged = [attempt for attempt in attempts if attempt.commit]
        commits = [attempt.commit for attempt in staged if attempt.commit]
        for attempt, error in zip(staged, await self._commit_all(commits), strict=True):
            # An unknown error comes back only if it has kept striking this commit alone.
            attempt.error = SemelError(str(error)) if isinstance(error, UnknownError) else error
            attempt.commit = None
        if any(commit.outgoing for commit in commits):
            self._runtime.wake_relay()

    def put(self, job: Job, attempt: Attempt) -> None:
        if attempt.commit or self._handler.breaker:  # a breaker must count the runs in their order
            self._to_commit.put((job, attempt), job.size)
        else:
            self._conclude(job, self._outcome(job, attempt), attempt.error)

    def postpone(self, job: Job, outcome: Waiting) -> None:
        """Leave a job to the store without running it."""
        self._conclude(job, outcome, None)

    async def _commit_shared(self, batch: list[tuple[Job, Attempt]]) -> None:
        await self.commit([attempt for _, attempt in batch])
        outcomes = [self._outcome(job, attempt) for job, attempt in batch]
        if self._handler.breaker:
            await self._count_for_breaker([job for job, _ in batch], outcomes)
        for (job, attempt), outcome in zip(batch, outcomes, strict=True):
            self._conclude(job, outcome, attempt.error)

    def _outcome(self, job: Job, attempt: Attempt) -> Done | Waiting | Dead:
        if (error := attempt.error) is None:
            return DONE
        if isinstance(error, Released | Fenced):
            return RELEASED
        if isinstance(error, Crashed):
            return KILLS_ITS_WORKER
        assert job.claim
        return attempt.outcome or after_failure(error, job.claim, self._handler.retry)

    async def _count_for_breaker(
        self, jobs: list[Job], outcomes: list[Done | Waiting | Dead]
    ) -> None:
        runs = [
            at for at, one in enumerate(outcomes) if isinstance(one, Done) or trips_breaker(one)
        ]
        opened = await self._controller.count([outcomes[at] is not DONE for at in runs])
        for at, is_open in zip(runs, opened, strict=True):
            if is_open and (claim := jobs[at].claim) and not isinstance(one := outcomes[at], Done):
                outcomes[at] = behind_breaker(one, claim, self._handler.retry)

    def _conclude(self, job: Job, outcome: Done | Waiting | Dead, error: Exception | None) -> None:
        claim = job.claim
        assert claim
        if isinstance(error, Fenced):
            self._let_go(job, claim, ClaimLost(error))
        elif isinstance(outcome, Done) or isinstance(error, PartialCommit):  # the store knows
            self._let_go(job, claim, Settled(outcome, claim.key))
        else:
            self._runtime.spawn(self._reschedule(job, claim, outcome))

    async def _reschedule(self, job: Job, claim: Claim, outcome: Waiting | Dead) -> None:
        request = reschedule_of(job, claim, outcome)
        if isinstance(outcome, Dead):
            request = replace(request, leaves_ordering_key=self._leaves_ordering_key(claim))
        if not await self._runtime.claims.reschedule(request):
            self._let_go(job, claim, ClaimLost(Fenced()))
            return
        if isinstance(outcome, Waiting) and outcome.delay < _WORTH_A_TIMER:
            asyncio.get_running_loop().call_later(outcome.delay + _SLACK, self._runtime.wake_poller)
        self._let_go(job, claim, Settled(outcome, claim.key))

    def _let_go(self, job: Job, claim: Claim, progress: Settled | ClaimLost) -> None:
        self._runtime.claims.let_go(claim)
        self._advance(job, progress)

    def _leaves_ordering_key(self, claim: Claim) -> bool:
        """Whether, as a dead letter, it lets the messages behind it run."""
        return claim.ordering_key is not None and self._handler.on_dead == "skip"


def reschedule_of(job: Job, claim: Claim, outcome: Waiting | Dead) -> Reschedule:
    reschedule = partial(
        Reschedule, claim, one_line(job.ref.topic), job.encoded(), error=outcome.error
    )
    if isinstance(outcome, Waiting) and not outcome.spent:
        deferred = outcome.deferred or claim.deferred_for > 0  # a release does not reset that clock
        kept = NO_FAILURES if outcome.for_eta else claim.history
        return reschedule(
            claim.attempts, claim.crashes, kept, delay=outcome.delay, deferred=deferred
        )
    # A worker's crash is no attempt, and a run that ends in an error clears all suspicion.
    attempts = claim.attempts + (outcome is not KILLS_ITS_WORKER)
    step = outcome.changed_step if isinstance(outcome, Dead) else None
    size = outcome.batch_size if isinstance(outcome, Waiting) else 1
    returns = {name: name_of(one) for name, one in (job.unreturned or {}).items()}
    details = outcome.cause, step, size, returns or None
    history = with_failure(claim.history, attempts, outcome.error or "", *details)
    if isinstance(outcome, Waiting):
        return reschedule(attempts, crashes=0, history=history, delay=outcome.delay)
    cause = cause_of(claim.handler, outcome.reason, outcome.error, history)
    return reschedule(attempts, crashes=0, history=history, reason=outcome.reason, cause=cause)
