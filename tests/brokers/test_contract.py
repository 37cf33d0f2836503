"""What every broker promises."""

import asyncio
import gc
import logging
import random
import signal
import sys
from contextlib import suppress

import pytest
from msgspec.structs import replace

from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, RawMessage, Subscription
from semel.errors import Unavailable, UsageError
from tests.brokers.traffic import (
    ORDERS,
    assert_drained,
    assert_silent,
    await_ready,
    fill,
    numbered,
    numbers,
    persistently,
    take,
)

networked = pytest.mark.parametrize("broker_url", ["rabbitmq", "redis"], indirect=True)
routing = pytest.mark.parametrize("broker_url", ["rabbitmq", "embedded"], indirect=True)

HOLDER = """
import asyncio, sys
from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, Subscription

async def hold():
    broker = broker_for(sys.argv[1], BrokerOptions(lease=1))
    consumer = broker.consumer(Subscription("shop.book", ("orders",)), "holder", 3)
    held = []
    while len(held) < 3:
        held += await consumer.receive()
    print("holding", flush=True)
    await asyncio.Event().wait()

asyncio.run(hold())
"""


@pytest.fixture
def broker(connect, broker_url):
    return connect(broker_url)


@pytest.fixture
async def holder(broker, broker_url):
    """Another process that holds messages 0 to 2 with a lease of one second."""
    await fill(broker, 3)
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", HOLDER, broker_url, stdout=asyncio.subprocess.PIPE
    )
    try:
        assert await process.stdout.readline() == b"holding\n"
        yield process
    finally:
        with suppress(ProcessLookupError):
            process.kill()
        await process.communicate()


def test_a_broker_can_be_made_before_an_event_loop_runs(broker_url):
    broker = broker_for(broker_url, BrokerOptions())
    consumer = broker.consumer(ORDERS, "a", 1)

    async def use():
        await fill(broker, 1)
        deliveries = await take(consumer, 1)
        await broker.close()
        await broker.close()
        return deliveries

    assert numbers(asyncio.run(use())) == [0]


async def test_parcels_arrive_as_they_were_sent(broker):
    headers = {
        "text": "größe\x00",
        "bytes": b"\xff\x00",
        "numbers": [0, -1, 2**63 - 1, 0.5, 0.1, 1e300, True, None],
        "n" * 128: {"nested": {"empty": []}},
    }
    raw_messages = [
        RawMessage("orders", b"\xff\x00", "ü\x00 1", "application/x-thing", "gzip", headers),
        RawMessage("orders", b"", "empty", headers={"plain": "json"}),
        RawMessage("orders", random.Random(0).randbytes(3_000_000), "large"),
        RawMessage("orders", b"no id"),
    ]
    await broker.declare(ORDERS)
    assert await broker.publish(raw_messages) == [None] * 4
    deliveries = await take(broker.consumer(ORDERS, "a", 10), 4)
    assert [replace(each.raw, position=None) for each in deliveries] == raw_messages


async def test_a_backlog_arrives_in_order_and_in_batches(broker):
    await fill(broker, 2500)
    consumer = broker.consumer(ORDERS, "a", 200)
    batches = []
    while sum(map(len, batches)) < 2500:
        batches.append(await consumer.receive())
        await consumer.ack(batches[-1])
    assert [n for batch in batches for n in numbers(batch)] == list(range(2500))
    assert max(map(len, batches)) > 1
    await consumer.close()
    await assert_drained(broker)


async def test_each_subscription_gets_its_own_copy_of_its_own_topics(broker):
    both = Subscription("shop.audit", ("orders", "refunds"))
    for subscription in (ORDERS, both, both):
        await broker.declare(subscription)
    await broker.publish(numbered(1) + numbered(1, "refunds", start=1))
    audited = await take(broker.consumer(both, "a", 10), 2, ack=True)
    assert {each.raw.topic for each in audited} == {"orders", "refunds"}
    booker = broker.consumer(ORDERS, "a", 10)
    assert numbers(await take(booker, 1)) == [0]
    await assert_silent(booker)


async def test_consumers_of_one_subscription_share_its_messages(broker, connect, broker_url):
    await fill(broker, 10)
    first = await take(broker.consumer(ORDERS, "a", 5), 5)
    second = await take(connect(broker_url).consumer(ORDERS, "b", 5), 5)
    assert sorted(numbers(first + second)) == list(range(10))


