"""A worker's tasks, and how one of them sleeps between polls."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import copy_context
from typing import Any, TypeAlias

Spawn: TypeAlias = Callable[[Coroutine[Any, Any, None]], None]


class Tasks:
    """A set of tasks that, unlike a TaskGroup, lets the rest stop gracefully when one fails."""

    def __init__(self, on_failure: Callable[[], None]) -> None:
        self._on_failure = on_failure
        self._context = copy_context()
        self._running: set[asyncio.Task[None]] = set()
        self._failure: BaseException | None = None
        self._cancelling = False
        self.spawned = 0

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        if self._cancelling:
            work.close()
            return
        # Not in the caller's context, which may be that of one message.
        task = asyncio.create_task(work, context=self._context.copy())
        task.add_done_callback(self._ended)
        self._running.add(task)
        self.spawned += 1

    async def wait(self, timeout: float) -> None:
        """Until all have ended, those that are started meanwhile too."""
        end = time.monotonic() + timeout
        while self._running:
            await asyncio.wait(self._running, timeout=max(end - time.monotonic(), 0))
            if time.monotonic() >= end:
                return

    async def cancel(self) -> None:
        self._cancelling = True
        # Twice, as a driver may swallow one cancellation. A handler may swallow them all.
        for _ in range(2):
            for task in self._running:
                task.cancel()
            await self.wait(0.5)

    async def close(self) -> None:
        """Cancel what is left, and raise the first failure."""
        await self.cancel()
        if self._failure:
            raise self._failure

    def _ended(self, task: asyncio.Task[None]) -> None:
        self._running.remove(task)
        if not task.cancelled():
            failure = task.exception()
        else:  # left to pass, this would keep its messages unsettled for as long as the worker runs
            failure = None if self._cancelling else RuntimeError("a worker's task was cancelled")
        if failure:
            self._failure = self._failure or failure
            self._on_failure()


class Sleeper:
    """Sleeps between polls, in a way that can be cut short."""

    def __init__(self) -> None:
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    async def sleep(self, seconds: float) -> None:
        """Return after `seconds`, or as soon as it has been woken since the last sleep."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()
        self._woken.clear()
