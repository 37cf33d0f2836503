"""A message in this worker, and what all parts of the worker share."""

import asyncio
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Protocol, TypeAlias

from msgspec import Struct

from semel.api.definition import Definition, Provider
from semel.api.events import Kind, MessageRef
from semel.api.unit_of_work import WorkerContext
from semel.brokers.contract import Delivery
from semel.dedupe.model import Claim, ClaimRequest, Commit
from semel.messages.envelope import Envelope, encode_envelope
from semel.messages.outcomes import Dead, Outcome, Skipped, Waiting
from semel.runtime.claims import Claims
from semel.runtime.decoding import DecodedMessage
from semel.runtime.limiter import ConcurrencyLimiter
from semel.runtime.tasks import Spawn


@dataclass(frozen=True, slots=True, kw_only=True)
class Runtime(WorkerContext):
    app: Definition
    provider: Provider | None
    claims: Claims
    limiter: ConcurrencyLimiter
    context: Context
    """As the lifespan left it. Each job gets a copy."""
    spawn: Spawn
    """Starts work on messages. The worker is idle when all such work has ended."""
    wake_poller: Callable[[], None]
    wake_relay: Callable[[], None]
    now: Callable[[], datetime]


class Attempt(Struct):
    """How a run of the handler has ended. With no field set, it has been committed."""

    commit: Commit | None = None
    """What it has staged, until that is committed."""
    error: Exception | None = None
    blamed: dict[int, Exception] | None = None
    """The members of a batch that are invalid or were rejected, by their place in it."""
    outcome: Waiting | None = None
    """Set if the error is a whole batch's, whose members wait together."""


class Settled(Struct, frozen=True):
    """The outcome is durable."""

    outcome: Outcome
    key: bytes = b""
    """That of its dead letter, if it is one."""


class ClaimLost(Struct, frozen=True):
    error: Exception


Progress: TypeAlias = (
    Envelope | ClaimRequest | Claim | Attempt | Settled | Skipped | Dead | ClaimLost
)
"""What a step in a job's life has produced."""
Advance: TypeAlias = Callable[["Job", Progress], None]


class Source(Protocol):
    def finish(self, job: "Job") -> None:
        """The job's outcome is durable, so its source need not keep the message."""


class Job:
    """One message, from its receipt to its acknowledgement."""

    __slots__ = (
        *("_emit", "_waiter", "behind", "claim", "context", "copies", "decoded", "delivery"),
        *("envelope", "holder", "ref", "request", "size", "source", "unreturned"),
    )

    ref: MessageRef
    """Set once the message has been identified, or claimed."""

    def __init__(
        self,
        runtime: Runtime,
        source: Source,
        envelope: Envelope,
        delivery: Delivery | None = None,
    ) -> None:
        self.source = source
        self.envelope = envelope
        self.delivery = delivery
        self.size = len(envelope.raw.body)
        self.context = runtime.context.copy()
        self.holder: Claim | None = None
        """The claim to the record that holds it, if it was stored before it was identified."""
        self.decoded: DecodedMessage | None = None
        self.request: ClaimRequest | None = None
        self.copies: list[Job] | None = None
        """Those with its id that have arrived since, and wait for its outcome."""
        self.claim: Claim | None = None
        self.behind: Sequence[Job] = ()
        """For a batch: the next messages of its ordering key, which its claim covers."""
        self.unreturned: dict[str, Any] | None = None
        """After a failed run, as in `Journal`."""
        self._emit = runtime.events.emit
        self._waiter: asyncio.Future[None] | None = None

    @property
    def has_come_back(self) -> bool:
        """Whether an earlier worker may have died of it."""
        return not self.delivery or self.delivery.redelivered

    def encoded(self) -> bytes:
        """The whole message, as the store keeps it."""
        return (self.claim and self.claim.envelope) or encode_envelope(self.envelope)

    def emit(self, kind: Kind, detail: Any = None) -> None:
        """Tell the listeners, in the job's context. Not for use from within that context."""
        self.context.run(self._emit, kind, self.ref, detail)

    def turn_ended(self) -> asyncio.Future[None]:
        """Done once the store has its outcome, or its claim is lost."""
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter

    def end_turn(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