async def test_a_waiting_consumer_gets_what_another_connection_publishes(
    broker, connect, broker_url
):
    await broker.declare(ORDERS)
    consumer = broker.consumer(ORDERS, "a", 5)
    await assert_silent(consumer)
    waiting = asyncio.create_task(take(consumer, 1))
    await connect(broker_url).publish(numbered(1))
    assert numbers(await waiting) == [0]


async def test_prefetch_bounds_the_unacknowledged_across_topics(broker):
    wide = Subscription("shop.audit", ("a", "b", "c"))
    await broker.declare(wide)
    await broker.publish([each for topic in "abc" for each in numbered(2, topic)])
    consumer = broker.consumer(wide, "a", 2)
    held = await take(consumer, 2)
    await assert_silent(consumer)
    waiting = asyncio.create_task(take(consumer, 1))
    await consumer.ack(held[1:])
    held += await waiting
    await assert_silent(consumer)
    await consumer.ack(held)
    await take(consumer, 3, ack=True)


async def test_acknowledging_in_any_order_settles_just_those_named(broker):
    await fill(broker, 10)
    consumer = broker.consumer(ORDERS, "a", 10)
    held = await take(consumer, 10)
    for indexes in ([2, 8], [1, 0, 0], [], [2, 1], [6, 3]):
        await consumer.ack([held[index] for index in indexes])
    await consumer.close()
    assert numbers(await take(broker.consumer(ORDERS, "b", 10), 4)) == [4, 5, 7, 9]


async def test_a_burst_of_acknowledgements_just_before_closing_counts(broker):
    await fill(broker, 300)
    consumer = broker.consumer(ORDERS, "a", 300)
    held = await take(consumer, 300)
    await consumer.ack(held[1:])
    await consumer.close()
    successor = broker.consumer(ORDERS, "b", 300)
    assert numbers(await take(successor, 1)) == [0]
    await assert_silent(successor)


async def test_closing_hands_deliveries_over_without_waiting_for_the_lease(connect, broker_url):
    broker, other = connect(broker_url, lease=3600), connect(broker_url, lease=3600)
    await fill(broker, 3)
    await take(broker.consumer(ORDERS, "a", 3), 3)
    waiting = asyncio.create_task(take(other.consumer(ORDERS, "b", 3), 3))
    await broker.close()
    assert numbers(await waiting) == [0, 1, 2]


async def test_a_closed_broker_connects_again(broker):
    await fill(broker, 1)
    await broker.close()
    await broker.publish(numbered(1, start=1))
    assert numbers(await take(broker.consumer(ORDERS, "a", 2), 2)) == [0, 1]


async def test_thirty_closes_with_unacknowledged_deliveries_drop_nothing(broker):
    await fill(broker, 3)
    for turn in range(31):
        consumer = broker.consumer(ORDERS, f"worker-{turn}", 3)
        assert numbers(await take(consumer, 3)) == [0, 1, 2]
        await consumer.close()


async def test_cancelled_waits_lose_and_repeat_nothing(broker):
    await fill(broker, 200)
    consumer = broker.consumer(ORDERS, "a", 7)
    chance, seen = random.Random(0), []
    while len(seen) < 200:
        waiting = asyncio.create_task(consumer.receive())
        for _ in range(chance.randrange(1, 6)):
            await asyncio.sleep(0)
        waiting.cancel()
        with suppress(asyncio.CancelledError):
            seen += numbers(batch := await waiting)
            await consumer.ack(batch)
    assert seen == list(range(200))


async def test_a_live_consumer_keeps_its_deliveries_for_many_leases(connect, broker_url):
    broker = connect(broker_url, lease=1.5)
    await fill(broker, 2)
    consumer = broker.consumer(ORDERS, "slow", 2)
    held = await take(consumer, 2)
    await assert_silent(connect(broker_url, lease=1.5).consumer(ORDERS, "rival", 2), seconds=5)
    await consumer.ack(held)


async def test_a_silent_consumer_loses_its_deliveries(holder, connect, broker_url):
    # Killed on SQLite, where a process that stops inside a write would block all others.
    holder.send_signal(signal.SIGKILL if broker_url.startswith("sqlite") else signal.SIGSTOP)
    successor = connect(broker_url, lease=1).consumer(ORDERS, "b", 3)
    assert numbers(await take(successor, 3)) == [0, 1, 2]


