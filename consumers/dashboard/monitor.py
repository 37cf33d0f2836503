"""One watch on the app for all open pages, and the last minutes of it for their charts."""

import time
from collections import deque
from dataclasses import dataclass

from semel.operations.status import INTERVAL, Rates, Sighting, Watch
from semel.runtime.services import Services
from semel.runtime.tasks import Sleeper

_KEPT = 300.0


@dataclass(frozen=True)
class Sample:
    handler: str
    queue: str | None
    backlog: int | None
    rates: Rates | None


@dataclass(frozen=True)
class Point:
    time: float
    samples: list[Sample]
    """Empty while the store is down."""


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
        self._app = services.definition.name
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
        return Overview(**vars(seen), app=self._app, time=time.time(), age=age, points=points)

    async def _look(self) -> None:
        seen = await self._watch.look()
        self._latest = Sighting(
            seen.status or self._latest.status, seen.throughput, seen.store_error
        )
        self._looked, now = time.monotonic(), time.time()
        samples = [
            Sample(one.name, one.queue, one.backlog, seen.throughput[one.name])
            for one in (seen.status.handlers if seen.status else ())
        ]
        self._points.append(Point(now, samples))
        while self._points[0].time < now - _KEPT:
            self._points.popleft()
