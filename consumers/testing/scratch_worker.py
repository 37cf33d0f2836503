"""A real worker on scratch services, which can be asked whether it has come to rest."""

import asyncio
import dataclasses
import os
import time
from collections.abc import AsyncIterator, Coroutine, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from semel.api.dead_letter import DeadLetter
from semel.api.definition import Definition
from semel.api.events import Kind, MessageRef
from semel.api.policies import Batch
from semel.brokers.contract import RawMessage, Subscription
from semel.brokers.topics import matches
from semel.dedupe.contract import Store
from semel.drivers.text import one_line
from semel.errors import SemelError, UsageError
from semel.messages.limits import Limits
from semel.messages.outgoing import MessageId, envelope_for
from semel.operations.dead_letters import listing
from semel.operations.selection import Selection
from semel.runtime.aborts import finish_aborts
from semel.runtime.scheduler import tick_request
from semel.runtime.services import Services
from semel.runtime.worker import RunOptions, Worker
from semel.testing.clock import Clock

_TAP = Subscription("semel-testing tap", ("#",))
"""Gets a copy of every message, and so also gives every topic a route."""
_PAUSE = 0.003
_WINDOW_IS_FULL = 1.0
"""Seconds without news after which a worker is taken to have no room for more messages."""
TO_START = 30.0
"""Seconds that an app always has to start in, however short the timeout for its messages."""


class _HeldServices(Services):
    def __init__(
        self, app: Definition, process: str | None, start: datetime | None, ticking: bool
    ) -> None:
        super().__init__(app, process=process)
        self.clock = Clock(super().store, start, ticking)

    @property
    def store(self) -> Store:
        return self.clock.store

    def now(self) -> datetime:
        return self.clock.now


