"""What the runtime may expect of any store, by role. A store object sees one app only.

Every method connects when it has to, tries once, and is durable when it returns. It raises
`Unavailable` for a fault that can pass. The request may then have been applied, and sending it
again is safe. An expired record counts as absent everywhere, purged or not.

A *fenced* operation applies only to a record that is `running` under the claim's token.
"""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol

from semel.dedupe.guests import Guest
from semel.dedupe.model import (
    BlockedKey,
    Bookmark,
    Claim,
    Claimant,
    ClaimRefusal,
    ClaimRequest,
    Commit,
    Counts,
    Filter,
    FlowControl,
    GoneWorker,
    Group,
    Member,
    Move,
    Note,
    OutboxCounts,
    Outgoing,
    Queued,
    Record,
    Registration,
    Reply,
    Reschedule,
    Step,
    Write,
)


class Records(Protocol):
    """A message's transitions, short of its commit."""

    async def claim(
        self, claimant: Claimant, requests: Sequence[ClaimRequest]
    ) -> list[Claim | ClaimRefusal]:
        """Answer for each request, of distinct keys, by the first line that fits its record.

        absent or expired        a claim to a new life
        abandoned, no envelope   a claim; if the content conflicts, the request's replaces it
        other content            CONFLICT, unless the request ignores that
        abandoned                a claim, with what the record holds
        not running              DUPLICATE
        running                  RUNNING, once it holds an envelope: this one, if it had none

        An empty envelope is not kept, so after RUNNING its caller must `enqueue` the whole message.
        """

    async def take(
        self,
        claimant: Claimant,
        room: Mapping[str, int],
        *,
        ahead: float = 0,
        since: float | None = None,
    ) -> list[Claim]:
        """Claim records that hold an envelope: the abandoned, then the due, longest due first.

        `room` says how many at most, by handler. What is due within `ahead` seconds counts as due.
        With `since`, a store may look only at what has come due in that many last seconds.
        """

    async def count_crashes(self, claims: Sequence[Claim], counts: bool) -> None:
        """Say whether a crash of the owner would count against these records. Fenced.

        A record taken from a dead owner gains a crash only if it counts. Under a new claim it
        counts if the record has no crashes yet.
        """

    async def reschedule(self, reschedules: Sequence[Reschedule]) -> list[bool]:
        """Make each record `waiting` or `dead`. Fenced: False for one that was fenced out."""

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        """The records that exist, whole, with their steps, in the order asked."""

    async def purge(self, limit: int) -> int:
        """Delete up to `limit` expired records with their steps, and say how many."""


class Transaction(Protocol):
    """One message's own transaction. It ends with `commit` or `rollback`, and no other way.

    A failed statement raises the driver's error, and a lost connection or a deadlock `Unavailable`.
    One that would end the transaction, or finds it ended, raises `TransactionEnded`.
    """

    observer: Callable[[str], None] | None
    """Is shown each SQL statement that goes through `connection`. Set it before asking for that."""

    async def apply(self, writes: Sequence[Write]) -> None:
        """Send staged writes. A store with no rollback holds them until the commit."""

    async def execute(self, statement: str, args: Sequence[Any]) -> int:
        """Run a statement, and say how many rows it changed."""

    async def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        """Run a statement for each row: for all of them, or for none."""

    async def copy(
        self, table: str, columns: Sequence[str] | None, rows: Sequence[Sequence[Any]]
    ) -> None:
        """Insert one or more rows of one length: all of them, or none."""

    async def fetch(self, statement: str, args: Sequence[Any]) -> list[Any]: ...

    async def fetchval(self, statement: str, args: Sequence[Any]) -> Any: ...

    async def query(self, statement: str, args: Sequence[Any]) -> Reply:
        """Run a statement for a library that builds on the driver, such as SQLAlchemy."""

    def connection(self) -> Any:
        """The driver's connection, inside this transaction."""

    async def commit(self, commit: Commit) -> None:
        """As `Effects.commit`, raising what that returns. After an error, call `rollback`."""

    async def rollback(self) -> None:
        """Undo and let go, if not done yet.

        Then raises `Unavailable` if the connection had been lost, or `TransactionEnded` if the
        handler had ended the transaction: either is the true cause of the attempt's failure.
        """


