"""One pair of broker and store: send, strike, drain and audit."""

import asyncio
import random
from collections import Counter
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial

from semel.app import definition_of
from semel.dedupe.model import Filter
from semel.drivers.reconnect import Reconnector
from semel.runtime.services import Services
from semel.runtime.startup import set_up
from tests.chaos import books, faults
from tests.chaos.app import ACCOUNTS, BUSY_ACCOUNTS, CHAINS, TICKS, build
from tests.chaos.crew import LEASE, Post
from tests.chaos.receiver import Receiver
from tests.faults.ledger import Ledger
from tests.faults.sequences import Sequences
from tests.processes import Processes
from tests.servers import Proxy
from tests.waiting import eventually

_WORKERS = 3
_BATCH = 256


@dataclass(frozen=True)
class Plan:
    seed: str
    messages: int
    faults: int
    kinds: list[str]
    sabotage: str | None
    seconds: float
    lease: float = LEASE
    app: str = "tests.chaos.app"


class NoNetwork:
    """Stands where a proxy would, before a SQLite file or a cluster."""

    def __init__(self, url):
        self.url = url


class Trial:
    """`store` is None for SQLite. Logs and SQLite's files go to `folder`."""

    _starts_reminders = True
    """A lost receipt or a doubled order would leave one, for which the last drain would wait."""

    def __init__(self, plan, broker, store, folder):
        self._plan = plan
        self._servers = {"broker": broker, "store": store}
        self._folder = folder
        self._chance = random.Random(plan.seed)
        self._deliveries = books.deliveries(plan.messages, self._chance)
        self._sent = 0
        self._rows_due = {}
        self.struck = Counter()
        """The faults that came while work was outstanding."""
        self.receiver = Receiver()
        self.rows = []

    async def run(self):
        async with AsyncExitStack() as stack:
            await self._open(stack)
            posts = [self._post(stack) for _ in range(_WORKERS)]
            failures = []
            try:
                async with asyncio.timeout(self._plan.seconds):
                    await self._torment(posts)
                    failures += await self._drain()
            except TimeoutError:
                failures.append(f"not finished after {self._plan.seconds:g} s")
            findings = await self._audit()
        for worker in self._processes.started:
            findings.miscounted_attempts += books.unplanned_failures(worker.log)
        if self.struck.total() < self._plan.faults:
            failures.append(f"only {self.struck.total()} faults came while work was outstanding")
        findings.other_failures += failures + [one for post in posts for one in post.complaints]
        return findings

    async def _open(self, stack):
        self._processes = stack.enter_context(Processes(self._folder))
        await stack.enter_async_context(self.receiver.serving())
        self._broker_url, self._store_url = self._urls(stack)
        self._ledger = Ledger(self._store_url)
        app = build(self._broker_url, self._store_url, self.receiver.port)
        self._app = await stack.enter_async_context(app)
        async with Services(definition_of(app)) as services:
            await set_up(services)
        await self._ledger.create(app)
        await Sequences(self._store_url).create(app)

    def _urls(self, stack):
        broker, store = self._servers.values()
        stack.callback(broker.drop, url := broker.fresh_url())
        return url, store.fresh_url() if store else f"sqlite:///{self._folder}/store.db"

    def _books_url(self):
        return self._store_url

    def _post(self, stack):
        broker = stack.enter_context(Proxy(self._broker_url))
        if not self._servers["store"]:
            return Post(self._start_worker, broker, NoNetwork(self._store_url))
        return Post(self._start_worker, broker, stack.enter_context(Proxy(self._store_url)))

    def _start_worker(self, broker_url, store_url, release, *options):
        return self._processes.python(
            *("-m", "tests.chaos.worker", "run", self._plan.app),
            *("--lease", self._plan.lease, *options),
            SEMEL_BROKER=broker_url,
            SEMEL_STORE=store_url,
            RECEIVER=self.receiver.port,
            RELEASE=release,
            SABOTAGE=self._plan.sabotage or "",
            REMINDERS="yes" if self._starts_reminders and not self._plan.sabotage else "",
        )

    async def _torment(self, posts):
        """A worker's fault goes on while the next ones strike. The last workers are killed."""
        schedule = faults.schedule(self._plan.kinds, self._plan.faults, self._chance)
        lasting = {}
        async with asyncio.TaskGroup() as group:
            keepers = [group.create_task(post.keep_filled()) for post in posts]
            for number, name in enumerate(schedule):
                _, target, strike = faults.FAULTS[name]
                post = self._chance.choice(posts)
                if post in lasting:
                    await lasting.pop(post)
                await post.ready()
                if not await self._get_work_under_way(faults_left=len(schedule) - number):
                    break
                self.struck[name] += 1
                if target == "worker":
                    lasting[post] = group.create_task(strike(post))
                    await asyncio.sleep(0)  # so that it strikes now
                else:
                    await asyncio.to_thread(strike, self._servers[target])
            await self._send(len(self._deliveries))
            await asyncio.gather(*lasting.values())
            for post in posts:
                await post.ready()
            for keeper in keepers:
                keeper.cancel()

    async def _get_work_under_way(self, faults_left):
        """Send until the ledger is both growing and incomplete. False if no message is left."""
        while left := len(self._deliveries) - self._sent:
            before = await self._ledger.size()
            await self._send(-(-left // (faults_left + 1)))
            size = await eventually(partial(self._size_past, before), timeout=float("inf"))
            if size < len(self._rows_due):
                return True
        return False

    async def _size_past(self, before):
        size = await self._ledger.size()
        return size if size > before or size >= len(self._rows_due) else None

    async def _send(self, count):
        orders = self._deliveries[self._sent : self._sent + count]
        self._sent += len(orders)
        self._rows_due |= books.rows_due(orders)
        # One batch at a time, so that a later one cannot overtake one that must be sent again.
        for start in range(0, len(orders), _BATCH):
            await self._publish(orders[start : start + _BATCH])

    async def _publish(self, orders):
        def publish():
            sends = (self._app.publish(f"orders.{one.way}", one, id=one.id) for one in orders)
            return asyncio.gather(*sends)

        await Reconnector("broker").call(publish)

    async def _drain(self):
        worker = self._start_worker(self._broker_url, self._store_url, 0, "--drain")
        status = await worker.exited(timeout=float("inf"))
        return [f"run --drain ended with status {status}"] if status else []

    def _revive(self):
        for server in filter(None, self._servers.values()):
            server.start()

    async def _audit(self):
        await asyncio.to_thread(self._revive)
        self.rows = await Ledger(self._books_url()).rows()
        async with Services(definition_of(self._app)) as services:
            letters = await services.store.dead_letters.page(Filter(), None, self._plan.messages)
        sequences = await Sequences(self._books_url()).read(
            [*ACCOUNTS, *BUSY_ACCOUNTS, *CHAINS, TICKS]
        )
        sent = self._deliveries[: self._sent]
        findings = books.audit(sent, self.rows, self.receiver.keys, letters, sequences)
        if TICKS not in sequences:
            findings.lost.append("every tick")
        return findings