class ScratchWorker:
    def __init__(
        self,
        app: Definition,
        timeout: float,
        process: str | None = None,
        *,
        start: datetime | None = None,
        ticking: bool = True,
    ) -> None:
        """`start` is the time on its clock. Unless `ticking`, schedules tick only by `tick`."""
        self._app = app = _without_flow_control(app)
        self._timeout = timeout
        # With one name at the broker, a successor gets the deliveries of a killed worker at once.
        self._worker = Worker(app, RunOptions(grace=1, process=process, consumer="semel-testing"))
        self._worker.services = self.services = _HeldServices(app, process, start, ticking)
        self.clock = self.services.clock
        self.events = self._worker.events
        self._heard = 0
        self._last: MessageRef | None = None
        self._claimed: dict[MessageRef, None] = {}
        self._held = 0
        """How many deliveries the worker has opened, and not yet acknowledged."""
        self.events.listen(self._hear)
        self.events.listen(self._count_held, "opened", "acknowledged")
        self.events.listen(self._follow, "claimed", "settled", "dropped")
        self.events.listen(self.clock.note_delays, "handled")

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """The worker has a task of its own, since a fixture may end in another than it began in."""
        async with self.services:
            await self.services.broker.declare(_TAP)
            for queue in self._app.queues():  # here, nobody else would declare a foreign one
                await self.services.broker.declare(replace(queue.subscription, foreign=False))
            self._running = asyncio.create_task(self._worker.run())
            try:
                limit = max(self._timeout, TO_START)
                await self._in_time(self._until_started(), "start", limit)
            except BaseException:
                self._running.cancel()
                await asyncio.wait([self._running])
                raise
            try:
                yield
            finally:
                self._worker.stop()
                await self._running

    async def send(self, *raws: RawMessage) -> None:
        for refusal in filter(None, await self.services.publish(raws)):
            raise UsageError(refusal.error)

    async def tick(self, name: str, time: datetime) -> None:
        handler = self._app.handlers[name]
        request = tick_request(handler, time)
        await self.services.store.ordering.enqueue([request])
        ref = MessageRef(name, handler.topics[0], request.message_id)
        self.events.emit("enqueued", ref, time)

    async def send_together(self, *raws: RawMessage) -> None:
        """No handler starts until the worker has taken in all of these, or as many as it will."""
        async with self._worker.holding_back():
            self.clock.holds_records = True
            try:
                await self.send(*raws)
                await self._in_time(self._until_taken_in(), "receive the messages", self._timeout)
            finally:
                self.clock.holds_records = False

    async def rest(self) -> None:
        """Wait until the worker has done all that it may do now."""
        await self._in_time(self._until_at_rest(), "become idle", self._timeout)

    async def finish(self, *, timers: bool = True) -> None:
        """As `rest`, and skip every wait until nothing is left; without `timers`, but for them."""
        await self._in_time(self._until_finished(timers), "finish", self._timeout)

    async def published(self) -> list[RawMessage]:
        """All that has reached the broker since the last call."""
        raw_messages = []
        tap = self.services.broker.importer(_TAP.queue)
        try:
            while deliveries := await tap.receive():
                raw_messages += [delivery.raw for delivery in deliveries]
                await tap.ack(deliveries)
        finally:
            await tap.close()
        return raw_messages

    async def dead_letters(self) -> list[DeadLetter]:
        return [dead_letter async for dead_letter in listing(self.services, Selection())]

    async def _until_taken_in(self) -> None:
        heard, since = self._heard, time.monotonic()
        while time.monotonic() < since + _WINDOW_IS_FULL:
            ready, unacknowledged = await self._backlog()
            if not ready and unacknowledged <= self._held and not self._worker.is_busy:
                return
            if heard != self._heard:
                heard, since = self._heard, time.monotonic()
            await asyncio.sleep(_PAUSE)

    async def _until_started(self) -> None:
        """Schedules must have their start before a test can move the clock."""
        await self._worker.started.wait()
        while self._worker.is_ticking:
            await asyncio.sleep(_PAUSE)

    async def _until_finished(self, timers: bool) -> None:
        skipped = 0.0
        with self.clock.releasing():
            await self._until_at_rest()
            while await self._is_waiting(timers):
                # Doubling finds the waits that an earlier worker began, without leaping past the
                # time for which records and idempotency keys last.
                leap = min(self.clock.until_next(), max(skipped, 4))
                await self.clock.advance(leap)
                skipped += leap
                await self._until_at_rest()

    async def _is_waiting(self, timers: bool) -> bool:
        store = self.services.store
        outbox, records = await store.outbox.counts(), await store.handlers.counts()
        return (outbox.size if timers else outbox.due) > outbox.refused + outbox.behind or any(
            one.waiting > one.behind for one in records.values()
        )

    async def _until_at_rest(self) -> None:
        while not await self._is_at_rest():
            await asyncio.sleep(_PAUSE)

    async def _is_at_rest(self) -> bool:
        # Work moves between broker, worker and store, so a round counts only if nothing moved.
        before = self._movement()
        if self._worker.is_busy or any(await self._backlog()):
            return False
        polls = [self.clock.outbox_polls.next()]
        if self._app.handlers:
            polls.append(self.clock.record_polls.next())
        if any(handler.schedule for handler in self._app.handlers.values()):
            polls.append(self.clock.schedule_polls.next())
        self._worker.wake()
        for poll in polls:
            await poll.wait()
        counts = await self.services.store.handlers.counts()
        running = any(one.running for one in counts.values())
        if any(one.aborting for one in counts.values()):
            running = bool(await finish_aborts(self.services.store, self._app)) or running
        is_busy = running or self._worker.is_busy or self._worker.is_ticking
        return not (is_busy or self.clock.owes_a_retry() or self._movement() > before)

    async def _backlog(self) -> tuple[int, int]:
        """How many messages are ready in all queues, and how many unacknowledged."""
        ready = unacknowledged = 0
        for queue in self._app.queues():
            if backlog := await self.services.broker.backlog(queue.subscription):
                ready += backlog.ready or 0
                unacknowledged += backlog.unacknowledged or 0
        return ready, unacknowledged

    def _movement(self) -> int:
        return self._heard + self.clock.record_polls.found + self.clock.outbox_polls.found

    def _hear(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        self._heard += 1
        self._last = ref

    def _count_held(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        self._held += 1 if kind == "opened" else -1

    def _follow(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        if kind == "claimed":
            self._claimed[ref] = None
        else:
            self._claimed.pop(ref, None)

    async def _in_time(self, waiting: Coroutine[Any, Any, Any], goal: str, limit: float) -> None:
        """Wait, but neither past the timeout nor for a worker that has failed."""
        task = asyncio.create_task(waiting)
        try:
            ended, _ = await asyncio.wait(
                [task, self._running], timeout=limit, return_when="FIRST_COMPLETED"
            )
        finally:
            task.cancel()
        for each in ended:
            each.result()
        if task not in ended:
            raise SemelError(
                f"app {self._app.name!r} did not {goal} within {limit:g} s: "
                f"{self._holdup()}. Look for a hang or an endless loop, or raise the timeout."
            )

    def _holdup(self) -> str:
        if not self._worker.started.is_set():
            return "its lifespan has not yielded"
        if not (ref := next(iter(self._claimed), self._last)):
            return "no message has reached a handler"
        message = one_line(f"message {ref.message_id!r} on {ref.topic!r}", 200)
        return f"{ref.handler or 'the outbox'} is still at {message}"


def _without_flow_control(app: Definition) -> Definition:
    """A rate limit, a breaker or a batch's `wait` would only make a test wait."""
    handlers = {
        name: dataclasses.replace(
            handler,
            rate=None,
            interval=0,
            breaker=None,
            batch=handler.batch and Batch(handler.batch.size, 0),
        )
        for name, handler in app.handlers.items()
    }
    return dataclasses.replace(app, handlers=handlers)


def raw_message_for(
    topic: str,
    payload: Any,
    id: MessageId | None,
    headers: Mapping[str, Any] | None,
    content_type: str | None,
) -> RawMessage:
    """As another producer might send it: perhaps with no id, and heedless of the app's limits."""
    unlimited = Limits(max_body=2**31, max_nesting=2**31)
    given = "none" if id is None else id
    raw = envelope_for(topic, payload, given, headers, content_type, "keep", unlimited).raw
    return replace(raw, message_id=None) if id is None else raw


def check_routed(app: Definition, topic: str) -> None:
    """A broker would give such a message to nobody, so in a test it is a mistake."""
    topics = [each for queue in app.queues() for each in queue.subscription.topics]
    if not any(matches(pattern, topic) for pattern in topics):
        raise UsageError(
            f"app {app.name!r} has no handler for {one_line(repr(topic), 80)}. "
            f"Its topics are: {', '.join(dict.fromkeys(topics)) or 'none'}."
        )


@contextmanager
def in_environment(broker: str, store: str) -> Iterator[None]:
    """Meanwhile, code that opens its own connections from these variables gets the scratch ones."""
    scratch = {"SEMEL_BROKER": broker, "SEMEL_STORE": store}
    own = {name: os.environ[name] for name in scratch if name in os.environ}
    os.environ.update(scratch)
    try:
        yield
    finally:
        for name in scratch:
            os.environ.pop(name, None)
        os.environ.update(own)