class Effects(Protocol):
    """A handler's writes, and the commit that joins them to its record."""

    @property
    def dialect(self) -> str | None:
        """Which SQL the statements are in: "postgresql", "sqlite", or None if they are not SQL."""

    @property
    def can_roll_back(self) -> bool:
        """If not, a commit can fail halfway, and must bring what its dead letter needs."""

    def check(self, write: Write) -> None:
        """Raise `UsageError` for a write that may not be staged. No I/O."""

    async def commit(self, commits: Sequence[Commit]) -> list[Exception | None]:
        """For each, apply writes and outgoing messages and make the record `done`, or do nothing.

        The result equals that of committing them one after another. Each answer is None, `Fenced`,
        `PartialCommit`, the error of that message's own write, or `Unavailable` if that write alone
        was deferred. A done record drops its envelope.
        """

    async def begin(self) -> Transaction:
        """Open a handler's transaction, on a connection that no claim, step or heartbeat needs."""

    def guest(self) -> Guest:
        """For a handler's transaction on the user's own connection. No I/O.

        Raises `UsageError` if the store has no SQL.
        """

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        """Run a statement outside any message, one caller at a time across all processes."""


class DeadLetters(Protocol):
    """Dead letters. Changes apply only to one still dead since the `changed_at` that was read.

    One that was read with its envelope must also still have that envelope.
    """

    async def add(self, dead_letters: Sequence[Record]) -> list[bool]:
        """Store each with its steps, unless its key has a record other than a discarded one."""

    async def page(self, where: Filter, after: Record | None, limit: int) -> list[Record]:
        """The next matches by time and key, without envelope, history and steps."""

    async def summary(self, where: Filter) -> list[Group]:
        """The matches in groups, in any order."""

    async def set_causes(self, dead_letters: Sequence[Record]) -> None:
        """Store the `cause` of each, for those that were stored without one."""

    async def unresolved(
        self, handler: str | None, after: Record | None, limit: int
    ) -> list[Record]:
        """As `page`, those that died as `step-changed` or have a step with no result or UNSTORABLE.

        It may name some that have no such step. The cost does not grow with other dead letters.
        """

    async def replay(self, dead_letters: Sequence[Record]) -> int:
        """Make them `waiting`, due now, with no attempts, crashes or reason. Says how many."""

    async def edit(self, dead_letter: Record, envelope: bytes) -> bool:
        """Replace the envelope, if it is still `dead_letter.envelope`, and nothing else."""

    async def move(
        self,
        dead_letter: Record,
        requests: Sequence[ClaimRequest],
        ttl: float | None,
        note: Note | None,
    ) -> Move:
        """Replace an unkeyed dead letter with new records, if it still has its envelope.

        All of this happens or nothing does: the requests are stored as by `Ordering.enqueue`, the
        dead letter becomes `done` for `ttl`, as MOVED, and the note is written to last as long.
        Only a conflict leads a copy to the note, so the record of `note.rival` must last as long
        too: it is prolonged if it is `done`, and made anew if it has expired.
        """

    async def discard(self, dead_letters: Sequence[Record], ttl: float | None) -> int:
        """Make them `done` for `ttl`, as DISCARDED, without envelope. Says how many."""


class Unfinished(Protocol):
    """The records that are `running` or `waiting`, for an operator to see and steer.

    They come without envelope, history and steps. Of a `Filter`, the handler, topic, error and
    times apply. A record has no topic until it has been rescheduled, and then matches any.
    """

    async def running(self, where: Filter) -> list[Record]:
        """Oldest first, without the orphans that were dismissed."""

    async def claims(self) -> dict[tuple[str, str], int]:
        """How many there are of those, by handler and owner."""

    async def handlers(self) -> list[str]:
        """Those that have waiting records. The cost does not grow with the records."""

    def waiting(
        self, where: Filter, size: int, due_after: datetime | None = None
    ) -> AsyncIterator[Record]:
        """Those of `where.handler` that have a due time, by that and key, read `size` at a time."""

    def behind(self, where: Filter, size: int) -> AsyncIterator[Record]:
        """As `waiting`, for those behind the first of an ordering key, in any order."""

    async def hurry(self, waiting: Sequence[Record]) -> int:
        """Make due now those that have waited ever since, and are due later. Says how many."""

    async def revoke(self, record: Record) -> None:
        """Make it `running` under the owner ABORTED and the token REVOKED, if it is unfinished.

        That owner counts as live and is not among the `members`. So a worker of any version runs
        the record no more, and leaves it the envelope of a delivery. Then anyone can make it dead,
        with `Records.reschedule` and that token. It keeps its place in its ordering key.
        A record with no content only holds a message, and is left alone if running or ordered.
        """

    async def aborted(self) -> list[Record]:
        """The revoked records that hold an envelope."""

    async def lost(self, claims: Sequence[Claim]) -> list[Claim]:
        """Those that no longer hold, or that `revoke` is waiting to take away. It only reads."""


class Orphans(Protocol):
    """Orphaned claims: `running` records with no envelope, whose owner is ABORTED or no worker.

    After a worker's crash, the broker brings their messages back. After the store has lost commits
    it does not, since those messages were acknowledged. One that a worker or an operator has given
    up has the owner "disowned" or "dismissed", which is no worker's id.
    """

    async def disown(self, claimant: Claimant) -> None:
        """Orphan the claimant's own abandoned records that have no envelope. No crash counts."""

    async def of(self, handler: str) -> list[Record]:
        """All that have not been dismissed, oldest first, without history and steps."""

    async def dismiss(self, orphans: Sequence[Record]) -> int:
        """Stop counting those that still have the owner that was read, and say how many.

        The records stay, so a message that does return runs as ever, with its logged steps.
        """


