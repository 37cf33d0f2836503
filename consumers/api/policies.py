"""A handler's policies: retries, batches, rate limits and circuit breakers. No I/O."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum

from msgspec.structs import replace

from semel.dedupe.model import Claim, FlowControl, PartialCommit, TransactionEnded
from semel.drivers.text import describe, one_line
from semel.errors import (
    Duration,
    NonRetryable,
    Reject,
    RetryLater,
    StepChanged,
    Unavailable,
    UsageError,
    seconds,
)
from semel.messages.envelope import ChangedStep
from semel.messages.outcomes import Dead, Waiting

_DOUBLINGS = 64
_LARGEST_BATCH = 10_000

BOOKING_AHEAD = 0.5
"""How many seconds ahead a turn may be taken. That is the most that a worker's crash wastes."""

_RATE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:/\s*(\d*)\s*([smhd])\s*)?")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True, init=False)
class Retry:
    """A retry policy with exponential backoff.

    A message runs up to `attempts` times in all. The pause between attempts starts at `first` and
    doubles up to `cap`, and jitter takes off up to half. `give_up_after` limits how long a message
    may be deferred without spending an attempt, as by `RetryLater`.
    """

    attempts: int
    first: float
    cap: float
    give_up_after: float

    def __init__(
        self,
        attempts: int = 12,
        first: Duration = 1,
        cap: Duration = 600,
        give_up_after: Duration = timedelta(days=1),
    ) -> None:
        if not isinstance(attempts, int) or attempts < 1:
            raise UsageError(
                f"Retry: attempts={attempts!r} is not a count of runs. Give 1 or more."
            )
        vars(self).update(
            attempts=attempts,
            first=seconds(first, "Retry(first=)", zero=True),
            cap=seconds(cap, "Retry(cap=)", zero=True),
            give_up_after=seconds(give_up_after, "Retry(give_up_after=)"),
        )


def pause_after(attempt: int, policy: Retry) -> float:
    """Between half of the nominal pause and all of it, so that what failed together spreads out."""
    return _nominal(attempt, policy) * random.uniform(0.5, 1)


def span_of(policy: Retry) -> float:
    """The longest that all of a message's pauses can add up to."""
    growing = min(policy.attempts - 1, _DOUBLINGS)
    steady = (policy.attempts - 1 - growing) * _nominal(_DOUBLINGS, policy)
    return steady + sum(_nominal(attempt, policy) for attempt in range(1, growing + 1))


def _nominal(attempt: int, policy: Retry) -> float:
    return min(policy.cap, policy.first * 2.0 ** min(attempt - 1, _DOUBLINGS))


def after_failure(error: BaseException, claim: Claim, policy: Retry) -> Waiting | Dead:
    error = _decisive(error)
    text = describe(error)
    attempt = claim.attempts + 1
    match error:
        case StepChanged():
            return Dead(error.reason, text, changed_step=ChangedStep(error.step, error.mismatch))
        case NonRetryable():
            return Dead(error.reason, text, error.__cause__)
        case PartialCommit():
            return Dead("partial", text)
        case Reject():
            return Dead("rejected", one_line(str(error)) or text, error)
        case TransactionEnded():  # it may have written outside the transaction: never repeat that
            return Dead("failed", text, error)
        case RetryLater() | Unavailable() if claim.deferred_for >= policy.give_up_after:
            limit = timedelta(seconds=policy.give_up_after)
            return Dead("failed", f"still deferred after give_up_after, {limit}: {text}", error)
        case RetryLater():
            try:  # a subclass may have set any delay
                delay = seconds(error.delay, type(error).__name__, zero=True)
            except UsageError as wrong:
                return after_failure(wrong, claim, policy)
            return Waiting(delay, text, deferred=True)
        case Unavailable():
            return Waiting(random.uniform(0.1, 1), text, deferred=True)
        case _ if attempt >= policy.attempts:
            return Dead("failed", text, error)
        case _:
            return Waiting(pause_after(attempt, policy), text, spent=True, cause=error)


def _decisive(error: BaseException) -> BaseException:
    """A TaskGroup wraps the error that stopped it, with those of the tasks that it cancelled."""
    if isinstance(error, BaseExceptionGroup):
        for one in map(_decisive, error.exceptions):
            if len(error.exceptions) == 1 or isinstance(one, Reject | RetryLater | Unavailable):
                return one
    wrapped = getattr(error, "orig", None)  # SQLAlchemy wraps what strikes before a statement
    return wrapped if isinstance(wrapped, Unavailable) else error


