"""Keeping a number of worker processes running, and restarting them when the source changes."""

import asyncio
import logging
import secrets
import sys
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import cache_from_source
from pathlib import Path

import msgspec

from semel.api.definition import Definition
from semel.drivers.reconnect import Reconnector
from semel.errors import SemelError, UsageError
from semel.monitoring.counters import Totals
from semel.processes.child import PULSE_INTERVAL, Assignment, Child, Order, Report
from semel.processes.loading import module_name
from semel.processes.program import TO_CLOSE
from semel.runtime.drain import Stuck
from semel.runtime.services import Services
from semel.runtime.startup import set_up
from semel.runtime.tasks import Tasks
from semel.runtime.worker import select_queues

log = logging.getLogger("semel")

_TO_KILL = TO_CLOSE + 1
"""Seconds past the grace. A child that can still act has exited by itself before."""
_TO_DEREGISTER = 2.0
TO_CLOSE_ALL = _TO_KILL + _TO_DEREGISTER + 2

_HEALTHY = 10.0
"""A child that lived this many seconds is restarted as quickly as the first."""
_QUICK_RESTARTS = 6
"""Enough to find a message that kills its process, which takes five crashes."""
_FAILURES_TO_GIVE_UP = 3


def restart_pause(crashes: int) -> float:
    """Seconds to wait after so many early crashes in a row."""
    doublings = min(max(crashes - _QUICK_RESTARTS, 0), 10)
    return min(0.1 * (1 << doublings), 5.0)


