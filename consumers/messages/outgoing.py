"""From the arguments of a `publish` to an envelope. No I/O."""

from collections.abc import Mapping
from typing import Any, Literal, TypeAlias
from uuid import UUID

from semel.brokers.contract import RawMessage
from semel.brokers.raw_messages import flaw
from semel.dedupe.model import Outgoing
from semel.drivers.text import one_line
from semel.errors import Duration, NonRetryable, UsageError, seconds
from semel.messages import codecs
from semel.messages.envelope import Envelope, encode_envelope
from semel.messages.limits import Limits
from semel.messages.producers import id_text

MessageId: TypeAlias = str | int | UUID
IfUnrouted: TypeAlias = Literal["keep", "drop"]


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
    message_id = id_text(id)
    if message_id is None:
        raise UsageError(f"id={id!r} is no message id. Give a non-empty string, integer or UUID.")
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


def for_outbox(envelope: Envelope, delay: Duration | None) -> Outgoing:
    raw = envelope.raw
    pause = seconds(delay or 0, "delay", zero=True)
    return Outgoing(raw.topic, raw.message_id or "", encode_envelope(envelope), pause)


def _plain_headers(headers: Mapping[str, Any]) -> dict[str, Any]:
    try:
        if not all(isinstance(name, str) for name in headers):
            raise TypeError("a name is not a string")
        plain: dict[str, Any] = codecs.plain(dict(headers), keep=(bytes,)) if headers else {}
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"the headers cannot be sent ({error}). Use plain values.") from None
    return plain
