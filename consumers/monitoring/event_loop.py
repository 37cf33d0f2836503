"""Noticing that a worker's event loop is blocked, which the loop itself cannot."""

import asyncio
import logging
import sys
import threading
import time
from inspect import CO_COROUTINE
from types import FrameType

from msgspec import Struct

from semel.drivers.text import one_line
from semel.monitoring.activity import outwards, package_of

log = logging.getLogger("semel")

_PATIENCE, _BETWEEN_WARNINGS = 5.0, 60.0


class Blocked(Struct, frozen=True):
    """A stored format, as `Stats` is."""

    seconds: float
    place: str

    def __str__(self) -> str:
        return (
            f"the event loop has been blocked for {self.seconds:.0f} s at {self.place}, so no "
            "handler can start, time out or be interrupted. Move that call to a plain `def` "
            "handler or a thread, and restart the worker."
        )


class LoopProbe:
    """Made on the event loop, and then used by the heartbeat's thread."""

    def __init__(self) -> None:
        self._loop, self.thread = asyncio.get_running_loop(), threading.get_ident()
        self._answered = threading.Event()
        self._asked_at = self._warn_at = 0.0

    def check(self) -> Blocked | None:
        """Ping the loop, or say for how long it has left the last ping unanswered."""
        now = time.monotonic()
        if not self._loop.is_running():  # as between the calls of Django's harness
            self._asked_at = 0
        elif self._answered.is_set() or not self._asked_at:
            self._asked_at = self._warn_at = now
            self._answered.clear()
            self._loop.call_soon_threadsafe(self._answered.set)
        elif now - self._asked_at > _PATIENCE:
            blocked = Blocked(now - self._asked_at, self._place())
            if now >= self._warn_at:
                self._warn_at = now + _BETWEEN_WARNINGS
                log.warning("%s", blocked)
            return blocked
        return None

    def _place(self) -> str:
        """The innermost `async def` of the app, which made the call, or else the top frame."""
        frames = outwards(sys._current_frames().get(self.thread))
        frame = max(frames, key=_is_apps_coroutine, default=None)
        return one_line(f"{frame.f_code.co_filename}:{frame.f_lineno}") if frame else "some call"


def _is_apps_coroutine(frame: FrameType) -> bool:
    is_coroutine = bool(frame.f_code.co_flags & CO_COROUTINE)
    return is_coroutine and package_of(frame) not in ("semel", "asyncio")