def trips_breaker(outcome: Waiting | Dead) -> bool:
    """Whether the run failed in a way that a bad deploy or a vendor's outage would explain."""
    if isinstance(outcome, Waiting):
        return outcome.spent
    # Not if semel itself found the handler unsafe to run again: an open breaker would do just that.
    return outcome.reason == "failed" and not isinstance(outcome.cause, TransactionEnded | None)


def behind_breaker(failure: Waiting | Dead, claim: Claim, policy: Retry) -> Waiting | Dead:
    """An open breaker spends no attempts, until it has deferred one message for too long."""
    if claim.deferred_for >= policy.give_up_after:
        return failure
    return Waiting(0, failure.error, deferred=True)


@dataclass(frozen=True, init=False)
class Batch:
    """Give a handler a list of up to `size` messages, gathered for at most `wait` seconds."""

    size: int
    wait: float

    def __init__(self, size: int = 100, wait: Duration = 0.2) -> None:
        if type(size) is not int or not 1 <= size <= _LARGEST_BATCH:
            raise UsageError(
                f"Batch: size={size!r} is not a number of messages. "
                f"Give a whole number from 1 to {_LARGEST_BATCH:,}."
            )
        vars(self).update(size=size, wait=seconds(wait, "Batch(wait=)", zero=True))


@dataclass(frozen=True, init=False)
class Breaker:
    """A circuit breaker, shared by all workers.

    It pauses the handler after `failures` failed runs in a row. After each `cooldown` it lets one
    message try, and resumes the handler if that message succeeds.
    """

    failures: int
    cooldown: float

    def __init__(self, failures: int = 20, cooldown: Duration = 60) -> None:
        if not isinstance(failures, int) or failures < 1:
            raise UsageError(f"Breaker: failures={failures!r} is not a count. Give 1 or more.")
        vars(self).update(failures=failures, cooldown=seconds(cooldown, "Breaker(cooldown=)"))


class Flow(IntEnum):
    """How many messages a worker should take in."""

    NONE = 0
    TRICKLE = 1
    FULL = 2


def interval_of(rate: str | float) -> float:
    """The seconds between two runs. A bare number is so many a second."""
    match = _RATE.fullmatch(str(rate))
    if not match or not float(match[1]) or not int(match[2] or 1):
        raise UsageError(f'rate={rate!r} is not a rate. Write it as "50/s", "600/m" or "10/5h".')
    return seconds(int(match[2] or 1) * _UNITS[match[3] or "s"] / float(match[1]), "rate")


def flow_of(control: FlowControl, breaker: Breaker | None, now: datetime) -> Flow:
    if control.paused:
        return Flow.NONE
    if not (breaker and control.open_until):
        return Flow.FULL
    return Flow.NONE if now < control.open_until else Flow.TRICKLE


def take_trial(breaker: Breaker, control: FlowControl, now: datetime) -> tuple[FlowControl, bool]:
    """Whether a message may run. The one that an open breaker lets try shuts the others out."""
    flow = flow_of(control, breaker, now)
    if flow is Flow.TRICKLE:
        control = replace(control, open_until=now + timedelta(seconds=breaker.cooldown))
    return control, flow is not Flow.NONE


def count_runs(
    breaker: Breaker, failed: Sequence[bool], control: FlowControl, now: datetime
) -> tuple[FlowControl, list[bool]]:
    """For each run in turn, whether it leaves the breaker open."""
    failures, is_open = control.failures, []
    for failure in failed:
        failures = failures + 1 if failure else 0
        is_open.append(failures >= breaker.failures)
    open_until = now + timedelta(seconds=breaker.cooldown) if is_open[-1] else None
    return replace(control, failures=failures, open_until=open_until), is_open


def take_turns(
    interval: float, wanted: int, control: FlowControl, now: datetime
) -> tuple[FlowControl, list[float]]:
    """Seconds until each of the next turns. Those within BOOKING_AHEAD are the caller's."""
    # The upper bound forgets turns that were spaced for a lower rate than today's.
    first = min(max(((control.next_run or now) - now).total_seconds(), 0), BOOKING_AHEAD + interval)
    waits = [first + place * interval for place in range(wanted)]
    taken = sum(wait <= BOOKING_AHEAD for wait in waits)
    next_run = now + timedelta(seconds=first + taken * interval)
    return replace(control, next_run=next_run), waits
