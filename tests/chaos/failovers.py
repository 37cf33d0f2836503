"""A trial whose faults are the failovers of a cluster, each of which is timed."""

import asyncio
import re
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import NamedTuple

import msgspec
import redis

from semel.app import definition_of
from semel.brokers.contract import RawMessage
from semel.drivers.reconnect import Reconnector
from semel.errors import Unavailable
from semel.runtime.services import Services
from tests.chaos import books
from tests.chaos.crew import Post
from tests.chaos.trial import NoNetwork, Trial
from tests.faults.ledger import Ledger
from tests.servers.ports import LOOPBACK
from tests.servers.redis_cluster import RedisCluster, RedisSentinel
from tests.servers.server import PASSWORD

_TICK = 0.1
_PART = 0.03
"""How much of a failover's remaining messages each tick sends, so that some are left."""
_PATIENCE = 60


class Recovery(NamedTuple):
    fault: str
    seconds: float
    """From when a new primary can be reached, until all that has been sent is in the ledger."""

    @property
    def kind(self):
        return "silent" if "silence" in self.fault else "closed"


class FailoverTrial(Trial):
    """`broker` and `store` are each the cluster or a single server. No worker is ever struck."""

    _starts_reminders = False

    def __init__(self, plan, cluster, broker, store, folder):
        super().__init__(plan, broker, store, folder)
        self._cluster = cluster
        self._missing = 0
        self._confirmed = {}
        """By way, the latest order that the broker has. A copy of a later one could overtake."""
        self.recoveries = []
        self.lost_by_servers = []

    async def run(self):
        findings = await super().run()
        gone = self._gone_from_the_broker() | self._gone_from_the_store()
        findings.lost, self.lost_by_servers = books.set_apart(findings.lost, gone)
        if not self.lost_by_servers:
            slow = (one.fault for one in self.recoveries if one.seconds >= _PATIENCE)
            findings.other_failures += [f"no recovery in {_PATIENCE} s after {one}" for one in slow]
        return findings

    def _urls(self, stack):
        broker, store = self._servers.values()
        if broker is store:
            return broker.url_of(0), broker.url_of(1)
        return [one.url if one is self._cluster else one.fresh_url() for one in (broker, store)]

    def _books_url(self):
        """The books are read without semel, and so from the primary's own address."""
        if self._servers["store"] is not self._cluster:
            return self._store_url
        if isinstance(self._cluster, RedisSentinel):
            return self._cluster.primary_url(1)
        return self._cluster.primary.shop_url

    def _revive(self):
        """Each failover has been healed."""

    def _post(self, stack):
        def start(*arguments):
            # At this level, a worker names each message whose commit the store has confirmed.
            return self._start_worker(*arguments, "--log-level", "debug")

        return Post(start, NoNetwork(self._broker_url), NoNetwork(self._store_url))

    async def _torment(self, posts):
        schedule = list(islice(cycle(self._plan.kinds), self._plan.faults))
        async with AsyncExitStack() as stack:
            self._producer = await stack.enter_async_context(self._services())
            group = await stack.enter_async_context(asyncio.TaskGroup())
            keepers = [group.create_task(post.keep_filled()) for post in posts]
            for post in posts:
                await post.ready()
            for number, fault in enumerate(schedule, 1):
                until = len(self._deliveries) * number // (len(schedule) + 1)
                await self._fail_over(fault, until)
                healing = group.create_task(asyncio.to_thread(self._cluster.heal))
                await self._send(max(until - self._sent, 0))
                await healing
                await self._catch_up()
            await self._send(len(self._deliveries))
            await self._catch_up()
            for keeper in keepers:
                keeper.cancel()

    async def _fail_over(self, fault, until):
        async def strike():
            await asyncio.sleep(self._chance.uniform(0.3, 0.8))
            await asyncio.to_thread(self._cluster.fail_over, fault)

        async def time_of_the_new_primary():
            await striking
            if url := getattr(self._cluster, "survivor_url", None):
                await self._until_queues_have_leaders(url)
            return time.monotonic()

        striking = asyncio.create_task(strike())
        reachable = asyncio.create_task(time_of_the_new_primary())
        while not reachable.done():
            await self._send(max(round((until - self._sent) * _PART), 1))
            await asyncio.sleep(_TICK)
        await self._send(30)  # so that each handler must do new work
        await self._catch_up()
        self.recoveries.append(Recovery(fault, time.monotonic() - await reachable))
        self.struck[fault] += 1
        print(f"    {fault}: {self.recoveries[-1].seconds:.1f} s", flush=True)

    async def _until_queues_have_leaders(self, url):
        """RabbitMQ's other nodes answer all along. Copies of old orders show when they work."""
        async with self._services(broker=url) as services:
            while True:
                with suppress(Unavailable):
                    copies = list(map(_raw, self._confirmed.values()))
                    if copies and not any(await services.broker.publish(copies)):
                        return
                await asyncio.sleep(_TICK)

    async def _catch_up(self):
        """Wait for all that has been sent, but only once for what never comes."""
        ledger, give_up = Ledger(self._books_url()), time.monotonic() + _PATIENCE
        while (missing := len(self._rows_due) - await ledger.size()) > self._missing:
            if time.monotonic() > give_up:
                break
            await asyncio.sleep(_TICK)
        self._missing = max(missing, 0)

    async def _publish(self, orders):
        async def publish():
            if refusal := next(filter(None, await self._producer.publish(raw_messages)), None):
                print(f"    sending again, after a refusal: {refusal.error}")
                raise Unavailable(refusal.error)

        raw_messages = list(map(_raw, orders))
        await Reconnector("broker").call(publish)
        self._confirmed |= {order.way: order for order in orders}

    def _services(self, **urls):
        """With the workers' lease: `app.publish` would wait the default one for a silent server."""
        return Services(replace(definition_of(self._app), **urls), self._plan.lease)

    def _gone_from_the_broker(self):
        """The orders that Redis confirmed, and then did not have. Nothing trims these streams."""
        if self._servers["broker"] is not self._cluster:
            return set()
        if isinstance(self._cluster, RedisSentinel):
            client = redis.Redis.from_url(self._cluster.primary_url(0))
        elif isinstance(self._cluster, RedisCluster):
            client = redis.RedisCluster(LOOPBACK, self._cluster.nodes[0].port, password=PASSWORD)
        else:
            return set()  # RabbitMQ keeps no acknowledged message, so it gets no such excuse
        with client:
            entries = [entry for way in books.WAYS for _, entry in client.xrange(f"orders.{way}")]
        sent = {order.id for order in self._deliveries[: self._sent]}
        return sent - {entry[b"message_id"].decode() for entry in entries}

    def _gone_from_the_store(self):
        """The orders whose commit the store confirmed, and that have no row."""
        logs = "".join(worker.log for worker in self._processes.started)
        committed = set(re.findall(r"\] done .*message_id='(o-\d+)'", logs))
        assert committed or not self.rows, "the workers' logs no longer name what is done"
        return committed - {row.id for row in self.rows}


def _raw(order):
    body = msgspec.json.encode(order)
    return RawMessage(f"orders.{order.way}", body, order.id, "application/json")
