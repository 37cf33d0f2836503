"""What passes between the runtime and a store, in the order of the roles in `contract`.

Times are UTC, by the store's clock.
"""

from collections.abc import Iterable, Sequence
from datetime import datetime
from enum import Enum
from typing import Any, Literal, Self, TypeAlias

from msgspec import Struct

from semel.errors import SemelError, UsageError

State: TypeAlias = Literal["running", "waiting", "done", "dead"]

Write: TypeAlias = tuple[str, tuple[Any, ...]]
"""A handler's statement (on Redis, its command) and the arguments."""

DISCARDED = "discarded"
"""The reason on a `done` record whose dead letter was discarded."""

MOVED = "replayed"
"""The reason on a `done` record whose dead letter has been moved to other records."""

ERASED = "erased"
"""The reason on a `done` record whose message an erasure has discarded. No import replaces it."""

ABORTED, REVOKED = "aborted", -1
"""The owner and the token of a `running` record that an operator has aborted."""

GONE_FOR = 3600.0
"""For how many seconds a store remembers a worker that has died."""

BYTES_BEHIND = 16 * 2**20
"""How many bytes of envelopes one call of `Ordering.behind` reads at most."""

UNSTORABLE = b"!"
"""A step's logged result is JSON, or this mark and why the real one could not be kept."""


class StoreOptions(Struct, frozen=True):
    app: str
    process: str = "operator"
    """Names this process to the server, so that its locks can be broken when it is dead."""
    schema: str = "semel"
    """The PostgreSQL schema; the prefix of SQLite tables and of Redis keys."""
    pool_size: int = 10
    """How many handlers' transactions may be open at once."""
    lease: float = 15.0


class Claimant(Struct, frozen=True):
    """Who asks for claims, and the token that they will carry.

    A worker's tokens rise, and stay below 2**53. A `running` record is *abandoned* if its owner is
    not among the workers, or if it is the asker's own under an earlier token that the asker does
    not hold: the reply that granted it was lost.
    """

    worker: str
    token: int
    held: Sequence[int] = ()


class ClaimRequest(Struct, frozen=True, gc=False):
    """A delivery that has been identified."""

    key: bytes
    """The 16-byte digest of app, handler name and message id."""
    handler: str
    message_id: str
    content: bytes | None
    """A version byte, then the content's hash. Hashes of different versions never conflict.

    None for a message that is stored unread, under a key of its own.
    """
    envelope: bytes
    ordering_key: str | None = None
    """Its ordering key, as up to 120 printable characters."""
    ignores_conflict: bool = False
    """Whether it counts as a copy of any message with its id."""


class Claim(Struct, frozen=True, gc=False):
    """The right to run a record, and to make its next transition."""

    key: bytes
    token: int
    handler: str
    message_id: str | None
    content: bytes | None
    """None for an unkeyed dead letter, which is kept under a key of its own."""
    life: int
    """The token that created the record. An expired record's steps belong to an earlier life."""
    attempts: int = 0
    crashes: int = 0
    deferred_for: float = 0.0
    """Seconds since the first of an unbroken run of deferrals."""
    envelope: bytes | None = None
    history: bytes | None = None
    ordering_key: str | None = None
    """Set if the record is the first of an ordering key, or comes from `Ordering.behind`."""


class ClaimRefusal(Enum):
    """Why a request got no claim."""

    DUPLICATE = "duplicate"
    RUNNING = "running"
    CONFLICT = "conflict"


# What a request gets, given its record. On Redis, the same stands in prelude.lua.


def conflicts(request: ClaimRequest, content: bytes | None) -> bool:
    """Whether a record with this content is that of another message."""
    if request.ignores_conflict or not (content and request.content):
        return False
    return content[0] == request.content[0] and content != request.content


def refusal(
    request: ClaimRequest,
    state: State,
    content: bytes | None,
    abandoned: bool,
    has_envelope: bool = True,
) -> ClaimRefusal | None:
    """Why an unexpired record keeps the request from claiming it, if it does."""
    if state == "running" and abandoned and not has_envelope:
        # Only a delivery can finish this record, and a deploy may have changed how that is hashed.
        return None
    if conflicts(request, content):
        return ClaimRefusal.CONFLICT
    if state != "running":
        return ClaimRefusal.DUPLICATE
    return None if abandoned else ClaimRefusal.RUNNING


def new_life(claimant: Claimant, request: ClaimRequest) -> Claim:
    """The claim to a record that this claimant has just created."""
    life = token = claimant.token
    return Claim(request.key, token, request.handler, request.message_id, request.content, life)


