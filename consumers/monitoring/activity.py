"""What a worker's handlers are doing, as its heartbeat tells it.

It is gathered on the heartbeat's thread, so it also shows a handler that blocks the event loop.
"""

import asyncio
import sys
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import dropwhile, takewhile
from math import isfinite
from types import FrameType
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from semel.api import threads
from semel.api.unit_of_work import UnitOfWork
from semel.drivers.text import one_line

_MOST_KEYS, _MOST_STACKS, _MOST_FRAMES = 2000, 100, 25


class Run(Struct, frozen=True, omit_defaults=True):
    """One call of a handler. A stored format, as `Activity` is."""

    keys: list[bytes]
    """Those of its messages' records."""
    age: float
    left: float | None = None
    """Seconds until its timeout; None while that is on hold, or once it has struck."""
    stack: int | None = None
    """Its place in `Activity.stacks`."""


class Activity(Struct, frozen=True):
    """It shares a heartbeat's map with `Stats`. A field may be added, with a default."""

    running: dict[str, int] | None = None
    """How many messages are in each handler. None from a worker that does not say."""
    runs: list[Run] = []
    """The oldest of the runs."""
    stacks: list[tuple[str, ...]] = []
    """The lines of each, outermost call first. Runs that are at the same place share one."""

    @property
    def is_complete(self) -> bool:
        listed = sum(len(run.keys) for run in self.runs)
        return self.running is not None and listed == sum(self.running.values())


def activity_in(packed: bytes) -> Activity:
    return msgspec.msgpack.decode(packed, type=Activity) if packed else Activity()


class UnderWay(NamedTuple):
    work: UnitOfWork
    began: float
    keys: list[bytes]


def activity_of(under_way: Sequence[UnderWay], loop_thread: int) -> Activity:
    """`under_way` is oldest first."""
    now, tops = time.monotonic(), sys._current_frames()
    running, runs, room = Counter[str](), list[Run](), _MOST_KEYS
    stacks: dict[tuple[str, ...], int] = {}
    for work, began, keys in under_way:
        running[work.ref.handler] += len(keys)
        if room > 0:
            room -= len(keys)
            left = None if work.deadline.expired else work.deadline.due - now
            stack = len(runs) < _MOST_STACKS and _lines(_frames(work, tops, loop_thread))
            place = stacks.setdefault(stack, len(stacks)) if stack else None
            runs.append(Run(keys, now - began, left if left and isfinite(left) else None, place))
    return Activity(dict(running), runs, list(stacks))


def _frames(work: UnitOfWork, tops: dict[int, FrameType], loop_thread: int) -> Iterator[FrameType]:
    """Those of the handler's call, then of its steps' calls, then of the threads of either."""
    steps = list(work.journal.calls) if work.journal else []
    for coroutine in (work.call, *map(asyncio.Task.get_coro, steps)):
        yield from _within(coroutine, tops.get(loop_thread))
    for thread, ref in threads.serving.copy().items():
        if ref is work.ref:
            yield from dropwhile(_starts_threads, reversed(list(outwards(tops.get(thread)))))


def _within(coroutine: Any, loop_top: FrameType | None) -> Iterator[FrameType]:
    if getattr(coroutine, "cr_running", False) and (own := coroutine.cr_frame):
        callers = list(outwards(loop_top))
        if own in callers:  # else it has just begun to run
            yield from reversed([*takewhile(lambda one: one is not own, callers), own])
        return
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _starts_threads(frame: FrameType) -> bool:
    return package_of(frame) in ("threading", "concurrent")


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _lines(frames: Iterator[FrameType]) -> tuple[str, ...]:
    own = [one for one in frames if package_of(one) not in ("semel", "asyncio")][-_MOST_FRAMES:]
    places = ((one.f_code.co_filename, one.f_lineno or 0, one.f_code.co_name) for one in own)
    return tuple(line for place in places for line in _described(*place))


@lru_cache(maxsize=1024)
def _described(file: str, line: int, function: str) -> list[str]:
    [text] = traceback.format_list([traceback.FrameSummary(file, line, function)])
    return [one_line(part.removeprefix("  "), 300) for part in text.splitlines()]
