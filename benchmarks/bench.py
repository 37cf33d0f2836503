"""Throwaway servers, and one contender's run on them."""

import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.ledgers import LEDGERS
from benchmarks.work import balance_of, cents_of
from tests.processes import ROOT, Processes
from tests.servers import Postgres, RabbitMQ, Redis

_PATIENCE = 600
_EXEC = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
_SERVERS = {
    "Redis": lambda: Redis({"appendfsync": "everysec"}),
    "RabbitMQ": RabbitMQ,
    "postgres": Postgres,
    "redis": lambda: Redis({"appendfsync": "always"}),
}


class Servers(ExitStack):
    """Starts each server when it is first asked for."""

    def __init__(self):
        super().__init__()
        self._started = {}

    def __getitem__(self, name):
        if name not in self._started:
            self._started[name] = self.enter_context(_SERVERS[name]())
        return self._started[name]


class Rate(NamedTuple):
    per_second: float
    cpu: float = 0
    """The worker's microseconds for each distinct message, where they were measured."""

    def __str__(self):
        return f"{self.per_second:,.0f}/s" + (f", {self.cpu:.0f} µs of CPU" if self.cpu else "")


class Run:
    """A clean broker and store, and the processes of one contender on them."""

    def __init__(self, servers, contender, broker, store="postgres", *, url=None, delay=0):
        """`url` is a store to use again. `delay` is seconds to add to each round trip to it."""
        self.contender = contender
        self._stack = ExitStack()
        folder = self._stack.enter_context(TemporaryDirectory(prefix="semel-bench-"))
        self.broker_url = self._fresh(servers[broker])
        self.store_url = url or (
            f"sqlite:///{folder}/store.db" if store == "sqlite" else self._fresh(servers[store])
        )
        self.ledger = LEDGERS[store](self.store_url)
        self._stack.callback(self.ledger.connection.close)
        self._processes = self._stack.enter_context(Processes(folder))
        if delay:
            self.store_url = self._delayed(self.store_url, delay)
        self._variables = {
            "SEMEL_BROKER": self.broker_url,
            "SEMEL_STORE": self.store_url,
            "BENCH_STYLE": contender.style,
            "BENCH_CONNECTIONS": str(contender.connections),
        }

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self._processes.report(), file=sys.stderr)
        self._stack.close()

    @contextmanager
    def producer(self):
        """Yields a file to write JSON lines to, and at the end waits until all are published."""
        with subprocess.Popen(
            [self.contender.python, "-m", self.contender.producer],
            stdin=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=os.environ | self._variables,
        ) as process:
            yield process.stdin
        if process.returncode:
            raise SystemExit(f"the producer of {self.contender.name} failed")

    def send(self, lines):
        with self.producer() as producer:
            producer.writelines(lines)

    def start(self, *options):
        command = (self.contender.python, *self.contender.worker, *options)
        self.worker = self._processes.python("-c", _EXEC, *command, **self._variables)
        return self.worker

    def start_semel(self, *options):
        """Returns when the worker is about to take its first message."""
        self.start(*options)
        self.wait_until(lambda: "app bench is running" in self.worker.log)

    def rate(self, distinct):
        """Start a worker, wait for all rows, and check the books."""
        is_semel = "semel" in self.contender.worker
        (self.start_semel if is_semel else self.start)()
        began, since, cpu = time.monotonic(), time.time(), self.cpu_seconds()
        # Counting costs the database time too, so look less often while the end is far.
        while (size := self.ledger.size()) < distinct:
            elapsed = self._check_on_worker(began)
            time.sleep(min(max(elapsed * (distinct - size) / max(size, 1) / 2, 0.2), elapsed + 0.3))
        cpu = (self.cpu_seconds() - cpu) / distinct * 1e6
        time.sleep(0.3)  # for a duplicate that would be booked late
        self.check_books(distinct)
        if is_semel:  # timed from its start: a batch's rows come at once, long after its work began
            rate = distinct / (self.ledger.time_of(distinct) - since)
            return Rate(rate, 0 if "--processes" in self.contender.worker else cpu)
        warm_up = distinct // 5  # in which connections are opened and statements prepared
        seconds = self.ledger.time_of(distinct) - self.ledger.time_of(warm_up)
        return Rate((distinct - warm_up) / seconds)

    def check_books(self, distinct):
        rows, ids = self.ledger.books()
        if not rows == ids == distinct:
            raise SystemExit(f"{self.contender.name}: {rows} rows for {ids} of {distinct} ids")
        if self.contender.style in ("two", "batch", "orm", "orm in semel"):
            expected = Counter()
            for n in range(distinct):
                expected[balance_of(n)] += cents_of(n)
            if self.ledger.balances() != expected:
                raise SystemExit(f"{self.contender.name}: the balances are wrong")

    def seconds_to_drain(self):
        """From a semel worker's start to its exit, some 0.2 s after its last message."""
        self.start_semel("--drain")
        began = time.monotonic()
        self.wait_until(lambda: self.worker.returncode == 0)
        return time.monotonic() - began

    def wait_until(self, condition):
        began = time.monotonic()
        while not condition():
            time.sleep(0.01)
            if not condition():
                self._check_on_worker(began)

    def peak_megabytes(self):
        status = Path(f"/proc/{self.worker.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6

    def cpu_seconds(self):
        """Of the worker and its children."""
        pid, ticks = self.worker.pid, 0
        for one in (pid, *Path(f"/proc/{pid}/task/{pid}/children").read_text().split()):
            fields = Path(f"/proc/{one}/stat").read_text().rpartition(")")[2].split()
            ticks += int(fields[11]) + int(fields[12])
        return ticks / os.sysconf("SC_CLK_TCK")

    def _fresh(self, server):
        url = server.fresh_url()
        self._stack.callback(server.drop, url)
        return url

    def _delayed(self, url, seconds):
        port = urlsplit(url).port
        self.worker = proxy = self._processes.python("-m", "benchmarks.delay", port, seconds)
        self.wait_until(lambda: proxy.output.endswith("\n"))
        return url.replace(f":{port}/", f":{proxy.output.strip()}/")

    def _check_on_worker(self, began):
        elapsed = time.monotonic() - began
        if not self.worker.running or elapsed > _PATIENCE:
            raise SystemExit(f"{self.contender.name} stopped, or never finished")
        return elapsed
