"""The points in a message's life at which a crash test kills the app. No I/O."""

from collections import Counter
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from semel.api.events import Kind, MessageRef
from semel.messages.outcomes import Dead, Done, Duplicate, Skipped, Waiting

_PLACES: dict[Kind, str] = {
    "received": "before the claim",
    "enqueued": "after queuing under its ordering key",
    "claimed": "after the claim",
    "wrote": "after a statement",
    "step-intended": "after the intent of step {step!r}",
    "step-acted": "after the call of step {step!r}",
    "step-logged": "after the result of step {step!r}",
    "handled": "before the commit",
    "acknowledged": "after the ack",
    "relay-taken": "before sending to {topic}",
    "relay-sent": "after sending to {topic}",
    "relay-removed": "after clearing the outbox",
}
AFTER_DEAD_LETTER = "after the dead letter"
_OUTCOMES: dict[type, str] = {
    Done: "after the commit",
    Waiting: "after rescheduling a retry",
    Dead: AFTER_DEAD_LETTER,
    Duplicate: "after seeing a duplicate",
    Skipped: "after skipping it",
}


@dataclass(frozen=True)
class Boundary:
    """Known by what happens there, so it is the same in every run however tasks interleave."""

    handler: str
    """Empty for the outbox."""
    topic: str
    message_id: str | None
    kind: Kind
    step: str | None
    place: str
    ordinal: int = 1
    """Counts the times that this message comes to this place in this handler."""

    @property
    def moment(self) -> str:
        return self.place if self.ordinal == 1 else f"{self.place} #{self.ordinal}"

    def __str__(self) -> str:
        return f"{self.moment} ({self.handler or 'outbox'}, message {self.message_id!r})"


class Trail:
    """The boundaries that a run has crossed."""

    def __init__(self) -> None:
        self.crossed: list[Boundary] = []
        self._visits: Counter[Boundary] = Counter()

    def cross(self, kind: Kind, ref: MessageRef, detail: Any) -> Boundary:
        step = detail if kind.startswith("step-") else None
        words = _OUTCOMES.get(type(detail)) if kind == "settled" else _PLACES.get(kind)
        if isinstance(detail, datetime):
            words = "after storing the tick"
        place = (words or f"after {kind}").format(step=step, topic=ref.topic)
        first = Boundary(ref.handler, ref.topic, ref.message_id, kind, step, place)
        self._visits[first] += 1
        self.crossed.append(replace(first, ordinal=self._visits[first]))
        return self.crossed[-1]
