"""One attempt's unit of work: what its handler has staged, published and opened so far."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from inspect import CORO_CLOSED, CORO_CREATED, getcoroutinestate
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import orjson

from semel.api.deadlines import Deadline
from semel.api.events import Events, MessageRef, handling
from semel.api.guards import is_write, savepoint_commands
from semel.api.journal import Journal
from semel.dedupe.contract import Store, Transaction
from semel.dedupe.model import Claim, Outgoing, Step, TransactionEnded, Write
from semel.dedupe.statements import verb
from semel.drivers.reconnect import Reconnector
from semel.errors import NonRetryable, SemelError, UsageError
from semel.messages.envelope import failures_in
from semel.messages.limits import Limits
from semel.messages.message import Message
from semel.messages.snapshots import snapshot

log = logging.getLogger("semel")

_MISUSE = " (write inside)"
"""Ends the name of the step log's entry which says that a step's `act` wrote."""

E = TypeVar("E", bound=BaseException)
Call = TypeVar("Call", bound=Coroutine[Any, Any, Any])

within_step: ContextVar[tuple["UnitOfWork", str] | None] = ContextVar("semel.step", default=None)
"""The attempt and the step whose `act` or `reconcile` is running in this task or thread."""


@dataclass(frozen=True, slots=True)
class WorkerContext:
    """What all of a worker's attempts share."""

    store: Store
    reconnector: Reconnector
    events: Events
    limits: Limits
    state: Any
    acting: set[tuple[bytes, str]] = field(default_factory=set)
    """The record and name of each step whose call is under way in this worker."""


class Orm(Protocol):
    """A session in the live transaction, which holds changes back until it is flushed."""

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


class _SqlTransaction(Protocol):
    observer: Callable[[str], None] | None
    """Is shown each statement that goes through the driver's connection."""


class _Savepoint(NamedTuple):
    """How the work stood when it was set."""

    name: str
    staged: int
    sent: int
    published: int
    behind: int
    unflushed: bool


