"""Running a handler's jobs, at most `concurrency` at a time."""

import asyncio
import gc
import time
import types
from collections import deque
from collections.abc import Coroutine, Generator, Sequence
from contextvars import Context
from functools import partial
from typing import Any, cast

from semel.api.deadlines import Deadline
from semel.api.events import MessageRef, handling
from semel.api.hooks import around
from semel.api.policies import Flow
from semel.api.unit_of_work import UnitOfWork
from semel.dedupe.model import Claim, Fenced, TransactionEnded
from semel.errors import Unavailable
from semel.messages import celery
from semel.messages.identity import batch_key
from semel.messages.message import Message
from semel.messages.outcomes import CRASHED, RUNS_ALONE, Waiting
from semel.messages.propagation import shared_by
from semel.runtime.batches import Gatherer, Narrowing, first_parts, has_failed_alone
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
        self._middleware = around(self._handler.routers, runtime.app.middleware)
        self._committer = committer
        self._advance = advance
        self._queue: deque[list[Job]] = deque()
        """The jobs of each run: one, unless the handler takes batches."""
        self._alive = 0
        self._free = 0
        """How many of the runners have not been kept by a job."""
        batch = self._handler.batch
        self._gatherer = Gatherer(batch, runtime, self._enqueue) if batch else None
        self._uncollected = 0
        self._limiter.watchers.append(self._start)

    def put(self, job: Job) -> None:
        assert job.claim
        jobs = [job, *job.behind]
        if self._handler.task and (waiting := self._wait_for_eta(job, job.claim)):
            self._committer.postpone(job, waiting)
        elif job.claim.crashes >= CRASHED:
            self._give_back(jobs, Crashed())
        elif job.claim.crashes >= RUNS_ALONE:
            self._runtime.spawn(self._run_alone(jobs))
        elif self._gatherer and not (self._limiter.stopping or has_failed_alone(job)):
            self._gatherer.add(jobs)
        else:
            self._enqueue(jobs)

    def _wait_for_eta(self, job: Job, claim: Claim) -> Waiting | None:
        """A task is sent to wait only once. From then on the store says when it is due."""
        now = self._runtime.now()
        if claim.history or not (eta := celery.pending_eta(job.envelope.raw.headers, now)):
            return None
        return Waiting((eta - now).total_seconds(), None, for_eta=True)

    def _enqueue(self, jobs: list[Job]) -> None:
        self._queue.append(jobs)
        if not self._free:
            self._start()

    def _give_back(self, jobs: list[Job], error: Exception) -> None:
        for job, attempt in Narrowing([jobs], self._handler.retry).blame(jobs, error):
            self._advance(job, attempt)

    def _start(self, most: int = 1) -> None:
        """Start runners, until `most` are free."""
        while self._limiter.stopping and self._queue:
            self._give_back(self._queue.popleft(), Released())
        if self._limiter.exclusive_runs:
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
        while queue and not (limiter.exclusive_runs or limiter.stopping):
            jobs = queue.popleft()
            if self._gatherer:
                self._gatherer.close(jobs)
                self._free -= 1
                self._start(len(queue))
                await self._run_parts(first_parts(jobs))
                break
            job, running = jobs[0], self._attempt(jobs)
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

    async def _run_alone(self, jobs: list[Job]) -> None:
        """For a suspected poison message: the next crash is then surely its own.

        Those behind it run one by one too, as any of them may have crashed its batches.
        """
        await self._controller.wait_for_turn()  # first, as others must not wait for that
        async with self._limiter.alone():
            ended = jobs[0].turn_ended()
            await self._run_parts([[job] for job in jobs], turn_taken=True)
            if self._controller.flow and not self._limiter.stopping:
                await ended  # or it could be blamed for the next one's crash

    async def _run_parts(self, parts: list[list[Job]], *, turn_taken: bool = False) -> None:
        """Run and commit one part after another, and narrow any that fails."""
        narrowing = Narrowing(parts, self._handler.retry)
        while jobs := narrowing.next_part():
            first, untouched = jobs[0], jobs[0].context
            first.context = untouched.copy()
            running = self._attempt(jobs, turn_taken, narrowing.successors(jobs))
            attempt, turn_taken = await asyncio.create_task(running, context=first.context), False
            if attempt.commit:
                await self._committer.commit([attempt])
            if attempt.error and len(jobs) > 1:
                first.context.run(
                    self._runtime.events.emit, "narrowed", _ref_of(jobs), attempt.error
                )
                first.context = untouched  # it may run again
            for job, ending in narrowing.note(jobs, attempt):
                self._advance(job, ending)

    async def _attempt(
        self, jobs: list[Job], turn_taken: bool = False, successors: Sequence[Claim] = ()
    ) -> Attempt:
        """Run the handler once."""
        runtime, handler, claim = self._runtime, self._handler, jobs[0].claim
        assert claim
        try:
            if handler.interval and not turn_taken:
                await self._controller.wait_for_turn()
            if handler.batch or not self._is_clear(claim):
                await self._check_in([job.claim for job in jobs if job.claim])
        except Exception as error:
            return Attempt(error=error)
        ref = _ref_of(jobs)
        work = UnitOfWork(runtime, claim, ref)
        work.deadline = deadline = Deadline(self._limiter.deadlines, handler.timeout, work.give_up)
        began, emit = time.monotonic(), runtime.events.emit
        self._limiter.runs[work] = began, jobs
        inside = handling.set(ref)
        emit("began", ref, handler.batch and [job.envelope.raw for job in jobs])
        try:
            # Only now: validation runs the user's code too, and may kill the process.
            if handler.batch:
                argument = self._read_batch(jobs, work)
            else:
                message, argument = self._read(jobs[0], claim)
                work.messages = (message,)
            if provider := runtime.provider:
                layers = partial(self._call_after_wait, self._controller.flow, work, argument)
                work.call = provider.run(handler, work, layers)
            else:
                work.call = call(handler, self._middleware, work, argument)
            await work.call
            work.check_open()  # it may have swallowed its cancellation
            await work.end()
            emit("handled", ref, work.outgoing)
            return await self._committer.end_work(jobs, work, successors)
        except BaseException as error:
            deadline.stop()
            emit("raised", ref, error)
            late = self._late(error) if deadline.expired else None
            cause = await self._undo(work, late or error)
            # Only now, since undoing waits for the store's answers, and so shows it to be silent.
            is_late = cause is late and isinstance(late, TimeoutError)
            if is_late and runtime.reconnector.last_fault > began:
                cause = Unavailable("the handler timed out during an outage of the store.")
            jobs[0].unreturned = work.journal.unreturned if work.journal else None
            return Attempt(error=cause, blamed=work.blamed if handler.batch else None)
        finally:
            deadline.stop()
            del self._limiter.runs[work]
            handling.reset(inside)

    async def _call_after_wait(self, flow: Flow, work: UnitOfWork, argument: Any) -> None:
        """A pause or a stop may have come while the provider waited for a connection."""
        if self._limiter.stopping or (flow is Flow.FULL and self._controller.flow is not flow):
            raise Released
        await call(self._handler, self._middleware, work, argument)

    def _read(self, job: Job, claim: Claim) -> tuple[Message, Any]:
        """The message, and what the handler is given for it."""
        if self._handler.task:
            celery.check_times(job.envelope.raw.headers, self._runtime.now())
        # The limits may have changed since a stored message came, so this can raise too.
        decoded = job.decoded or DecodedMessage(self._handler, job.envelope, self._runtime.limits)
        job.decoded = None  # a later attempt must not see what this one does to the payload
        self._collect_garbage(len(decoded.message.body))
        decoded.message.id = claim.message_id or ""
        return decoded.message, decoded.argument()

    def _read_batch(self, jobs: list[Job], work: UnitOfWork) -> list[Any]:
        """Raises if any member is invalid, so that the handler is called without it next time."""
        work.blamed, read, keys = {}, [], []
        for place, job in enumerate(jobs):
            assert job.claim
            keys.append(job.claim.key)
            try:
                read.append(self._read(job, job.claim))
            except Exception as error:
                work.blamed[place] = error
        for invalid in work.blamed.values():
            raise invalid
        messages, arguments = zip(*read, strict=True)
        work.messages = arguments if self._handler.signature.wants_message else messages
        work.key = batch_key(keys)
        return list(arguments)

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

    async def _check_in(self, held: list[Claim]) -> None:
        """The last look before the handler runs, as much may have changed while it waited."""
        admitted, claims = await self._controller.admit(), self._runtime.claims
        if not await claims.are_current(held):
            raise Fenced
        if admitted and not self._limiter.stopping:
            await asyncio.gather(*(claims.count_crashes(one) for one in held if one.crashes))
        if self._limiter.stopping or not admitted:
            raise Released

    async def _undo(self, work: UnitOfWork, error: BaseException) -> Exception:
        """Roll back, and return the true cause of the failure."""
        is_urgent = self._limiter.out_of_grace or work.aborted
        cause = await work.undo(error, 0 if is_urgent else self._handler.timeout)
        if self._limiter.abandoned:
            self._runtime.events.emit("dropped", work.ref, cause)
            raise asyncio.CancelledError from None
        if work.aborted and not isinstance(cause, TransactionEnded):  # that forbids another run
            return Fenced("the message was aborted.")
        if isinstance(cause, Exception):
            return cause
        # SystemExit, or a cancellation that came from something the handler awaited.
        failure = RuntimeError(f"the handler raised {type(cause).__name__}")
        failure.__cause__ = cause
        return failure

    def _late(self, error: BaseException) -> Exception:
        """Why the deadline cut a handler short."""
        if self._limiter.out_of_grace:
            return Released()
        late = TimeoutError(f"the handler ran past its timeout of {self._handler.timeout:g} s")
        late.__cause__ = error  # its traceback shows where the handler was
        return late


def _ref_of(jobs: list[Job]) -> MessageRef:
    """What a run's events and log lines are about. Several messages have no one id."""
    ref = jobs[0].ref
    if len(jobs) == 1:
        return ref
    shared = ref.propagated and shared_by([job.ref.propagated or {} for job in jobs])
    return MessageRef(ref.handler, ref.topic, None, max(job.ref.attempt for job in jobs), shared)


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
