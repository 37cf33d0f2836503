"""Counts and times from the event stream, in a form that several processes can add up."""

import time
from bisect import bisect_left
from contextvars import ContextVar
from typing import Any

from msgspec import Struct, field

from semel.api.events import Events, Kind, MessageRef
from semel.messages.outcomes import Dead, Done, Outcome

BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
"""The upper bounds of a histogram's buckets, in seconds. One more bucket takes the rest."""

# Each message has a task, and so a context, of its own.
_began: ContextVar[float | None] = ContextVar("semel.began", default=None)
_handled: ContextVar[float] = ContextVar("semel.handled")


class Times(Struct):
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    def note(self, seconds: float) -> None:
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds

    def add(self, other: "Times") -> None:
        self.buckets = [sum(pair) for pair in zip(self.buckets, other.buckets, strict=True)]
        self.seconds += other.seconds


class HandlerTotals(Struct):
    outcomes: dict[str, int] = {}
    """A dead letter counts under its reason."""
    runs: Times = field(default_factory=Times)
    commits: Times = field(default_factory=Times)


class Totals(Struct):
    handlers: dict[str, HandlerTotals] = {}
    sent: int = 0
    refused: int = 0

    def of(self, handler: str) -> HandlerTotals:
        return self.handlers.get(handler) or self.handlers.setdefault(handler, HandlerTotals())

    def add(self, other: "Totals") -> None:
        self.sent += other.sent
        self.refused += other.refused
        for name, theirs in other.handlers.items():
            ours = self.of(name)
            ours.runs.add(theirs.runs)
            ours.commits.add(theirs.commits)
            for outcome, count in theirs.outcomes.items():
                ours.outcomes[outcome] = ours.outcomes.get(outcome, 0) + count


class Meter:
    """Keeps one worker's totals."""

    def __init__(self, events: Events) -> None:
        self.totals = Totals()
        events.listen(self._on_began, "began")
        events.listen(self._on_run_ended, "handled", "raised")
        events.listen(self._on_settled, "settled")
        events.listen(self._on_relayed, "relay-sent", "relay-refused")

    def take(self) -> Totals:
        """What was counted since the last call."""
        taken, self.totals = self.totals, Totals()
        return taken

    def _on_began(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        _began.set(time.perf_counter())

    def _on_run_ended(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        # A live transaction that fails to commit is "raised" after it was "handled".
        if (began := _began.get()) is not None:
            now = time.perf_counter()
            self.totals.of(ref.handler).runs.note(now - began)
            _began.set(None)
            _handled.set(now)

    def _on_settled(self, kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
        totals = self.totals.of(ref.handler)
        name = outcome.reason if isinstance(outcome, Dead) else outcome.name
        totals.outcomes[name] = totals.outcomes.get(name, 0) + 1
        if isinstance(outcome, Done):
            totals.commits.note(time.perf_counter() - _handled.get())

    def _on_relayed(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        self.totals.sent += kind == "relay-sent"
        self.totals.refused += kind == "relay-refused"
