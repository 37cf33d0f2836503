"""Heartbeats, and declaring silent workers dead."""

import asyncio
import logging
import os
import socket
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from itertools import count

from semel.dedupe.contract import Workers
from semel.dedupe.model import Member
from semel.drivers.reconnect import Reconnector
from semel.errors import Unavailable
from semel.runtime.services import Services

log = logging.getLogger("semel")

LONGEST_INTERVAL = 2.0
"""Seconds between heartbeats. A short lease has them more often."""


def interval_for(lease: float) -> float:
    return min(lease / 3, LONGEST_INTERVAL)


class Heartbeat:
    """Beats on a thread and a connection of its own, so a blocked event loop kills no worker."""

    def __init__(
        self, services: Services, handlers: tuple[str, ...], stats: Callable[[], bytes]
    ) -> None:
        self._services = services
        self._handlers = handlers
        self._stats = stats
        self._lease = services.lease
        self._interval = interval_for(self._lease)
        self._ids = (f"{services.process}-{life}" for life in count(1))
        self._proof = "", 0.0
        """A worker id, and until when nobody can have declared it dead. Replaced as one value."""
        self.rejoins = 0
        """How often it has found that it was declared dead."""
        self._contact_since = 0.0
        self._stop: Future[None] = Future()
        self._stopped: Future[None] = Future()

    async def identity(self) -> str:
        """This worker's id. After a pause longer than the lease, waits to learn if it still is."""
        while not (worker := self.proven_identity()):
            await asyncio.sleep(0.02)
        return worker

    def proven_identity(self) -> str | None:
        worker, live_until = self._proof
        return worker if time.monotonic() < live_until else None

    @asynccontextmanager
    async def beating(self) -> AsyncIterator[None]:
        threading.Thread(target=self._thread, name="semel-heartbeat", daemon=True).start()
        try:
            yield
        finally:
            self._stop.set_result(None)
            await asyncio.wait([asyncio.ensure_future(self._ended())], timeout=2)

    async def watch(self) -> None:
        """Raise whatever ends the heartbeats: a worker must not go on without them."""
        await asyncio.shield(asyncio.wrap_future(self._stopped))

    async def _ended(self) -> None:
        with suppress(Exception):
            await self.watch()

    def _thread(self) -> None:
        try:
            self._stopped.set_result(asyncio.run(self._beat_until_stopped()))
        except Exception as error:
            self._stopped.set_exception(error)

    async def _beat_until_stopped(self) -> None:
        store = self._services.new_store()
        stop = asyncio.wrap_future(self._stop)
        reconnector, beat = Reconnector("store"), partial(self._beat, store.workers)
        try:
            while not stop.done():
                try:
                    await asyncio.wait_for(reconnector.once(beat), max(self._lease, 5))
                except (Unavailable, TimeoutError):
                    self._contact_since = float("inf")
                await asyncio.wait([stop], timeout=self._interval)
            with suppress(Unavailable):  # then the lease does it
                await reconnector.once(partial(store.workers.deregister, self._services.process))
        finally:
            await store.close()

    async def _beat(self, workers: Workers) -> None:
        worker, live_until = self._proof
        sent, stats = time.monotonic(), self._stats()
        if not worker or not await workers.beat(worker, stats):
            if worker:
                log.warning("this worker was silent for over its lease, and lost its claims")
                self.rejoins += 1
            worker = next(self._ids)
            await workers.join(self._member(worker, stats))
        self._proof = worker, sent + self._lease
        # Whatever kept this worker from the store may have kept the others too.
        now = time.monotonic()
        unbroken = now < live_until - self._interval
        self._contact_since = min(self._contact_since, now) if unbroken else now
        for dead in await workers.reap(now - self._contact_since):
            log.warning("worker %s (pid %d on %s) is dead", dead.id, dead.pid, dead.host)

    def _member(self, worker: str, stats: bytes) -> Member:
        process, host, pid = self._services.process, socket.gethostname(), os.getpid()
        return Member(worker, process, host, pid, self._handlers, self._lease, score=stats)
