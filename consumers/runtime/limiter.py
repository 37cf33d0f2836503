"""Whether handlers may start now: not while a suspected poison message runs alone, or at a stop."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING

from semel.api.deadlines import Deadlines
from semel.api.unit_of_work import UnitOfWork
from semel.monitoring.activity import UnderWay

if TYPE_CHECKING:
    from semel.runtime.job import Job


class ConcurrencyLimiter:
    def __init__(self) -> None:
        self.deadlines = Deadlines()
        """Those of the handlers that are running."""
        self.runs: dict[UnitOfWork, tuple[float, list[Job]]] = {}
        """Those runs, oldest first, each with when it began and its jobs."""
        self.watchers: list[Callable[[], None]] = []
        """Called when handlers may start again, or must give their claims back."""
        self.stopping = False
        self.out_of_grace = False
        self.abandoned = False
        """Whether a cancellation is the worker's own. `Task.cancelling` also counts a handler's."""
        self.exclusive_runs = 0
        """How many messages run alone, or wait to. Meanwhile no other starts."""
        self._runners = 0
        self._turn = asyncio.Lock()
        self._quiet = asyncio.Event()

    def under_way(self) -> list[UnderWay]:
        """Safe from any thread."""
        return [
            UnderWay(work, began, [claim.key for job in jobs if (claim := job.claim)])
            for work, (began, jobs) in self.runs.copy().items()
        ]

    def runner_started(self) -> None:
        self._runners += 1

    def runner_ended(self) -> None:
        self._runners -= 1
        if not self._runners:
            self._quiet.set()

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Enter once no handler runs, or once the worker is stopping."""
        self.exclusive_runs += 1
        try:
            async with self._turn:
                while self._runners and not self.stopping:
                    self._quiet.clear()
                    await self._quiet.wait()
                yield
        finally:
            self.exclusive_runs -= 1
            self._tell_watchers()

    def stop(self) -> None:
        self.stopping = True
        self._quiet.set()
        self._tell_watchers()

    def end_grace(self) -> None:
        """Cancel the handlers that are still running."""
        self.out_of_grace = True
        self.deadlines.expire_all()

    def abandon(self) -> None:
        self.abandoned = True

    def _tell_watchers(self) -> None:
        for watcher in self.watchers:
            watcher()
