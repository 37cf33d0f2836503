"""One worker: its parts wired together, started, and stopped in the right order."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from contextvars import copy_context
from dataclasses import dataclass, replace
from functools import partial

from semel.api.definition import Definition, Provider
from semel.api.events import Events
from semel.api.handler import Queue
from semel.api.hooks import States
from semel.api.orm.django_writes import warn_of_orm_writes
from semel.drivers.reconnect import Reconnector
from semel.monitoring.activity import activity_of
from semel.monitoring.counters import Counters, Stall
from semel.monitoring.event_loop import LoopProbe
from semel.monitoring.logs import log_events
from semel.monitoring.tracing import trace_events
from semel.runtime.aborts import Aborts
from semel.runtime.claims import Claims
from semel.runtime.drain import Drain
from semel.runtime.flow_control import FlowController, follow_flow_controls, read_flow_controls
from semel.runtime.heartbeat import Heartbeat
from semel.runtime.job import Runtime
from semel.runtime.limiter import ConcurrencyLimiter
from semel.runtime.pipeline import Pipeline
from semel.runtime.relay import Relay
from semel.runtime.scheduler import Scheduler
from semel.runtime.services import DEFAULT_LEASE, Services
from semel.runtime.sources import BrokerSource, StorePoller
from semel.runtime.startup import set_up
from semel.runtime.tasks import Sleeper, Tasks

log = logging.getLogger("semel")

_TO_RELEASE = 1.5
"""Seconds past the grace for giving claims back. After that, the lease and the broker do it."""
_PURGE_BATCH = 2000
_PURGE_INTERVAL = 10.0


@dataclass(frozen=True)
class RunOptions:
    lease: float = DEFAULT_LEASE
    grace: float = 8.0
    drain: bool = False
    only: tuple[str, ...] = ()
    """Handlers whose queues to consume; all, if empty."""
    concurrency: int | None = None
    """Overrides that of every handler."""
    process: str | None = None
    """The process's name in the store. Never used twice."""
    consumer: str | None = None
    """Its name at the broker. A successor with the same one gets its deliveries at once."""
    due_only: bool = False
    """Whether a drain leaves the timers and retries whose time has not come."""


