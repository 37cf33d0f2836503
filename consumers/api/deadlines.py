"""Timeouts for many runs on one timer. Most runs end at once, and a timer each would cost more."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_AGAIN = 1.0
"""Seconds until a run that has not ended is cancelled again. A bare `except` swallows one
cancellation, and so does asyncpg while it sends a large `executemany`."""


class Deadlines:
    def __init__(self) -> None:
        self._running: set[Deadline] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._next = math.inf

    def watch(self, deadline: "Deadline") -> None:
        self._running.add(deadline)
        if deadline.due < self._next:
            self._ring_at(deadline.due)

    def forget(self, deadline: "Deadline") -> None:
        self._running.discard(deadline)

    def expire_all(self) -> None:
        for deadline in self._running:
            deadline.due = 0
        self._ring()

    def _ring_at(self, due: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._next = due
        if due < math.inf:
            self._timer = asyncio.get_running_loop().call_later(due - time.monotonic(), self._ring)

    def _ring(self) -> None:
        now = time.monotonic()
        for deadline in self._running:
            if deadline.due <= now:
                deadline.expire()
        self._ring_at(min((one.due for one in self._running), default=math.inf))


class Deadline:
    """Cancels the current task after `seconds`, unless it has been stopped."""

    __slots__ = ("_all", "_cancellations", "_give_up", "due", "expired", "task")

    def __init__(self, deadlines: Deadlines, seconds: float, give_up: Callable[[], None]) -> None:
        """`give_up` is called if the task outlasts two cancellations."""
        self._give_up: Callable[[], None] | None = give_up
        self._all = deadlines
        self.task = asyncio.current_task()
        self.due = time.monotonic() + seconds
        self.expired = False
        self._cancellations = 0
        deadlines.watch(self)

    def expire(self) -> None:
        if self.task:
            self.task.cancel()
            self._cancellations += 1
            self.due, self.expired = time.monotonic() + _AGAIN, True
            if self._cancellations == 3 and self._give_up:
                self._give_up()

    def expire_now(self) -> None:
        self.expire()
        self._all.watch(self)

    def stop(self) -> None:
        self._all.forget(self)
        if self.task:
            for _ in range(self._cancellations):
                self.task.uncancel()
        self.task = self._give_up = None  # or the run would wait for the garbage collector

    @contextmanager
    def paused(self) -> Iterator[None]:
        left, self.due = self.due - time.monotonic(), math.inf
        try:
            yield
        finally:
            if self.task and not self.expired:
                self.due = time.monotonic() + left
                self._all.watch(self)
