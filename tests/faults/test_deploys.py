"""Stopping and restarting workers, and a message that does it for you."""

import signal

import pytest

from semel.messages.envelope import decode_envelope
from tests.faults.app import Order
from tests.faults.shop import each_broker_and_store, on
from tests.waiting import eventually


@each_broker_and_store
async def test_sigterm_lets_running_handlers_finish_and_releases_the_rest_at_once(shop):
    shop.settings["concurrency"] = 2
    orders = [Order(f"o-{n}", held=True) for n in range(4)]
    await shop.send(*orders)
    worker = shop.run("--grace", 120)
    running = sorted(entry.id for entry in await shop.journal.wait("held", times=2))

    async def states():
        return sorted([getattr(await shop.record(one), "state", "") for one in orders])

    await until(states, ["running"] * 4)
    worker.signal(signal.SIGTERM)
    await until(states, ["running"] * 2 + ["waiting"] * 2)
    shop.release()
    assert await worker.exited() == 0
    assert await shop.booked() == running

    await shop.drain()
    await shop.assert_booked_once(*orders)


@each_broker_and_store
async def test_handlers_that_outlast_the_grace_are_released_with_no_attempt_spent(shop):
    orders = [Order("a", "direct", held=True), Order("b", held=True)]
    worker = shop.run("--grace", 0.2)
    # One after the other: on SQLite, a handler's open transaction holds up claims.
    for order in reversed(orders):
        await shop.send(order)
        await shop.journal.wait("held", id=order.id)

    worker.signal(signal.SIGTERM)
    assert await worker.exited() == 0
    for order in orders:
        record = await shop.record(order)
        assert (record.state, record.attempts, record.crashes) == ("waiting", 0, 0)
    assert await shop.booked() == []

    shop.release()
    await shop.drain()
    await shop.assert_booked_once(*orders)


@each_broker_and_store
@pytest.mark.slow_except("embedded-sqlite")
async def test_ten_deploys_that_cut_a_slow_handler_never_make_it_crashed(shop):
    order = Order("slow", held=True)
    await shop.send(order)
    consumer = "slot-1"  # the same at every start, as under a supervisor
    for _ in range(10):
        worker = shop.spawn("--consumer", consumer, lease=1)
        await shop.journal.wait("held", pid=worker.pid)
        worker.signal(signal.SIGTERM)
        await worker.logged("running handlers have")
        await shop.next_heartbeat(worker)  # a platform's time to stop, cut short
        worker.kill()
        await shop.deregister(worker)

    shop.release()
    await shop.drain(consumer=consumer)
    await shop.assert_booked_once(order)


@on(("rabbitmq", "sqlite"))
@pytest.mark.slow
async def test_thirty_restarts_do_not_use_up_a_quorum_queues_delivery_limit(shop):
    orders = [Order(f"o-{n}") for n in range(5)]
    await shop.send(*orders)
    for _ in range(30):
        await shop.crash_at("received")

    async with shop.worker().running():
        await shop.until_booked(len(orders))
    await shop.assert_booked_once(*orders)


@each_broker_and_store
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_message_that_kills_its_process_is_the_only_one_blamed(shop):
    good = [Order(f"o-{n}", ("staged", "direct")[n % 2]) for n in range(500)]
    await shop.send(*good[:250], Order("fatal", exits=True), *good[250:])

    assert await shop.run("--processes", 2, "--drain").exited(timeout=150) == 0

    [dead_letter] = await shop.dead_letters()
    assert (dead_letter.message_id, dead_letter.reason) == ("fatal", "crashed")
    assert b'"fatal"' in decode_envelope(dead_letter.envelope).raw.body
    rows = sorted((row.id, row.attempt) for row in await shop.ledger.rows())
    assert rows == sorted((order.id, 1) for order in good)


async def until(read, expected):
    async def matches():
        return await read() == expected

    await eventually(matches)
