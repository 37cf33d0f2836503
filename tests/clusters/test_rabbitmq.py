"""A worker and a producer under load, while the nodes of a RabbitMQ cluster fail."""

import asyncio
import logging
import time
from contextlib import asynccontextmanager

import pika
import pytest

from semel import App
from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, Subscription
from semel.drivers.urls import for_each_host
from semel.errors import Unavailable
from tests.faults.sequences import Sequences
from tests.servers.rabbitmq_cluster import RabbitMQCluster
from tests.waiting import eventually

LEASE, KEYS, BATCH = 2, 5, 20

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def cluster(private_server):
    return private_server(RabbitMQCluster())


class Load:
    """Each number goes to an ordered handler, and from there through the outbox to another."""

    def __init__(self, trial, broker_url, store_url):
        self.trial, self.sent, self.booked = trial, 0, set()
        self._broker_url, self._sequences = broker_url, Sequences(store_url)
        self._is_over = False

        @trial.app.handler("changes", order_by="key")
        async def append(change, ctx):
            self._sequences.append(ctx, change["key"], change["n"])
            ctx.publish("changed", change)

        @trial.app.handler("changed")
        async def book(change, ctx):
            trial.book(ctx, f"{change['n']} at attempt {ctx.attempt}")
            self.booked.add(change["n"])

    @asynccontextmanager
    async def running(self):
        async with self.trial.app, self.trial.running(lease=LEASE):
            await self._sequences.create(self.trial.app)
            self._producing = asyncio.create_task(self._produce())
            try:
                await self.flows()
                yield self
            finally:
                self._is_over = True
                await self._producing
            await eventually(lambda: len(self.booked) == self.sent, 90)
            await eventually(self._is_committed)
        keys = [f"k{key}" for key in range(KEYS)]
        assert await self._sequences.read(keys) == {
            f"k{key}": list(range(key, self.sent, KEYS)) for key in range(KEYS)
        }
        assert await self.trial.ledger() == sorted(f"{n} at attempt 1" for n in range(self.sent))

    async def flows(self):
        """Wait until a message that is yet to be published has gone all the way."""
        number = self.sent + BATCH
        await eventually(lambda: number in self.booked or self._producing.done(), 90)
        assert not self._producing.done(), self._producing.exception()

    async def _is_committed(self):
        return len(await self.trial.ledger()) >= self.sent

    async def _produce(self):
        async with App("producer", broker=self._broker_url) as producer:
            while not self._is_over:
                numbers = range(self.sent, self.sent + BATCH)
                sends = [
                    producer.publish("changes", {"key": f"k{n % KEYS}", "n": n}, id=n)
                    for n in numbers
                ]
                errors = list(filter(None, await asyncio.gather(*map(_failure, sends))))
                self.sent += 0 if errors else BATCH
                await asyncio.sleep(0.1)
                while len(self.booked) < self.sent - BATCH and not self._is_over:
                    await asyncio.sleep(0.05)  # A backlog would be taken for a slow recovery.


async def _failure(send):
    try:
        await send
    except Unavailable as error:
        return error


@pytest.mark.parametrize(
    "faults",
    [
        pytest.param(["kill"], id="one"),
        pytest.param(
            [*RabbitMQCluster.faults, "planned", "planned"], marks=pytest.mark.slow, id="all"
        ),
    ],
)
async def test_failovers_lose_double_and_reorder_nothing(
    cluster, make_trial, sqlite_url, caplog, faults
):
    caplog.set_level(logging.INFO, "semel")
    async with Load(make_trial(broker=cluster.url), cluster.url, sqlite_url).running() as load:
        for number, fault in enumerate(faults):
            if number:
                await asyncio.to_thread(cluster.heal)
                await load.flows()
            await asyncio.to_thread(cluster.fail_over, fault)
            began = time.monotonic()
            await load.flows()
            print(f"{fault}: work went on after {time.monotonic() - began:.1f} s")
    assert "Waiting for it" in caplog.text
    assert [each.message for each in caplog.records if each.levelno >= logging.ERROR] == []


@pytest.mark.slow
async def test_a_classic_queue_is_a_finding_and_its_nodes_loss_an_outage(cluster):
    classic, quorum = (Subscription(name, (), foreign=True) for name in ("classic", "quorum"))
    with pika.BlockingConnection(pika.URLParameters(for_each_host(cluster.url)[0])) as connection:
        for name in ("classic", "quorum"):
            connection.channel().queue_declare(name, durable=True, arguments={"x-queue-type": name})
    broker = broker_for(cluster.url, BrokerOptions())
    try:
        [warning] = await broker.warnings(classic)
        assert "lives on one node" in warning
        await asyncio.to_thread(cluster.nodes[0].stop)
        assert await broker.warnings(quorum) == []
        for call in (broker.declare, broker.warnings, broker.backlog):
            with pytest.raises(Unavailable):
                await call(classic)
        with pytest.raises(Unavailable):
            await broker.consumer(classic, "a", 1).receive()
    finally:
        await broker.close()
