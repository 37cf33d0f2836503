"""Spans are made if the process has set up OpenTelemetry. If it has not, none of it is imported."""

import sys
from contextlib import AbstractContextManager, nullcontext

from semel.api.definition import Definition
from semel.api.events import Events, unfailing
from semel.brokers.contract import RawMessage

_UNTRACED = nullcontext()


def trace_events(events: Events, app: Definition) -> None:
    if _has_provider():
        from semel.monitoring.opentelemetry import WorkerSpans

        WorkerSpans(events, app)


def publishing(app: Definition, raw: RawMessage, *, direct: bool) -> AbstractContextManager[None]:
    """Around a producer's call, which has no worker and so no events. Adds to the headers."""
    if not _has_provider():
        return _UNTRACED
    from semel.monitoring.opentelemetry import producer_span

    return producer_span(app, raw, "send" if direct else "create")


def trace_headers() -> set[str]:
    """The headers that carry a trace, and so differ from one run to the next."""
    if not _has_provider():
        return set()
    from opentelemetry.propagate import get_global_textmap

    return get_global_textmap().fields


def _has_provider() -> bool:
    if api := sys.modules.get("opentelemetry.trace"):
        with unfailing():
            idle = api.ProxyTracerProvider, api.NoOpTracerProvider
            return not isinstance(api.get_tracer_provider(), idle)
    return False
