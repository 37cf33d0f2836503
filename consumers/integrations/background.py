"""An event loop on a thread, which holds the broker connections of code that cannot await."""

import asyncio
import atexit
import concurrent.futures.thread  # before the fork hooks below, so that its own run after them
import os
import selectors
import sys
import threading
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from semel.api.definition import Definition
from semel.errors import Unavailable
from semel.runtime.services import Services

Request = Callable[[Services], Awaitable[None]]

_TO_CLOSE = 5.0


class _Loop:
    def __init__(self) -> None:
        self.pid = os.getpid()
        self._apps: dict[int, Services] = {}
        self._proven: weakref.WeakSet[Services] = weakref.WeakSet()
        """Those whose last request got through, and which so may hold an idle connection."""
        self._requests: set[concurrent.futures.Future[None]] = set()
        # Not epoll, whose state a forked child would share with its parent. eventlet removes poll.
        selector = getattr(selectors, "PollSelector", selectors.SelectSelector)
        self._loop = asyncio.SelectorEventLoop(selector())
        self._thread = threading.Thread(target=self._run, name="semel-publish", daemon=True)
        self._thread.start()

    def submit(self, app: Definition, request: Request) -> concurrent.futures.Future[None]:
        if id(app) not in self._apps:
            # A copy that leads nowhere back, so that a dropped app takes its connections with it.
            self._apps[id(app)] = Services(replace(app, lifespans=[]))
            weakref.finalize(app, self._drop, id(app)).atexit = False
        return self._start(self._send(self._apps[id(app)], request))

    def close(self, patience: float | None) -> None:
        concurrent.futures.wait(self._requests.copy(), patience)
        for app_id in list(self._apps):
            self._drop(app_id)
        concurrent.futures.wait(self._requests.copy(), _TO_CLOSE)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _run(self) -> None:
        with _hidden_from_other_greenlets():
            self._loop.run_forever()

    async def _send(self, services: Services, request: Request) -> None:
        try:
            await request(services)
        except Unavailable:
            if services not in self._proven:
                raise
            # A connection that died while idle shows it only now. The message keeps its id.
            self._proven.discard(services)
            await request(services)
        self._proven.add(services)

    def _drop(self, app_id: int) -> None:
        if self.pid == os.getpid() and (services := self._apps.pop(app_id, None)):
            self._start(services.close())

    def _start(self, work: Coroutine[Any, Any, None]) -> concurrent.futures.Future[None]:
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        self._requests.add(future)
        future.add_done_callback(self._requests.discard)
        return future


@contextmanager
def _hidden_from_other_greenlets() -> Iterator[None]:
    """Under gevent or eventlet a thread is a greenlet, and asyncio notes its loop by OS thread.

    So every request would seem to run in our loop, and Django would refuse its queries.
    """
    greenlet = sys.modules.get("greenlet")
    if not greenlet:
        yield
        return
    ours, previous, other_loop = greenlet.getcurrent(), greenlet.gettrace(), None

    def swap_loops() -> None:
        nonlocal other_loop
        loop = asyncio._get_running_loop()
        asyncio._set_running_loop(other_loop)
        other_loop = loop

    def on_switch(event: str, origin_and_target: tuple[Any, Any]) -> None:
        if is_running and origin_and_target.count(ours) == 1:
            swap_loops()
        if previous:
            previous(event, origin_and_target)

    is_running = True
    swap_loops()
    greenlet.settrace(on_switch)
    try:
        yield
    finally:
        is_running = False
        swap_loops()
        if greenlet.gettrace() is on_switch:
            greenlet.settrace(previous)


_locks: dict[int, threading.Lock] = {}
_loops: dict[int, _Loop] = {}
"""By process. A fork that ran no hooks, as in uWSGI, leaves the parent's here, untouched."""


def _lock() -> threading.Lock:
    """Made at first use in each process: one from before gevent's patching would block them all."""
    return _locks.setdefault(os.getpid(), threading.Lock())


def run(app: Definition, request: Request) -> None:
    """Block until the request is done. It may be made twice. Any thread may call this."""
    with _lock():
        if os.getpid() not in _loops:
            _loops[os.getpid()] = _Loop()
        done = _loops[os.getpid()].submit(app, request)
    done.result()


def _stop(patience: float | None) -> None:
    if loop := _loops.pop(os.getpid(), None):
        loop.close(patience)


def _before_fork() -> None:
    """A child must inherit no connection: one to SQLite would spoil the locks of its own."""
    _lock().acquire()
    _stop(patience=None)


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _lock().release(), after_in_child=_locks.clear
)
atexit.register(_stop, patience=_TO_CLOSE)