class Ordering(Protocol):
    """The records of one handler and ordering key queue up, and only the first of them is due.

    The first leaves when it is committed, discarded, or rescheduled with `leaves_ordering_key`, and
    in the same transaction the next becomes due. While it waits, is dead or is replayed, it stays
    first. A dead letter that was added has no ordering key. Other records pay nothing for this.
    """

    async def enqueue(self, requests: Sequence[ClaimRequest]) -> list[ClaimRefusal | None]:
        """Store requests of one handler and distinct keys as `waiting`, each last in its order.

        One with no ordering key is due now.
        None means stored. One that has a record gets the answer that `claim` would give, except
        that an abandoned record counts as running. Calls for one handler take effect one at a
        time, and what one stores is always a leading part of its requests.
        """

    async def behind(self, firsts: Sequence[Claim], each: int, most: int) -> list[Claim]:
        """The next records of each claim's key, in order: up to `each` a key and `most` in all.

        It only reads: they stay `waiting`, where no other worker takes them, and the claim to the
        first covers them. They carry its token, and are good for one use: in a commit with all that
        are ahead of them, as `others` or `successors`. A successor's claim is then a full one.
        It stops ahead of a record that is aborted.
        """

    async def blocked(self, limit: int) -> list[BlockedKey]:
        """The ordering keys whose first record is dead, or waits after an error; longest first."""

    async def first(self, handler: str, ordering_key: str) -> Record | None:
        """The first record of an ordering key, without envelope, history and steps."""


class FlowControls(Protocol):
    async def read(self) -> tuple[dict[str, FlowControl], datetime]:
        """The stored flow controls by handler, and the time."""

    async def swap(self, handler: str, control: FlowControl) -> bool:
        """Store the flow control if its version is one above the stored one's."""


class Steps(Protocol):
    """The log of external calls. It works while this process has handlers' transactions open."""

    async def open(self, claim: Claim, name: str, input: bytes, key: str) -> tuple[Step, datetime]:
        """The logged step, or else a new intent under this claim's token; and the time. Fenced.

        An intent of another claim is marked as ended now, unless it already is.
        """

    async def renew(self, claim: Claim, name: str) -> None:
        """Put the intent under this claim's token, as not ended, to act again. Fenced."""

    async def finish(self, claim: Claim, step: Step, result: bytes) -> bytes:
        """Log the result unless there is one, and return the one that stands. Not fenced."""

    async def abandon(self, claim: Claim, name: str, *, clear: bool) -> None:
        """Mark as ended, or `clear`, an intent with no result that is under this claim's token."""

    async def resolve(self, dead_letter: Record, name: str, step: Step | None) -> bool:
        """Replace or delete a step, if it and its dead letter are still as they were read."""


class Outbox(Protocol):
    """Messages that were committed and have yet to reach the broker.

    Of the messages with one ordering key, only the first is handed out, until it is removed.
    """

    def addition(self, outgoing: Outgoing) -> Write:
        """The statement with which a producer adds a message in its own transaction. No I/O.

        Its parameters are `$1`, `$2`, ..., each once and in that order.
        """

    def cancellation(self, message_id: str) -> Write:
        """As `addition`, the statement that does what `cancel` does."""

    async def cancel(self, message_id: str) -> None:
        """Remove the timers with this id, and no other message."""

    async def added(self) -> None:
        """Return when an `addition` may have been committed since the last call, by any process."""

    async def take(self, limit: int, hold: float) -> list[Queued]:
        """The messages longest due, with envelopes. They are due again in `hold` seconds."""

    async def remove(self, ids: Sequence[int]) -> int: ...

    async def refuse(self, refusals: Sequence[tuple[int, str, float]]) -> None:
        """For each id, count a refusal, keep its error, and make it due after the delay."""

    async def hurry(self) -> None:
        """Make every refused message due now, and any that waits behind a deleted one."""

    async def page(self, after: int, limit: int, *, refused: bool = False) -> list[Queued]:
        """The next messages by id, or the next refused ones, without envelopes."""

    async def find(self, message_id: str) -> list[Queued]:
        """The messages with this message id, with envelopes."""

    def timers(self, size: int) -> AsyncIterator[Queued]:
        """Those whose time has not come, soonest first, without envelopes, `size` at a time."""

    async def counts(self) -> OutboxCounts:
        """The cost does not grow with the timers whose time has not come."""


