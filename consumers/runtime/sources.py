"""Where jobs come from: a broker's queue, and the store's retries, replays and takeovers."""

import asyncio
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial

from semel.api.handler import unread_name
from semel.api.policies import Flow
from semel.brokers.contract import Broker
from semel.dedupe.model import Claim
from semel.drivers.reconnect import Reconnector
from semel.messages.envelope import Envelope, decode_envelope
from semel.runtime.batcher import Batcher
from semel.runtime.flow_control import FlowController
from semel.runtime.job import Job, Runtime
from semel.runtime.pipeline import Pipeline
from semel.runtime.tasks import Sleeper
from semel.runtime.window import Window

_POLL, _LONGEST_POLL = 0.5, 2.0
"""Seconds between looks at all that the store holds: the longer, if such a look is slow."""
_COMMIT_LAG = 0.1
"""Seconds from when a record comes due until that is committed. A slower one waits for the poll."""
_TO_SETTLE = 2.0
"""Seconds that deliveries get before their consumer closes. Later ones return as duplicates."""
_LINGER = 30e-6
"""Seconds for each message of the window: too short for any handler to run out of work."""
_LONGEST_LINGER = 0.03
_BROKER_FIRST = 1.0
"""Seconds for which a breaker's trial is left to the broker's next message. The store's own may
all be ones that can only fail, and would keep the breaker open for ever."""


class BrokerSource:
    """Receives one queue's deliveries, and acknowledges them."""

    def __init__(
        self,
        runtime: Runtime,
        pipeline: Pipeline,
        broker: Broker,
        reconnector: Reconnector,
        name: str,
        controllers: Sequence[FlowController],
    ) -> None:
        queue = pipeline.queue
        self._runtime = runtime
        self._pipeline = pipeline
        self._reconnector = reconnector
        self._controllers = controllers
        self._window = Window(queue.least_window, queue.prefetch)
        self._limit = 1
        self._new_consumer = partial(broker.consumer, queue.subscription, name)
        self._consumer = self._new_consumer(1)  # it connects only if read from
        self._probe = partial(broker.backlog, queue.subscription)
        self._acks: Batcher[Job, None] = Batcher(self._acknowledge, runtime.spawn, self._linger)
        self._unacknowledged = 0
        self._is_reading = False
        self._sleeper = Sleeper()
        for controller in controllers:
            controller.watchers.append(self._sleeper.wake)

    async def feed(self) -> None:
        """Read as flow control allows. While it allows nothing, the broker keeps all messages."""
        while True:
            flow = self._flow()
            self._is_reading = bool(flow)
            tasks = [asyncio.create_task(self._until_flow_leaves(flow))]
            if flow:
                self._consumer = self._new_consumer(self._pipeline.queue.prefetch)
                self._resize()
                tasks.append(asyncio.create_task(self._receive()))
            try:
                await next(asyncio.as_completed(tasks))
            finally:
                for task in tasks:
                    task.cancel()
            await self._let_settle()
            await self._consumer.close()

    def finish(self, job: Job) -> None:
        self._acks.put(job)

    def at_rest(self) -> dict[str, int]:
        """As `Stats.paused`. Safe from any thread."""
        controls = {one.handler.name: one.control for one in self._controllers}
        paused = {name: control.version for name, control in controls.items() if control.paused}
        if not paused or self._is_reading or self._unacknowledged:
            return {}
        return {} if self._runtime.claims.holds_any(self._pipeline.queue.names_in_store) else paused

    async def close(self) -> None:
        await self._consumer.close()

    async def _receive(self) -> None:
        runtime, pipeline = self._runtime, self._pipeline
        while True:
            deliveries = await self._reconnector.wait(self._consumer.receive, self._probe)
            jobs = [Job(runtime, self, Envelope(each.raw), each) for each in deliveries]
            async for part in pipeline.quarantine.screen(jobs):
                self._unacknowledged += len(part)
                pipeline.handle(part)
            self._window.note_bodies(len(jobs), sum(job.size for job in jobs))
            self._resize()

    async def _acknowledge(self, jobs: list[Job]) -> None:
        """The only acknowledgement. A job comes here once its outcome is durable."""
        deliveries = [job.delivery for job in jobs if job.delivery]
        await self._reconnector.call(lambda: self._consumer.ack(deliveries))
        self._unacknowledged -= len(jobs)
        self._window.note_ended(len(jobs))
        self._resize()
        for job, delivery in zip(jobs, deliveries, strict=True):
            job.emit("acknowledged", delivery.raw)

    def _linger(self, gathered: int) -> float:
        """How long acknowledgements wait for company: only while plenty of work is at hand.

        The broker refills the window by as many as are acknowledged. So small batches here would
        make small batches of claims and commits too.
        """
        is_plenty = self._unacknowledged - gathered > 0.75 * self._limit
        return min(self._limit * _LINGER, _LONGEST_LINGER) if is_plenty else 0

    def _resize(self) -> None:
        self._limit = self._window.size() if self._flow() is Flow.FULL else 1
        self._consumer.resize(self._limit)

    def _flow(self) -> Flow:
        return min(controller.flow for controller in self._controllers)

    async def _until_flow_leaves(self, flow: Flow) -> None:
        while self._flow() is flow:
            self._resize()  # it shrinks while nothing ends
            await self._sleeper.sleep(1)

    async def _let_settle(self) -> None:
        give_up = time.monotonic() + _TO_SETTLE
        while self._unacknowledged and time.monotonic() < give_up:
            await asyncio.sleep(0.02)


