"""`run --http`: /healthz, /readyz and /metrics, served beside a worker or a supervisor."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import aclosing
from typing import Protocol

from aiohttp import web

from semel.api.definition import Definition
from semel.integrations.prometheus import CONTENT_TYPE, exposition
from semel.monitoring.totals import Totals
from semel.processes.health_probe import HealthProbe
from semel.processes.program import Program
from semel.processes.serving import Address, listening
from semel.runtime.services import Services

log = logging.getLogger("semel")


class Watched(Program, Protocol):
    def why_unhealthy(self) -> list[str]: ...

    def why_unready(self) -> list[str]: ...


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
        return _verdict(
            [f"the {role} is not reachable" for role, up in reachable.items() if not up]
        )

    async def _metrics(self, request: web.Request) -> web.Response:
        reachable: dict[str, bool] = {}
        status = None
        if self.started.is_set():  # until then, the store may not be set up
            health_probe = self._health_probe
            reachable, status = await asyncio.gather(
                health_probe.reachable(), health_probe.status()
            )
        body = exposition(self._app, self._totals, reachable, status)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE})


def _verdict(faults: Sequence[str]) -> web.Response:
    text = "".join(f"{line}\n" for line in faults or ["ok"])
    return web.Response(status=503 if faults else 200, text=text)