class Schedules(Protocol):
    """A bookmark for each remembered handler that has a schedule."""

    async def read(self) -> tuple[dict[str, Bookmark], datetime]:
        """The stored bookmarks by handler, and the time."""

    async def swap(self, handler: str, bookmark: Bookmark, tick: ClaimRequest | None) -> bool:
        """Store the bookmark if its version is one above the stored one's.

        If so, the same transaction stores the tick as `Ordering.enqueue` does.
        """


class Workers(Protocol):
    """Who is live. A worker is dead once it is not listed, and its id never returns."""

    async def join(self, member: Member) -> None: ...

    async def beat(self, worker: str, stats: bytes = b"") -> bool:
        """Renew the heartbeat and its stats; False if the worker has been declared dead."""

    async def reap(self, contact: float) -> list[Member]:
        """Declare dead those silent for their lease, if `contact` seconds cover that lease.

        Where the server allows it, their open transactions are ended.
        """

    async def deregister(self, process: str, *, died: bool = False) -> None:
        """Declare dead the workers of a process that has ended or is about to."""

    async def members(self) -> list[Member]: ...

    async def gone(self, limit: int) -> list[GoneWorker]:
        """Those that were reaped or have `died` in the last GONE_FOR seconds, the latest first."""


class Handlers(Protocol):
    """The handlers that have run on this store."""

    async def remember(self, handlers: Sequence[Registration]) -> None: ...

    async def known(self) -> list[Registration]: ...

    async def forget(self, name: str) -> None:
        """Drop its registration, its flow control and its bookmark."""

    async def counts(self) -> dict[str, Counts]:
        """Unfinished records by handler. The cost does not grow with the done ones."""

    async def has_due(self, name: str) -> bool:
        """Whether any of its waiting records is due."""


class Contents(Protocol):
    """All that the store holds of messages, done ones too, for rewinds and erasures."""

    async def sizes(self, cursor: bytes) -> tuple[dict[bytes, int], bytes]:
        """Some records' keys, with the length of each envelope; and the cursor to go on from.

        The first and the last cursor are empty. A record that is there throughout is named at least
        once, and an expired one may be.
        """

    async def unsent(self, ids: Sequence[int]) -> dict[int, bytes]:
        """The envelopes of those messages that are still in the outbox."""

    async def redact(self, records: Sequence[Record]) -> int:
        """Give done records this message id, topic and history, and no error or steps.

        This, `forget` and `withdraw` apply only to a record with the `changed_at` that was read.
        """

    async def discard(self, records: Sequence[Record], ttl: float | None) -> int:
        """Make unfinished records `done` for `ttl`, as ERASED, from whatever state they are in.

        They are of one handler and one ordering key, or none, and leave it from wherever they
        stand. Their claims are lost. It applies to the life that was read, and says to how many.
        """

    async def forget(self, records: Sequence[Record]) -> int:
        """Delete done records with their steps, and say how many."""

    async def keep(self, requests: Sequence[ClaimRequest], ttl: float | None) -> None:
        """Have their records last for at least `ttl`. An absent one is made anew, as done."""

    async def withdraw(self, records: Sequence[Record]) -> bool:
        """Delete the records of one ordering key with their steps, if these are all of them."""

    async def compact(self) -> str:
        """Remove what no record leads to and, where semel owns the files, every deleted byte.

        Returns a sentence on where deleted data may remain.
        """


class Store(Protocol):
    @property
    def records(self) -> Records: ...
    @property
    def effects(self) -> Effects: ...
    @property
    def dead_letters(self) -> DeadLetters: ...
    @property
    def unfinished(self) -> Unfinished: ...
    @property
    def orphans(self) -> Orphans: ...
    @property
    def ordering(self) -> Ordering: ...
    @property
    def flow_control(self) -> FlowControls: ...
    @property
    def steps(self) -> Steps: ...
    @property
    def outbox(self) -> Outbox: ...
    @property
    def schedules(self) -> Schedules: ...
    @property
    def workers(self) -> Workers: ...
    @property
    def handlers(self) -> Handlers: ...
    @property
    def contents(self) -> Contents: ...

    def forbid_creation(self) -> None:
        """From now on, refuse a store that was never set up, and leave nothing behind. No I/O."""

    async def migrate(self) -> None:
        """Bring the format up to date, under a lock; write nothing if it is.

        Raises `UsageError` if the format needs a newer semel, or the server cannot be a store.
        """

    def schema(self) -> str:
        """The SQL that `migrate` would run on an empty database, if the store has any. No I/O."""

    async def diagnose(self) -> list[str]:
        """Server settings that break a promise, each with its remedy. Needs no `migrate`."""

    async def now(self) -> datetime: ...

    async def advance(self, seconds: float) -> None:
        """For tests: move back every time but heartbeats and schedules, as if time had passed."""

    async def close(self) -> None:
        """Close every connection. Never raises."""
