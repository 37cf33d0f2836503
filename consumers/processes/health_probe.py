"""Asking the store and the broker how they are, at a cost that no number of scrapes can raise."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic, TypeVar

from semel.drivers.text import describe
from semel.errors import Unavailable
from semel.operations.status import PATIENCE, Status, status
from semel.runtime.services import Services

T = TypeVar("T")

log = logging.getLogger("semel")

_WAIT = 2.0
"""Seconds for which a caller waits. The request itself goes on, for the next caller."""
_LEAST_KEEP = 1.0


class Question(Generic[T]):
    """Put by one request at a time, whose answer all callers share.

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
            self._request = asyncio.create_task(self._put())
        if self._request:
            await asyncio.wait([self._request], timeout=_WAIT)
        is_stale = self._request and time.monotonic() - self._answered_at > 3 * self._keep
        return None if is_stale else self._answer

    async def close(self) -> None:
        if self._request:
            self._request.cancel()
            await asyncio.wait([self._request], timeout=1)

    async def _put(self) -> None:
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
            "store": Question(self._reach_store, PATIENCE / 2, keep=1),
            "broker": Question(self._reach_broker, PATIENCE / 2, keep=1),
        }
        # Longer than `status` gives a silent broker, so that the store's figures still come.
        self._status = Question(partial(status, services), 2 * PATIENCE, keep=30)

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
