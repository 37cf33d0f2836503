"""Guards against the mistakes by which a handler would silently lose or double an effect."""

import asyncio
import inspect
import logging
import re
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import orjson

from semel.api.events import handling
from semel.dedupe.contract import Transaction
from semel.dedupe.model import Step
from semel.dedupe.statements import statements_in, verb
from semel.errors import NonRetryable, SemelError, UsageError
from semel.messages.envelope import failures_in

if TYPE_CHECKING:
    from semel.api.unit_of_work import UnitOfWork

log = logging.getLogger("semel")

Call = TypeVar("Call", bound=Coroutine[Any, Any, Any])

_within_step: ContextVar[tuple["Guards", str] | None] = ContextVar("semel.step", default=None)
"""The attempt and the step whose `act` or `reconcile` is running in this task or thread."""

_MISUSE = " (write inside)"
"""Ends the name of the step log's entry which says that a step's `act` wrote."""

_COMMENT = re.compile(r"--[^\n]*|/\*.*?\*/", re.DOTALL)
_SAVEPOINT = re.compile(
    r"(?:^|;)\s*(savepoint|release|rollback)\b(?:\s+(?:work|transaction|to|savepoint)\b)*"
    r"""\s*(?:["'`[]([^"'`\]]+)|([\w$]+))""",
    re.IGNORECASE,
)
_READS = {"select", "show", "pragma", "values", "table", "explain", "with", "set", "reset", ""}
_READS |= {"savepoint", "release", "rollback", "lock", "declare", "fetch", "move", "close"}
_WRITE = re.compile(r"[()]\s*(?:insert|update|delete|merge|replace)\s+[\w\"]", re.IGNORECASE)


class _Savepoint(NamedTuple):
    """How the unit of work stood when it was set."""

    name: str
    staged: int
    sent: int
    published: int
    behind: int
    unflushed: bool


