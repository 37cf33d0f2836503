"""From the arguments of a `publish` to an envelope. No I/O."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias
from uuid import UUID

from semel.brokers.contract import RawMessage
from semel.brokers.raw_messages import flaw
from semel.dedupe.model import Outgoing
from semel.drivers.text import one_line
from semel.errors import Duration, NonRetryable, UsageError, seconds
from semel.messages import codecs
from semel.messages.envelope import Envelope, encode_envelope
from semel.messages.identity import ordering_key_of
from semel.messages.limits import Limits
from semel.messages.producers import id_text

MessageId: TypeAlias = str | int | UUID
IfUnrouted: TypeAlias = Literal["keep", "drop"]
OrderKey: TypeAlias = MessageId | tuple[MessageId, ...]

_SHORTEST_DELAY = 1e-6
"""Makes a message with `at` a timer, which can be cancelled, even if that time has passed."""


def check_topic(topic: object) -> None:
    if not (isinstance(topic, str) and topic and topic.isprintable()):
        raise UsageError(
            f'{one_line(repr(topic), 80)} is not a topic. Give a name such as "orders.paid".'
        )


def envelope_for(
    topic: str,
    payload: Any,
    id: MessageId,
    headers: Mapping[str, Any] | None,
    content_type: str | None,
    if_unrouted: IfUnrouted,
    limits: Limits,
) -> Envelope:
    check_topic(topic)
    message_id = checked_id(id)
    if if_unrouted not in ("keep", "drop"):
        raise UsageError(f'if_unrouted={if_unrouted!r} is not valid. Give "keep" or "drop".')
    body, content_type = codecs.encode(payload, content_type)
    syntax = codecs.syntax_of(content_type)
    try:
        limits.check_body(body)
        if codecs.may_be_too_deep(body, syntax, limits) and not isinstance(payload, bytes):
            codecs.parse(body, syntax, limits)
    except NonRetryable as error:
        raise UsageError(f"message for {topic!r}: {error}") from None
    raw = RawMessage(topic, body, message_id, content_type, headers=_plain_headers(headers or {}))
    if refusal := flaw(raw):  # now, or it would stand in the outbox for ever
        raise UsageError(f"message for {topic!r}: {refusal.error}")
    return Envelope(raw, drop_if_unrouted=if_unrouted == "drop")


def for_outbox(
    envelope: Envelope,
    delay: Duration | None,
    at: datetime | None = None,
    order_key: OrderKey | None = None,
) -> Outgoing:
    if delay is not None and at is not None:
        raise UsageError("delay= and at= both say when to send the message. Give one of the two.")
    if order_key is not None and not (delay is None and at is None):
        raise UsageError(
            "order_key= cannot go with delay= or at=, since a timer would hold back its key's "
            "later messages or be overtaken by them. Leave one of them out."
        )
    pause = seconds(delay or 0, "delay", zero=True) if at is None else _SHORTEST_DELAY
    time = None if at is None else instant(at, "at")
    key = None if order_key is None else _key(order_key)
    raw = envelope.raw
    return Outgoing(raw.topic, raw.message_id or "", encode_envelope(envelope), pause, time, key)


def checked_id(id: MessageId) -> str:
    if (message_id := id_text(id)) is None:
        raise UsageError(
            f"id={id!r} is not a message id. Give a non-empty string, integer or UUID."
        )
    return message_id


def instant(time: object, option: str) -> datetime:
    """A user's time in UTC, or an error that names `option`."""
    if not isinstance(time, datetime):
        raise UsageError(f"{option}={time!r} is not a time. Give a datetime with a time zone.")
    if time.utcoffset() is None:
        raise UsageError(
            f"{option}={time} has no time zone, so it could be any of many moments. "
            'Give it one, as with datetime.now(UTC) or tzinfo=ZoneInfo("Europe/Berlin").'
        )
    if abs(time.year - datetime.now(UTC).year) > 100:
        raise UsageError(f"{option}={time} is too far off. Give a time within a century.")
    return time.astimezone(UTC)


def _key(order_key: OrderKey) -> str:
    if not (text := id_text(order_key)):
        raise UsageError(
            f"order_key={one_line(repr(order_key), 80)} is not an ordering key. "
            "Give a non-empty string, an integer, a UUID, or a tuple of those."
        )
    return ordering_key_of(text)


def _plain_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    try:
        if not all(isinstance(name, str) for name in headers):
            raise TypeError("a name is not a string")
        plain: dict[str, Any] = codecs.plain(dict(headers), keep=(bytes,)) if headers else {}
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the headers cannot be sent ({error}). Use plain values.") from None
    return plain
