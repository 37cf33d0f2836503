"""A worker's counters, for its heartbeat and its metrics, in a form that processes can add up.

Every worker counts outcomes, at one addition for each message. Only `run --http` takes times.
"""

import time
from bisect import bisect_left
from collections.abc import Iterable
from contextvars import ContextVar
from copy import deepcopy
from typing import Any, get_args

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from semel.api.events import Events, Kind, MessageRef
from semel.messages.outcomes import DONE, Dead, Done, Outcome, OutcomeName, Waiting
from semel.monitoring.activity import Activity
from semel.monitoring.event_loop import Blocked

DEFERRED = "deferred"
OUTCOMES: tuple[str, ...] = (*get_args(OutcomeName), DEFERRED)
"""Only a failed attempt counts as "waiting". Any other wait, as in a pause, is DEFERRED."""
BOUNDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
"""The upper bounds of a histogram's buckets, in seconds. One more bucket takes the rest."""

# Each message runs in a context of its own.
_began: ContextVar[float | None] = ContextVar("semel.began", default=None)
_handled: ContextVar[float | None] = ContextVar("semel.handled", default=None)


class Times(Struct):
    buckets: list[int] = field(default_factory=lambda: [0] * (len(BOUNDS) + 1))
    seconds: float = 0.0

    def note(self, seconds: float) -> None:
        self.buckets[bisect_left(BOUNDS, seconds)] += 1
        self.seconds += seconds

    def add(self, other: "Times", sign: int) -> None:
        self.buckets = [a + sign * b for a, b in zip(self.buckets, other.buckets, strict=True)]
        self.seconds += sign * other.seconds


class HandlerTotals(Struct):
    outcomes: dict[str, int] = {}
    """A dead letter counts under its reason."""
    runs: Times = field(default_factory=Times)
    commits: Times = field(default_factory=Times)
    failed_batches: int = 0

    def by_outcome(self) -> dict[str, int]:
        counts = dict.fromkeys(OUTCOMES, 0)
        for name, count in self.outcomes.copy().items():  # the heartbeat's thread takes no lock
            counts[name if name in counts else Dead.name] += count
        return counts


class Totals(Struct):
    handlers: dict[str, HandlerTotals] = {}
    sent: int = 0
    refused: int = 0

    def of(self, handler: str) -> HandlerTotals:
        return self.handlers.get(handler) or self.handlers.setdefault(handler, HandlerTotals())

    def add(self, other: "Totals", sign: int = 1) -> None:
        self.sent += sign * other.sent
        self.refused += sign * other.refused
        for name, theirs in other.handlers.items():
            ours = self.of(name)
            ours.runs.add(theirs.runs, sign)
            ours.commits.add(theirs.commits, sign)
            ours.failed_batches += sign * theirs.failed_batches
            for outcome, count in theirs.outcomes.items():
                ours.outcomes[outcome] = ours.outcomes.get(outcome, 0) + sign * count


class Stall(Struct, frozen=True):
    """A worker's wait for a server. A stored format, as `Stats` is."""

    seconds: float
    error: str


class Stats(Struct, frozen=True):
    """What a heartbeat says of a worker's totals.

    A stored format. A field may be added, with a default; none may be renamed or removed.
    """

    seconds: float = 0.0
    """For how long the worker has been counting, by its own clock."""
    outcomes: dict[str, dict[str, int]] = {}
    """By handler, then by one of OUTCOMES."""
    stalls: dict[str, Stall] = {}
    """By "store" or "broker". Empty while the worker can make progress."""
    is_busy: bool = True
    """Whether it holds any message. A worker that does not say may."""
    paused: dict[str, int] | None = None
    """The handlers that have come to rest in a pause, each with the version of its flow control
    that the worker has seen. None from 0.1.0."""
    blocked: Blocked | None = None
    """Set once its event loop has not run for some seconds."""

    @property
    def is_from_0_1(self) -> bool:
        return self.paused is None


def stats_in(packed: bytes) -> Stats:
    return msgspec.msgpack.decode(packed, type=Stats) if packed else Stats()


def _counted_as(outcome: Outcome) -> str:
    match outcome:
        case Dead(reason):
            return reason
        case Waiting(spent=False):
            return DEFERRED
    return outcome.name


class Counters:
    """Keeps one worker's totals."""

    def __init__(self, events: Events, handlers: Iterable[str]) -> None:
        self._events = events
        self._handlers = {name: HandlerTotals() for name in handlers}
        self.totals = Totals(dict(self._handlers))
        """It gains an entry for `no-handler` dead letters, which a heartbeat leaves out."""
        self._taken = Totals()
        self.start_clock()
        events.listen(self._count, "settled")

    def start_clock(self) -> None:
        self._since = time.monotonic()

    def measure_all(self) -> None:
        """Also take times, and count what the relay sends."""
        self._events.listen(self._on_began, "began")
        self._events.listen(self._on_run_ended, "handled", "raised")
        self._events.listen(self._on_settled, "settled")
        self._events.listen(self._on_narrowed, "narrowed")
        self._events.listen(self._on_relayed, "relay-sent", "relay-refused")

    def take(self) -> Totals:
        """What was counted since the last call."""
        new = deepcopy(self.totals)
        new.add(self._taken, sign=-1)
        self._taken = deepcopy(self.totals)
        return new

    def packed(
        self,
        stalls: dict[str, Stall],
        is_busy: bool,
        paused: dict[str, int],
        blocked: Blocked | None,
        activity: Activity,
    ) -> bytes:
        outcomes = {name: one.by_outcome() for name, one in self._handlers.items()}
        seconds = time.monotonic() - self._since
        stats = Stats(seconds, outcomes, stalls, is_busy, paused, blocked)
        return msgspec.msgpack.encode(asdict(stats) | asdict(activity))

    def summary(self) -> str:
        counts = [one.by_outcome() for one in self._handlers.values()]
        sums = {name: sum(one[name] for one in counts) for name in OUTCOMES}
        return ", ".join(f"{n:,} {name}" for name, n in sums.items() if n) or "no messages"

    def _count(self, kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
        counts = (self._handlers.get(ref.handler) or self.totals.of(ref.handler)).outcomes
        name = "done" if outcome is DONE else _counted_as(outcome)
        counts[name] = counts.get(name, 0) + 1

    def _on_began(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        _began.set(time.perf_counter())

    def _on_run_ended(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        # A handler's transaction that fails to commit is "raised" after it was "handled".
        if (began := _began.get()) is not None:
            now = time.perf_counter()
            self.totals.of(ref.handler).runs.note(now - began)
            _began.set(None)
            _handled.set(now)

    def _on_settled(self, kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
        # Of a batch's members, only the first has seen the run end.
        if isinstance(outcome, Done) and (handled := _handled.get()) is not None:
            self.totals.of(ref.handler).commits.note(time.perf_counter() - handled)

    def _on_narrowed(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        self.totals.of(ref.handler).failed_batches += 1

    def _on_relayed(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        self.totals.sent += kind == "relay-sent"
        self.totals.refused += kind == "relay-refused"
