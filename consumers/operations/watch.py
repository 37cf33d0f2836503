"""The status time after time, with the throughput between one look and the next."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

from semel.errors import SemelError, Unavailable
from semel.monitoring.counters import OUTCOMES, Stats
from semel.operations.status import PATIENCE, Status, WorkerStatus, promptly, status
from semel.runtime.heartbeat import LONGEST_INTERVAL
from semel.runtime.services import Services

Rates: TypeAlias = Mapping[str, float]
"""Messages a second, by outcome."""
Throughput: TypeAlias = Mapping[str, Rates | None]
"""By handler; None until each of its workers has been heard from twice."""

INTERVAL = LONGEST_INTERVAL
"""Seconds between looks. Stats are no fresher than heartbeats."""
_SILENT = 2 * LONGEST_INTERVAL


@dataclass(frozen=True)
class Sighting:
    status: Status | None
    throughput: Throughput
    store_error: str | None
    """Why there is no status, if there is none."""


class Watch:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._rate_tracker = RateTracker()

    async def check(self) -> None:
        """Raise for a wrong URL or password, which no amount of watching will fix."""
        with suppress(Unavailable):
            await promptly("store", self._services.migrated_store())

    async def look(self) -> Sighting:
        try:
            # Longer than a silent broker is given, so that the store is not blamed for it.
            report = await promptly("store", status(self._services), 2 * PATIENCE)
        except SemelError as error:
            return Sighting(None, {}, str(error))
        self._rate_tracker.note(report.time, report.workers)
        rates = {one.name: self._rate_tracker.rates(one.name) for one in report.handlers}
        return Sighting(report, rates, None)


class RateTracker:
    """Rates from the stats of workers that come and go. No I/O.

    Each worker is compared only with itself: a sum of stats would fall when one left.
    """

    def __init__(self) -> None:
        self._noted_at: datetime | None = None
        self._spans: dict[str, tuple[Stats | None, Stats]] = {}
        """By worker, the last two stats that were seen."""
        self._beating: list[WorkerStatus] = []

    def note(self, now: datetime, workers: Sequence[WorkerStatus]) -> None:
        gap = (now - (self._noted_at or now)).total_seconds()
        self._spans = {worker.id: self._span(worker, gap) for worker in workers}
        self._beating = [one for one in workers if one.live and one.heartbeat_age < _SILENT]
        self._noted_at = now

    def rates(self, handler: str) -> Rates | None:
        rates = dict.fromkeys(OUTCOMES, 0.0)
        for worker in self._beating:
            before, after = self._spans[worker.id]
            if handler not in after.outcomes:
                continue
            if not before:
                return None
            earlier, later = before.outcomes.get(handler, {}), after.outcomes[handler]
            for outcome in rates:
                gained = later.get(outcome, 0) - earlier.get(outcome, 0)
                rates[outcome] += gained / (after.seconds - before.seconds)
        return rates

    def _span(self, worker: WorkerStatus, gap: float) -> tuple[Stats | None, Stats]:
        stats = worker.score
        if span := self._spans.get(worker.id):
            return (span[1], stats) if stats.seconds > span[1].seconds else span
        # A worker that started since the last look began at zero. An older one needs two looks.
        is_new = 0 < stats.seconds <= gap
        return (Stats() if is_new else None), stats
