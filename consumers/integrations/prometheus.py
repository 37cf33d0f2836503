"""The totals and the status as Prometheus metrics. No I/O.

A label holds the name of an app or a handler, or a word from a closed set; never a message's text.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from semel.api.definition import Definition
from semel.errors import Reason
from semel.monitoring.counters import BOUNDS, DEFERRED, HandlerTotals, Times, Totals
from semel.operations.status import HandlerStatus, Status

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_ENDINGS = [
    *((outcome, "") for outcome in ("done", "duplicate", "skipped", "waiting")),
    *(("dead", reason) for reason in get_args(Reason)),
]
_BUCKETS = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
_HANDLER_GAUGES: list[tuple[str, str, Callable[[HandlerStatus], float | None]]] = [
    ("backlog_messages", "Messages that the broker has yet to deliver.", lambda one: one.backlog),
    ("running_messages", "Messages that a worker has claimed.", lambda one: one.running),
    ("waiting_messages", "Messages that wait in the store for a run.", lambda one: one.waiting),
    ("dead_letters", "Dead letters in the store.", lambda one: one.dead),
    ("orphaned_claims", "Claims whose message is gone.", lambda one: one.orphaned),
    ("workers", "Live workers that run the handler.", lambda one: one.workers),
    ("paused", "1 while the handler is paused.", lambda one: one.paused),
    ("breaker_open", "1 while its breaker is open.", lambda one: bool(one.breaker_open_until)),
]


@dataclass
class _Scrape:
    metrics: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self.metrics


def exposition(
    app: Definition,
    totals: Totals,
    reachable: Mapping[str, bool],
    stalls: Collection[str],
    status: Status | None,
) -> bytes:
    """What is not known is left out, since a zero would say that all is well."""
    # Zeros from the start, or `increase` would miss the first of each.
    handlers = {name: HandlerTotals() for name in app.handlers} | totals.handlers
    stalled = {role: role in stalls for role in reachable}
    metrics = [
        _messages(handlers),
        _histogram(
            "handler_duration_seconds",
            "Time of each run of a handler, failed ones included.",
            {name: one.runs for name, one in handlers.items()},
        ),
        _histogram(
            "commit_duration_seconds",
            "Time from a handler's return until its commit is durable.",
            {name: one.commits for name, one in handlers.items()},
        ),
        _counter(
            "deferred_messages",
            "Times that a message was stored for later without spending an attempt.",
            {name: one.outcomes.get(DEFERRED, 0) for name, one in handlers.items()},
        ),
        _counter(
            "failed_batches",
            "Runs of several messages that were rolled back.",
            {name: one.failed_batches for name, one in handlers.items()},
        ),
        _relayed(totals),
        _gauge("reachable", "1 if this server answers.", "server", reachable),
        _gauge("stalled", "1 while a worker is waiting for this server.", "server", stalled),
        *(_store_wide(status) if status else ()),
    ]
    for metric in metrics:
        for sample in metric.samples:
            sample.labels["app"] = app.name
    return generate_latest(_Scrape(metrics))


def _messages(handlers: Mapping[str, HandlerTotals]) -> Metric:
    labels = "handler", "outcome", "reason"
    family = CounterMetricFamily("semel_messages", "Messages, by their outcome.", labels=labels)
    for name, one in handlers.items():
        for outcome, reason in _ENDINGS:
            family.add_metric([name, outcome, reason], one.outcomes.get(reason or outcome, 0))
    return family


def _counter(name: str, help: str, by_handler: Mapping[str, int]) -> Metric:
    family = CounterMetricFamily(f"semel_{name}", help, labels=["handler"])
    for handler, count in by_handler.items():
        family.add_metric([handler], count)
    return family


def _relayed(totals: Totals) -> Metric:
    help = "Messages that the outbox offered to the broker."
    family = CounterMetricFamily("semel_relayed_messages", help, labels=["outcome"])
    family.add_metric(["sent"], totals.sent)
    family.add_metric(["refused"], totals.refused)
    return family


def _histogram(name: str, help: str, by_handler: Mapping[str, Times]) -> Metric:
    family = HistogramMetricFamily(f"semel_{name}", help, labels=["handler"])
    for handler, times in by_handler.items():
        buckets = list(zip(_BUCKETS, accumulate(times.buckets), strict=True))
        family.add_metric([handler], buckets, times.seconds)
    return family


def _gauge(name: str, help: str, label: str, values: Mapping[str, float | None]) -> Metric:
    family = GaugeMetricFamily(f"semel_{name}", help, labels=[label])
    for key, value in values.items():
        if value is not None:
            family.add_metric([key], value)
    return family


def _store_wide(status: Status) -> Iterator[Metric]:
    for name, help, read in _HANDLER_GAUGES:
        # A queue's `no-handler` dead letters have a row too, but no worker is ever due for it.
        rows = [one for one in status.handlers if one.in_app or name != "workers"]
        yield _gauge(name, help, "handler", {one.name: read(one) for one in rows})
    help, labels = "1 for the queue that the handler reads.", ["handler", "queue"]
    queues = GaugeMetricFamily("semel_handler_queue", help, labels=labels)
    for one in status.handlers:
        if one.queue:
            queues.add_metric([one.name, one.queue], 1)
    yield queues
    outbox = status.outbox
    age = max((status.time - (outbox.oldest or status.time)).total_seconds(), 0)
    yield GaugeMetricFamily("semel_outbox_messages", "Messages in the outbox.", outbox.size)
    yield GaugeMetricFamily(
        "semel_outbox_refused_messages",
        "Outbox messages that the broker has refused.",
        outbox.refused,
    )
    yield GaugeMetricFamily(
        "semel_outbox_behind_messages",
        "Outbox messages that wait behind another with their ordering key.",
        outbox.behind,
    )
    yield GaugeMetricFamily(
        "semel_outbox_timers", "Outbox messages that are not yet due.", outbox.timers
    )
    yield GaugeMetricFamily(
        "semel_outbox_age_seconds", "How long the oldest due message has waited.", age
    )
    lags = {
        one.handler: max((status.time - one.next_tick).total_seconds(), 0)
        for one in status.schedules
        if one.next_tick
    }
    yield _gauge("schedule_lag_seconds", "How long the next tick is overdue.", "handler", lags)
