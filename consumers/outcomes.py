"""How a message's turn can end, and which ending a failure leads to. No I/O."""

import random
from datetime import timedelta
from typing import ClassVar, Literal, TypeAlias

from msgspec import Struct

from semel.dedupe.model import Claim, PartialCommit, TransactionEnded
from semel.envelope import ChangedStep
from semel.errors import (
    Reason,
    Reject,
    RetryLater,
    StepChanged,
    Unavailable,
    Unfit,
    UsageError,
    seconds,
)
from semel.retry import Retry, pause_after
from semel.text import describe, one_line

SUSPECT = 2
"""After this many owners have died, a message runs alone, so that the next death is its own."""
CRASHED = SUSPECT + 3

OutcomeName: TypeAlias = Literal["done", "duplicate", "skipped", "waiting", "dead"]


class Done(Struct, frozen=True):
    """Effects and record are committed."""

    name: ClassVar[OutcomeName] = "done"


class Duplicate(Struct, frozen=True):
    """The store has finished, or holds, another copy."""

    name: ClassVar[OutcomeName] = "duplicate"


class Skipped(Struct, frozen=True):
    """The handler's `when` does not want it."""

    name: ClassVar[OutcomeName] = "skipped"


class Waiting(Struct, frozen=True):
    """The store holds it for another run."""

    name: ClassVar[OutcomeName] = "waiting"
    delay: float
    error: str | None
    spent: bool = False
    """Whether this run counts as an attempt."""
    cause: BaseException | None = None
    put_off: bool = False
    """Whether the wait counts toward `give_up_after`."""


class Dead(Struct, frozen=True):
    """The store holds it for an operator."""

    name: ClassVar[OutcomeName] = "dead"
    reason: Reason
    error: str
    cause: BaseException | None = None
    changed_step: ChangedStep | None = None


Outcome: TypeAlias = Done | Duplicate | Skipped | Waiting | Dead
"""Each of these is durable, and so allows the acknowledgement."""

DONE, DUPLICATE, SKIPPED = Done(), Duplicate(), Skipped()
RELEASED = Waiting(0.0, None)
KILLS_ITS_WORKER = Dead(
    "crashed",
    f"its process died {CRASHED - SUSPECT} times while this message ran alone. "
    "Look for os._exit, a segfault or too much memory; then replay.",
)


def after_failure(error: BaseException, claim: Claim, policy: Retry) -> Waiting | Dead:
    error = _decisive(error)
    text = describe(error)
    attempt = claim.attempts + 1
    match error:
        case StepChanged():
            return Dead(error.reason, text, changed_step=ChangedStep(error.step, error.mismatch))
        case Unfit():
            return Dead(error.reason, text, error.__cause__)
        case PartialCommit():
            return Dead("partial", text)
        case Reject():
            return Dead("rejected", one_line(str(error)) or text, error)
        case TransactionEnded():  # it may have written outside the transaction: never repeat that
            return Dead("failed", text, error)
        case RetryLater() | Unavailable() if claim.deferred_for >= policy.give_up_after:
            limit = timedelta(seconds=policy.give_up_after)
            return Dead("failed", f"still put off after give_up_after, {limit}: {text}", error)
        case RetryLater():
            try:  # a subclass may have set any delay
                delay = seconds(error.delay, type(error).__name__, zero=True)
            except UsageError as wrong:
                return after_failure(wrong, claim, policy)
            return Waiting(delay, text, put_off=True)
        case Unavailable():
            return Waiting(random.uniform(0.1, 1), text, put_off=True)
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
    return error


def trips_breaker(outcome: Waiting | Dead) -> bool:
    """Whether the run failed in a way that a bad deploy or a vendor's outage would explain."""
    if isinstance(outcome, Waiting):
        return outcome.spent
    # Not if semel itself found the handler unsafe to run again: an open breaker would do just that.
    return outcome.reason == "failed" and not isinstance(outcome.cause, TransactionEnded | None)


def behind_breaker(failure: Waiting | Dead, claim: Claim, policy: Retry) -> Waiting | Dead:
    """An open breaker spends no attempts, until it has put one message off for too long."""
    if claim.deferred_for >= policy.give_up_after:
        return failure
    return Waiting(0, failure.error, put_off=True)