class Reschedule(Struct, frozen=True):
    """A claim given up unfinished: `dead` if there is a reason, else `waiting` for `delay`."""

    claim: Claim
    topic: str
    envelope: bytes
    """Kept only if the record holds none yet."""
    attempts: int
    crashes: int
    history: bytes | None
    error: str | None
    reason: str | None = None
    delay: float = 0.0
    deferred: bool = False
    leaves_ordering_key: bool = False
    """For a dead letter that must not hold back the records behind it."""
    cause: str | None = None
    """For a dead letter, as in `Record`."""


class Step(Struct, frozen=True):
    """An external call in a record's log: an intent, and later its result."""

    name: str
    input: bytes | None
    """The hash of the call's input; None once an operator has accepted any input."""
    key: str
    token: int
    """The claim that last set out to act."""
    began_at: datetime
    ended_at: datetime | None = None
    """When that claim was first known to have stopped acting."""
    result: bytes | None = None


class Record(Struct, frozen=True):
    """All that is known of one message for one handler. A `dead` record is a dead letter."""

    key: bytes
    handler: str
    message_id: str | None
    content: bytes | None
    life: int
    state: State
    changed_at: datetime | None
    """When it entered its state. Only a dead letter to be added may leave it to the store."""
    attempts: int = 0
    crashes: int = 0
    topic: str | None = None
    reason: str | None = None
    error: str | None = None
    owner: str | None = None
    due_at: datetime | None = None
    expires_at: datetime | None = None
    size: int = 0
    """The length of the envelope, also where the envelope is left out."""
    envelope: bytes | None = None
    history: bytes | None = None
    steps: Sequence[Step] = ()
    ordering_key: str | None = None
    """Set while it is queued in order. Behind the first it is `waiting`, with no `due_at`."""
    cause: str | None = None
    """What a dead letter is grouped by, if that has been stored since it died. `find` omits it."""


class Reply(Struct, frozen=True):
    """All that a driver tells of one statement."""

    columns: Sequence[tuple[str, int | None]] = ()
    """Each one's name and, on PostgreSQL, the id of its type."""
    rows: Sequence[Any] = ()
    count: int = -1
    """How many rows it changed, or -1 if that is not known."""
    last_id: int | None = None


class Row(tuple[Any, ...]):
    """A row that is the same on every store: a tuple, which can also be read by column name."""

    _names: list[str]

    @classmethod
    def named(cls, values: Iterable[Any], names: list[str]) -> Self:
        row = cls(values)
        row._names = names
        return row

    def keys(self) -> list[str]:
        return self._names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return dict(zip(self._names, self, strict=True))[key]
        return super().__getitem__(key)


class Outgoing(Struct, frozen=True):
    """A message for the outbox."""

    topic: str
    message_id: str
    envelope: bytes
    delay: float = 0.0
    """With a delay, the message is a timer."""
    at: datetime | None = None
    """A timer is due no earlier than this, either."""
    order_key: str | None = None
    """As up to 120 printable characters. A timer has none."""


class Cancel(Struct, frozen=True):
    """Removes from the outbox the timers that have this id by then."""

    message_id: str


def net_effect(changes: Iterable[Outgoing | Cancel]) -> tuple[list[str], list[Outgoing]]:
    """The ids to cancel first and the messages to add then, for the same result as in order."""
    cancelled, added = set(), []
    for one in reversed(list(changes)):
        if isinstance(one, Cancel):
            cancelled.add(one.message_id)
        elif not (one.delay and one.message_id in cancelled):
            added.append(one)
    return sorted(cancelled), added[::-1]


class Commit(Struct, frozen=True, gc=False):
    claim: Claim
    ttl: float | None
    """How long the done record counts: None for ever, zero not at all."""
    writes: Sequence[Write] = ()
    outgoing: Sequence[Outgoing | Cancel] = ()
    topic: str = ""
    envelope: bytes = b""
    leaves_ordering_key: bool = False
    """These three are as in `Reschedule`, for a store that must make a `partial` dead letter."""
    others: Sequence["Commit"] = ()
    """The other members of a batch, without writes. All claims must hold, or nothing is done."""
    successors: Sequence[Claim] = ()
    """Records from `Ordering.behind` that become first by this commit, and stay with its worker."""

    @property
    def followers(self) -> list[Claim]:
        """The claims that may still stand behind another, and become `running` only now."""
        ordered = [one.claim for one in self.others if one.claim.ordering_key is not None]
        return [*ordered, *self.successors]


class Filter(Struct, frozen=True):
    """Which dead letters: those that match every field given."""

    handler: str | None = None
    topic: str | None = None
    reason: str | None = None
    error: str | None = None
    """Any part of the error, as plain text."""
    message_id: str | None = None
    since: datetime | None = None
    until: datetime | None = None
    """Both ends are included."""
    cause: str | None = None
    """How the cause begins."""
    any_case: bool = False
    """Whether `error` takes A to Z for a to z."""


