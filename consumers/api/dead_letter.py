"""Dead letters as a user sees them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from semel.errors import Mismatch
from semel.messages.envelope import Failure
from semel.messages.message import Message


class _JustDied:
    """What only `on_dead` is told. These are no fields, so `asdict` and `pickle` leave them out."""

    __slots__ = ("_exception", "_message")
    _message: Message

    @property
    def message(self) -> Message:
        """In `on_dead`: the message. Its `payload` raises if the body cannot be decoded."""
        if not hasattr(self, "_message"):
            raise AttributeError(
                "only a dead letter given to on_dead has .message. For a stored one, use "
                "app.dead_letters.show(id), which has the body, payload and headers."
            )
        return self._message

    @property
    def exception(self) -> BaseException | None:
        """In `on_dead`: what was raised, with its traceback, if anything was."""
        return getattr(self, "_exception", None)


@dataclass(frozen=True, slots=True)
class DeadLetter(_JustDied):
    """A message that has failed for good, and is kept in the store until an operator acts."""

    id: str
    """The dead letter's own id, which differs from `message_id`."""
    message_id: str | None
    handler: str
    topic: str
    reason: str
    error: str
    attempts: int
    died_at: datetime


def add_cause(dead_letter: DeadLetter, message: Message, exception: BaseException | None) -> None:
    object.__setattr__(dead_letter, "_message", message)
    object.__setattr__(dead_letter, "_exception", exception)


@dataclass(frozen=True, slots=True)
class LoggedStep:
    """An external call that a handler began for a message."""

    name: str
    state: Literal["done", "begun", "unknown", "unstorable", "changed"]
    """`begun` has no result yet, but may still get one. The last three need an operator."""
    key: str
    """The idempotency key, by which the external service can be asked."""
    began_at: datetime
    result: Any
    mismatch: Mismatch | None = field(default=None, kw_only=True)
    """Why a step is `changed`: its input differs, or its result does not fit `returns=`."""


@dataclass(frozen=True, slots=True)
class MessageStep(LoggedStep):
    """A logged step, with the message that it belongs to."""

    id: str
    """The dead letter's id."""
    message_id: str | None
    handler: str
    version: str | None
    """The dead letter's version. None if the message is not dead."""


@dataclass(frozen=True, slots=True)
class DeadLetterDetail(DeadLetter):
    """A dead letter with its body, its headers, its failed attempts and its steps."""

    body: bytes
    """The body as the broker delivered it, unless it has been edited."""
    payload: Any
    """The body decompressed and decoded; bytes if it cannot be decoded."""
    content_type: str | None
    content_encoding: str | None
    headers: Mapping[str, Any]
    history: Sequence[Failure]
    steps: Sequence[LoggedStep]
    version: str = ""
    """Pass it as `if_version=`. It changes with every edit, resolved step and replay."""


@dataclass(frozen=True, slots=True)
class DeadLetterGroup:
    """Dead letters that share a handler, a reason, an exception type and the line that raised it.

    Dead letters with no traceback are grouped by their error text, without its ids and numbers.
    """

    handler: str
    reason: str
    error: str
    """The error of one dead letter, as an example."""
    count: int
    first: datetime
    last: datetime
    id: str = ""
    """The group's id, to pass as the filter `group`."""
    exception: str | None = None
    location: str | None = None
    """Such as `billing.py:42 in book`."""


@dataclass(frozen=True, slots=True)
class Tally:
    """What a replay or an import did."""

    count: int
    skipped: Mapping[str, int]
    """How many were skipped, by the reason in words."""
