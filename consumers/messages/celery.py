"""Celery's message protocol 2, and kombu's tagged values. No I/O, and no import of either.

Whatever cannot be read raises `NonRetryable`, with the reason of its dead letter.
"""

import base64
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

from semel.brokers.contract import RawMessage
from semel.drivers.text import one_line
from semel.errors import NonRetryable
from semel.messages import codecs, numerals
from semel.messages.message import Message
from semel.messages.validation import Validator

_TAG = {"__type__", "__value__"}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": datetime.fromisoformat,
    "date": lambda text: datetime.fromisoformat(text).date(),
    "time": time.fromisoformat,
    "bytes": str.encode,
    "base64": lambda text: base64.b64decode(text, validate=True),
}
_WORKFLOWS = {
    "chain": "is part of a chain",
    "chord": "is part of a chord",
    "callbacks": "has callbacks (link=)",
    "errbacks": "has error callbacks (link_error=)",
}
_CENTURY = timedelta(days=36500)


def task_of(raw: RawMessage) -> str:
    """Celery names the task in a header. A test, or `semel publish`, may use the topic instead."""
    return str(raw.headers.get("task") or raw.topic)


def arguments_in(message: Message) -> tuple[list[Any], dict[str, Any]]:
    """The call's arguments, by position and by name."""
    _check_format(message)
    match restored(message.payload) if has_tags(message) else message.payload:
        case [list(positional), dict(named), dict(workflow)]:
            _check_alone(workflow)
            return positional, named
        case [list(positional), dict(named)] | [list(positional), dict(named), None]:
            return positional, named
    raise NonRetryable(
        "undecodable",
        "the body is not a call in Celery's protocol 2, such as "
        '[[1, "a"], {"name": 2}]. Have the producer use task_protocol = 2.',
    )


def _check_format(message: Message) -> None:
    if codecs.syntax_of(message.content_type) not in ("json", "msgpack"):
        kind = codecs.media_type(message.content_type)
        name = "pickle" if kind == "application/x-python-serialize" else one_line(kind, 80)
        raise NonRetryable(
            "undecodable",
            f"the task was sent as {name}, which semel never loads. "
            'Give the producer task_serializer = "json", and send the task again.',
        )
    if (compression := message.headers.get("compression")) not in (None, "application/x-gzip"):
        raise NonRetryable(
            "undecodable",
            f"the task was compressed as {one_line(str(compression), 80)}, which semel does not "
            'read. Give the producer task_compression = "gzip", and send the task again.',
        )


def _check_alone(workflow: Mapping[str, Any]) -> None:
    for member, fault in _WORKFLOWS.items():
        if workflow.get(member):
            raise NonRetryable(
                "invalid",
                f"the task {fault}, and semel would not run what follows it. Route such tasks to "
                f"a Celery worker. To run this one alone, edit {member!r} to null, then replay.",
            )


def has_tags(message: Message) -> bool:
    """Whether the payload may hold tagged values. kombu writes them only in JSON."""
    return b'"__type__"' in message.body and codecs.syntax_of(message.content_type) == "json"


def restored(value: Any) -> Any:
    """A copy in which each `{"__type__": ..., "__value__": ...}` is what its producer passed."""
    kind = type(value)
    if kind is list or kind is tuple:
        return kind(map(restored, value))
    if kind is not dict:
        return value
    if value.keys() == _TAG:
        return _untagged(value["__type__"], value["__value__"])
    return {name: restored(item) for name, item in value.items()}


def _untagged(tag: Any, text: Any) -> Any:
    if not (isinstance(tag, str) and tag in _FROM_TEXT):
        raise NonRetryable(
            "undecodable",
            f"a value is tagged {one_line(repr(tag), 80)}, a type that only its producer knows. "
            "Send plain values, or edit the dead letter; then replay.",
        )
    if tag == "uuid" and isinstance(text, dict):
        text = text.get("hex")
    try:
        if isinstance(text, str):
            return _FROM_TEXT[tag](text)
    except (ValueError, ArithmeticError):
        pass
    raise NonRetryable(
        "undecodable",
        f"a value is tagged {tag!r}, and {one_line(repr(text), 80)} is not one. "
        "Edit the dead letter, then replay.",
    )


def converted(value: Any, validator: Validator, body: bytes) -> Any:
    """A restored value as the validator's type. Raises ValueError if it is not one."""
    result = validator.convert(value, body, None)
    # msgspec and pydantic both take a Decimal or a huge integer for a float, and round it.
    if (given := _exact_numbers(value)) and (lost := given - _exact_numbers(result)):
        floats = set(numerals.leaves(result, float))
        for number in (one for one in lost if float(one) in floats):
            raise ValueError(f"{number} was sent as an exact number, and would become a float")
    return result


def _exact_numbers(value: Any) -> Counter[Decimal]:
    huge = [Decimal(one) for one in numerals.leaves(value, int) if abs(one) > 2**53]
    return Counter([*filter(Decimal.is_finite, numerals.leaves(value, Decimal)), *huge])


def pending_eta(headers: Mapping[str, Any], now: datetime) -> datetime | None:
    """The time to wait for. None also where `check_times` will refuse the task in any case."""
    try:
        eta = check_times(headers, now)
    except NonRetryable:
        return None
    return eta if eta and eta > now else None


def check_times(headers: Mapping[str, Any], now: datetime) -> datetime | None:
    """Raise if the task has expired, or will have by its eta. Returns the eta."""
    eta, expires = _time_in(headers, "eta"), _time_in(headers, "expires")
    if expires and expires <= max(now, eta or now):
        raise NonRetryable(
            "expired",
            "the task could not start before its producer's expires=. "
            "Discard it, or run it late: replay it with --force.",
        )
    if eta and eta - now > _CENTURY:
        raise NonRetryable("invalid", "the task's eta is over a century away. Discard it.")
    return eta


def _time_in(headers: Mapping[str, Any], name: str) -> datetime | None:
    if not (text := headers.get(name)):
        return None
    try:
        moment = datetime.fromisoformat(text)
    except (TypeError, ValueError):
        raise NonRetryable(
            "invalid",
            f"the task's {name}, {one_line(repr(text), 80)}, is not an ISO 8601 time. "
            "Correct the producer, and send the task again.",
        ) from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)  # as a Celery worker reads it
