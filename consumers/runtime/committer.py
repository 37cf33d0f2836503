"""Using a claim up: its record becomes `done` with the handler's effects, `waiting` or `dead`."""

import asyncio
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from semel.api.policies import after_failure, behind_breaker, trips_breaker
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import Claim, Commit, Fenced, PartialCommit, Reschedule
from semel.drivers.reconnect import BatchRequest
from semel.drivers.text import one_line
from semel.errors import SemelError, UnknownError
from semel.messages.envelope import with_failure
from semel.messages.outcomes import (
    DONE,
    KILLS_ITS_WORKER,
    RELEASED,
    Dead,
    Done,
    Outcome,
    Waiting,
)
from semel.runtime.batcher import Batcher
from semel.runtime.flow_control import FlowController
from semel.runtime.job import Job, Runtime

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

    def __init__(
        self,
        runtime: Runtime,
        controller: FlowController,
        settle: Callable[[Job, Outcome, bytes], None],
        lose: Callable[[Job, Exception], None],
    ) -> None:
        self._runtime = runtime
        self._controller = controller
        self._handler = controller.handler
        self._settle = settle
        self._lose = lose
        self._commit_all = BatchRequest(runtime.reconnector, runtime.store.effects.commit)
        self._to_commit: Batcher[Job, None] = Batcher(self._commit_shared, runtime.spawn)
        self._may_fail_halfway = not runtime.store.effects.can_roll_back

    async def commit(self, job: Job, work: UnitOfWork) -> None:
        """Commit the handler's own transaction, or else leave its writes for a shared one."""
        commit = Commit(work.claim, self._handler.ttl, work.writes[work.sent :], work.outgoing)
        if self._may_fail_halfway:  # such a commit must itself make the dead letter
            topic, leaves = one_line(job.ref.topic), self._leaves_ordering_key(work.claim)
            commit = replace(
                commit, topic=topic, envelope=job.encoded(), leaves_ordering_key=leaves
            )
        if not work.transaction:
            job.commit = commit
            return
        await work.transaction.commit(commit)
        if commit.outgoing:
            self._runtime.wake_relay()

    def finish(self, job: Job) -> None:
        """Take over a job whose attempt has ended."""
        if job.commit or self._handler.breaker:  # a breaker must count the runs in their order
            self._to_commit.put(job, job.size)
        else:
            self._conclude(job, self._outcome(job))

    async def _commit_shared(self, jobs: list[Job]) -> None:
        staged = [job for job in jobs if job.commit]
        commits = [job.commit for job in staged if job.commit]
        for job, error in zip(staged, await self._commit_all(commits), strict=True):
            # An unknown error comes back only if it has kept striking this commit alone.
            job.commit = None
            job.error = SemelError(str(error)) if isinstance(error, UnknownError) else error
        if any(commit.outgoing for commit in commits):
            self._runtime.wake_relay()
        outcomes = list(map(self._outcome, jobs))
        if self._handler.breaker:
            await self._count_for_breaker(jobs, outcomes)
        for job, outcome in zip(jobs, outcomes, strict=True):
            self._conclude(job, outcome)

    def _outcome(self, job: Job) -> Done | Waiting | Dead:
        if job.error is None:
            return DONE
        if isinstance(job.error, Released | Fenced):
            return RELEASED
        if isinstance(job.error, Crashed):
            return KILLS_ITS_WORKER
        assert job.claim
        return after_failure(job.error, job.claim, self._handler.retry)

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

    def _conclude(self, job: Job, outcome: Done | Waiting | Dead) -> None:
        claim = job.claim
        assert claim
        if isinstance(outcome, Done) or isinstance(job.error, PartialCommit | Fenced):
            self._let_go(job, claim, outcome)  # the store needs to hear no more
        else:
            self._runtime.spawn(self._reschedule(job, claim, outcome))

    async def _reschedule(self, job: Job, claim: Claim, outcome: Waiting | Dead) -> None:
        reschedule = reschedule_of(job, claim, outcome)
        if isinstance(outcome, Dead):
            reschedule = replace(reschedule, leaves_ordering_key=self._leaves_ordering_key(claim))
        if not await self._runtime.claims.reschedule(reschedule):
            job.error = Fenced()
        elif isinstance(outcome, Waiting) and outcome.delay < _WORTH_A_TIMER:
            asyncio.get_running_loop().call_later(outcome.delay + _SLACK, self._runtime.wake_poller)
        self._let_go(job, claim, outcome)

    def _let_go(self, job: Job, claim: Claim, outcome: Outcome) -> None:
        self._runtime.claims.let_go(claim)
        error, job.error = job.error, None
        if isinstance(error, Fenced):
            self._lose(job, error)
        else:
            self._settle(job, outcome, claim.key)

    def _leaves_ordering_key(self, claim: Claim) -> bool:
        """Whether, as a dead letter, it lets the messages behind it run."""
        return claim.ordering_key is not None and self._handler.on_dead == "skip"


def reschedule_of(job: Job, claim: Claim, outcome: Waiting | Dead) -> Reschedule:
    reschedule = partial(
        Reschedule, claim, one_line(job.ref.topic), job.encoded(), error=outcome.error
    )
    if isinstance(outcome, Waiting) and not outcome.spent:
        deferred = outcome.deferred or claim.deferred_for > 0  # a release does not reset that clock
        return reschedule(
            claim.attempts, claim.crashes, claim.history, delay=outcome.delay, deferred=deferred
        )
    # A worker's crash is no attempt, and a run that ends in an error clears all suspicion.
    attempts = claim.attempts + (outcome is not KILLS_ITS_WORKER)
    step = outcome.changed_step if isinstance(outcome, Dead) else None
    history = with_failure(claim.history, attempts, outcome.error or "", outcome.cause, step)
    if isinstance(outcome, Waiting):
        return reschedule(attempts, crashes=0, history=history, delay=outcome.delay)
    return reschedule(attempts, crashes=0, history=history, reason=outcome.reason)