class UnitOfWork:
    deadline: Deadline
    """Set when its handler is about to be called."""

    def __init__(
        self, place: WorkerContext, claim: Claim, message: Message, ref: MessageRef
    ) -> None:
        self.place = place
        self.claim = claim
        self.message = message
        self.ref = ref
        self.writes: list[Write] = []
        self.sent = 0
        """How many of the writes the transaction has. A savepoint can take them out of it again."""
        self.effects = 0
        self.awaited_step: str | None = None
        """The step that the handler's own task or thread waits for."""
        self._acting = False
        """Whether that step is in its `act`, so that the handler itself can be doing nothing."""
        self._misuses: dict[str, str] | None = None
        self._has_read_log = self._handled = False
        self._savepoints: list[_Savepoint] = []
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

    @property
    def is_over(self) -> bool:
        return self.ended or self.deadline.expired

    def check_open(self) -> None:
        if self.ended or self.deadline.expired:
            if self._handled:  # the error may end in a task that nobody awaits
                self._handled = False
                self._log(
                    "ctx was used after the handler had returned, so that use is lost. "
                    "Await all tasks and threads that use ctx or the session.",
                    stack_info=True,
                )
            raise UsageError(
                f"handler {self.ref.handler!r}: ctx was used after its attempt had ended or "
                "timed out. Await all that uses ctx or the session before the handler returns."
            )

    async def pause_if_over(self) -> None:
        """A loop that swallows `check_open`'s error would otherwise block the whole worker."""
        if self.is_over and not self._handled:
            await asyncio.sleep(0.05)

    def check_effect(self, call: str, *, traceable: bool = True) -> None:
        """Within a step it does not raise, so that the outside call is not left in doubt.

        It is not `traceable` if it is noticed later, and perhaps in another task.
        """
        self.check_open()
        self.effects += 1
        if traceable and (step := within_step.get()) and step[0] is self:
            name = step[1]
        elif self._acting and self.awaited_step and not (traceable and handling.get()):
            name = self.awaited_step  # a thread pool passes no context on
        else:
            return
        text = (
            f"{call} was used inside step {name!r}, which a later run would skip. "
            "Move it after the step, then replay."
        )
        self._misuses = {name: text} | (self._misuses or {})
        self.mark_failed(NonRetryable("failed", text))

    def count_effects(self) -> int:
        if self.orm:
            self.orm.notice_changes()
        return self.effects

    def enter_step(self, name: str) -> Callable[[], None]:
        """Returns how to leave, which logs any write within ahead of the step's result."""
        self.count_effects()
        before, is_awaited = within_step.set((self, name)), name == self.awaited_step
        self._acting |= is_awaited

        def leave() -> None:
            within_step.reset(before)
            if is_awaited:
                self.count_effects()
                self._acting = False
            if self.journal and self._misuses and (text := self._misuses.get(name)):
                entry = Step(name + _MISUSE, None, "", self.claim.token, datetime.now(UTC))
                finish = self.place.store.steps.finish
                self.journal.write_soon(partial(finish, self.claim, entry, orjson.dumps(text)))

        return leave

    async def check_earlier_steps(self) -> None:
        """Raise for a write in a step of an earlier run, unless that run came to report it."""
        if self._has_read_log:
            return
        self._has_read_log = True
        find = partial(self.place.store.records.find, [self.claim.key])
        reported = {failure.error for failure in failures_in(self.claim.history)}
        for record in await self.place.reconnector.call(find):
            for step in record.steps:
                is_misuse = step.name.endswith(_MISUSE) and not step.key
                if is_misuse and (text := orjson.loads(step.result or b"")) not in reported:
                    raise self.mark_failed(NonRetryable("failed", text))

    def follow_savepoints(self, sql: str) -> None:
        """Have a savepoint undo what was staged and published within it, and nothing else."""
        marks, waiting = self._savepoints, self.orm.behind if self.orm else []
        for command, name in savepoint_commands(sql):
            places = [place for place, mark in enumerate(marks) if mark.name == name]
            if command == "savepoint":
                sizes = len(self.writes), self.sent, len(self.outgoing), len(waiting)
                marks.append(_Savepoint(name, *sizes, bool(self.orm and self.orm.has_unflushed())))
            elif command == "rollback" and places:
                del marks[places[-1] + 1 :]
                _, staged, self.sent, published, behind, unflushed = marks[-1]
                del self.writes[staged:], self.outgoing[published:], waiting[behind:]
                if unflushed:
                    text = "a savepoint was rolled back that began with changes in the session."
                    self.mark_failed(UsageError(f"{text} Use session.begin_nested()."))
            elif len(places) > 1:  # a release may yet fail, so it only uncovers an outer namesake
                del marks[places[-1] :]

    def lend_connection(self, transaction: Transaction) -> Any:
        if self.place.store.effects.dialect:
            cast(_SqlTransaction, transaction).observer = self._observe
        return transaction.connection()

    def _observe(self, sql: str) -> None:
        if self.ended or (self._lock and self._lock.locked()):  # then the statement is semel's
            return
        if is_write(sql):
            self.check_effect("the driver's connection")
        self.follow_savepoints(sql)

    def give_up(self) -> None:
        """Free the locks and the connection of a handler that ignores its timeout."""
        self.ended = True
        self._log(
            "it ignores its timeout, so it is rolled back, and its message waits until it ends "
            "or the worker restarts. Catch Exception, not everything."
        )
        self._rollback = asyncio.create_task(self._roll_back_early())

    async def _roll_back_early(self) -> None:
        if self.transaction:
            with suppress(SemelError):  # `undo` hears it again
                await self.transaction.rollback()

    def _log(self, text: str, stack_info: bool = False) -> None:
        about = self.ref.handler, self.ref.message_id
        log.error("handler %r, message %r: %s", *about, text, stack_info=stack_info)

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

    def mark_failed(self, error: E) -> E:
        """Make the attempt end with this error, even if the handler swallows it."""
        self.fault = _gravest(self.fault, error)
        return error

    @asynccontextmanager
    async def live(self, *, flush: bool = True, send: bool = True) -> AsyncIterator[Transaction]:
        """The live transaction, for one caller at a time, with all staged writes sent."""
        if self.orm and flush:
            await self.orm.flush()
        self._lock = self._lock or asyncio.Lock()
        async with self._lock:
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
        """`live`, for one statement of the handler's. With no `call`, it is not a new effect."""
        await self.pause_if_over()
        is_sql = self.place.store.effects.dialect is not None
        if call and is_sql and is_write(sql):
            self.check_effect(call)
        # After a failed statement, PostgreSQL takes nothing but the rollback.
        async with self.live(flush=flush, send=verb(sql) != "rollback") as transaction:
            yield transaction
            if is_sql:
                self.follow_savepoints(sql)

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
                self.mark_failed(UsageError(f"{name} was called but never awaited. Add await."))
            elif state != CORO_CLOSED:
                self.mark_failed(
                    UsageError(f"{name} was left running. Await its task before returning.")
                )
        if self._lock and self._lock.locked():
            self.mark_failed(
                UsageError("the handler returned while its session was in use. Await it.")
            )
        if self.journal:
            await self.journal.settle()
        if isinstance(self.fault, asyncio.CancelledError):
            raise UsageError(
                "a statement was cancelled, and may or may not have run, but the handler went on. "
                "Let the error out."
            )
        if self.fault:
            raise self.fault
        self._handled = True

    async def undo(self, error: BaseException, patience: float) -> BaseException:
        """Roll back after `error`, and return the true cause of the failure.

        Outside calls that are still under way get `patience` seconds to end.
        """
        self.ended, self._handled = True, False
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
