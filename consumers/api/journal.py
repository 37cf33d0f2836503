"""What one attempt's steps have under way: writes to the step log, and outside calls."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from semel.drivers.reconnect import Reconnector
from semel.errors import SemelError

T = TypeVar("T")


class Journal:
    """Both run in tasks of their own, since the log must be right however the handler ends."""

    def __init__(
        self, reconnector: Reconnector, mark_failed: Callable[[SemelError], SemelError]
    ) -> None:
        self.names: set[str] = set()
        self._reconnector = reconnector
        self._mark_failed = mark_failed
        self._last_write: asyncio.Task[Any] | None = None
        self._calls: set[asyncio.Task[Any]] = set()

    async def write(self, request: Callable[[], Awaitable[T]]) -> T:
        """Write to the log, through any outage, and even if the caller is cancelled."""
        return await asyncio.shield(self.write_soon(request))

    def write_soon(self, request: Callable[[], Awaitable[T]]) -> asyncio.Task[T]:
        earlier = self._last_write

        async def in_turn() -> T:
            if earlier:
                await asyncio.wait([earlier])
            try:
                return await self._reconnector.call(request)
            except SemelError as error:
                raise self._mark_failed(error) from None

        self._last_write = task = _start(in_turn())
        return task

    async def see_through(self, call: Coroutine[Any, Any, T]) -> T:
        """Cancelling this cancels the call, and does not wait for one that is in a thread."""
        self._calls.add(task := _start(call))
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    async def settle(self, patience: float | None = None) -> None:
        """Wait for what is under way, so that the next attempt finds no call in doubt."""
        if self._calls:
            _, overdue = await asyncio.wait(self._calls, timeout=patience)
            for call in overdue:
                call.cancel()
        if self._last_write:
            await asyncio.wait([self._last_write])


def _start(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    task = asyncio.create_task(work)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # nobody may be left
    return task
