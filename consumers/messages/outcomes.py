"""How a message's turn can end. No I/O."""

from typing import ClassVar, Literal, TypeAlias

from msgspec import Struct

from semel.errors import Reason
from semel.messages.envelope import ChangedStep

RUNS_ALONE = 2
"""After this many crashes a message is suspected poison, and runs alone to confirm that."""
CRASHED = RUNS_ALONE + 3

OutcomeName: TypeAlias = Literal["done", "duplicate", "skipped", "waiting", "dead"]


class Done(Struct, frozen=True):
    """Effects and record are committed."""

    name: ClassVar[OutcomeName] = "done"


class Duplicate(Struct, frozen=True):
    """The store has finished, or holds, another copy."""

    name: ClassVar[OutcomeName] = "duplicate"


class Skipped(Struct, frozen=True):
    """The handler's `when` does not want it."""

    name: ClassVar[OutcomeName] = "skipped"


class Waiting(Struct, frozen=True):
    """The store holds it for another run."""

    name: ClassVar[OutcomeName] = "waiting"
    delay: float
    error: str | None
    spent: bool = False
    """Whether this run counts as an attempt."""
    cause: BaseException | None = None
    deferred: bool = False
    """Whether the wait counts toward `give_up_after`."""
    batch_size: int = 1
    """How many messages failed together, without this one being found at fault."""
    for_eta: bool = False
    """Whether it has not run yet, and waits for the time that its producer chose."""


class Dead(Struct, frozen=True):
    """The store holds it for an operator."""

    name: ClassVar[OutcomeName] = "dead"
    reason: Reason
    error: str
    cause: BaseException | None = None
    changed_step: ChangedStep | None = None


Outcome: TypeAlias = Done | Duplicate | Skipped | Waiting | Dead
"""Each of these is durable, and so allows the acknowledgement."""

DONE, DUPLICATE, SKIPPED = Done(), Duplicate(), Skipped()
RELEASED = Waiting(0.0, None)
KILLS_ITS_WORKER = Dead(
    "crashed",
    f"its process died {CRASHED - RUNS_ALONE} times while this message ran alone. "
    "Look for os._exit, a segfault or too much memory; then replay.",
)