async def test_a_reader_first_gets_what_its_namesake_left(holder, connect, broker_url):
    holder.kill()
    await holder.wait()
    broker = connect(broker_url, lease=3600)
    consumer = broker.consumer(ORDERS, "holder", 2)
    first = await take(consumer, 2)
    await broker.publish(numbered(1, start=3))
    await consumer.ack(first)
    assert numbers(first + await take(consumer, 2)) == [0, 1, 2, 3]


async def test_concurrent_publishers_each_get_their_own_answers(broker):
    await broker.declare(ORDERS)
    bad = RawMessage("orders", b"", "\ud800")
    calls = [[*numbered(1, start=n), *[bad] * (n % 2)] for n in range(60)]
    answers = await asyncio.gather(*map(broker.publish, calls))
    assert [[bool(each) for each in answer] for answer in answers] == [[False], [False, True]] * 30
    assert sorted(numbers(await take(broker.consumer(ORDERS, "a", 100), 60))) == list(range(60))


@pytest.mark.parametrize(
    "value", [object(), 2**64, "\ud800", {1: 2}], ids=lambda v: type(v).__name__
)
async def test_a_header_that_cannot_travel_refuses_its_parcel_alone(broker, value):
    await broker.declare(ORDERS)
    refusal, taken = await broker.publish(
        [RawMessage("orders", b"", headers={"h": value}), *numbered(1)]
    )
    assert "header 'h'" in refusal.error
    assert not refusal.unrouted
    assert taken is None
    assert await broker.publish([]) == []


@routing
async def test_wildcards_route_one_copy(broker):
    subscription = Subscription("shop.audit", ("orders.*", "#.paid"))
    everything = Subscription("shop.all", ("#",))
    await broker.declare(subscription)
    topics = ["orders.paid", "orders", "paid", "orders.a.b", "orders.", ""]
    answers = await broker.publish([RawMessage(topic, b"", "same id") for topic in topics])
    assert [bool(each and each.unrouted) for each in answers] == [0, 1, 0, 1, 0, 1]
    assert "'orders.a.b'" in answers[3].error
    deliveries = await take(broker.consumer(subscription, "a", 10), 3)
    assert [each.raw.topic for each in deliveries] == ["orders.paid", "paid", "orders."]
    await broker.declare(everything)
    assert await broker.publish([RawMessage("", b"")]) == [None]


async def test_backlog_counts_what_is_left(broker):
    assert await broker.backlog(ORDERS) is None
    await fill(broker, 5)
    await await_ready(broker, 5)
    consumer = broker.consumer(ORDERS, "a", 2)
    held = await take(consumer, 2)
    await await_ready(broker, 3)
    assert (await broker.backlog(ORDERS)).unacknowledged in (2, None)
    await consumer.ack(held)
    await take(consumer, 3, ack=True)
    await await_ready(broker, 0)
    assert not (await broker.backlog(ORDERS)).unacknowledged


async def test_removing_a_subscription_spares_the_others(broker):
    other = Subscription("shop.audit", ("orders",))
    await broker.declare(other)
    await fill(broker, 2)
    await broker.remove(ORDERS)
    await broker.remove(ORDERS)
    await broker.remove(replace(other, foreign=True))
    assert await broker.backlog(ORDERS) is None
    await await_ready(broker, 2, other)


async def test_a_deleted_subscription_is_an_outage_and_is_then_declared_anew(broker):
    await fill(broker, 1)
    consumer = broker.consumer(ORDERS, "a", 2)
    stale = await take(consumer, 1)
    await broker.remove(ORDERS)
    with pytest.raises(Unavailable):
        await take(consumer, 1)
    await consumer.ack(stale)
    waiting = asyncio.create_task(consumer.receive())
    while not await broker.backlog(ORDERS) or await broker.publish(numbered(1, start=1)) != [None]:
        await asyncio.sleep(0.01)
    await broker.publish(numbered(1, start=2))
    held = await waiting
    held += await take(consumer, 2 - len(held))
    await assert_silent(consumer)


