"""Spans by OpenTelemetry's messaging conventions, and their context in a message's headers."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from functools import lru_cache
from typing import Any, Literal, NamedTuple, TypeAlias
from urllib.parse import urlsplit

from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from semel.api.definition import Definition
from semel.api.events import Events, Kind, MessageRef, unfailing
from semel.brokers.contract import RawMessage
from semel.brokers.topics import matches
from semel.dedupe.model import Queued
from semel.drivers.text import describe, one_line, traceback_of
from semel.drivers.urls import for_each_host
from semel.drivers.version import VERSION
from semel.errors import RetryLater, UsageError
from semel.messages.envelope import decode_envelope
from semel.messages.outcomes import Dead, Outcome, Waiting

Attributes: TypeAlias = dict[str, str | int]
Operation: TypeAlias = Literal["create", "send", "process"]

_SYSTEMS = {"amqp": "rabbitmq", "amqps": "rabbitmq", "redis": "redis", "rediss": "redis"}
_LONGEST_NAME = 300


class _Entered(NamedTuple):
    """A span that is current, and what was before it."""

    span: Span
    attached: Token[context.Context]
    outer: "_Entered | None"


# Each message runs in a context of its own. A `def` handler's thread gets a copy.
_raw: ContextVar[RawMessage] = ContextVar("semel.raw")
_entered: ContextVar[_Entered | None] = ContextVar("semel.span", default=None)


class WorkerSpans:
    def __init__(self, events: Events, app: Definition) -> None:
        self._app = app
        self._broker = _broker_of(app)
        self._relaying: dict[MessageRef, list[tuple[int, Mapping[str, Any]]]] = {}
        """When each was taken, and its headers. An outbox may hold one id twice."""
        events.listen(self._on_raw_message, "opened", "claimed")
        events.listen(self._on_began, "began")
        events.listen(self._on_settled, "settled")
        events.listen(self._on_left, "dropped", "narrowed", "step-ended")
        events.listen(self._on_step, "step-began")
        events.listen(self._on_step_call, "step-intended")
        events.listen(self._on_publishing, "publishing")
        events.listen(self._on_relay_taken, "relay-taken")
        events.listen(self._on_relayed, "relay-sent", "relay-refused")

    def _on_raw_message(self, kind: Kind, ref: MessageRef, raw: RawMessage) -> None:
        _raw.set(raw)

    def _on_began(self, kind: Kind, ref: MessageRef, batch: list[RawMessage] | None) -> None:
        # A batch belongs to no one member's trace, so it starts its own, with a link to each.
        origin = context.Context() if batch else _origin(_raw.get().headers)
        _enter(self._process(ref, origin, batch or ()), origin)

    def _on_settled(self, kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
        # What ends without a run, such as a duplicate, gets a span of no length.
        span = _leave() or self._process(ref, _origin(_raw.get().headers))
        span.set_attribute("semel.outcome", outcome.name)
        match outcome:
            case Dead(reason, error, cause):
                span.set_attribute("semel.reason", reason)
                _mark_failed(span, error, cause or reason)
            case Waiting(error=str(error), deferred=False):
                _mark_failed(span, error, outcome.cause or "failed")
        span.end()

    def _on_left(self, kind: Kind, ref: MessageRef, error: BaseException | None) -> None:
        if span := _leave():
            _end(span, None if isinstance(error, RetryLater) else error)

    def _on_step(self, kind: Kind, ref: MessageRef, name: str) -> None:
        attributes: Attributes = {"semel.step.name": name, "semel.step.called": False}
        span: Span = trace.INVALID_SPAN
        try:
            span = _tracer().start_span(f"step {name}", attributes=attributes)
        finally:  # or the step's end would end the span around it
            _enter(span, None)

    def _on_step_call(self, kind: Kind, ref: MessageRef, name: str) -> None:
        trace.get_current_span().set_attribute("semel.step.called", True)

    def _on_publishing(self, kind: Kind, ref: MessageRef, raw: RawMessage) -> None:
        _produce(self._broker, raw, "create").end()

    def _on_relay_taken(self, kind: Kind, ref: MessageRef, queued: Queued) -> None:
        headers = decode_envelope(queued.envelope or b"").raw.headers
        self._relaying.setdefault(ref, []).append((time.time_ns(), headers))

    def _on_relayed(self, kind: Kind, ref: MessageRef, detail: Queued | str) -> None:
        taken, headers = self._relaying[ref].pop(0)
        if not self._relaying[ref]:
            del self._relaying[ref]
        origin = _origin(headers)
        attributes = self._broker | _about("send", ref.topic, ref.message_id)
        name = f"send {attributes['messaging.destination.name']}"
        span = _tracer().start_span(
            name, origin, SpanKind.CLIENT, attributes, _links(origin), taken
        )
        if isinstance(detail, str):
            _mark_failed(span, detail, "refused")
        span.end()

    def _process(
        self, ref: MessageRef, origin: context.Context, batch: Sequence[RawMessage] = ()
    ) -> Span:
        attributes = self._broker | _about("process", ref.topic, ref.message_id)
        name = "process"
        if handler := self._app.handlers.get(ref.handler):
            attributes["semel.handler"] = handler.name
            attributes["messaging.consumer.group.name"] = handler.queue
            # The pattern, since the topics that fit a wildcard have no bound.
            fitting = (pattern for pattern in handler.topics if matches(pattern, ref.topic))
            pattern = next(fitting, handler.topics[0])
            if pattern != ref.topic:
                attributes["messaging.destination.template"] = pattern
            name = f"process {pattern}"
        if ref.attempt:
            attributes["semel.attempt"] = ref.attempt
        if batch:
            attributes["messaging.batch.message_count"] = len(batch)
        links = _links(origin) + [link for raw in batch for link in _links(_origin(raw.headers))]
        return _tracer().start_span(name, origin, SpanKind.CONSUMER, attributes, links)


@contextmanager
def producer_span(app: Definition, raw: RawMessage, operation: Operation) -> Iterator[None]:
    span: Span = trace.INVALID_SPAN
    failure = None
    with unfailing():
        span = _produce(_broker_of(app), raw, operation)
    try:
        yield
    except BaseException as error:
        failure = error
        raise
    finally:
        with unfailing():
            _end(span, failure)


def _produce(broker: Attributes, raw: RawMessage, operation: Operation) -> Span:
    """Start the span that consumers will continue, unless the headers already name one."""
    given = _links(_origin(raw.headers))
    if given and operation == "create":
        return trace.INVALID_SPAN
    attributes = broker | _about(operation, raw.topic, raw.message_id)
    name = f"{operation} {attributes['messaging.destination.name']}"
    kind = SpanKind.CLIENT if given else SpanKind.PRODUCER
    span = _tracer().start_span(name, None, kind, attributes, given)
    if not given:
        propagate.inject(raw.headers, trace.set_span_in_context(span))
    return span


def _origin(headers: Mapping[str, Any]) -> context.Context:
    """The context that came with a message, and nothing of the one that the worker runs in."""
    texts = {
        name: value.decode(errors="replace") if isinstance(value, bytes) else value
        for name, value in headers.items()
        if isinstance(value, str | bytes)
    }
    return propagate.extract(texts, context.Context())


def _links(origin: context.Context) -> list[Link]:
    creator = trace.get_current_span(origin).get_span_context()
    return [Link(creator)] if creator.is_valid else []


def _enter(span: Span, within: context.Context | None) -> None:
    attached = context.attach(trace.set_span_in_context(span, within))
    _entered.set(_Entered(span, attached, _entered.get()))


def _leave() -> Span | None:
    if not (entered := _entered.get()):
        return None
    _entered.set(entered.outer)
    context.detach(entered.attached)
    return entered.span


def _end(span: Span, error: BaseException | None) -> None:
    if error:
        _mark_failed(span, describe(error), error)
    span.end()


def _mark_failed(span: Span, text: str, cause: BaseException | str) -> None:
    """`cause` is the exception or, where there is none, a word for the kind of failure."""
    kind = cause if isinstance(cause, str) else _type_of(cause)
    span.set_status(StatusCode.ERROR, text)
    span.set_attribute("error.type", kind)
    if isinstance(cause, BaseException):
        # Not `record_exception`, whose texts are unbounded and may be no valid Unicode.
        texts = {"exception.message": text, "exception.stacktrace": traceback_of(cause)}
        span.add_event("exception", {"exception.type": kind, **texts})


def _type_of(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}".removeprefix("builtins.")


def _about(operation: Operation, topic: str, message_id: str | None) -> Attributes:
    attributes = {
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": one_line(topic, _LONGEST_NAME),
        "messaging.message.id": message_id and one_line(message_id, _LONGEST_NAME),
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _broker_of(app: Definition) -> Attributes:
    # A producer that only adds to the outbox need not have a broker.
    with suppress(UsageError, ValueError):
        url = urlsplit(for_each_host(app.url("broker"))[0])
        if system := _SYSTEMS.get(url.scheme.removesuffix("+sentinel")):
            server = {"server.address": url.hostname, "server.port": url.port}
            return {"messaging.system": system} | {k: v for k, v in server.items() if v}
    return {"messaging.system": "semel"}


def _tracer() -> trace.Tracer:
    return _tracer_of(trace.get_tracer_provider())


@lru_cache(maxsize=1)
def _tracer_of(provider: trace.TracerProvider) -> trace.Tracer:
    return provider.get_tracer("semel", VERSION)
