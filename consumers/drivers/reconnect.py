"""Outlasting an outage: the one loop that tries a request again."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from semel.drivers.text import describe
from semel.errors import SemelError, Unavailable, UnknownError

T = TypeVar("T")
Item = TypeVar("Item")

log = logging.getLogger("semel")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_FIRST_PATIENCE = 2.0
_LONGEST_PATIENCE = 300.0
_TICK = 0.25
_CALM = 1.0


class Outage(NamedTuple):
    since: float
    """By `time.monotonic`."""
    error: str


class Reconnector:
    """A worker's way to its broker or its store. It says once that it is down, and once back."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._retrying = 0
        self._unanswered: dict[object, float] = {}
        """For how many seconds, by request. Only `watch` counts them."""
        self._answered_at = float("-inf")
        """When a request last got through that had failed or had been slow."""
        self._logged = ""
        self.last_fault = float("-inf")
        """When a request last failed, by `time.monotonic`."""
        self.outage: Outage | None = None
        """Only `watch` ends one. Any thread may read it."""

    async def watch(self, lease: float) -> None:
        """Take a request that has no answer for a lease as an outage, and notice the end of any.

        An outage has ended only after a calm, since connections fail and return one by one, and a
        read-only server answers some requests. Ticks measure the time, so that a blocked event loop
        is not blamed on the server.
        """
        calm = 0.0
        while True:
            before = time.monotonic()
            await asyncio.sleep(_TICK)
            for request in self._unanswered:
                self._unanswered[request] += _TICK
            longest = max(self._unanswered.values(), default=0)
            if longest > max(lease, _LONGEST_PAUSE) and not self._retrying:
                self._begin(f"the {self._role} has not answered a request for {longest:.0f} s.")
            is_troubled = self._retrying or self.last_fault > before or longest > _CALM
            calm = 0 if is_troubled else calm + _TICK
            if self.outage and calm > _CALM:
                # Otherwise the requests were cancelled, and nothing is known of the server.
                if self._answered_at >= (since := self.outage.since):
                    log.info("the %s is back after %.1f s", self._role, self._answered_at - since)
                self.outage = None

    async def call(self, request: Callable[[], Awaitable[T]], patience: float = math.inf) -> T:
        """Repeat the request through any outage, and through unknown errors for `patience` s."""
        self._unanswered[marker := object()] = 0
        try:
            result = await self.once(request)
        except Unavailable as fault:
            return await self._outlast(fault, request, patience=patience)
        finally:
            waited = self._unanswered.pop(marker)
        if waited > _CALM:
            self._answered_at = time.monotonic()
        return result

    async def wait(self, request: Callable[[], Awaitable[T]], probe: Callable[[], Any]) -> T:
        """As `call`, for a request that may rightly take long. `probe` shows an outage's end."""
        while True:
            try:
                return await self.once(request)
            except Unavailable as fault:
                await self._outlast(fault, probe, pause=_LONGEST_PAUSE / 4)

    async def once(self, request: Callable[[], Awaitable[T]]) -> T:
        """Make the request. An error that no adapter knows is logged in full, unless it repeats."""
        try:
            return await request()
        except Exception as error:
            if isinstance(error, SemelError) and not isinstance(error, UnknownError):
                raise
            if (text := describe(error)) != self._logged:
                self._logged = text
                log.error(
                    "the %s gave an error that semel does not know", self._role, exc_info=True
                )
            if isinstance(error, UnknownError):
                raise
            raise UnknownError(f"the {self._role} failed ({text}).") from error

    async def _outlast(
        self,
        fault: Unavailable,
        request: Callable[[], Awaitable[T]],
        pause: float = _FIRST_PAUSE,
        patience: float = math.inf,
    ) -> T:
        if not patience and isinstance(fault, UnknownError):
            raise fault
        self._begin(str(fault))
        self._retrying += 1
        give_up = time.monotonic() + patience
        try:
            while True:
                self.last_fault = time.monotonic()
                await asyncio.sleep(pause * random.uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE)
                try:
                    result = await self.once(request)
                    break
                except UnknownError:
                    if time.monotonic() >= give_up:
                        raise
                except Unavailable:
                    give_up = time.monotonic() + patience
        finally:
            self._retrying -= 1
        self._answered_at = time.monotonic()
        return result

    def _begin(self, error: str) -> None:
        if not self.outage:
            log.warning("%s Waiting for it.", error)
        self.outage = Outage(self.outage.since if self.outage else time.monotonic(), error)


class BatchRequest(Generic[Item, T]):
    """A request for many messages, which one of them must not hold up for ever.

    After an unknown error the batch is halved, in order. A message that keeps failing alone gets
    the error as its answer.
    """

    def __init__(
        self, reconnector: Reconnector, request: Callable[[list[Item]], Awaitable[Sequence[T]]]
    ) -> None:
        self._reconnector = reconnector
        self._request = request
        self._patience = _FIRST_PATIENCE

    async def __call__(self, items: list[Item]) -> Sequence[T | UnknownError]:
        half = len(items) // 2
        try:
            answers = await self._reconnector.call(
                partial(self._request, items), patience=0 if half else self._patience
            )
        except UnknownError as error:
            if half:
                return [*await self(items[:half]), *await self(items[half:])]
            # If one after another fails, the server is the likelier cause, so blame ever fewer.
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
            return [error] * len(items)
        self._patience = _FIRST_PATIENCE
        return answers
