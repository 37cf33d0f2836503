"""A worker or a supervisor as the main program of a process: its signals, and a certain exit."""

import asyncio
import atexit
import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, NoReturn, Protocol, TypeVar

T = TypeVar("T")

log = logging.getLogger("semel")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
TO_CLOSE = 5.0
"""Seconds past the grace for giving claims back, the end of the lifespan and disconnecting."""
_TO_LEAVE = 2.0
"""Seconds for a start-up to be called off, and for threads and tasks to end after the program."""


class Program(Protocol):
    @property
    def started(self) -> asyncio.Event: ...

    async def run(self) -> None: ...

    def stop(self) -> None:
        """Stop gracefully. A second call ends the grace."""


class Process:
    """Takes over SIGTERM and SIGINT. Until `run`, nothing is held, and either exits at once."""

    def __init__(self, grace: float, to_close: float = TO_CLOSE, supervised: bool = False) -> None:
        self._grace = grace
        self._to_close = to_close
        self._supervised = supervised
        self._running: tuple[Program, asyncio.Task[Any]] | None = None
        self._status = 1
        self.stopping = False
        os.register_at_fork(after_in_child=_release_signals)
        self._catch_signals()

    def run(self, program: Program, conclude: Callable[[Exception | None], int]) -> NoReturn:
        """Exit with the status that `conclude` gives for the way the program ended."""
        self._catch_signals()  # again: the app's modules may have set their own
        # Thousands of messages are alive at once and die by reference counting. By default the
        # collector would walk them, and every module, again and again.
        gc.freeze()
        gc.set_threshold(50_000)
        run_loop(self._main(program, conclude))
        sys.exit(self._status)

    def stop(self, *, hurry: bool = False) -> None:
        """Safe from any thread and from a signal handler. Only `hurry` ends the grace."""
        if not self._running:
            _leave(0)
        if self.stopping and not hurry:
            return
        self.stopping = True
        program, task = self._running
        if program.started.is_set():
            self._leave_within((0 if hurry else self._grace) + self._to_close)
        else:
            self._leave_within(_TO_LEAVE)
        with suppress(RuntimeError):  # the loop has closed, so the process is on its way out
            task.get_loop().call_soon_threadsafe(
                lambda: program.stop() if program.started.is_set() else task.cancel()
            )

    def _catch_signals(self) -> None:
        # Not the loop's handlers, which a handler that blocks the loop would keep from running.
        for number in STOP_SIGNALS:
            signal.signal(number, self._signalled)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

    def _signalled(self, *details: object) -> None:
        # A terminal or systemd signals the supervisor too, and that is not a second request.
        self.stop(hurry=self.stopping and not self._supervised)

    async def _main(self, program: Program, conclude: Callable[[Exception | None], int]) -> None:
        task = asyncio.create_task(program.run())
        self._running = program, task
        failure: Exception | None = None
        try:
            await task
        except asyncio.CancelledError:
            if not self.stopping:
                failure = RuntimeError("the worker was cancelled from within")
        except Exception as error:
            failure = error
        # Here, not after the loop: closing it waits for handlers, which may never end.
        self._status = conclude(failure)
        # Exit hooks run once all threads have ended, this one first; the app's may take their time.
        atexit.register(self._leave_within(_TO_LEAVE).cancel)

    def _leave_within(self, seconds: float) -> threading.Timer:
        timer = threading.Timer(seconds, self._overdue)
        timer.daemon = True
        timer.start()
        return timer

    def _overdue(self) -> None:
        log.warning("a handler, a thread or the lifespan does not end; exiting without it")
        _leave(self._status)


def _release_signals() -> None:
    """A process that a handler forks, as for a pool, must still die when it is terminated."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _leave(status: int) -> NoReturn:
    with suppress(OSError, ValueError, RuntimeError):
        sys.stdout.flush()
    os._exit(status)


def cancel_on_sigterm() -> None:
    """Let SIGTERM end the current task as Ctrl-C does, so that a command can clean up."""
    if task := asyncio.current_task():
        task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)


def run_loop(main: Coroutine[Any, Any, T]) -> T:
    try:
        import uvloop
    except ImportError:
        return asyncio.run(main)
    return uvloop.run(main)
