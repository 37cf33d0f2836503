"""`run --http`: /healthz, /readyz and /metrics, served beside a worker or a supervisor."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from contextlib import aclosing
from functools import partial
from typing import Generic, Protocol, TypeVar

from aiohttp import web

from semel.api.definition import Definition
from semel.drivers.text import describe
from semel.errors import Unavailable
from semel.integrations.prometheus import CONTENT_TYPE, exposition
from semel.monitoring.counters import Totals
from semel.operations.status import PATIENCE, Status, status
from semel.processes.program import Program
from semel.processes.serving import Address, listening
from semel.runtime.services import Services

T = TypeVar("T")

log = logging.getLogger("semel")

_WAIT = 2.0
"""Seconds for which a caller waits. The request itself goes on, for the next caller."""
_LEAST_KEEP = 1.0


class SharedRequest(Generic[T]):
    """A request that is made one at a time, and whose answer all callers share.

    An answer is kept for ten times what it took to get, from a second up to `keep` seconds. While
    the next request is slow, it stands in until it is three times `keep` old.
    """

    def __init__(self, ask: Callable[[], Awaitable[T]], patience: float, keep: float) -> None:
        self._ask = ask
        self._patience = patience
        self._keep = keep
        self._request: asyncio.Task[None] | None = None
        self._answer: T | None = None
        self._answered_at = self._kept_until = float("-inf")

    async def answer(self) -> T | None:
        """None if the server gives none."""
        if not self._request and time.monotonic() >= self._kept_until:
            self._request = asyncio.create_task(self._refresh())
        if self._request:
            await asyncio.wait([self._request], timeout=_WAIT)
        is_stale = self._request and time.monotonic() - self._answered_at > 3 * self._keep
        return None if is_stale else self._answer

    async def close(self) -> None:
        if self._request:
            self._request.cancel()
            await asyncio.wait([self._request], timeout=1)

    async def _refresh(self) -> None:
        began, keep = time.monotonic(), _LEAST_KEEP
        try:
            self._answer = await asyncio.wait_for(self._ask(), self._patience)
            keep = min(max(keep, 10 * (time.monotonic() - began)), self._keep)
        except Exception as error:
            self._answer = None
            if not isinstance(error, Unavailable | TimeoutError):  # workers report an outage
                log.warning("a check for --http failed: %s", describe(error))
        self._request, self._answered_at = None, time.monotonic()
        self._kept_until = self._answered_at + keep


class HealthProbe:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._probes = {
            "store": SharedRequest(self._reach_store, PATIENCE / 2, keep=1),
            "broker": SharedRequest(self._reach_broker, PATIENCE / 2, keep=1),
        }
        # Longer than `status` gives a silent broker, so that the store's figures still come.
        self._status = SharedRequest(partial(status, services), 2 * PATIENCE, keep=30)

    async def reachable(self) -> dict[str, bool]:
        answers = await asyncio.gather(*(probe.answer() for probe in self._probes.values()))
        return dict(zip(self._probes, map(bool, answers), strict=True))

    async def status(self) -> Status | None:
        return await self._status.answer()

    async def aclose(self) -> None:
        await asyncio.gather(self._status.close(), *(one.close() for one in self._probes.values()))
        await self._services.close()

    async def _reach_store(self) -> bool:
        await self._services.store.now()
        return True

    async def _reach_broker(self) -> bool:
        broker, queues = self._services.broker, self._services.definition.queues()
        await (broker.backlog(queues[0].subscription) if queues else broker.diagnose())
        return True


class Watched(Program, Protocol):
    def why_unhealthy(self) -> list[str]: ...

    def why_unready(self) -> list[str]: ...

    def stalls(self) -> Collection[str]:
        """Which of "store" and "broker" a worker is waiting for."""


class Monitored:
    """The program, with the endpoints up from before its start until its end.

    They share its event loop, so an answer shows that the loop turns.
    """

    def __init__(self, program: Watched, totals: Totals, app: Definition, address: Address) -> None:
        self._program = program
        self._totals = totals
        self._app = app
        self._address = address
        self._health_probe = HealthProbe(Services(app))
        self.started = program.started

    async def run(self) -> None:
        site = web.Application()
        site.router.add_get("/healthz", self._health)
        site.router.add_get("/readyz", self._readiness)
        site.router.add_get("/metrics", self._metrics)
        async with aclosing(self._health_probe), listening(site, self._address) as address:
            log.info("serving /healthz, /readyz and /metrics on http://%s", address)
            await self._program.run()

    def stop(self) -> None:
        self._program.stop()

    async def _health(self, request: web.Request) -> web.Response:
        return _verdict(self._program.why_unhealthy())

    async def _readiness(self, request: web.Request) -> web.Response:
        if faults := self._program.why_unready():
            return _verdict(faults)
        reachable = await self._health_probe.reachable()
        faults = [f"the {role} is not reachable" for role, up in reachable.items() if not up]
        # A server may answer the probe, yet be read-only, or silent on the worker's connections.
        stalls = [f"a worker is waiting for the {role}" for role in sorted(self._program.stalls())]
        return _verdict(faults + stalls)

    async def _metrics(self, request: web.Request) -> web.Response:
        reachable: dict[str, bool] = {}
        status = None
        if self.started.is_set():  # until then, the store may not be set up
            health_probe = self._health_probe
            reachable, status = await asyncio.gather(
                health_probe.reachable(), health_probe.status()
            )
        body = exposition(self._app, self._totals, reachable, self._program.stalls(), status)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


def _verdict(faults: Sequence[str]) -> web.Response:
    text = "".join(f"{line}\n" for line in faults or ["ok"])
    return web.Response(status=503 if faults else 200, text=text)