class Supervisor:
    def __init__(
        self, app: Definition, assignment: Assignment, processes: int, reload: bool
    ) -> None:
        self._app = app
        self._assignment = assignment
        self._processes = processes
        self._reload = reload
        self._services = Services(app, assignment.options.lease)
        self._children: set[Child] = set()
        self._tasks = Tasks(self._wind_down)
        self._failure: SemelError | None = None
        self._signalled = self._stopping = False
        self._interrupted = asyncio.Event()
        """Set when the children are told to stop. After a reload, a new one takes its place."""
        self.started = asyncio.Event()
        self.totals = Totals()
        """Those of all children so far, if the assignment asks them for pulses."""

    async def run(self) -> None:
        """Supervise until stopped or drained. What no restart can fix is raised."""
        select_queues(self._app, self._assignment.options.only)
        async with Services(self._app, self._assignment.options.lease) as services:
            await set_up(services)
        self.started.set()
        async with self._services:
            try:
                if self._reload:
                    self._tasks.spawn(self._restart_on_changes())
                await asyncio.gather(*map(self._keep_filled, range(1, self._processes + 1)))
            finally:
                await self._tasks.close()
        if self._failure:
            raise self._failure

    def stop(self) -> None:
        """Stop the children gracefully. A second call ends their grace."""
        if self._signalled:
            self._tell_all("hurry", 0)
        self._signalled = True
        self._wind_down()

    def why_unhealthy(self) -> list[str]:
        limit, now = self._assignment.options.lease + 2 * PULSE_INTERVAL, time.monotonic()
        return [
            f"the event loop of worker process {child.pid} has been blocked for {still:.0f} s"
            for child in self._children
            if (still := now - (child.pulsed_at or now)) > limit
        ]

    def why_unready(self) -> list[str]:
        if self._stopping:
            return ["stopping"]
        if (ready := sum(child.is_ready for child in self._children)) < self._processes:
            return [f"{ready} of {self._processes} worker processes are ready"]
        return self.why_unhealthy()

    def stalls(self) -> set[str]:
        return {role for child in self._children for role in child.stalls}

    def _wind_down(self) -> None:
        self._stopping = True
        self._interrupted.set()
        self._tell_all("stop", self._assignment.options.grace)

    def _tell_all(self, order: Order, grace: float) -> None:
        for child in self._children:
            child.tell(order)
            asyncio.get_running_loop().call_later(grace + _TO_KILL, self._kill, child)

    def _kill(self, child: Child) -> None:
        if child in self._children:
            log.warning("worker process %d did not stop within --grace; killing it", child.pid)
            child.kill()

    async def _restart_on_changes(self) -> None:
        async for path in source_changes(Path.cwd(), self._assignment.app):
            if not self._stopping:
                log.info("%s has changed; restarting", path)
                self._interrupted.set()
                self._interrupted = asyncio.Event()
                self._tell_all("stop", self._assignment.options.grace)

    async def _keep_filled(self, slot: int) -> None:
        crashes = failures = 0
        while not self._stopping:
            interrupted, born = self._interrupted, time.monotonic()
            child, cause = await self._run_child(slot)
            last = child.reports[-1] if child.reports else Report("failed", cause)
            if interrupted.is_set():
                crashes = 0
                continue
            crashes = 1 if time.monotonic() - born > _HEALTHY else crashes + 1
            # Crashes at work end by themselves, as their message becomes a dead letter.
            failures = failures + 1 if last.news == "failed" else 0
            if self._is_final(last, failures):
                return
            if self._reload and last.news in ("misused", "failed"):
                log.error("%s Waiting for a change.", last.error.removesuffix(".") + ".")
                await interrupted.wait()
                continue
            pause = restart_pause(crashes)
            why = last.error or ("told to stop" if last.news == "stopped" else cause)
            log.warning("worker process %d ended (%s); restarting in %g s", child.pid, why, pause)
            with suppress(TimeoutError):
                await asyncio.wait_for(interrupted.wait(), pause)

    def _is_final(self, last: Report, failures: int) -> bool:
        """Whether to leave the slot empty. If so, notes what the command is to fail with."""
        match last.news:
            case "drained":
                pass
            case "stuck":
                self._failure = Stuck(last.error)
            case "misused" if not self._reload:
                self._failure = UsageError(last.error)
                self._wind_down()
            case "failed" if self._assignment.options.drain and failures >= _FAILURES_TO_GIVE_UP:
                self._failure = SemelError(
                    f"a worker failed {failures} times in a row outside any handler "
                    f"({last.error}). Look at the app's lifespan and the log above."
                )
                self._wind_down()
            case _:
                return False
        return True

    async def _run_child(self, slot: int) -> tuple[Child, str]:
        process, consumer = secrets.token_hex(8), f"{self._services.process}-{slot}"
        options = replace(self._assignment.options, process=process, consumer=consumer)
        child = Child(msgspec.structs.replace(self._assignment, options=options), self.totals)
        self._children.add(child)
        cause = await child.wait()
        self._children.remove(child)
        # In an outage the successor starts regardless, and deregistering follows later.
        deregistered = asyncio.Event()
        self._tasks.spawn(self._deregister(process, deregistered))
        with suppress(TimeoutError):
            await asyncio.wait_for(deregistered.wait(), _TO_DEREGISTER)
        return child, cause

    async def _deregister(self, process: str, deregistered: asyncio.Event) -> None:
        """Free a dead child's claims now. Failing that, its lease will."""
        deregister = partial(self._services.store.workers.deregister, process, died=True)
        with suppress(SemelError, TimeoutError):
            outlasting = Reconnector("store").call(deregister)
            await asyncio.wait_for(outlasting, self._assignment.options.lease)
        deregistered.set()


async def source_changes(folder: Path, app: str) -> AsyncIterator[Path]:
    """For each batch of changes to Python files in the folder or the app's package, one file."""
    import watchfiles

    package = sys.modules[module_name(app).partition(".")[0]]
    homes = getattr(package, "__path__", [])
    roots = [folder, *(home for home in homes if not Path(home).is_relative_to(folder))]
    only_python = watchfiles.PythonFilter()
    async for changes in watchfiles.awatch(
        *roots, watch_filter=only_python, ignore_permission_denied=True
    ):
        paths = sorted(path for _, path in changes)
        for path in paths:
            # Python takes bytecode as current if the file kept its size within one second.
            with suppress(OSError):
                Path(cache_from_source(path)).unlink()
        yield Path(paths[0])
