"""What the runtime keeps in a store as opaque msgpack: a whole message, and its failures.

These are stored formats. A field may be added, with a default; none may be renamed or removed.
"""

from datetime import UTC, datetime
from typing import Any

import msgspec
from msgspec import Struct

from semel.brokers.contract import RawMessage
from semel.drivers.text import traceback_of
from semel.errors import Mismatch

_FIRST_KEPT, _LAST_KEPT = 5, 15


class Envelope(Struct, frozen=True, omit_defaults=True, gc=False):
    raw: RawMessage = msgspec.field(name="parcel")
    assigned_id: str | None = None
    """An operator's `--as-id`, which beats every other rule."""
    drop_if_unrouted: bool = False
    """For the outbox."""
    original: bytes | None = None
    """Once a dead letter with no record is edited: its first content hash, empty if it had none."""


class ChangedStep(Struct, frozen=True):
    name: str
    mismatch: Mismatch


class Failure(Struct, frozen=True, omit_defaults=True):
    """One attempt's error."""

    at: datetime
    attempt: int
    error: str
    traceback: str | None = None
    changed_step: ChangedStep | None = None
    """The step that made the message a `step-changed` dead letter."""
    batch_size: int = 1
    """Above 1 if the message did not fail alone, but with a whole batch of that size."""
    returns: dict[str, Any] | None = None
    """For each step that was begun and did not return, the name of its `returns=` type."""


encode_envelope = msgspec.msgpack.Encoder().encode
decode_envelope = msgspec.msgpack.Decoder(Envelope).decode

NO_FAILURES = encode_envelope([])
"""The history of a task that has been made to wait for its eta. One that has not has none."""


def failures_in(history: bytes | None) -> list[Failure]:
    return msgspec.msgpack.decode(history, type=list[Failure]) if history else []


def with_failure(
    history: bytes | None,
    attempt: int,
    error: str,
    cause: BaseException | None = None,
    changed_step: ChangedStep | None = None,
    batch_size: int = 1,
    returns: dict[str, Any] | None = None,
) -> bytes:
    """The history with one more failure. A long one keeps how it began and how it stands."""
    failures = failures_in(history)
    traceback = None if cause is None else traceback_of(cause)
    details = traceback, changed_step, batch_size, returns
    failures.append(Failure(datetime.now(UTC), attempt, error, *details))
    del failures[_FIRST_KEPT:-_LAST_KEPT]
    return encode_envelope(failures)
