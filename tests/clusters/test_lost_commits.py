"""What shows after a store has lost commits whose messages were acknowledged, and the remedy."""

import asyncio
import json
import time

import pytest
import redis

from semel.operations.handlers import retire
from semel.operations.status import status
from semel.runtime.drain import Stuck
from tests.conftest import _running
from tests.dedupe.cast import Worker
from tests.faults.app import Order
from tests.faults.conftest import shop  # noqa: F401
from tests.faults.shop import Shop, each_broker_and_store, on
from tests.servers.postgres_cluster import PostgresCluster
from tests.waiting import eventually

# ruff: noqa: F811


async def orphaned(shop):
    return sum(one.orphaned for one in (await status(shop.services)).handlers)


async def semel(shop, *arguments):
    command = shop.command(*arguments)
    assert await command.exited() == 0
    return command.output


@pytest.mark.slow
async def test_runbook_recovers_what_an_asynchronous_failover_has_lost(
    redis_url, proxy, tmp_path, processes
):
    with _running(PostgresCluster(synchronous=False)) as cluster:
        name = proxy(cluster.primary.shop_url)
        async with Shop(redis_url, name.url, tmp_path, processes).opened() as shop:
            worker, began = shop.run(), time.time()
            kept, unclaimed = Order("kept"), Order("unclaimed")
            claimed = [Order(f"claimed-{number}", held=True) for number in range(3)]
            await shop.send(kept, *claimed)
            await shop.journal.wait("held", times=3)
            await shop.until_booked(1)
            await asyncio.to_thread(cluster.heal)  # the standby has all this
            await asyncio.to_thread(cluster.lag)
            shop.release()
            await shop.send(unclaimed)
            await shop.until_booked(5)
            await shop.drain()
            await asyncio.to_thread(cluster.fail_over, "kill")
            name.point_at(cluster.primary.shop_url)
            assert await shop.booked() == ["kept"]

            # The worker lives on, and the new primary has the three claims in its name.
            drain = shop.run("--drain")
            assert await drain.exited() == 1
            assert "'staged' has 3 orphaned claims" in drain.log
            assert "'staged' has 3 orphaned claims" in await semel(shop, "status")
            report = json.loads(await semel(shop, "status", "--json"))
            assert {one["name"]: one["orphaned"] for one in report["handlers"]}["staged"] == 3
            listed = json.loads(await semel(shop, "orphans", "staged", "--json"))
            assert sorted(one["message_id"] for one in listed) == [one.id for one in claimed]

            with redis.Redis.from_url(redis_url) as client:
                client.xgroup_setid("orders.staged", "shop.staged", f"{int(began) - 60}000-0")
            await shop.drain()
            await shop.assert_booked_once(kept, unclaimed, *claimed)
            assert "No orphaned claims" in await semel(shop, "orphans", "staged")
            assert worker.running


@each_broker_and_store
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_claim_is_reported_only_once_the_broker_has_nothing_to_deliver_again(shop):
    await shop.send(order := Order("a"))
    name = await shop.crash_at("claimed")
    assert (await shop.services.store.handlers.counts())["staged"].orphaned == 1
    assert await orphaned(shop) == 0

    [queue] = [one for one in shop.services.definition.queues() if one.name == "shop.staged"]
    consumer = shop.services.broker.consumer(queue.subscription, name, 1)
    await consumer.ack(await consumer.receive())
    await consumer.close()
    await eventually(lambda: orphaned(shop))
    with pytest.raises(Stuck, match="1 orphaned claim"):
        await shop.drain()

    assert "1 orphaned claim. Dismissed." in await semel(shop, "orphans", "staged", "--dismiss")
    assert await orphaned(shop) == 0
    await shop.send(order)
    await shop.drain()
    await shop.assert_booked_once(order)


@on(("rabbitmq", "sqlite"))
async def test_drain_does_not_fail_for_a_message_that_another_worker_still_runs(shop, caplog):
    """RabbitMQ does not tell that the worker holds it."""
    worker = shop.spawn()
    await shop.send(order := Order("a", held=True))
    await shop.journal.wait("held")
    await shop.deregister(worker)  # as when it has been cut off from the store for a lease
    await shop.next_heartbeat(worker)
    await shop.drain()
    assert "1 orphaned claim, unless a busy worker has the message" in caplog.text
    shop.release()
    await shop.until_booked(1)
    await shop.assert_booked_once(order)


async def test_drain_gives_the_broker_time_after_each_crash(make_trial, monkeypatch):
    monkeypatch.setattr("semel.runtime.drain._TO_REDELIVER", 1.5)
    trial = make_trial()
    trial.app.handler("t", name="book")(lambda payload: None)
    await trial.store.migrate()
    first = await Worker(trial.store).join()
    await first.claim("a")
    await first.die()
    drain = asyncio.create_task(trial.drain(lease=1))
    await asyncio.sleep(0.7)  # it has begun to wait for "a"
    second = await Worker(trial.store).join()
    await second.claim("b")
    await trial.store.orphans.dismiss(await trial.store.orphans.of("book"))
    await second.die()
    crashed = time.monotonic()
    with pytest.raises(Stuck, match="1 orphaned claim"):
        await drain
    assert time.monotonic() > crashed + 1.4


async def test_a_retired_handlers_orphans_do_not_fail_one_that_gets_its_name(make_trial):
    trial = make_trial()
    trial.app.handler("t", name="book")(lambda payload: None)
    await trial.drain()
    crashing = await Worker(trial.store).join()
    await crashing.claim("a")
    await crashing.die()
    await retire(make_trial().services, "book", force=True)
    await trial.drain(lease=1)
