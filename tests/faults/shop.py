"""A test's handle on the app: send it orders, start its workers, and see what came of them."""

import asyncio
import json
import signal
from contextlib import asynccontextmanager
from itertools import count

import pytest

from semel.app import definition_of
from semel.dedupe.model import Filter
from semel.drivers.reconnect import Reconnector
from semel.messages.identity import record_key
from semel.runtime.services import Services
from semel.runtime.startup import set_up
from semel.runtime.worker import RunOptions, Worker
from tests.faults.app import build
from tests.faults.journal import Journal
from tests.faults.ledger import Ledger
from tests.waiting import eventually

LEASE = 2
"""Short, yet long enough that a busy machine does not kill a worker."""


def on(*pairs):
    """Run a test on these pairs of broker and store."""
    return pytest.mark.parametrize(("broker_url", "store_url"), pairs, indirect=True)


each_broker_and_store = on(("rabbitmq", "postgres"), ("redis", "redis"), ("embedded", "sqlite"))
both_ways = pytest.mark.parametrize("way", ["staged", "direct"])


class Shop:
    """`settings` are the keywords of the workers' app. The test's own connections never change."""

    def __init__(self, broker_url, store_url, folder, processes):
        self.settings = {"broker": broker_url, "store": store_url}
        self.ledger = Ledger(store_url)
        self.journal = Journal(folder)
        self.folder = folder
        self._processes = processes
        self._names = (f"worker-{number}" for number in count(1))
        self._app = build(folder=folder, **self.settings)
        self.services = Services(definition_of(self._app))

    @asynccontextmanager
    async def opened(self):
        async with self._app, self.services:
            await set_up(self.services)
            await self.ledger.create(self._app)
            yield self

    async def send(self, *orders):
        def publish():
            sends = (self._app.publish(f"orders.{one.way}", one, id=one.id) for one in orders)
            return asyncio.gather(*sends)

        await Reconnector("broker").call(
            publish
        )  # the test's own connection may have been lost too

    def release(self, whom="all"):
        """Let held handlers go on: those of an order's id, those of a pid, or all."""
        (self.folder / f"release-{whom}").touch()

    def worker(self, lease=LEASE, **options):
        """A worker in this process, not yet running."""
        app = build(folder=self.folder, **self.settings)
        worker = Worker(definition_of(app), RunOptions(lease=lease, **options))
        self.journal.follow(worker)
        return worker

    async def drain(self, **options):
        await asyncio.wait_for(self.worker(drain=True, **options).run(), 120)

    def run(self, *options):
        """`semel run`."""
        return self._start("semel", "run", "tests.faults.app:app", "--lease", LEASE, *options)

    def command(self, *arguments):
        return self._start("semel", "--app", "tests.faults.app:app", *arguments)

    def spawn(self, *options, lease=LEASE):
        """A worker in a process of its own, whose events go to the journal."""
        name = next(self._names)
        process = self._start("tests.faults.launcher", "--lease", lease, "--name", name, *options)
        process.name = name
        return process

    async def started(self, **options):
        """As `spawn`, once the store has heard from it."""
        process = self.spawn(**options)
        await self.next_heartbeat(process)
        return process

    async def crash_at(self, event, lease=LEASE):
        """Have a worker SIGKILL itself at an event. Returns the name that it had at the broker."""
        process = self.spawn("--die-at", event, lease=lease)
        assert await process.exited() == -signal.SIGKILL
        await self.deregister(process)
        return process.name

    async def deregister(self, process):
        """Declare it dead at once, as its supervisor would, for tests that are not about leases."""
        await self.services.store.workers.deregister(process.name)

    async def heartbeats_go_on(self, seconds):
        """Wait until every worker has been heard from `seconds` later, by the store's clock."""
        store = self.services.store
        since, ids = await store.now(), {one.id for one in await store.workers.members()}

        async def are_heard():
            members = await store.workers.members()
            assert {one.id for one in members} == ids
            return all((one.seen_at - since).total_seconds() >= seconds for one in members)

        await eventually(are_heard, timeout=90)

    async def next_heartbeat(self, process):
        store = self.services.store
        since = await store.now()

        async def is_heard():
            members = await store.workers.members()
            return any(one.pid == process.pid and one.seen_at > since for one in members)

        await eventually(is_heard, timeout=90)

    async def booked(self):
        """The id of every row in the ledger, sorted."""
        return sorted(row.id for row in await self.ledger.rows())

    async def until_booked(self, rows):
        async def is_booked():
            return await self.ledger.size() >= rows

        await eventually(is_booked, timeout=90)

    async def record(self, order):
        found = await self.services.store.records.find([record_key("shop", order.way, order.id)])
        return found[0] if found else None

    async def dead_letters(self):
        store = self.services.store
        page = await store.dead_letters.page(Filter(), None, 1000)
        return await store.records.find([dead_letter.key for dead_letter in page])

    async def assert_booked_once(self, *orders):
        """Each has one row, from the attempt that was meant to succeed, and nothing is dead."""
        rows = sorted((row.id, row.attempt) for row in await self.ledger.rows())
        assert rows == sorted((order.id, order.fails + 1) for order in orders)
        assert await self.dead_letters() == []

    def _start(self, module, *arguments):
        return self._processes.python("-m", module, *arguments, SHOP=json.dumps(self.settings))


class DjangoShop(Shop):
    """The workers that `spawn` and `drain` start run the same handlers as a Django project's."""

    def spawn(self, *options, lease=LEASE):
        return super().spawn("--app", "tests.faults.django_app", *options, lease=lease)

    async def drain(self, consumer=None):
        named = ("--consumer", consumer) if consumer else ()
        assert await self.spawn("--drain", *named).exited(120) == 0