async def test_a_foreign_subscription_must_exist(broker):
    foreign = replace(ORDERS, foreign=True)
    with pytest.raises(UsageError, match=r"shop\.book"):
        await broker.declare(foreign)
    with pytest.raises(UsageError, match=r"shop\.book"):
        await broker.consumer(foreign, "a", 1).receive()
    assert await broker.backlog(foreign) is None
    await fill(broker, 1)
    await broker.declare(foreign)
    assert numbers(await take(broker.consumer(foreign, "a", 1), 1)) == [0]


async def test_salvage_ends_when_empty_and_deletes_only_what_is_acknowledged(broker):
    with pytest.raises(UsageError, match="dead"):
        await broker.importer("dead").receive()
    await fill(broker, 150, Subscription("dead", ("dead",)))
    reader = broker.importer("dead")
    held = await take(reader, 150)
    assert numbers(held) == list(range(150))
    assert await reader.receive() == []
    await reader.ack(held[:70] + held[71:])
    await reader.close()
    reader = broker.importer("dead")
    assert numbers(await reader.receive()) == [70]
    assert await reader.receive() == []


async def test_a_sound_server_has_no_findings(broker):
    assert await broker.diagnose() == []


@networked
async def test_an_outage_is_one_line_with_no_password_and_no_driver_noise(
    connect, broker_url, proxy, caplog
):
    link = proxy(broker_url)
    broker = connect(link.url)
    await fill(broker, 1)
    consumer = broker.consumer(ORDERS, "a", 5)
    await take(consumer, 1)
    link.down()
    for _ in range(2):
        for call in (
            consumer.receive,
            broker.diagnose,
            lambda: broker.declare(ORDERS),
            lambda: broker.backlog(ORDERS),
            lambda: broker.remove(ORDERS),
            lambda: broker.publish(numbered(1)),
        ):
            with pytest.raises(Unavailable, match=f"^broker .*:{link.port}.*$") as caught:
                await call()
            assert "swordfish" not in str(caught.value)
    await broker.close()
    del caught
    gc.collect()
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


async def pump(broker, count, disturb):
    """Publish and consume `count` messages while `disturb(how many are done)` makes trouble."""
    await broker.declare(ORDERS)
    consumer = broker.consumer(ORDERS, "a", 20)
    seen = set()

    async def produce():
        for start in range(0, count, 10):
            raw_messages = numbered(10, start=start)
            while any(await persistently(broker.publish, raw_messages)):
                await asyncio.sleep(0.02)

    async def consume():
        while len(seen) < count:
            batch = await persistently(consumer.receive)
            seen.update(numbers(batch))
            await disturb(len(seen))
            await persistently(consumer.ack, batch)

    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(produce())
        tasks.create_task(consume())
    return seen


@networked
async def test_cut_connections_lose_nothing(connect, broker_url, proxy, caplog):
    link = proxy(broker_url)
    marks = list(range(30, 400, 30))

    async def cut(done):
        if marks and done >= marks[0]:
            del marks[0]
            link.cut()

    assert await pump(connect(link.url, lease=3600), 400, cut) == set(range(400))
    gc.collect()
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


@networked
@pytest.mark.parametrize("ending", ["stop", "kill"])
@pytest.mark.slow_except("redis")
async def test_a_server_restart_is_only_an_outage_and_loses_nothing(
    connect, broker_url, server_of, ending, caplog
):
    server, restarts = server_of(broker_url), []

    def restart():
        getattr(server, ending)()
        server.start()

    async def disturb(done):
        if done >= 50 and not restarts:
            restarts.append(asyncio.create_task(asyncio.to_thread(restart)))

    async def knock():
        """Connect all through the shutdown and the boot."""
        while not (restarts and restarts[0].done()):
            visitor = broker_for(broker_url, BrokerOptions())
            with suppress(Unavailable):
                await visitor.declare(ORDERS)
            await visitor.close()
            await asyncio.sleep(0.05)

    broker = connect(broker_url)
    kept = Subscription("shop.audit", ("orders",))
    await broker.declare(kept)
    try:
        seen, _ = await asyncio.gather(pump(broker, 1500, disturb), knock())
    finally:
        await asyncio.gather(*restarts)
    assert seen == set(range(1500))
    auditor, audited = broker.consumer(kept, "a", 5000), set()
    while audited != seen:
        audited.update(numbers(await persistently(auditor.receive)))
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []
