"""Steps: external calls, each between a logged intent and a logged result."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from datetime import datetime
from functools import partial
from typing import Any, Literal, TypedDict, TypeVar

import msgspec

from semel.api import threads
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import UNSTORABLE, Step
from semel.drivers.reconnect import Reconnector
from semel.drivers.text import describe
from semel.errors import (
    Duration,
    Mismatch,
    NonRetryable,
    NotApplied,
    RetryLater,
    SemelError,
    StepChanged,
    UsageError,
    seconds,
)
from semel.messages import codecs
from semel.messages.identity import idempotency_key, input_hash
from semel.messages.validation import validator_of

Errors = type[BaseException] | tuple[type[BaseException], ...]

T = TypeVar("T")


class CallOptions(TypedDict, total=False):
    input: Any
    """What the call depends on. By default, the message."""
    idempotent: bool | Duration
    """Whether, or for how long, the external service honours the key."""
    reconcile: Callable[[str], Any] | None
    """Given the key, returns the result of an earlier call, or raises `NotApplied`."""
    settle: Duration
    """How long after a call ended `reconcile` is believed when it finds nothing."""
    on_unknown: Literal["dead-letter", "repeat"]
    not_applied: Errors
    """Errors of `act` that prove the call had no effect."""


class StepOptions(CallOptions, total=False):
    returns: Any
    """A type to convert the logged result to."""


def hash_of_input(work: UnitOfWork, name: str, input: Any) -> bytes:
    if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 200):
        raise UsageError(f"{name!r} cannot name a step. Give up to 200 printable characters.")
    try:
        return (work.claim.content or b"") if input is None else input_hash(input)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(
            f"step {name!r}: its input cannot be hashed ({error}). "
            "Give plain values or a model, with sets only of what can be sorted."
        ) from None


class StepCall:
    """One use of `ctx.step`."""

    def __init__(
        self,
        work: UnitOfWork,
        name: str,
        act: Callable[[str], Any],
        *,
        input: Any = None,
        returns: Any = None,
        idempotent: bool | Duration = False,
        reconcile: Callable[[str], Any] | None = None,
        settle: Duration = 60,
        on_unknown: Literal["dead-letter", "repeat"] = "dead-letter",
        not_applied: Errors = (),
    ) -> None:
        work.check_open()
        # All is checked before the intent is logged: a typo must not leave a call in doubt.
        self._input = hash_of_input(work, name, input)
        self._journal = work.journal = work.journal or Journal(
            work.worker.reconnector, work.mark_failed
        )
        if name in self._journal.names:
            raise UsageError(
                f"step {name!r} was used twice in one run. Give each call its own name."
            )
        if not callable(act):
            raise UsageError(f"step {name!r}: act is not a function. Pass `lambda key: ...`.")
        if on_unknown not in ("dead-letter", "repeat"):
            raise UsageError(f'step {name!r}: on_unknown must be "dead-letter" or "repeat".')
        self._not_applied = _proofs(name, not_applied)
        self._key_lasts = _key_lifetime(idempotent)
        self._settle = seconds(settle, "settle", zero=True)
        self._validator = None if returns is None else validator_of(returns)
        self._work, self._name, self._act = work, name, act
        self._reconcile, self._on_unknown = reconcile, on_unknown
        self._log, self._claim = work.worker.store.steps, work.claim
        self._journal.names.add(name)
        self._journal.unreturned[name] = Any if returns is None else returns

    async def run(self) -> Any:
        emit, ref = self._work.worker.events.emit, self._work.ref
        emit("step-began", ref, self._name)
        try:
            result = await self._result()
        except BaseException as error:
            emit("step-ended", ref, error)
            raise
        del self._journal.unreturned[self._name]
        emit("step-ended", ref)
        return result

    async def _result(self) -> Any:
        if (self._claim.key, self._name) in self._work.worker.acting:
            # An earlier attempt's thread is still calling.
            raise self._work.mark_failed(RetryLater(1))
        step, now = await self._open()
        if step.token != self._claim.token:
            await self._work.guards.check_earlier_steps()
        if step.input not in (None, self._input):
            raise self._dead_letter("was logged with another input", "input")
        if step.result is not None:
            return self._decoded(step.result)
        if step.token == self._claim.token:
            return self._decoded(await self._call(step, untouched=True))
        return self._decoded(await self._recover(step, now))

    async def _open(self) -> tuple[Step, datetime]:
        key = idempotency_key(self._claim.key, self._name, self._input)
        try:
            opened = await self._journal.write(
                partial(self._log.open, self._claim, self._name, self._input, key)
            )
            self._work.check_open()
        except BaseException:
            self._abandon(clear=True)  # an intent that this call made was never acted on
            raise
        return opened

    async def _recover(self, step: Step, now: datetime) -> bytes:
        """An earlier run set out to act, and nobody knows whether it did."""
        if (now - step.began_at).total_seconds() < self._key_lasts:
            return await self._call_again(step, untouched=False)
        if self._reconcile:
            try:
                found = await self._within_step(threads.call(self._reconcile, step.key))
                return await self._finish(step, found)
            except NotApplied:
                # A request of the earlier run may still be on its way to the external service.
                unsettled = self._settle - (now - (step.ended_at or now)).total_seconds()
                if unsettled > 0:
                    raise self._work.mark_failed(RetryLater(unsettled)) from None
            return await self._call_again(step, untouched=True)
        if self._on_unknown == "repeat":
            return await self._call_again(step, untouched=False)
        raise self._dead_letter("was begun, and whether it took effect is unknown")

    async def _call_again(self, step: Step, *, untouched: bool) -> bytes:
        await self._journal.write(partial(self._log.renew, self._claim, self._name))
        self._work.check_open()
        return await self._call(step, untouched=untouched)

    async def _call(self, step: Step, *, untouched: bool) -> bytes:
        """Act. `untouched` says that no earlier call under this intent can have taken effect."""
        self._emit("step-intended")
        return await self._journal.run_shielded(self._while_acting(step, untouched))

    async def _while_acting(self, step: Step, untouched: bool) -> bytes:
        acting, call = self._work.worker.acting, (self._claim.key, self._name)
        acting.add(call)
        try:
            return await self._act_and_log(step, untouched)
        finally:
            acting.discard(call)

    async def _act_and_log(self, step: Step, untouched: bool) -> bytes:
        try:
            result = await self._within_step(threads.call_to_end(self._act, step.key))
        except BaseException as error:
            self._abandon(clear=untouched and isinstance(error, self._not_applied))
            if isinstance(error, NotApplied) and error.retry_after is not None:
                raise RetryLater(error.retry_after) from error
            raise
        self._emit("step-acted")
        return await self._finish(step, result)

    async def _within_step(self, call: Awaitable[Any]) -> Any:
        leave = self._work.guards.enter_step(self._name)
        try:
            return await call
        finally:
            leave()

    async def _finish(self, step: Step, result: Any) -> bytes:
        limit = self._work.worker.limits.max_step_result
        try:
            encoded = codecs.to_json(result)
            if len(encoded) > limit:
                raise ValueError(f"it is over max_step_result, {limit} bytes")
        except Exception as error:
            # Logged all the same: the call took effect, and must not be made again.
            encoded = UNSTORABLE + describe(error).encode()
        standing = await self._journal.write(partial(self._log.finish, self._claim, step, encoded))
        self._emit("step-logged")
        return standing

    def _decoded(self, result: bytes) -> Any:
        if result.startswith(UNSTORABLE):
            why = result.removeprefix(UNSTORABLE).decode()
            raise self._dead_letter(f"took effect, but its result was not kept ({why})")
        value = msgspec.json.decode(result)
        try:
            return self._validator.convert(value, result, "json") if self._validator else value
        except ValueError as error:
            fault = f"has a logged result that does not fit returns= ({describe(error)})"
            raise self._dead_letter(fault, "result") from None

    def _abandon(self, *, clear: bool) -> None:
        self._journal.write_soon(partial(self._log.abandon, self._claim, self._name, clear=clear))

    def _dead_letter(self, fault: str, mismatch: Mismatch | None = None) -> NonRetryable:
        remedy = "Check with the external service, then run `semel steps resolve`."
        text = f"step {self._name!r} {fault}. {remedy}"
        error = (
            StepChanged(self._name, mismatch, text)
            if mismatch
            else NonRetryable("step-unknown", text)
        )
        return self._work.mark_failed(error)

    def _emit(self, kind: Literal["step-intended", "step-acted", "step-logged"]) -> None:
        self._work.worker.events.emit(kind, self._work.ref, self._name)


def _key_lifetime(idempotent: bool | Duration) -> float:
    if isinstance(idempotent, bool):
        return float("inf" if idempotent else "-inf")
    return seconds(idempotent, "idempotent")


def _proofs(name: str, errors: Errors) -> tuple[type[BaseException], ...]:
    listed = tuple(errors) if isinstance(errors, tuple | list) else (errors,)
    if not all(isinstance(each, type) and issubclass(each, BaseException) for each in listed):
        raise UsageError(f"step {name!r}: not_applied must be exception classes.")
    return (NotApplied, *listed)


class Journal:
    """What one attempt's steps have under way: writes to the step log, and external calls.

    Both run in tasks of their own, since the log must be right however the handler ends.
    """

    def __init__(
        self, reconnector: Reconnector, mark_failed: Callable[[SemelError], SemelError]
    ) -> None:
        self.names: set[str] = set()
        self.unreturned: dict[str, Any] = {}
        """The `returns=` of each step that has yet to return."""
        self._reconnector = reconnector
        self._mark_failed = mark_failed
        self._last_write: asyncio.Task[Any] | None = None
        self.calls: set[asyncio.Task[Any]] = set()

    async def write(self, request: Callable[[], Awaitable[T]]) -> T:
        """Write to the log, through any outage, and even if the caller is cancelled."""
        return await asyncio.shield(self.write_soon(request))

    def write_soon(self, request: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        earlier = self._last_write

        async def in_turn() -> T:
            if earlier:
                await asyncio.wait([earlier])
            try:
                return await self._reconnector.call(request)
            except SemelError as error:
                raise self._mark_failed(error) from None

        self._last_write = task = _start(in_turn())
        return task

    async def run_shielded(self, call: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the call, and does not wait for one that is in a thread."""
        self.calls.add(task := _start(call))
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    async def settle(self, patience: float | None = None) -> None:
        """Wait for what is under way, so that the next attempt finds no call in doubt."""
        if self.calls:
            _, overdue = await asyncio.wait(self.calls, timeout=patience)
            for call in overdue:
                call.cancel()
        if self._last_write:
            await asyncio.wait([self._last_write])


def _start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # nobody may be left
    return task
