"""Running a handler's jobs, at most `concurrency` at a time."""

import asyncio
import gc
import time
import types
from collections import deque
from collections.abc import Coroutine, Generator
from contextvars import Context
from typing import Any, cast

from semel.api.deadlines import Deadline
from semel.api.events import handling
from semel.api.policies import Flow
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import Claim, Fenced
from semel.errors import Unavailable
from semel.messages.outcomes import CRASHED, SUSPECT
from semel.runtime.calling import call
from semel.runtime.committer import Committer, Crashed, Released
from semel.runtime.decoding import DecodedMessage
from semel.runtime.flow_control import FlowController
from semel.runtime.job import Advance, Attempt, Job, Runtime
from semel.runtime.window import BUDGET

_SLICE = 0.005
"""Seconds for which a runner takes job after job, before commits and other handlers get a turn."""


class Runners:
    """A runner is a task that takes jobs from the queue for as long as none of them has to wait.

    A job that waits or fails keeps the task for itself, and others take over the queue. So handlers
    that only stage cost no task each. And what a handler has tied to its task, such as a timeout or
    a failed attempt's scoped session, does not reach another message.
    """

    def __init__(
        self, runtime: Runtime, controller: FlowController, committer: Committer, advance: Advance
    ) -> None:
        self._runtime = runtime
        self._limiter = runtime.limiter
        self._controller = controller
        self._handler = controller.handler
        self._committer = committer
        self._advance = advance
        self._queue: deque[Job] = deque()
        self._alive = 0
        self._free = 0
        """How many of the runners have not been kept by a job."""
        self._uncollected = 0
        self._limiter.watchers.append(self._start)

    def put(self, job: Job) -> None:
        assert job.claim
        if job.claim.crashes >= CRASHED:
            self._advance(job, Attempt(error=Crashed()))
        elif job.claim.crashes >= SUSPECT:
            self._runtime.spawn(self._run_alone(job))
        else:
            self._queue.append(job)
            if not self._free:
                self._start()

    def _start(self, most: int = 1) -> None:
        """Start runners, until `most` are free."""
        while self._limiter.stopping and self._queue:
            self._advance(self._queue.popleft(), Attempt(error=Released()))
        if self._limiter.suspects:
            return
        wanted = min(most, len(self._queue)) - self._free
        for _ in range(min(wanted, self._handler.concurrency - self._alive)):
            self._alive += 1
            self._free += 1
            self._limiter.runner_started()
            self._runtime.spawn(self._run())

    async def _run(self) -> None:
        queue, limiter = self._queue, self._limiter
        pause_at = time.monotonic() + _SLICE
        while queue and not (limiter.suspects or limiter.stopping):
            job = queue.popleft()
            running = self._attempt(job, turn_taken=False)
            try:
                awaited = job.context.run(running.send, None)
            except StopIteration as ended:
                self._advance(job, ended.value)
                if ended.value.error:
                    self._free -= 1
                    break
            else:
                self._free -= 1
                self._start(len(queue))  # the next jobs are likely to wait too
                self._advance(job, await _go_on(running, awaited, job.context))
                break
            if time.monotonic() > pause_at:
                await asyncio.sleep(0)
                pause_at = time.monotonic() + _SLICE
        else:
            self._free -= 1
        self._alive -= 1
        limiter.runner_ended()
        self._start()

    async def _run_alone(self, job: Job) -> None:
        """For a suspected poison message: the next crash is then surely its own."""
        await self._controller.wait_for_turn()  # first, as others must not wait for that
        async with self._limiter.alone():
            running = self._attempt(job, turn_taken=True)
            attempt = await asyncio.create_task(running, context=job.context)
            ended = job.turn_ended()
            self._advance(job, attempt)
            if not isinstance(attempt.error, Released):
                await ended  # or it could be blamed for the next one's crash

    async def _attempt(self, job: Job, *, turn_taken: bool) -> Attempt:
        """Run the handler once."""
        runtime, handler, claim = self._runtime, self._handler, job.claim
        assert claim
        try:
            if handler.interval and not turn_taken:
                await self._controller.wait_for_turn()
            if not self._is_clear(claim):
                await self._check_in(claim)
            # The limits may have changed since a stored message came, so this can raise too.
            decoded = job.decoded or DecodedMessage(handler, job.envelope, runtime.limits)
        except Exception as error:
            return Attempt(error=error)
        job.decoded = None  # a later attempt must not see what this one does to the payload
        self._collect_garbage(len(decoded.message.body))
        decoded.message.id = claim.message_id or ""
        work = UnitOfWork(runtime, claim, decoded.message, job.ref)
        work.deadline = deadline = Deadline(self._limiter.deadlines, handler.timeout, work.give_up)
        began, emit = time.monotonic(), runtime.events.emit
        inside = handling.set(job.ref)
        emit("began", job.ref)
        try:
            # Only now: validation runs the user's code too, and may kill the process.
            await call(handler, runtime.app.middleware, work, decoded.argument())
            work.check_open()  # it may have swallowed its cancellation
            await work.end()
            emit("handled", job.ref, work.outgoing)
            return await self._committer.end_work(job, work)
        except BaseException as error:
            deadline.stop()
            emit("raised", job.ref, error)
            cause = self._late(error, began) if deadline.expired else error
            return Attempt(error=await self._undo(work, cause))
        finally:
            deadline.stop()
            handling.reset(inside)

    def _collect_garbage(self, size: int) -> None:
        """Python counts objects, not bytes, so a few cycles can hold any number of large bodies."""
        self._uncollected += size
        if self._uncollected > BUDGET:
            self._uncollected = 0
            gc.collect()

    def _is_clear(self, claim: Claim) -> bool:
        """Whether `_check_in` would neither wait nor object."""
        return (
            self._controller.flow is Flow.FULL
            and not (claim.crashes or self._limiter.stopping)
            and self._runtime.claims.is_surely_current(claim)
        )

    async def _check_in(self, claim: Claim) -> None:
        """The last look before the handler runs, as much may have changed while it waited."""
        admitted, claims = await self._controller.admit(), self._runtime.claims
        if not await claims.is_current(claim):
            raise Fenced
        if claim.crashes and admitted and not self._limiter.stopping:
            await claims.count_crashes(claim)
        if self._limiter.stopping or not admitted:
            raise Released

    async def _undo(self, work: UnitOfWork, error: BaseException) -> Exception:
        """Roll back, and return the true cause of the failure."""
        cause = await work.undo(error, 0 if self._limiter.out_of_grace else self._handler.timeout)
        if self._limiter.abandoned:
            self._runtime.events.emit("dropped", work.ref, cause)
            raise asyncio.CancelledError from None
        if isinstance(cause, Exception):
            return cause
        # SystemExit, or a cancellation that came from something the handler awaited.
        failure = RuntimeError(f"the handler raised {type(cause).__name__}")
        failure.__cause__ = cause
        return failure

    def _late(self, error: BaseException, began: float) -> Exception:
        """Why the deadline cut a handler short."""
        if self._limiter.out_of_grace:
            return Released()
        if self._runtime.reconnector.last_fault > began:
            return Unavailable("the handler timed out during an outage of the store.")
        late = TimeoutError(f"the handler ran past its timeout of {self._handler.timeout:g} s")
        late.__cause__ = error  # its traceback shows where the handler was
        return late


@types.coroutine
def _go_on(
    begun: Coroutine[Any, Any, Attempt], awaited: Any, context: Context
) -> Generator[Any, Any, Attempt]:
    """Await a coroutine that has already begun to wait, with each of its steps in `context`."""
    while True:
        step: Any
        try:
            step, value = begun.send, (yield awaited)
        except BaseException as error:
            step, value = begun.throw, error
        try:
            awaited = context.run(step, value)
        except StopIteration as ended:
            return cast(Attempt, ended.value)
