"""The contract's values as rows, and back. Times are microseconds, and message ids bytes."""

import time
from collections.abc import Callable
from sqlite3 import Row
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from semel.dedupe.formats import id_bytes, id_text, instant_of, storable, time_of
from semel.dedupe.model import Record

T = TypeVar("T")

_TIMES = frozenset(
    {"began_at", "changed_at", "created_at", "due_at", "ended_at", "expires_at", "seen_at"}
    | {"first", "last", "next_run", "oldest", "open_until", "since", "until"}
)


def row_of(value: Struct, **more: Any) -> dict[str, Any]:
    """A value as the named arguments of a statement."""
    fields = asdict(value)
    for name in _TIMES.intersection(fields):
        fields[name] = instant_of(fields[name])
    for name in {"topic", "error"}.intersection(fields):
        fields[name] = storable(fields[name])
    if "message_id" in fields:
        fields["message_id"] = id_bytes(fields["message_id"])
    return fields | more


def as_read(letter: Record) -> dict[str, Any]:
    """What a change must match, lest the letter has died again since."""
    return {"key": letter.key, "died_at": instant_of(letter.changed_at)}


def value_of(kind: Callable[..., T], row: Row, **more: Any) -> T:
    """Build a value from a row whose columns are named as its fields."""
    fields = dict(row)
    for name in _TIMES.intersection(fields):
        fields[name] = None if fields[name] is None else time_of(fields[name])
    if "message_id" in fields:
        fields["message_id"] = id_text(fields["message_id"])
    return kind(**fields | more)


def now() -> int:
    return time.time_ns() // 1000


def later(start: int, seconds: float | None) -> int | None:
    return None if seconds is None else start + round(seconds * 1e6)
