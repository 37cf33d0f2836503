"""One worker: its parts wired together, started, and stopped in the right order."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from typing import Protocol, TypeVar

from semel.definition import Definition
from semel.events import Events
from semel.handler import Queue
from semel.monitoring.logs import log_events
from semel.monitoring.score import Scorer
from semel.monitoring.tracing import trace_events
from semel.runtime.alarm import Alarm
from semel.runtime.attempt import Attempts
from semel.runtime.braking import Braking, follow_brakes, read_brakes
from semel.runtime.claims import Claims
from semel.runtime.drain import Drain
from semel.runtime.due import Due
from semel.runtime.floor import Floor
from semel.runtime.intake import Intake
from semel.runtime.letterbox import Letterbox
from semel.runtime.lineup import Lineup
from semel.runtime.liveness import Liveness
from semel.runtime.pipeline import Pipeline
from semel.runtime.purge import purge
from semel.runtime.reconnect import Link
from semel.runtime.relay import Relay
from semel.runtime.services import DEFAULT_LEASE, Services
from semel.runtime.settlement import Settlement
from semel.runtime.startup import set_up
from semel.runtime.tasks import Tasks
from semel.runtime.work import Workplace

log = logging.getLogger("semel")

_TO_RELEASE = 1.5
"""Seconds past the grace for giving claims back. After that, the lease and the broker do it."""


class _Closable(Protocol):
    async def close(self) -> None: ...


Part = TypeVar("Part", bound=_Closable)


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
        self._floor = Floor(self._handlers)
        self._store, self._broker = Link("store"), Link("broker")
        self._due_alarm, self._relay_alarm = Alarm(), Alarm()
        self.started, self._stop = asyncio.Event(), asyncio.Event()
        self.services = Services(app, options.lease, options.process)
        self.events = Events()
        log_events(self.events)

    def stop(self) -> None:
        """Stop gracefully. A second call ends the grace at once."""
        if self._stop.is_set():
            self._floor.end_grace()
        self._stop.set()

    def why_unhealthy(self) -> list[str]:
        """Nothing: whoever can ask shares its event loop."""
        return []

    def why_unready(self) -> list[str]:
        if self._stop.is_set():
            return ["stopping"]
        return [] if self.started.is_set() else ["starting"]

    def wake(self) -> None:
        """Look in the store now, not at the next poll."""
        self._due_alarm.ring()
        self._relay_alarm.ring()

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
            lifespan = self._app.lifespan
            state = await stack.enter_async_context(lifespan()) if lifespan else None
            trace_events(self.events, self._app)  # only now: the lifespan may set the provider
            place = Workplace(services.store, self._store, self.events, self._app.limits, state)
            names = tuple(handler.name for handler in self._handlers)
            scorer = Scorer(self.events, names)
            liveness = Liveness(services, names, scorer)
            failure = None
            try:
                async with liveness.beating():
                    await self._work(place, liveness)
                log.info("app %s has stopped: %s", self._app.name, scorer.summary())
            except Exception as error:
                failure = error  # kept from the lifespan, whose code after `yield` must run
        if failure:
            raise failure

    async def _work(self, place: Workplace, liveness: Liveness) -> None:
        brakings = {handler.name: Braking(handler, place) for handler in self._handlers}
        claims = Claims(place.store.records, self._store, liveness)
        relay = Relay(self.services, place, self._broker, self._relay_alarm)
        await read_brakes(place, brakings.values())
        async with AsyncExitStack() as parts:
            intakes = {
                queue: _closing(parts, self._intake(queue, brakings)) for queue in self._queues
            }
            pipelines = self._pipelines(parts, place, _closing(parts, claims), brakings)
            chores, messages, sources = (_closing(parts, Tasks(self._stop.set)) for _ in range(3))
            parts.callback(self._floor.abandon)

            for queue, intake in intakes.items():
                sources.spawn(intake.feed(pipelines[queue], messages.spawn))
            sources.spawn(Due(claims, self._due_alarm, pipelines, brakings).feed(messages.spawn))
            if self._options.drain:
                sources.spawn(self._stop_when_drained(messages, relay))
            chores.spawn(relay.run())
            chores.spawn(relay.listen())
            chores.spawn(liveness.watch())
            chores.spawn(follow_brakes(place, brakings.values()))
            chores.spawn(purge(place.store.records, self._store))

            log.info("app %s is running %s", self._app.name, ", ".join(brakings) or "its outbox")
            self.started.set()
            await self._stop.wait()
            await self._wind_down(sources, messages, claims)

    def _intake(self, queue: Queue, brakings: dict[str, Braking]) -> Intake:
        name = self._options.consumer or self.services.process
        own = [brakings[handler.name] for handler in queue.handlers]
        return Intake(self.services.broker, self._broker, queue, name, own)

    def _pipelines(
        self, parts: AsyncExitStack, place: Workplace, claims: Claims, brakings: dict[str, Braking]
    ) -> dict[Queue, Pipeline]:
        app, floor, wake_due = self._app, self._floor, self._due_alarm.ring
        attempts = {
            name: _closing(parts, Attempts(braking, app.middleware, place, claims, floor))
            for name, braking in brakings.items()
        }
        settlement = Settlement(attempts, place, claims, wake_due, self._relay_alarm.ring)
        letters = _closing(parts, Letterbox(app, place))
        lineup = _closing(parts, Lineup(place, wake_due))
        return {
            queue: Pipeline(app, queue, place, claims, settlement, letters, lineup, floor)
            for queue in self._queues
        }

    async def _stop_when_drained(self, messages: Tasks, relay: Relay) -> None:
        def progress() -> int | None:
            return messages.spawned if relay.is_idle and not messages else None

        await Drain(self.services, self._queues, self._store, self._broker, progress).wait()
        self._stop.set()

    async def _wind_down(self, sources: Tasks, messages: Tasks, claims: Claims) -> None:
        self._floor.stop()
        await sources.cancel()
        if messages:
            log.info("stopping; running handlers have %g s to finish", self._options.grace)
            excused = claims.excuse_all()  # first of all: a SIGKILL may follow at any moment
            await messages.wait(self._options.grace)
            self._floor.end_grace()
            await messages.wait(_TO_RELEASE)
            excused.cancel()


def _closing(parts: AsyncExitStack, part: Part) -> Part:
    """Parts close in reverse: first the tasks, and last the consumers that they acknowledge to."""
    parts.push_async_callback(part.close)
    return part


def select_queues(app: Definition, only: tuple[str, ...]) -> list[Queue]:
    chosen = {app.handler(name).queue for name in only}
    return [queue for queue in app.queues() if not only or queue.name in chosen]
