"""Which messages of a batch handler run together: at first, and after a failure."""

from collections import deque
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from semel.api.policies import Batch, Retry, after_failure
from semel.dedupe.model import Claim, Fenced, PartialCommit, TransactionEnded
from semel.messages.envelope import failures_in
from semel.messages.outcomes import Waiting
from semel.runtime.committer import Released
from semel.runtime.job import Attempt, Job, Runtime
from semel.runtime.tasks import Sleeper

_DOUBT = 2
"""After this many messages in a row have failed alone, the next is picked far from them."""
_CERTAINTY = 5
"""After this many, the handler is taken to fail for everything."""
_BEHIND_A_FAILURE = "an earlier message with the same ordering key has failed."

Endings = list[tuple[Job, Attempt]]


class Gatherer:
    """Offers a batch once it is full or has waited. It may then grow until a runner takes it."""

    def __init__(self, batch: Batch, runtime: Runtime, offer: Callable[[list[Job]], None]) -> None:
        self._batch = batch
        self._runtime = runtime
        self._offer = offer
        self._open: list[Job] = []
        self._sleeper = Sleeper()
        runtime.limiter.watchers.append(self._close_at_stop)

    def add(self, jobs: list[Job]) -> None:
        """These stay together, since one ordering key must not be in two batches at once."""
        if len(self._open) + len(jobs) > self._batch.size:
            self.close(self._open)
        if not self._open:
            self._sleeper = Sleeper()
            self._runtime.spawn(self._offer_in_time(self._open, self._sleeper))
        self._open += jobs
        if len(self._open) == self._batch.size:
            self.close(self._open)

    def close(self, batch: list[Job]) -> None:
        if batch is self._open:
            self._open = []
            self._sleeper.wake()

    def _close_at_stop(self) -> None:
        if self._runtime.limiter.stopping:
            self.close(self._open)

    async def _offer_in_time(self, batch: list[Job], sleeper: Sleeper) -> None:
        await sleeper.sleep(self._batch.wait)
        self._offer(batch)


def has_failed_alone(job: Job) -> bool:
    """Such a message is retried alone, or each of its attempts would spoil a batch."""
    claim = _claim(job)
    return bool(claim.attempts) and any(
        last.batch_size == 1 for last in failures_in(claim.history)[-1:]
    )


def first_parts(jobs: list[Job]) -> list[list[Job]]:
    return [jobs[:1], jobs[1:]] if has_failed_alone(jobs[0]) else [jobs]


class Narrowing:
    """Halves a batch that fails, until it has found the messages at fault. No I/O.

    Of the members with one ordering key, only the first has a claim of its own. So a later one can
    be blamed only after those ahead have been committed. And when a member is blamed, those behind
    it are let go: the store has kept them waiting all along.
    """

    def __init__(self, parts: list[list[Job]], retry: Retry) -> None:
        self._parts = deque(parts)
        self._retry = retry
        self._left = {job: _claim(job).ordering_key for part in parts for job in part}
        """The members that have no ending yet, in order."""
        self._blamed: dict[Job, Attempt] = {}
        self._failure: tuple[Exception, int] | None = None
        """The first error of several members together, and how many they were."""
        self._strikes = 0

    def next_part(self) -> list[Job]:
        """The members to run next; none once all have an ending."""
        if _DOUBT <= self._strikes < _CERTAINTY and (free := self._firsts(self._left)):
            return [free[(len(free) - 1) >> (self._strikes - _DOUBT)]]
        while self._parts:
            if part := [job for job in self._parts.popleft() if self._may_run(job)]:
                return part
        return []

    def successors(self, part: list[Job]) -> list[Claim]:
        """The claims that the part's commit must keep, for later parts to run."""
        members, keys = set(part), {self._left[job] for job in part} - {None}
        later = (job for job, key in self._left.items() if key in keys and job not in members)
        return list(map(_claim, self._firsts(later))) if keys else []

    def note(self, part: list[Job], attempt: Attempt) -> Endings:
        """Learn how a part's run has ended. Returns the members whose own ending is now known."""
        error = attempt.error
        if error is None or isinstance(error, PartialCommit):  # the store has recorded it for all
            self._strikes, keys = 0, {self._left.pop(job) for job in part} - {None}
            return [(job, attempt) for job in part] + self._endings(keys if error else set())
        if isinstance(error, Fenced) and len(part) > 1:
            return self.blame(part, Released())  # each then learns whether its own claim holds
        if isinstance(error, Released | Fenced | TransactionEnded):  # these forbid another run
            return self.blame(part, error)
        if attempt.blamed:
            self._blamed |= {part[at]: Attempt(error=why) for at, why in attempt.blamed.items()}
            self._parts.appendleft(part)
        elif len(part) == 1:
            self._blamed[part[0]] = attempt
            self._strikes += 1
            if self._strikes == _CERTAINTY and self._failure:
                rest = list(filter(self._may_run, self._left))
                self._parts = deque([job] for job in self._postpone(rest, *self._failure))
        elif self._is_first_deferral(part, error):
            self._parts.appendleft(self._postpone(part, error, len(part)))
        else:
            self._failure = self._failure or (error, len(part))
            self._parts.extendleft((part[len(part) // 2 :], part[: len(part) // 2]))
        return self._endings(set())

    def blame(self, jobs: list[Job], error: Exception) -> Endings:
        self._blamed |= {job: Attempt(error=error) for job in jobs}
        return self._endings(set())

    def _is_first_deferral(self, part: list[Job], error: Exception) -> bool:
        """An outage or `RetryLater` is the whole batch's, until it strikes a member again."""
        if any(_claim(job).deferred_for for job in part):
            return False
        outcome = after_failure(error, _claim(part[0]), self._retry)
        return isinstance(outcome, Waiting) and outcome.deferred

    def _postpone(self, jobs: list[Job], error: Exception, size: int) -> list[Job]:
        """Have them come back together. Returns those that would be dead letters instead."""
        waits: dict[int, Waiting] = {}
        for job in jobs:
            if isinstance(outcome := after_failure(error, _claim(job), self._retry), Waiting):
                text = f"{outcome.error} (in a batch of {size})"
                outcome = replace(outcome, error=text, batch_size=size)
                outcome = waits.setdefault(_claim(job).attempts, outcome)
                self._blamed[job] = Attempt(error=error, outcome=outcome)
        return list(filter(self._may_run, jobs))

    def _endings(self, blocked: set[str | None]) -> Endings:
        """The blamed members that have none ahead of them, and all behind a blamed one."""
        endings: Endings = []
        ahead: set[str | None] = set()
        for job, key in self._left.items() if self._blamed or blocked else ():
            if key is not None and key in blocked:
                endings.append((job, Attempt(error=Fenced(_BEHIND_A_FAILURE))))
            elif job in self._blamed:
                blocked.add(key)
                if key is None or key not in ahead:
                    endings.append((job, self._blamed[job]))
            else:
                ahead.add(key)
        for job, _ in endings:
            del self._left[job]
            self._blamed.pop(job, None)
        return endings

    def _may_run(self, job: Job) -> bool:
        return job in self._left and job not in self._blamed

    def _firsts(self, jobs: Iterable[Job]) -> list[Job]:
        """Those that have none of the others ahead of them."""
        firsts: dict[Job | str, Job] = {}
        for job in jobs:
            firsts.setdefault(self._left[job] or job, job)
        return list(firsts.values())


def _claim(job: Job) -> Claim:
    assert job.claim
    return job.claim
