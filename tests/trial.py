"""An app on a worker in this process, with what it did laid open to the test."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from semel import App, Retry
from semel.app import definition_of
from semel.dedupe.model import Filter
from semel.messages.outcomes import Dead
from semel.runtime.services import Services
from semel.runtime.worker import RunOptions, Worker
from tests.waiting import eventually

on_sql = pytest.mark.parametrize("store_url", ["postgres", "sqlite"], indirect=True)


class Trial:
    """`trial.app` takes the handlers. Its lifespan creates a ledger that has no unique key."""

    def __init__(self, broker, store, **options):
        options.setdefault("retry", Retry(3, first=0))
        self.app = App("shop", broker=broker, store=store, **options)
        self.on_redis = store.startswith("redis")
        self.services = Services(definition_of(self.app))
        self.store = self.services.store
        self.outcomes = []
        self.worker = None

        @self.app.lifespan
        async def lifespan(app):
            if not self.on_redis:
                await app.execute("create table if not exists ledger (entry text)")
            yield "the state"

    def book(self, ctx, entry):
        if self.on_redis:
            ctx.stage("RPUSH", "ledger", entry)
        else:
            ctx.stage("insert into ledger values ($1)", entry)

    async def ledger(self):
        transaction = await self.store.effects.begin()
        try:
            if self.on_redis:
                entries = await transaction.fetch("LRANGE", ["ledger", 0, -1])
                return sorted(entry.decode() for entry in entries)
            return sorted(row[0] for row in await transaction.fetch("select * from ledger", []))
        finally:
            await transaction.rollback()

    async def dead_letters(self):
        page = await self.store.dead_letters.page(Filter(), None, 1000)
        return await self.store.records.find([dead_letter.key for dead_letter in page])

    async def replay(self):
        assert await self.store.dead_letters.replay(await self.dead_letters())

    def tally(self):
        """How many turns ended in each way; a dead letter counts under its reason."""
        return Counter(
            outcome.reason if isinstance(outcome, Dead) else outcome.name
            for outcome in self.outcomes
        )

    async def deliver(self, id="m-1"):
        await self.app.publish("t", {}, id=id)
        await self.drain()

    async def drain(self, **options):
        await asyncio.wait_for(self._worker(drain=True, **options).run(), 90)

    @asynccontextmanager
    async def running(self, **options):
        async with self._worker(**options).running():
            yield self.worker

    async def settled(self, turns):
        await eventually(lambda: len(self.outcomes) >= turns)

    async def advance(self, seconds):
        await self.store.advance(seconds)
        self.worker.wake()

    def _worker(self, **options):
        self.worker = Worker(definition_of(self.app), RunOptions(**options))
        self.worker.events.listen(lambda _, __, outcome: self.outcomes.append(outcome), "settled")
        return self.worker
