"""From an envelope to what a handler is given: decode, identify, validate. No I/O.

Whatever cannot be read raises `NonRetryable`, with the reason of its dead letter.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from semel.api.handler import Handler
from semel.brokers.contract import RawMessage
from semel.dedupe.model import ClaimRequest
from semel.drivers.text import describe, one_line
from semel.errors import NonRetryable, Reason
from semel.messages import celery, codecs
from semel.messages.envelope import Envelope
from semel.messages.identity import (
    by_content,
    check_identifying,
    content_hash,
    ordering_key_of,
    record_key,
    selection_hash,
)
from semel.messages.limits import Limits
from semel.messages.message import Message
from semel.messages.producers import CLOUD_EVENT, id_text, producer_id, unwrap_cloud_event
from semel.messages.selectors import Missing, Pick
from semel.messages.snapshots import snapshot
from semel.messages.validation import INVALID_REMEDY, Validator, validator_of


class DecodedMessage:
    """One envelope, as one handler reads it."""

    __slots__ = ("_is_wanted", "_syntax", "envelope", "handler", "message")

    def __init__(self, handler: Handler, envelope: Envelope, limits: Limits) -> None:
        self.handler = handler
        self.envelope = envelope
        self._is_wanted = not handler.when
        raw = envelope.raw
        body = codecs.inflate(raw, limits)
        if codecs.media_type(raw.content_type) == CLOUD_EVENT:
            raw = unwrap_cloud_event(raw, body, limits)
            body = raw.body
        syntax = _syntax_for(handler, raw)
        # A copy, since the envelope is encoded only after a failure, and must be as it came.
        headers = snapshot(raw.headers) if raw.headers else {}
        # A task's routing key can differ between copies, as when RabbitMQ has delayed one.
        topic = handler.task.name if handler.task else raw.topic
        facts = producer_id(raw) or "", topic, body, headers, raw.content_type
        self.message = Message(*facts, partial(codecs.parse, body, syntax, limits))
        self._syntax: codecs.Syntax | None = syntax
        if handler.decode:  # it is given the message as semel would read it
            decode = partial(_call, "decode", handler.decode, self.message, "undecodable")
            self.message = Message(*facts, decode)
            # What it returns is not the body, but what it makes of fields may still be all text.
            self._syntax = syntax if syntax == "fields" else None

    def is_wanted(self) -> bool:
        if not self._is_wanted and (when := self.handler.when):
            self._is_wanted = bool(_call("when", when, self.message, "invalid"))
        return self._is_wanted

    def identify(self) -> ClaimRequest:
        handler, message = self.handler, self.message
        message.id = self.envelope.assigned_id or self._id()
        key = record_key(handler.app, handler.name, message.id, message.topic if handler.id else "")
        content = self._content_hash()
        ordering_key = (
            ordering_key_of(self._name("order_by", handler.order_by, "invalid"))
            if handler.order_by
            else None
        )
        ignores_conflict = handler.on_conflict == "ignore"
        return ClaimRequest(
            key, handler.name, message.id, content, b"", ordering_key, ignores_conflict
        )

    def argument(self) -> Any:
        """The handler's first argument."""
        signature, message = self.handler.signature, self.message
        if task := self.handler.task:
            return task.validated(message)
        payload = message.payload
        # What `decode` returns may hold Decimals, whatever the annotation.
        validator = signature.validator or (self.handler.decode and validator_of(Any))
        if not validator:
            return message if signature.wants_message else payload
        try:
            argument = self._converted(validator)
        except ValueError as error:
            raise NonRetryable(
                "invalid",
                f"the payload is not a valid {validator.name}: {one_line(str(error), 600)}. "
                f"{INVALID_REMEDY}",
            ) from None
        if not signature.wants_message:
            return argument
        facts = message.id, message.topic, message.body, message.headers, message.content_type
        return message if argument is payload else Message(*facts, lambda: argument)

    def _converted(self, validator: Validator) -> Any:
        """kombu's tagged values stay as they were sent, unless the annotation has no room for that.

        So a handler that takes a dict and reads the tags itself goes on working.
        """
        message = self.message
        try:
            return validator.convert(message.payload, message.body, self._syntax)
        except ValueError:
            if not celery.has_tags(message):
                raise
        return celery.converted(celery.restored(message.payload), validator, message.body)

    def _content_hash(self, *, as_id: bool = False) -> bytes:
        pick, message = self.handler.content, self.message
        content = _call("content", pick, message, "invalid") if pick else message.payload
        if as_id:
            check_identifying(content)
        try:
            return (selection_hash if pick else content_hash)(message.topic, content)
        except (TypeError, ValueError, RecursionError) as error:
            raise NonRetryable(
                "invalid",
                f"its content cannot be compared ({describe(error)}). "
                "Have decode= and content= return plain values or models.",
            ) from None

    def _id(self) -> str:
        if self.handler.id is by_content:
            return self._content_hash(as_id=True).hex()
        if self.handler.id:
            return self._name("id", self.handler.id, "no-id")
        if self.message.id:
            return self.message.id
        raise NonRetryable(
            "no-id", 'the message has no id. Set message_id when publishing, or pass id="order.id".'
        )

    def _name(self, option: str, pick: Pick, reason: Reason) -> str:
        value = _call(option, pick, self.message, reason)
        if name := id_text(value) or id_text(celery.restored(value)):
            return name
        raise NonRetryable(
            reason,
            f"{option}= gave {one_line(repr(value), 80)}. "
            "Have it give a non-empty string, an integer, a UUID, or a tuple of those.",
        )


def best_effort_message(handler: Handler | None, envelope: Envelope, limits: Limits) -> Message:
    """As the handler would see it. With no handler, or a body that cannot be opened, as it came."""
    with suppress(NonRetryable):
        if handler:
            return DecodedMessage(handler, envelope, limits).message
    raw = envelope.raw

    def parse() -> Any:
        return codecs.parse(codecs.inflate(raw, limits), codecs.syntax_of(raw.content_type), limits)

    return Message("", raw.topic, raw.body, snapshot(raw.headers), raw.content_type, parse)


def _syntax_for(handler: Handler, raw: RawMessage) -> codecs.Syntax:
    # With `decode`, the annotation describes what that returns, and says nothing of the body.
    wanted = "any" if handler.decode else handler.signature.wanted
    if raw.flat and wanted != "bytes":
        return "fields"
    return codecs.syntax_of(raw.content_type, wanted)


def _call(option: str, function: Callable[[Message], Any], message: Message, reason: Reason) -> Any:
    """Call a user's function. Its failure is this message's, never the worker's."""
    try:
        return function(message)
    except NonRetryable:
        raise
    except Missing as error:
        raise NonRetryable(
            reason, f"{error}, which {option}= names. Correct one of them."
        ) from None
    except (Exception, SystemExit) as error:
        raise NonRetryable(
            reason, f"{option}= raised {describe(error)}. Fix it, then replay."
        ) from error
