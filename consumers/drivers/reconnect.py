"""Outlasting an outage: the one loop that tries a request again."""

import asyncio
import logging
import math
import random
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from semel.drivers.text import describe
from semel.errors import SemelError, Unavailable, UnknownError

T = TypeVar("T")
Item = TypeVar("Item")

log = logging.getLogger("semel")

_FIRST_PAUSE = 0.05
_LONGEST_PAUSE = 2.0
_FIRST_PATIENCE = 2.0
_LONGEST_PATIENCE = 300.0


class Reconnector:
    """A worker's way to its broker or its store. It says once that it is down, and once back."""

    def __init__(self, role: str) -> None:
        self._role = role
        self._stalled = 0
        self._down_since = 0.0
        self._logged = ""
        self.last_fault = float("-inf")
        """When a request last failed, by `time.monotonic`."""

    async def call(self, request: Callable[[], Awaitable[T]], patience: float = math.inf) -> T:
        """Repeat the request through any outage, and through unknown errors for `patience` s."""
        try:
            return await self.once(request)
        except Unavailable as fault:
            return await self._outlast(fault, request, patience=patience)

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
        if not self._stalled:
            self._down_since = time.monotonic()
            log.warning("%s Waiting for it.", fault)
        self._stalled += 1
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
            self._stalled -= 1
        if not self._stalled:
            log.info("the %s is back after %.1f s", self._role, time.monotonic() - self._down_since)
        return result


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