class Worker:
    def __init__(self, app: Definition, options: RunOptions) -> None:
        if options.concurrency:
            limited = {
                name: replace(handler, concurrency=options.concurrency)
                for name, handler in app.handlers.items()
            }
            app = replace(app, handlers=limited)
        self._app = app
        self._options = options
        self._queues = select_queues(app, options.only)
        self._handlers = [handler for queue in self._queues for handler in queue.handlers]
        self._limiter = ConcurrencyLimiter()
        self._store, self._broker = Reconnector("store"), Reconnector("broker")
        self._poll_sleeper, self._relay_sleeper = Sleeper(), Sleeper()
        self._scheduler_sleeper = Sleeper()
        self._scheduler: Scheduler | None = None
        self._provider: Provider | None = None
        self._readers: list[BrokerSource] = []
        self.started, self._stop = asyncio.Event(), asyncio.Event()
        self._messages = Tasks(self._stop.set)
        self.services = Services(app, options.lease, options.process)
        self.events = Events()
        log_events(self.events)
        self.counters = Counters(self.events, (handler.name for handler in self._handlers))

    @property
    def is_busy(self) -> bool:
        """Whether it holds any message."""
        return bool(self._messages)

    @property
    def is_ticking(self) -> bool:
        """Whether it may be about to store a tick."""
        return not (self._scheduler and self._scheduler.is_idle)

    def stop(self) -> None:
        """Stop gracefully. A second call ends the grace at once."""
        if self._stop.is_set():
            self._limiter.end_grace()
        self._stop.set()

    def why_unhealthy(self) -> list[str]:
        """Nothing: whoever can ask shares its event loop."""
        return []

    def why_unready(self) -> list[str]:
        if self._stop.is_set():
            return ["stopping"]
        return [] if self.started.is_set() else ["starting"]

    def holding_back(self) -> AbstractAsyncContextManager[None]:
        """Meanwhile it takes messages in, but starts no handler."""
        return self._limiter.alone()

    def stalls(self) -> dict[str, Stall]:
        """The servers that it is waiting for. Safe from any thread."""
        outages = {"store": self._store.outage, "broker": self._broker.outage}
        now = time.monotonic()
        return {role: Stall(now - one.since, one.error) for role, one in outages.items() if one}

    def wake(self) -> None:
        """Look in the store now, not at the next poll."""
        self._poll_sleeper.wake()
        self._relay_sleeper.wake()
        self._scheduler_sleeper.wake()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run beside the body, which starts once the worker has, and is cancelled if it fails."""
        try:
            async with asyncio.TaskGroup() as group:
                worker = group.create_task(self.run())
                await self.started.wait()
                try:
                    yield
                finally:  # also if the body fails: the group would cancel, which is not graceful
                    self._stop.set()
                    await asyncio.wait([worker])
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from failures.exceptions[0].__cause__

    async def run(self) -> None:
        """Work until stopped or drained. At start-up, a server that is down is an error."""
        async with self.services as services, AsyncExitStack() as stack:
            await set_up(services)
            if provider := self._app.provider:
                self._provider = await stack.enter_async_context(
                    provider(self._app, services.store)
                )
            warn_of_orm_writes(not provider)
            states = States()
            await states.enter(self._app.lifespans, stack)
            trace_events(self.events, self._app)  # only now: the lifespan may set the provider
            warn_of_orm_writes(not provider)  # again: or it may set Django up
            names = tuple(handler.name for handler in self._handlers)
            self.counters.start_clock()
            heartbeat = Heartbeat(services, names, partial(self._stats, LoopProbe()))
            async with heartbeat.beating():
                await self._work(states, heartbeat)
            log.info("app %s has stopped: %s", self._app.name, self.counters.summary())

    def _stats(self, loop: LoopProbe) -> bytes:
        blocked, activity = loop.check(), activity_of(self._limiter.under_way(), loop.thread)
        return self.counters.packed(self.stalls(), self.is_busy, self._at_rest(), blocked, activity)

    async def _work(self, states: States, heartbeat: Heartbeat) -> None:
        self._messages = Tasks(self._stop.set)  # anew, to inherit the lifespan's context
        runtime = self._runtime(states, heartbeat)
        controllers = {one.name: FlowController(one, runtime) for one in self._handlers}
        await read_flow_controls(runtime, controllers.values())
        pipelines = [Pipeline(runtime, queue, controllers) for queue in self._queues]
        readers = self._readers = [
            self._source(runtime, one, controllers) for one in pipelines if one.queue.is_in_broker
        ]
        process = self.services.process
        self._scheduler = Scheduler(runtime, self._handlers, process, self._scheduler_sleeper)
        relay = Relay(self.services, runtime, self._broker, self._relay_sleeper)
        aborts = Aborts(runtime, pipelines)
        chores, sources, poller = (Tasks(self._stop.set) for _ in range(3))
        async with AsyncExitStack() as parts:
            # They close in reverse: first the tasks, then the consumers that they acknowledge to.
            for reader in readers:
                parts.push_async_callback(reader.close)
            for tasks in (chores, self._messages, poller, sources):
                parts.push_async_callback(tasks.close)
            parts.callback(self._limiter.abandon)

            for reader in readers:
                sources.spawn(reader.feed())
            poller.spawn(StorePoller(runtime, pipelines, controllers, self._poll_sleeper).feed())
            sources.spawn(self._scheduler.run(heartbeat, once=self._options.drain))
            if self._options.drain:
                sources.spawn(self._stop_when_drained(relay))
            chores.spawn(relay.run())
            chores.spawn(relay.listen())
            chores.spawn(heartbeat.watch())
            chores.spawn(follow_flow_controls(runtime, controllers.values()))
            chores.spawn(aborts.interrupt())
            chores.spawn(aborts.finish())
            chores.spawn(self._purge())
            chores.spawn(self._disown(runtime.claims))
            for reconnector in (self._store, self._broker):
                chores.spawn(reconnector.watch(self._options.lease))

            log.info("app %s is running %s", self._app.name, ", ".join(controllers) or "its outbox")
            self.started.set()
            await self._stop.wait()
            await self._wind_down(sources, poller, pipelines, runtime.claims)

    def _at_rest(self) -> dict[str, int]:
        return {name: version for one in self._readers for name, version in one.at_rest().items()}

    def _runtime(self, states: States, heartbeat: Heartbeat) -> Runtime:
        store, spawn = self.services.store, self._messages.spawn
        return Runtime(
            *(store, self._store, self.events, self._app.limits, states),
            app=self._app,
            provider=self._provider,
            claims=Claims(store.records, self._store, heartbeat, spawn),
            limiter=self._limiter,
            context=copy_context(),
            spawn=spawn,
            wake_poller=self._poll_sleeper.wake,
            wake_relay=self._relay_sleeper.wake,
            now=self.services.now,
        )

    def _source(
        self, runtime: Runtime, pipeline: Pipeline, controllers: dict[str, FlowController]
    ) -> BrokerSource:
        name = self._options.consumer or self.services.process
        own = [controllers[handler.name] for handler in pipeline.queue.handlers]
        return BrokerSource(runtime, pipeline, self.services.broker, self._broker, name, own)

    async def _purge(self) -> None:
        """Delete expired records, a little at a time."""
        purge = partial(self.services.store.records.purge, _PURGE_BATCH)
        while True:
            began = time.monotonic()
            more = await self._store.call(purge) == _PURGE_BATCH
            # Resting as long as it worked leaves handlers at least half of the store's time.
            worked = time.monotonic() - began
            await asyncio.sleep(min(worked, _PURGE_INTERVAL) if more else _PURGE_INTERVAL)

    async def _disown(self, claims: Claims) -> None:
        """A store that has lost commits shows them as claims of this worker, which never end."""
        while True:
            await asyncio.sleep(self._options.lease)
            await claims.disown_the_rest(self.services.store.orphans)

    async def _stop_when_drained(self, relay: Relay) -> None:
        def progress() -> int | None:
            is_idle = relay.is_idle and not (self.is_busy or self.is_ticking)
            return self._messages.spawned if is_idle else None

        servers, due_only = (self._store, self._broker), self._options.due_only
        await Drain(self.services, self._queues, *servers, progress, due_only).wait()
        self._stop.set()

    async def _wind_down(
        self, sources: Tasks, poller: Tasks, pipelines: list[Pipeline], claims: Claims
    ) -> None:
        async def end_polling() -> None:
            await asyncio.gather(*(one.quarantine.wait_until_read() for one in pipelines))
            await poller.cancel()

        self._limiter.stop()
        await sources.cancel()
        if self.is_busy:
            log.info("stopping; running handlers have %g s to finish", self._options.grace)
            claims.count_no_crash().cancel()  # first of all: a SIGKILL may follow at any moment
        self._messages.spawn(end_polling())
        await self._messages.wait(self._options.grace)
        self._limiter.end_grace()
        await self._messages.wait(_TO_RELEASE)


def select_queues(app: Definition, only: tuple[str, ...]) -> list[Queue]:
    chosen = {app.handler(name).queue for name in only}
    return [queue for queue in app.all_queues() if not only or queue.name in chosen]
