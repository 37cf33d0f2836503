"""`wait_replicas`: nothing counts before a replica has it, however often it is asked for."""

import asyncio
from contextlib import contextmanager

import pytest
import redis

from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions
from semel.dedupe.model import Commit, Fenced
from semel.errors import Unavailable
from tests.brokers.traffic import numbered, persistently
from tests.dedupe.cast import HOUR, Worker
from tests.servers import Redis
from tests.servers.ports import LOOPBACK
from tests.waiting import eventually


class Pair:
    def __init__(self, primary, replica):
        self.url = f"{primary.url}?wait_replicas=1&socket_timeout=1"
        self.primary, self.replica = (redis.Redis.from_url(one.url) for one in (primary, replica))
        self.replica.replicaof(LOOPBACK, primary.port)

    @contextmanager
    def lagging(self):
        """The replica stays connected, and applies nothing."""
        self.replica.client_pause(60_000, all=False)
        yield
        self.replica.client_unpause()


@pytest.fixture
async def pair(private_server):
    pair = Pair(private_server(Redis({"repl-diskless-sync-delay": 0})), private_server(Redis()))
    await eventually(lambda: pair.primary.set("ready", 1) and pair.replica.get("ready"))
    with pair.primary, pair.replica:
        yield pair


async def test_a_repeated_commit_waits_though_it_is_fenced(pair, make_trial):
    store, other = (make_trial(store=pair.url).store for _ in range(2))
    worker = await Worker(store).join()
    [claim] = await persistently(worker.claim_many, 1)
    commits = [Commit(claim, HOUR, [])]
    with pair.lagging():
        # The other has new connections, which have written nothing that WAIT would wait for.
        for each in (store, other):
            with pytest.raises(Unavailable, match="0 of 1 replicas"):
                await each.effects.commit(commits)
        assert await store.workers.beat(worker.id)
    [error] = await persistently(store.effects.commit, commits)
    assert isinstance(error, Fenced)


async def test_a_message_is_acknowledged_only_once_a_replica_has_its_commit(
    pair, redis_url, make_trial, caplog
):
    trial = make_trial(redis_url, pair.url)
    began, may_end = asyncio.Event(), asyncio.Event()

    @trial.app.handler("t")
    async def book(payload, ctx):
        began.set()
        await may_end.wait()
        trial.book(ctx, f"attempt {ctx.attempt}")

    async with trial.running():
        await trial.app.publish("t", {})
        await began.wait()
        with pair.lagging(), redis.Redis.from_url(redis_url) as broker:
            may_end.set()
            await eventually(lambda: pair.primary.llen("ledger") and "0 of 1" in caplog.text)
            await asyncio.sleep(1)  # for the repeated commit
            assert broker.xpending("t", "shop.book")["pending"] == 1
        await trial.settled(1)
    assert pair.replica.lrange("ledger", 0, -1) == [b"attempt 1"]


async def test_a_publish_is_not_confirmed_or_piled_up_without_a_replica(pair):
    broker = broker_for(pair.url, BrokerOptions())
    pair.replica.replicaof("NO", "ONE")
    for _ in range(2):
        with pytest.raises(Unavailable, match=r"0 of 1 replicas.*wait_replicas"):
            await broker.publish(numbered(1))
    await broker.close()
    assert pair.primary.xlen("orders") == 1
