"""What semel raises, and what a handler raises to steer semel."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parsedate_to_datetime
from typing import Literal, TypeAlias

Duration: TypeAlias = float | timedelta
Reason: TypeAlias = Literal[
    "failed",
    "rejected",
    "undecodable",
    "invalid",
    "no-id",
    "no-handler",
    "expired",
    "too-large",
    "conflict",
    "crashed",
    "aborted",
    "partial",
    "step-unknown",
    "step-changed",
]
Mismatch: TypeAlias = Literal["input", "result"]
"""Why a logged step does not fit: its input differs, or its result does not fit `returns=`."""

_CENTURY = 100 * 365 * 86400


class SemelError(Exception):
    """Base of semel's own errors. The text is one line: subject, fault and remedy."""


class UsageError(SemelError):
    """The app, a URL or an argument is wrong; trying again will not help."""


class Unavailable(SemelError):
    """The broker or the store cannot be used right now. The request may have been applied."""


class UnknownError(Unavailable):
    """A server's or driver's error that its adapter's table does not list. It is the `__cause__`.

    A worker retries it as an outage, unless it keeps striking one message alone.
    """


class PublishError(SemelError):
    """The broker refused a message or had nowhere to route it."""


class StaleVersion(SemelError):
    """A change to a dead letter was refused, since the dead letter changed after it was read."""

    def __init__(self, id: str) -> None:
        super().__init__(
            f"dead letter {id!r} has changed since you opened it, so your change was not made. "
            "Someone has edited, resolved, replayed or discarded it. Look at it again."
        )


class NonRetryable(SemelError):
    """No retry can help this message: it becomes a dead letter for `reason`."""

    def __init__(self, reason: Reason, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class StepChanged(NonRetryable):
    """A logged step does not fit the run that has reached it."""

    def __init__(self, step: str, mismatch: Mismatch, text: str) -> None:
        super().__init__("step-changed", text)
        self.step = step
        self.mismatch = mismatch


class Reject(Exception):
    """Raise in a handler to make the message a dead letter now."""


class RetryLater(Exception):
    """Raise in a handler to run the message again after `delay`, without spending an attempt."""

    delay = 1.0  # for a subclass that has an __init__ of its own

    def __init__(self, delay: Duration) -> None:
        self.delay = seconds(delay, "RetryLater", zero=True)
        super().__init__(f"asked to run again in {timedelta(seconds=self.delay)}")


class NotApplied(Exception):
    """Raise in a step's `act` or `reconcile` to say that the external call had no effect.

    `retry_after` is a duration, or the text of a Retry-After header. Any other text is shown as the
    reason.
    """

    retry_after: float | None = None

    def __init__(self, retry_after: Duration | str | None = None) -> None:
        # This must not raise: any other error would leave the call in doubt.
        with suppress(UsageError, ValueError, OverflowError):
            if retry_after is not None:
                wait = _wait_in(retry_after) if isinstance(retry_after, str) else retry_after
                self.retry_after = seconds(wait, "retry_after", zero=True)
        reason = f": {retry_after}" if retry_after and self.retry_after is None else ""
        super().__init__(f"the external call had no effect{reason}")


def _wait_in(header: str) -> float:
    with suppress(ValueError):
        return float(header)
    date = parsedate_to_datetime(header)
    return max(0, (date.replace(tzinfo=date.tzinfo or UTC) - datetime.now(UTC)).total_seconds())


def seconds(duration: Duration, subject: str, *, zero: bool = False) -> float:
    """A user's duration as seconds, or an error that names `subject`."""
    value = duration.total_seconds() if isinstance(duration, timedelta) else duration
    is_number = isinstance(value, int | float) and value is not True  # ttl=True is not one second
    if is_number and 0 <= value <= _CENTURY and (value or zero):
        return float(value)
    least = "zero or more" if zero else "above zero"
    raise UsageError(
        f"{subject}: {duration!r} is not a duration. "
        f"Give seconds or a timedelta, {least} and within a century."
    )