class Guards:
    """Watches one attempt. It is made on first need, since `ctx.stage` alone has none."""

    def __init__(self, work: "UnitOfWork") -> None:
        self._work = work
        self._has_logged_late_use = False
        self._expected: list[tuple[str, Coroutine[Any, Any, Any]]] = []
        self.awaited_step: str | None = None
        """The step that the handler's own task or thread waits for."""
        self._acting = False
        """Whether that step is in its `act`, so that the handler itself can be doing nothing."""
        self._misuses: dict[str, str] = {}
        self._has_read_log = False
        self._savepoints: list[_Savepoint] = []

    # Use after the attempt has ended

    def used_after_end(self) -> UsageError:
        if self._is_first_late_use():  # the error may end in a task that nobody awaits
            self._has_logged_late_use = True
            self._log(
                "ctx was used after the handler had returned, so that use is lost. "
                "Await all tasks and threads that use ctx or the session.",
                stack_info=True,
            )
        return UsageError(
            f"handler {self._work.ref.handler!r}: ctx was used after its attempt had ended or "
            "timed out. Await all that uses ctx or the session before the handler returns."
        )

    async def pause_if_over(self) -> None:
        """A loop that swallows that error would otherwise block the whole worker."""
        if self._work.is_over and not self._is_first_late_use():
            await asyncio.sleep(0.05)

    def _is_first_late_use(self) -> bool:
        return self._work.handled and not self._has_logged_late_use

    def timeout_ignored(self) -> None:
        """Free the locks and the connection of a handler that ignores its timeout."""
        self._work.ended = True
        self._log(
            "the handler ignores its timeout. Its transaction is rolled back, and the message "
            "waits until the handler ends or the worker restarts. Catch Exception, not "
            "BaseException."
        )
        self._rollback = asyncio.create_task(self._roll_back_early())

    async def _roll_back_early(self) -> None:
        if self._work.transaction:
            with suppress(SemelError):  # `undo` hears it again
                await self._work.transaction.rollback()

    def _log(self, text: str, stack_info: bool = False) -> None:
        about = self._work.ref.handler, self._work.ref.message_id
        log.error("handler %r, message %r: %s", *about, text, stack_info=stack_info)

    # Calls that are never awaited

    def expect(self, name: str, call: Call) -> Call:
        """Fail the attempt unless this ends first. Else its message would be done without it."""
        while (
            self._expected
            and inspect.getcoroutinestate(self._expected[-1][1]) == inspect.CORO_CLOSED
        ):
            self._expected.pop()
        self._expected.append((name, call))
        return call

    def check_nothing_runs(self) -> None:
        work = self._work
        for name, call in self._expected:
            if (state := inspect.getcoroutinestate(call)) == inspect.CORO_CREATED:
                call.close()
                work.mark_failed(UsageError(f"{name} was called but never awaited. Add await."))
            elif state != inspect.CORO_CLOSED:
                work.mark_failed(
                    UsageError(f"{name} was left running. Await its task before returning.")
                )
        if work.lock and work.lock.locked():
            work.mark_failed(
                UsageError("the handler returned while its session was in use. Await it.")
            )

    # Writes inside a step

    def check_not_in_step(self, call: str, traceable: bool) -> None:
        """It does not raise, so that the external call is not left in doubt."""
        if traceable and (step := _within_step.get()) and step[0] is self:
            name = step[1]
        elif self._acting and self.awaited_step and not (traceable and handling.get()):
            name = self.awaited_step  # a thread pool passes no context on
        else:
            return
        text = (
            f"{call} was used inside step {name!r}, which a later run would skip. "
            "Move it after the step, then replay."
        )
        self._misuses = {name: text} | self._misuses
        self._work.mark_failed(NonRetryable("failed", text))

    def enter_step(self, name: str) -> Callable[[], None]:
        """Returns how to leave, which logs any write within ahead of the step's result."""
        work = self._work
        work.count_effects()
        before, is_awaited = _within_step.set((self, name)), name == self.awaited_step
        self._acting |= is_awaited

        def leave() -> None:
            _within_step.reset(before)
            if is_awaited:
                work.count_effects()
                self._acting = False
            if work.journal and (text := self._misuses.get(name)):
                entry = Step(name + _MISUSE, None, "", work.claim.token, datetime.now(UTC))
                finish = work.worker.store.steps.finish
                work.journal.write_soon(partial(finish, work.claim, entry, orjson.dumps(text)))

        return leave

    async def check_earlier_steps(self) -> None:
        """Raise for a write in a step of an earlier run, unless that run came to report it."""
        work = self._work
        if self._has_read_log:
            return
        self._has_read_log = True
        find = partial(work.worker.store.records.find, [work.claim.key])
        reported = {failure.error for failure in failures_in(work.claim.history)}
        for record in await work.worker.reconnector.call(find):
            for step in record.steps:
                is_misuse = step.name.endswith(_MISUSE) and not step.key
                if is_misuse and (text := orjson.loads(step.result or b"")) not in reported:
                    raise work.mark_failed(NonRetryable("failed", text))

    # Savepoints, and statements that go straight to the driver

    def follow_savepoints(self, sql: str, *, has_run: bool = False) -> None:
        """Have a savepoint undo what was staged and published within it, and nothing else."""
        work = self._work
        marks, waiting = self._savepoints, work.orm.behind if work.orm else []
        for command, name in _savepoint_commands(sql):
            found = [index for index, mark in enumerate(marks) if mark.name == name]
            if command == "savepoint":
                sizes = len(work.writes), work.sent, len(work.outgoing), len(waiting)
                marks.append(_Savepoint(name, *sizes, bool(work.orm and work.orm.has_unflushed())))
            elif command == "rollback" and found:
                del marks[found[-1] + 1 :]
                _, staged, work.sent, published, behind, unflushed = marks[-1]
                del work.writes[staged:], work.outgoing[published:], waiting[behind:]
                if unflushed:
                    text = "a savepoint was rolled back that began with changes in the session."
                    work.mark_failed(UsageError(f"{text} Use session.begin_nested()."))
            elif found if has_run else len(found) > 1:
                # A release that may yet fail only uncovers an outer namesake.
                del marks[found[-1] :]

    def lend_connection(self, transaction: Transaction) -> Any:
        transaction.observer = self._observe
        return transaction.connection()

    def _observe(self, sql: str) -> None:
        work = self._work
        if work.ended or (work.lock and work.lock.locked()):  # then the statement is semel's
            return
        if is_write(sql):
            work.add_effect("the driver's connection")
        self.follow_savepoints(sql)


def is_in_step() -> bool:
    return _within_step.get() is not None


@lru_cache(maxsize=1024)
def _savepoint_commands(sql: str) -> list[tuple[str, str]]:
    """The verb and the savepoint's name, for each such statement in the text."""
    found = _SAVEPOINT.findall(_COMMENT.sub(" ", sql))
    return [(command.lower(), (quoted or bare).lower()) for command, quoted, bare in found]


@lru_cache(maxsize=1024)
def is_write(sql: str) -> bool:
    """As far as its text shows. It does not show what a function in a SELECT does."""
    return any(
        _WRITE.search(one) if verb(one) == "with" else verb(one) not in _READS
        for one in statements_in(sql)
    )
