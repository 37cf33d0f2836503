"""The contract's values as rows, and back. Times are microseconds, and keys hex."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from semel.dedupe.formats import id_text, instant_of, storable, time_of
from semel.dedupe.model import Claim, ClaimRequest, Record, Step

T = TypeVar("T")

LAST_KEY = "g"
"""Sorts after every key in hex."""
_BINARY = frozenset({"content", "envelope", "history", "input", "result", "score"})
_TIMES = ("_at", "open_until", "next_run")
_READABLE = frozenset({"topic", "error"})


def row_of(value: Struct, **more: Any) -> dict[str, Any]:
    """A value as a table for a script."""
    row = asdict(value) | more
    for name, field in row.items():
        if isinstance(field, datetime):
            row[name] = instant_of(field)
        elif name in _READABLE:
            row[name] = storable(field)
    return row


def fence(claim: Claim) -> dict[str, Any]:
    return {"key": claim.key.hex(), "token": claim.token}


def request_row(request: ClaimRequest) -> dict[str, Any]:
    """As `row_of`, without the conversions that no field needs: every message comes this way."""
    return asdict(request) | {"key": request.key.hex()}


def as_read(dead_letter: Record) -> dict[str, Any]:
    """What a change must match, lest the dead letter has failed again or been edited since."""
    died_at = instant_of(dead_letter.changed_at)
    return {"key": dead_letter.key.hex(), "died_at": died_at, "envelope": dead_letter.envelope}


def fields_of(row: Mapping[bytes, Any]) -> dict[str, Any]:
    """Lua has one type for text and bytes, and one for numbers and times: the name tells which."""
    fields = {}
    for raw, value in row.items():
        name = raw.decode()
        if name.endswith(_TIMES):
            value = time_of(value)
        elif isinstance(value, bytes) and name not in _BINARY:
            value = id_text(value)
        fields[name] = value
    return fields


def value_of(kind: Callable[..., T], fields: dict[str, Any], *optional: str) -> T:
    """A Lua table cannot hold nil, so an `optional` field that is missing is None."""
    return kind(**dict.fromkeys(optional) | fields)


def claim_of(row: list[Any]) -> Claim:
    """By position, since every ordered message comes this way."""
    fields: list[Any] = [None if field is False else field for field in row]
    key, token, handler, message_id, content, life, attempts, crashes, deferred = fields[:9]
    envelope, history, ordering_key = fields[9:]
    names = bytes.fromhex(key.decode()), token, handler.decode(), id_text(message_id)
    past = attempts, crashes, deferred / 1_000_000
    return Claim(*names, content, life, *past, envelope, history, id_text(ordering_key))


def step_of(row: Mapping[bytes, Any]) -> Step:
    return value_of(Step, fields_of(row), "input")


def record_of(row: Mapping[bytes, Any]) -> Record:
    fields = {name: one for name, one in fields_of(row).items() if name in Record.__struct_fields__}
    steps = sorted(map(step_of, fields.get("steps", ())), key=lambda one: (one.began_at, one.name))
    fields |= {"key": bytes.fromhex(fields["key"]), "steps": tuple(steps)}
    return value_of(Record, fields, "message_id", "content")