class Note(Struct, frozen=True):
    """A `done` record that stands for no message. It only keeps opaque data, as its history."""

    key: bytes
    handler: str
    message_id: str | None
    before: bytes | None
    """What it held when it was read; None if there was no such record."""
    after: bytes
    rival: ClaimRequest | None = None
    """The message under its old id, if that id belongs to another message."""


class Move(Enum):
    """What came of moving a dead letter. Only the first changes anything."""

    DONE = "done"
    STALE = "stale"
    """The dead letter or the note is no longer as it was read."""
    TAKEN = "taken"
    """A request's key has a record."""


class Group(Struct, frozen=True):
    """The dead letters that share a handler, a reason and a cause."""

    handler: str
    reason: str
    cause: str | None
    error: str
    """The least of their errors, as an example."""
    count: int
    first: datetime
    last: datetime

    def joined(self, other: "Group") -> "Group":
        error, count = min(self.error, other.error), self.count + other.count
        span = min(self.first, other.first), max(self.last, other.last)
        return Group(self.handler, self.reason, self.cause, error, count, *span)


class BlockedKey(Struct, frozen=True):
    """An ordering key that does not move."""

    first: Record
    """Without envelope, history and steps."""
    behind: int


class FlowControl(Struct, frozen=True):
    """What slows one handler on all workers. A handler that has none stored has this default."""

    version: int = 0
    paused: bool = False
    failures: int = 0
    """In a row."""
    open_until: datetime | None = None
    """Set while the breaker is open: when the next message may try."""
    next_run: datetime | None = None
    """The first turn under a rate limit that nobody has taken."""


class Queued(Struct, frozen=True):
    """A message in the outbox."""

    id: int
    topic: str
    message_id: str
    created_at: datetime
    due_at: datetime | None
    """When a relay may take it next. None while it waits behind an earlier message of its key."""
    refusals: int
    error: str | None
    envelope: bytes | None = None
    timer_at: datetime | None = None
    """Set for a timer: the time that it was published for."""
    order_key: str | None = None


class OutboxCounts(Struct, frozen=True):
    size: int
    refused: int
    oldest: datetime | None
    """Since when a message has been waiting to be sent. A timer waits from its own time."""
    behind: int = 0
    """Those known to wait behind an earlier message of their ordering key."""
    timers: int = 0
    """Those whose time has not come."""
    more_timers: bool = False
    """Whether the store stopped counting timers, so that `timers` and `size` are lower bounds."""

    @property
    def due(self) -> int:
        return max(self.size - self.timers, 0)


class Member(Struct, frozen=True):
    """A worker, as others see it."""

    id: str
    process: str
    host: str
    pid: int
    handlers: tuple[str, ...]
    lease: float
    seen_at: datetime | None = None
    score: bytes = b""
    """Its stats, as of its last heartbeat. Opaque to the store."""


class GoneWorker(Struct, frozen=True):
    """A worker that has died. One that has stopped by itself leaves no trace."""

    id: str
    host: str
    pid: int
    handlers: tuple[str, ...]
    seen_at: datetime
    """Its last heartbeat."""
    gone_at: datetime
    """When it was declared dead."""
    held: dict[str, int]
    """Its claims at that time, by handler."""


class Registration(Struct, frozen=True):
    """A handler, as the store remembers it."""

    name: str
    topics: tuple[str, ...]
    queue: str
    foreign: bool
    ttl: float | None
    details: bytes = b""
    """What else a later deploy is compared with. Opaque to the store, and empty from 0.1.0."""


class Bookmark(Struct, frozen=True):
    """How far a schedule has come. One that has none stored has this default."""

    version: int = 0
    data: bytes = b""
    """Opaque to the store."""


class Counts(Struct, frozen=True):
    running: int = 0
    """Claims that have a known owner or an envelope. Any other is orphaned."""
    waiting: int = 0
    dead: int = 0
    behind: int = 0
    """Those of the waiting that stand behind the first of an ordering key."""
    orphaned: int = 0
    """Claims that only another delivery can finish. Those that were dismissed are left out."""
    aborting: int = 0
    """Records that are aborted and not yet dead. They count as nothing else."""


class Fenced(SemelError):
    """The claim's token is no longer the record's."""

    def __init__(self, text: str = "this worker has lost its claim to the message.") -> None:
        super().__init__(text)


class PartialCommit(SemelError):
    """Some writes were applied before one failed. The record is already a dead letter."""


class TransactionEnded(UsageError):
    """A handler committed or rolled back, or tried to."""

    def __init__(self) -> None:
        super().__init__(
            "the handler tried to end its transaction, which only semel may do. Remove the commit "
            "or rollback: return to commit, raise to roll back, use a savepoint to undo a part."
        )
