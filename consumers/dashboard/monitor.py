"""One watch on the app for all open pages, and the last minutes of it for their charts."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from semel.brokers.contract import Subscription
from semel.errors import SemelError
from semel.operations.status import HandlerStatus, promptly
from semel.operations.watch import INTERVAL, Rates, Sighting, Watch
from semel.runtime.services import Services
from semel.runtime.tasks import Sleeper

_KEPT = 300.0


@dataclass(frozen=True)
class Sample:
    handler: str
    backlog: int | None
    rates: Rates | None


@dataclass(frozen=True)
class Point:
    time: float
    samples: list[Sample]
    """Empty while the store is down."""
    backlog: int | None
    """Of all queues. It is not the samples' sum, since handlers may share a queue."""


@dataclass(frozen=True)
class Overview(Sighting):
    """While the store is down, its status is the last that was seen."""

    app: str
    time: float
    """Now, by the clock of the points."""
    age: float
    """Seconds since the last look ended."""
    points: list[Point]


class Monitor:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._watch = Watch(services)
        self._sleeper = Sleeper()
        self._latest = Sighting(None, {}, None)
        self._looked = time.monotonic()
        self._points = deque[Point]()

    async def start(self) -> None:
        await self._watch.check()
        await self._look()

    async def run(self) -> None:
        while True:
            await self._sleeper.sleep(INTERVAL)
            await self._look()

    def hurry(self) -> None:
        """Look again now, since something was changed."""
        self._sleeper.wake()

    def overview(self, after: float) -> Overview:
        seen, age = self._latest, time.monotonic() - self._looked
        points = [point for point in self._points if point.time > after]
        app = self._services.definition.name
        return Overview(**vars(seen), app=app, time=time.time(), age=age, points=points)

    async def _look(self) -> None:
        seen = await self._watch.look()
        self._latest = Sighting(
            seen.status or self._latest.status, seen.throughput, seen.store_error
        )
        self._looked, now = time.monotonic(), time.time()
        handlers = seen.status.handlers if seen.status else ()
        samples = [Sample(one.name, one.backlog, seen.throughput[one.name]) for one in handlers]
        self._points.append(Point(now, samples, await self._backlog(handlers)))
        while self._points[0].time < now - _KEPT:
            self._points.popleft()

    async def _backlog(self, handlers: Sequence[HandlerStatus]) -> int | None:
        readers: dict[str, list[HandlerStatus]] = {}
        for one in handlers:
            if one.queue and one.backlog is not None:
                readers.setdefault(one.queue, []).append(one)
        try:
            figures = [await self._backlog_of(*pair) for pair in readers.items()]
        except SemelError:  # the next look will tell of it
            return None
        return sum(filter(None, figures)) if figures else None

    async def _backlog_of(self, queue: str, readers: Sequence[HandlerStatus]) -> int | None:
        """Only the broker knows whether the figures of a queue's handlers overlap."""
        if len(readers) == 1:
            return readers[0].backlog
        topics = tuple({topic for one in readers for topic in one.topics})
        request = self._services.broker.backlog(Subscription(queue, topics, foreign=True))
        whole = await promptly("broker", request)
        return whole.ready if whole else None
