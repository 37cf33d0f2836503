"""Workers that die, stall or only seem to."""

import os
import signal
import sqlite3
import time
from contextlib import closing

import pytest

from tests.faults.app import Order
from tests.faults.shop import LEASE, each_broker_and_store, on
from tests.waiting import eventually


async def busy_worker_and_standby(shop, *orders):
    await shop.send(*orders)
    busy = shop.spawn()
    await shop.journal.wait("held", times=len(orders), pid=busy.pid)
    return busy, await shop.started()


@each_broker_and_store
async def test_dead_workers_claims_are_finished_within_the_lease_and_five_seconds(shop):
    orders = [Order(f"o-{n}", held=True) for n in range(20)]
    victim, _ = await busy_worker_and_standby(shop, *orders)

    victim.kill()
    died_at = time.time()
    shop.release()
    await shop.until_booked(len(orders))

    await shop.assert_booked_once(*orders)
    # By the records' own times: how soon this test gets to look is no part of the promise.
    finished_at = max([(await shop.record(order)).changed_at for order in orders])
    assert finished_at.timestamp() - died_at <= LEASE + 5


@each_broker_and_store
@pytest.mark.slow_except("redis-redis")
async def test_handler_that_runs_for_five_leases_is_not_taken_over(shop):
    order = Order("a", held=True)
    slow, _ = await busy_worker_and_standby(shop, order)
    await shop.send(order)
    await shop.heartbeats_go_on(5 * LEASE)
    shop.release()

    await shop.until_booked(1)
    await shop.assert_booked_once(order)
    assert [entry.pid for entry in shop.journal.find("began")] == [slow.pid]


@each_broker_and_store
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_handler_that_blocks_the_event_loop_for_three_leases_is_not_taken_over(shop):
    order = Order("a", held=True, blocks=3 * LEASE)
    blocked, standby = await busy_worker_and_standby(shop, order)
    shop.release()
    # The broker does give up on a silent consumer. The store must not.
    await shop.journal.wait("enqueued", pid=standby.pid)

    await shop.until_booked(1)
    await shop.assert_booked_once(order)
    assert [entry.pid for entry in shop.journal.find("began")] == [blocked.pid]


async def pause_until_taken_over(shop, order):
    paused, successor = await busy_worker_and_standby(shop, order)
    await eventually(lambda: pause_outside_a_write(paused, shop.folder))
    await shop.journal.wait("held", pid=successor.pid)
    return paused, successor


def pause_outside_a_write(worker, folder):
    """A process stopped within a write to SQLite, even a heartbeat, blocks the others."""
    worker.signal(signal.SIGSTOP)
    os.waitpid(worker.pid, os.WUNTRACED)
    try:
        for path in (*folder.glob("*.db"), *folder.glob("*.db-semel")):
            with closing(sqlite3.connect(path, timeout=0.2)) as connection:
                connection.execute("begin immediate")
    except sqlite3.OperationalError:
        worker.signal(signal.SIGCONT)
        return False
    return True


@pytest.mark.parametrize(
    ("broker_url", "store_url", "way"),
    [
        ("rabbitmq", "postgres", "staged"),
        ("redis", "redis", "direct"),
        ("embedded", "sqlite", "staged"),
    ],
    indirect=["broker_url", "store_url"],
)
async def test_paused_worker_commits_nothing_after_a_takeover_and_goes_on_working(shop, way):
    order = Order("a", way, held=True)
    paused, successor = await pause_until_taken_over(shop, order)

    shop.release(paused.pid)
    paused.signal(signal.SIGCONT)
    await shop.journal.wait("handled", pid=paused.pid)
    await shop.journal.wait("acknowledged", pid=paused.pid)
    assert await shop.booked() == []

    shop.release()
    await shop.until_booked(1)
    successor.signal(signal.SIGTERM)
    assert await successor.exited() == 0
    await shop.send(Order("b"))
    await shop.until_booked(2)
    assert sorted(await shop.ledger.rows()) == [("a", 1, successor.pid), ("b", 1, paused.pid)]


@on(("redis", "postgres"))
async def test_paused_workers_locks_do_not_block_its_successor(shop):
    await shop.ledger.query("create table till as select 0 as cents")
    order = Order("a", "direct", sql=("update till set cents = cents + 1",), held=True)
    paused, _ = await pause_until_taken_over(shop, order)

    shop.release()
    await shop.until_booked(1)
    paused.signal(signal.SIGCONT)
    await shop.journal.wait("acknowledged", pid=paused.pid)

    await shop.assert_booked_once(order)
    assert [tuple(row) for row in await shop.ledger.query("select * from till")] == [(1,)]


@on(("rabbitmq", "postgres"), ("embedded", "sqlite"))
async def test_steps_and_heartbeats_go_on_while_every_handler_connection_is_taken(shop, store_url):
    shop.settings["pool_size"] = 3
    at_once = 3 if store_url.startswith("postgres") else 1
    orders = [Order(f"o-{n}", "direct", held=True, charges=True) for n in range(12)]
    await shop.send(*orders)
    async with shop.worker().running():
        await shop.journal.wait("held", times=at_once)
        await shop.heartbeats_go_on(LEASE)
        assert len(shop.journal.find("held")) == at_once
        shop.release()
        await shop.until_booked(len(orders))

    await shop.assert_booked_once(*orders)
    assert len(shop.journal.find("charged")) == len(orders)
