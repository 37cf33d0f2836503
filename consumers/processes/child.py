"""A supervised worker: the supervisor's handle on it, and the program that it runs.

The two exchange lines of JSON over a socket: an `Assignment` and then `Order`s one way, `Report`s
and `Pulse`s the other. A handler can cause any exit status, so only a report tells how it ended.
"""

import asyncio
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, TypeAlias

import msgspec

from semel.app import definition_of
from semel.drivers.text import describe
from semel.errors import SemelError, Unavailable, UsageError
from semel.monitoring.counters import Totals
from semel.monitoring.logs import LogFormat, configure_logging, log_uncaught
from semel.processes.loading import load_app
from semel.processes.program import STOP_SIGNALS, Process
from semel.runtime.drain import Stuck
from semel.runtime.worker import RunOptions, Worker

Order: TypeAlias = Literal["stop", "hurry"]
News: TypeAlias = Literal["started", "drained", "stopped", "stuck", "misused", "outage", "failed"]

PULSE_INTERVAL = 0.5

_NEWS_OF: dict[type[Exception], News] = {
    Stuck: "stuck",
    UsageError: "misused",
    Unavailable: "outage",
}


class Assignment(msgspec.Struct, frozen=True):
    """What to run. It is not on the command line, where `ps` would show the passwords."""

    app: str
    broker: str | None
    store: str | None
    options: RunOptions
    log_format: LogFormat
    log_level: str
    pulses: bool = False
    path: list[str] = msgspec.field(default_factory=lambda: list(map(str, sys.path)))
    """Where the supervisor finds modules. A script such as manage.py adds its own folder."""


class Report(msgspec.Struct, frozen=True, tag=True):
    news: News
    error: str = ""


class Pulse(msgspec.Struct, frozen=True, tag=True):
    """It shows that the worker's event loop turns."""

    is_ready: bool
    totals: Totals
    """Only what is new, so that the sum over all children, dead or alive, never falls."""
    stalls: list[str]


_decode_lines = msgspec.json.Decoder(Report | Pulse).decode_lines


class Child:
    def __init__(self, assignment: Assignment, totals: Totals) -> None:
        self._channel, theirs = socket.socketpair()
        # The child inherits the mask, so a Ctrl-C waits until it can be taken without a traceback.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            with theirs:
                command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
                self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()])
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        self.pid = self._process.pid
        self.reports: list[Report] = []
        self.is_ready = False
        self.stalls: list[str] = []
        self.pulsed_at: float | None = None
        self._totals = totals
        self._unread = b""
        _send(self._channel, assignment)

    def tell(self, order: Order) -> None:
        _send(self._channel, order)

    def kill(self) -> None:
        self._process.kill()

    async def wait(self) -> str:
        """Wait for its end, and return the signal or the exit status, in words."""
        # Not for the end of the channel, which a process forked by a handler may keep open.
        while (status := self._process.poll()) is None:
            self._hear()
            await asyncio.sleep(0.05)
        with self._channel:
            self._hear()
        if status < 0:
            return f"signal {-status}, {signal.strsignal(-status)}"
        return f"exit status {status}"

    def _hear(self) -> None:
        with suppress(OSError):
            while said := self._channel.recv(2**16, socket.MSG_DONTWAIT):
                self._unread += said
        lines, _, self._unread = self._unread.rpartition(b"\n")
        for message in _decode_lines(lines):
            if isinstance(message, Report):
                self.reports.append(message)
            else:
                self.is_ready, self.pulsed_at = message.is_ready, time.monotonic()
                self.stalls = message.stalls
                self._totals.add(message.totals)


def _send(channel: socket.socket, message: Assignment | Order | Report | Pulse) -> None:
    with suppress(OSError):  # the other side has ended, which is noticed elsewhere
        channel.sendall(msgspec.json.encode(message) + b"\n")


class _ReportingWorker(Worker):
    channel: socket.socket
    pulses: bool

    async def run(self) -> None:
        announcement = asyncio.create_task(self._announce())
        try:
            await super().run()
        finally:
            announcement.cancel()
            self._pulse()

    async def _announce(self) -> None:
        await self.started.wait()
        _send(self.channel, Report("started"))
        while self.pulses:
            self._pulse()
            await asyncio.sleep(PULSE_INTERVAL)

    def _pulse(self) -> None:
        # A supervisor that has stopped reading must not block the worker: the totals can wait.
        channel = select.poll()
        channel.register(self.channel, select.POLLOUT)
        if self.pulses and channel.poll(0):
            pulse = Pulse(not self.why_unready(), self.counters.take(), list(self.stalls()))
            _send(self.channel, pulse)


def _obey(orders: Iterable[bytes], process: Process) -> None:
    with suppress(OSError):
        for line in orders:
            process.stop(hurry=msgspec.json.decode(line) == "hurry")
    process.stop()  # the supervisor is gone, however it went


def _main(channel: socket.socket) -> None:
    def conclude(error: Exception | None) -> int:
        if not error:
            _send(channel, Report("stopped" if process.stopping else "drained"))
            return 0
        if not isinstance(error, SemelError):
            log_uncaught(error)
        kinds = (news for kind, news in _NEWS_OF.items() if isinstance(error, kind))
        _send(channel, Report(next(kinds, "failed"), describe(error)))
        return 1

    os.set_inheritable(channel.fileno(), False)
    orders = channel.makefile("rb", buffering=0)
    assignment = msgspec.json.decode(orders.readline() or sys.exit(1), type=Assignment)
    sys.path[:] = assignment.path
    configure_logging(assignment.log_format, assignment.log_level)
    process = Process(assignment.options.grace, supervised=True)
    threading.Thread(target=_obey, args=(orders, process), name="semel-orders", daemon=True).start()
    try:
        app = definition_of(load_app(assignment.app))
        app.broker, app.store = assignment.broker or app.broker, assignment.store or app.store
        worker = _ReportingWorker(app, assignment.options)
    except SemelError as error:
        sys.exit(conclude(error))
    worker.channel = channel
    worker.pulses = assignment.pulses
    if worker.pulses:
        worker.counters.measure_all()
    process.run(worker, conclude)


if __name__ == "__main__":
    _main(socket.socket(fileno=int(sys.argv[1])))
