"""One attempt's unit of work: what its handler has staged, published and opened so far."""

import asyncio
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from inspect import CORO_CLOSED, CORO_CREATED, getcoroutinestate
from itertools import count
from typing import Any, Protocol, TypeVar

from semel.dedupe.contract import Store, Transaction
from semel.dedupe.model import Claim, Outgoing, TransactionEnded, Write
from semel.errors import SemelError, Unfit, UsageError
from semel.events import Events, Subject
from semel.limits import Limits
from semel.message import Message
from semel.runtime.deadlines import Deadline
from semel.runtime.journal import Journal
from semel.runtime.reconnect import Link
from semel.runtime.snapshots import snapshot

E = TypeVar("E", bound=BaseException)
Call = TypeVar("Call", bound=Coroutine[Any, Any, Any])

within_step: ContextVar[tuple["Work", str] | None] = ContextVar("semel.step", default=None)
"""The attempt and the step whose `act` or `reconcile` is running in this task or thread."""


@dataclass(frozen=True, slots=True)
class Workplace:
    """What all of a worker's attempts share."""

    store: Store
    link: Link
    events: Events
    limits: Limits
    state: Any
    acting: set[tuple[bytes, str]] = field(default_factory=set)
    """The record and name of each step whose call is under way in this worker."""


class Orm(Protocol):
    """A session in the live transaction, which holds changes back until it is flushed."""

    session: Any

    def stage(self, write: Write) -> None:
        """Add to the staged writes, once the changes made so far have been flushed."""

    async def flush(self) -> None: ...

    async def finish(self) -> None:
        """Flush for the last time, or raise why the attempt must not commit."""


class Work:
    deadline: Deadline
    """Set when its handler is about to be called."""

    def __init__(self, place: Workplace, claim: Claim, message: Message, subject: Subject) -> None:
        self.place = place
        self.claim = claim
        self.message = message
        self.subject = subject
        self.writes: list[Write] = []
        self.outgoing: list[Outgoing] = []
        self.ordinals = count()
        """One for each publish. Safe to draw from in several threads."""
        self.journal: Journal | None = None
        self.transaction: Transaction | None = None
        self.orm: Orm | None = None
        self.ended = False
        self.fault: BaseException | None = None
        self._lock: asyncio.Lock | None = None
        self._expected: list[tuple[str, Coroutine[Any, Any, Any]]] = []

    def check_open(self) -> None:
        if self.ended or self.deadline.expired:
            raise UsageError(
                f"handler {self.subject.handler!r}: ctx was used after its attempt had ended or "
                "timed out. Await all that uses ctx or the session before the handler returns."
            )

    def check_effect(self, call: str) -> None:
        """Within a step it does not raise, so that the outside call is not left in doubt."""
        self.check_open()
        if (step := within_step.get()) and step[0] is self:
            text = (
                f"{call} was used inside step {step[1]!r}, which a later run would skip. "
                "Move it after the step, then replay."
            )
            self.doom(Unfit("failed", text))

    def stage(self, statement: str, args: tuple[Any, ...]) -> None:
        self.check_effect("ctx.stage")
        write = statement, snapshot(args)
        self.place.store.effects.check(write)
        if self.orm:
            self.orm.stage(write)
        else:
            self.writes.append(write)

    def expect(self, name: str, call: Call) -> Call:
        """Fail the attempt unless this ends first. Else its message would be done without it."""
        while self._expected and getcoroutinestate(self._expected[-1][1]) == CORO_CLOSED:
            self._expected.pop()
        self._expected.append((name, call))
        return call

    def doom(self, error: E) -> E:
        """Make the attempt end with this error, even if the handler swallows it."""
        self.fault = _gravest(self.fault, error)
        return error

    @asynccontextmanager
    async def live(self, *, flush: bool = True) -> AsyncIterator[Transaction]:
        """The live transaction, for one caller at a time, with all staged writes sent."""
        if self.orm and flush:
            await self.orm.flush()
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:
            self.check_open()
            try:
                transaction = self.transaction or await self._begin()
                if self.writes:
                    writes, self.writes = self.writes, []
                    await transaction.apply(writes)
            except BaseException as error:
                if self.transaction or isinstance(error, SemelError):
                    self.doom(error)
                raise
            try:
                yield transaction
            except asyncio.CancelledError as cancelled:
                raise self.doom(cancelled) from None

    async def _begin(self) -> Transaction:
        with self.deadline.paused():  # waiting for a connection is no fault of the handler's
            transaction = await self.place.store.effects.begin()
        if self.ended:  # a task that the handler left behind
            await transaction.rollback()
            self.check_open()
        self.transaction = transaction
        return transaction

    async def end(self) -> None:
        """Refuse all further use, and raise what has doomed the attempt, if anything has."""
        if self.orm and not self.fault:
            await self.orm.finish()
        self.ended = True
        for name, call in self._expected:
            if (state := getcoroutinestate(call)) == CORO_CREATED:
                call.close()
                self.doom(UsageError(f"{name} was called but never awaited. Add await."))
            elif state != CORO_CLOSED:
                self.doom(UsageError(f"{name} was left running. Await its task before returning."))
        if self._lock and self._lock.locked():
            self.doom(UsageError("the handler returned while its session was in use. Await it."))
        if self.journal:
            await self.journal.settle()
        if isinstance(self.fault, asyncio.CancelledError):
            raise UsageError(
                "a statement was cancelled, and may or may not have run, but the handler went on. "
                "Let the error out."
            )
        if self.fault:
            raise self.fault

    async def undo(self, error: BaseException, patience: float) -> BaseException:
        """Roll back after `error`, and return the true cause of the failure.

        Outside calls that are still under way get `patience` seconds to end.
        """
        self.ended = True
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
    return max(filter(None, faults), key=lambda fault: isinstance(fault, Unfit | TransactionEnded))
