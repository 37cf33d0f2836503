"""How a worker's messages have ended so far. It goes to the store with each heartbeat.

Every worker keeps one, for `status --watch` and the dashboard. So it is a single addition for each
message, where `totals` also takes times, and only for `run --http`.
"""

import time
from collections.abc import Iterable
from typing import get_args

import msgspec
from msgspec import Struct

from semel.api.events import Events, Kind, MessageRef
from semel.messages.outcomes import Outcome, OutcomeName

OUTCOMES: tuple[str, ...] = get_args(OutcomeName)


class Score(Struct, frozen=True):
    """A stored format. A field may be added, with a default; none may be renamed or removed."""

    seconds: float = 0.0
    """For how long the worker has been counting, by its own clock."""
    outcomes: dict[str, dict[str, int]] = {}
    """By handler, then by one of OUTCOMES."""


class Scorer:
    def __init__(self, events: Events, handlers: Iterable[str]) -> None:
        self._began = time.monotonic()
        # No key is ever added, so the heartbeat's thread reads these without a lock.
        self._counts = {name: dict.fromkeys(OUTCOMES, 0) for name in handlers}
        events.listen(self._count, "settled")

    def packed(self) -> bytes:
        return msgspec.msgpack.encode(Score(time.monotonic() - self._began, self._counts))

    def summary(self) -> str:
        totals = {name: sum(one[name] for one in self._counts.values()) for name in OUTCOMES}
        return ", ".join(f"{n:,} {name}" for name, n in totals.items() if n) or "no messages"

    def _count(self, kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
        if counts := self._counts.get(ref.handler):  # a `no-handler` letter has none
            counts[outcome.name] += 1


def score_in(packed: bytes) -> Score:
    return msgspec.msgpack.decode(packed, type=Score) if packed else Score()
