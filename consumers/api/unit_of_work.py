"""One attempt's unit of work: what its handler has staged, published and opened so far."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from semel.api.deadlines import Deadline
from semel.api.events import Events, MessageRef
from semel.api.guards import Guards, is_write
from semel.api.hooks import States
from semel.dedupe.contract import Store, Transaction
from semel.dedupe.model import Cancel, Claim, Outgoing, TransactionEnded, Write
from semel.dedupe.statements import verb
from semel.drivers.reconnect import Reconnector
from semel.errors import NonRetryable, SemelError, UsageError
from semel.messages.limits import Limits
from semel.messages.message import Message
from semel.messages.snapshots import snapshot

if TYPE_CHECKING:
    from semel.api.steps import Journal

E = TypeVar("E", bound=BaseException)


@dataclass(frozen=True, slots=True)
class WorkerContext:
    """What all of a worker's attempts share."""

    store: Store
    reconnector: Reconnector
    events: Events
    limits: Limits
    states: States
    acting: set[tuple[bytes, str]] = field(default_factory=set)
    """The record and name of each step whose call is under way in this worker."""


class Orm(Protocol):
    """A session in the handler's transaction, which holds changes back until it is flushed."""

    session: Any
    behind: list[Write]
    """Staged writes that wait for a flush."""

    def stage(self, write: Write) -> None:
        """Add to the staged writes, once the changes made so far have been flushed."""

    async def flush(self) -> None: ...

    async def finish(self) -> None:
        """Flush for the last time, or raise why the attempt must not commit."""

    def has_unflushed(self) -> bool: ...

    def notice_changes(self) -> None:
        """Count it as an effect if its objects have changed since this was last called."""


class UnitOfWork:
    __slots__ = (
        "_guards",
        "aborted",
        "blamed",
        "call",
        "claim",
        "deadline",
        "effects",
        "ended",
        "fault",
        "handled",
        "journal",
        "key",
        "lock",
        "messages",
        "ordinals",
        "orm",
        "outgoing",
        "ref",
        "sent",
        "transaction",
        "worker",
        "writes",
    )

    deadline: Deadline
    messages: tuple[Message, ...]
    """Both are set when its handler is about to be called."""
    blamed: dict[int, Exception]
    """Only for a batch: why a member is invalid or has been rejected, by its place."""

    def __init__(self, worker: WorkerContext, claim: Claim, ref: MessageRef) -> None:
        """For a batch, `claim` is that of its first member."""
        self.worker = worker
        self.claim = claim
        self.key = claim.key
        """What the ids of its outgoing messages derive from."""
        self.ref = ref
        self.writes: list[Write] = []
        self.sent = 0
        """How many of the writes the transaction has. A savepoint can take them out of it again."""
        self.outgoing: list[Outgoing | Cancel] = []
        self.ordinals = count()
        """One for each publish. Safe to draw from in several threads."""
        self.effects = 0
        """How many times the handler has written or published."""
        self.ended = False
        self.handled = False
        """Whether it ended well, so that it is committed or about to be."""
        self.aborted = False
        self.fault: BaseException | None = None
        self.call: Awaitable[Any] | None = None
        """That of its handler, for showing where it is."""
        # An attempt that only stages and publishes needs none of the rest.
        self.transaction: Transaction | None = None
        self.lock: asyncio.Lock | None = None
        self.orm: Orm | None = None
        self.journal: Journal | None = None
        self._guards: Guards | None = None

    @property
    def guards(self) -> Guards:
        self._guards = self._guards or Guards(self)
        return self._guards

    @property
    def is_over(self) -> bool:
        return self.ended or self.deadline.expired

    def check_open(self) -> None:
        if self.ended or self.deadline.expired:
            raise self.guards.used_after_end()

    def give_up(self) -> None:
        self.guards.timeout_ignored()

    def add_effect(self, call: str, *, traceable: bool = True) -> None:
        """It is not `traceable` if it is noticed later, and perhaps in another task."""
        self.check_open()
        self.effects += 1
        if self._guards:
            self._guards.check_not_in_step(call, traceable)

    def count_effects(self) -> int:
        if self.orm:
            self.orm.notice_changes()
        return self.effects

    def stage(self, statement: str, args: tuple[Any, ...]) -> None:
        self.add_effect("ctx.stage")
        write = statement, snapshot(args)
        self.worker.store.effects.check(write)
        if self.orm:
            self.orm.stage(write)
        else:
            self.writes.append(write)

    def mark_failed(self, error: E) -> E:
        """Make the attempt end with this error, even if the handler swallows it."""
        self.fault = _gravest(self.fault, error)
        return error

    @asynccontextmanager
    async def in_transaction(
        self, *, flush: bool = True, send: bool = True
    ) -> AsyncIterator[Transaction]:
        """The handler's transaction, for one caller at a time, with all staged writes sent."""
        if self.orm and flush:
            await self.orm.flush()
        self.lock = self.lock or asyncio.Lock()
        async with self.lock:
            self.check_open()
            try:
                transaction = self.transaction or await self._begin()
                if send and (writes := self.writes[self.sent :]):
                    self.sent += len(writes)
                    await transaction.apply(writes)
            except BaseException as error:
                if self.transaction or isinstance(error, SemelError):
                    self.mark_failed(error)
                raise
            try:
                yield transaction
            except asyncio.CancelledError as cancelled:
                raise self.mark_failed(cancelled) from None

    @asynccontextmanager
    async def statement(
        self, call: str, sql: str, *, flush: bool = True
    ) -> AsyncIterator[Transaction]:
        """For one statement of the handler's. With no `call`, it is not a new effect."""
        await self.guards.pause_if_over()
        is_sql = self.worker.store.effects.dialect is not None
        if call and is_sql and is_write(sql):
            self.add_effect(call)
        # After a failed statement, PostgreSQL takes nothing but the rollback.
        async with self.in_transaction(flush=flush, send=verb(sql) != "rollback") as transaction:
            yield transaction
            if is_sql:
                self.guards.follow_savepoints(sql)

    async def _begin(self) -> Transaction:
        with self.deadline.paused():  # waiting for a connection is no fault of the handler's
            transaction = await self.worker.store.effects.begin()
        if self.ended:  # a task that the handler left behind
            await transaction.rollback()
            self.check_open()
        self.transaction = transaction
        return transaction

    async def end(self) -> None:
        """Refuse all further use, and raise the error that failed the attempt, if one did."""
        if self.orm and not self.fault:
            await self.orm.finish()
        self.ended = True
        if self._guards:
            self._guards.check_nothing_runs()
        if self.journal:
            await self.journal.settle()
        if isinstance(self.fault, asyncio.CancelledError):
            raise UsageError(
                "a statement was cancelled, and may or may not have run, but the handler went on. "
                "Let the CancelledError propagate."
            )
        if self.fault:
            raise self.fault
        self.handled = True

    async def undo(self, error: BaseException, patience: float) -> BaseException:
        """Roll back after `error`, and return the true cause of the failure.

        External calls that are still under way get `patience` seconds to end.
        """
        self.ended, self.handled = True, False
        try:
            if self.transaction:
                await self.transaction.rollback()
        except SemelError as fault:
            self.fault = _gravest(fault, self.fault)
        if self.journal:
            await self.journal.settle(patience)
        return self.fault if isinstance(self.fault, Exception) else error


def _gravest(*faults: BaseException | None) -> BaseException | None:
    """The first, unless a later one forbids the retry that it would allow."""
    return max(
        filter(None, faults), key=lambda fault: isinstance(fault, NonRetryable | TransactionEnded)
    )