class StorePoller:
    """Claims what is due in the store, by the name that it is stored under."""

    def __init__(
        self,
        runtime: Runtime,
        pipelines: Sequence[Pipeline],
        controllers: Mapping[str, FlowController],
        sleeper: Sleeper,
    ) -> None:
        self._runtime = runtime
        self._controllers = controllers
        self._sleeper = sleeper
        self._last_look = self._next_poll = 0.0
        by_name = {name: one for one in pipelines for name in one.queue.names_in_store}
        # A foreign queue may be named like a handler, whose records they then are.
        by_name |= {handler.name: one for one in pipelines for handler in one.queue.handlers}
        self._sources = {name: _StoreSource(runtime, one) for name, one in by_name.items()}
        ordered = (one.queue for one in pipelines if one.queue.subscription.ordered)
        self._read_at_stop = {unread_name(queue.name) for queue in ordered}
        for controller in controllers.values():
            controller.watchers.append(sleeper.wake)

    async def feed(self) -> None:
        while self._sources:
            room = {name: size for name in self._sources if (size := self._room(name)) > 0}
            claims = await self._take(room) if room else []
            got = Counter(claim.handler for claim in claims)
            for name, source in self._sources.items():
                source.may_have_more = got[name] == room.get(name, 0)
                if got[name]:
                    own = [claim for claim in claims if claim.handler == name]
                    source.start(own, await self._behind(name, own, room[name]))
            await self._sleeper.sleep(_POLL)

    async def _take(self, room: dict[str, int]) -> list[Claim]:
        """Between polls, a poller that has caught up asks only for what has come due meanwhile."""
        began, take = time.monotonic(), self._runtime.claims.take
        last_look, self._last_look = self._last_look, began
        if began < self._next_poll and not any(self._sources[one].may_have_more for one in room):
            return await take(room, since=began - last_look + _COMMIT_LAG)
        claims = await take(room, since=None)
        ended = time.monotonic()
        self._next_poll = ended + min(max(4 * (ended - began), _POLL), _LONGEST_POLL)
        return claims

    async def _behind(self, name: str, claims: list[Claim], room: int) -> list[Claim]:
        """Only the first message of an ordering key is ever due, but a batch takes the next too."""
        controller = self._controllers.get(name)
        if not (controller and (batch := controller.handler.batch)):
            return []
        firsts = [one for one in claims if one.ordering_key is not None and one.content]
        most = max(room, batch.size) - len(claims)
        if not (firsts and most and controller.flow is Flow.FULL):
            return []
        ordering = self._runtime.store.ordering
        return await self._runtime.claims.behind(ordering, firsts, batch.size - 1, most)

    def _room(self, name: str) -> int:
        source, controller = self._sources[name], self._controllers.get(name)
        if self._runtime.limiter.stopping and name not in self._read_at_stop:
            return 0
        if not controller or controller.flow is Flow.FULL:
            return source.window.size() - source.held
        # With `order_by`, the broker's messages too come by way of the store.
        is_our_turn = (
            controller.handler.order_by or time.monotonic() > controller.flow_since + _BROKER_FIRST
        )
        return 1 - source.held if controller.flow and is_our_turn else 0


class _StoreSource:
    """The jobs that the poller has claimed under one name."""

    def __init__(self, runtime: Runtime, pipeline: Pipeline) -> None:
        queue = pipeline.queue
        self._runtime = runtime
        self._pipeline = pipeline
        self.window = Window(max(one.least_window for one in queue.handlers), queue.prefetch)
        self.held = 0
        self.may_have_more = False

    def start(self, claims: list[Claim], behind: list[Claim]) -> None:
        taken = claims + behind
        self.held += len(taken)
        self.window.note_bodies(len(taken), sum(len(one.envelope or b"") for one in taken))
        followers: dict[str | None, list[tuple[Job, Claim]]] = {}
        for claim in behind:
            followers.setdefault(claim.ordering_key, []).append((self._job(claim), claim))
        for claim in claims:
            self._pipeline.resume(self._job(claim), claim, followers.get(claim.ordering_key, ()))
        if self.may_have_more and self.window.size() > self.held:
            self._runtime.wake_poller()

    def _job(self, claim: Claim) -> Job:
        return Job(self._runtime, self, decode_envelope(claim.envelope or b""))

    def finish(self, job: Job) -> None:
        self.held -= 1
        self.window.note_ended(1)
        claim = job.holder or job.claim
        # With an ordering key, the next message of that key is due now.
        if self.may_have_more or (claim and claim.ordering_key):
            self._runtime.wake_poller()
