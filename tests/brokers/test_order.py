"""What every broker promises of an ordered subscription."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
import redis
from msgspec.structs import replace

from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, Subscription
from semel.errors import Unavailable, UsageError
from tests.brokers.traffic import assert_silent, fill, numbered, numbers, persistently, take

ORDERED = Subscription("shop.book", ("orders",), ordered=True)


def only(*brokers):
    return pytest.mark.parametrize("broker_url", brokers, indirect=True)


@contextmanager
def on_another_thread():
    with closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        yield lambda coroutine: thread.submit(loop.run_until_complete, coroutine).result()


@pytest.fixture
def broker(connect, broker_url):
    return connect(broker_url, lease=3600)


async def test_one_reader_gets_everything_while_it_lives(connect, broker_url):
    broker = connect(broker_url, lease=1.5)
    await fill(broker, 6, ORDERED)
    reader = broker.consumer(ORDERED, "a", 3)
    held = await take(reader, 3)
    standby = connect(broker_url, lease=1.5).consumer(ORDERED, "b", 3)
    await assert_silent(standby, seconds=3.5)
    await reader.ack(held)
    assert numbers(held + await take(reader, 3, ack=True)) == list(range(6))
    await broker.publish(numbered(1, start=6))
    await assert_silent(standby, seconds=0.7)
    assert numbers(await take(reader, 1)) == [6]


async def test_closing_hands_over_at_once_with_the_unacknowledged_first(broker):
    await fill(broker, 10, ORDERED)
    reader, standby = broker.consumer(ORDERED, "a", 10), broker.consumer(ORDERED, "b", 10)
    held = await take(reader, 10)
    await assert_silent(standby)
    await broker.publish(numbered(3, start=10))
    await reader.ack([held[7], held[0], held[3]])
    await reader.close()
    assert numbers(await take(standby, 10)) == [1, 2, 4, 5, 6, 8, 9, 10, 11, 12]


async def test_a_burst_of_acknowledgements_just_before_closing_counts(broker):
    await fill(broker, 251, ORDERED)
    reader, standby = broker.consumer(ORDERED, "a", 250), broker.consumer(ORDERED, "b", 250)
    held = await take(reader, 250)
    await assert_silent(standby)
    await reader.ack(held[1:])
    await reader.close()
    assert numbers(await take(standby, 2)) == [0, 250]


async def test_a_successor_with_a_smaller_prefetch_leaves_no_gap(broker):
    await fill(broker, 300, ORDERED)
    for prefetch in (10, 2, 3, 12):
        reader = broker.consumer(ORDERED, "a", prefetch)
        assert numbers(await take(reader, prefetch)) == list(range(prefetch))
        await reader.close()


async def test_readers_that_come_and_go_never_see_a_gap(broker):
    await fill(broker, 300, ORDERED)
    chance, left = random.Random(0), set(range(300))
    while left:
        reader, held = broker.consumer(ORDERED, chance.choice("ab"), 20), {}
        for _ in range(chance.randrange(1, 5)):
            for delivery in await reader.receive() if left - held.keys() else ():
                [number] = numbers([delivery])
                assert {each for each in left if each < number} <= held.keys()
                held[number] = delivery
            done = chance.sample(sorted(held), (len(held) + 1) // 2)
            await reader.ack([held.pop(number) for number in done])
            left -= set(done)
        await reader.close()


@only("redis", "embedded")
async def test_a_reader_that_fell_silent_gets_nothing_until_its_turn_returns(connect, broker_url):
    broker = connect(broker_url, lease=0.5)
    await fill(broker, 8, ORDERED)
    stale = broker.consumer(ORDERED, "a", 4)
    held = await take(stale, 4)

    with on_another_thread() as run:
        # `run` blocks this event loop, so `stale` renews nothing meanwhile.
        other = broker_for(broker_url, BrokerOptions(lease=3600))
        assert numbers(run(take(other.consumer(ORDERED, "b", 6), 6))) == list(range(6))
        await stale.ack(held[:2])
        await assert_silent(stale, seconds=0.7)
        run(other.close())
    assert numbers(await take(stale, 2)) == [4, 5]


@only("rabbitmq", "embedded")
async def test_order_holds_across_the_topics_of_a_queue(broker):
    both = replace(ORDERED, topics=("orders", "refunds"))
    await broker.declare(both)
    await broker.publish(numbered(20) + numbered(20, "refunds"))
    first = broker.consumer(both, "a", 5)
    await take(first, 5)
    await first.close()
    deliveries = await take(broker.consumer(both, "b", 5), 40, ack=True)
    assert numbers(deliveries) == [*range(20), *range(20)]


async def test_a_waiting_reader_gets_what_is_published(broker):
    await fill(broker, 1, ORDERED)
    reader = broker.consumer(ORDERED, "a", 5)
    await take(reader, 1)
    await assert_silent(reader)
    await broker.publish(numbered(1, start=1))
    assert numbers(await take(reader, 1)) == [1]


async def test_a_subscription_can_drop_its_order(broker):
    await fill(broker, 2, ORDERED)
    unordered = replace(ORDERED, ordered=False)
    await broker.declare(unordered)
    assert numbers(await take(broker.consumer(unordered, "a", 5), 2)) == [0, 1]


@only("rabbitmq")
async def test_a_queue_that_cannot_keep_order_is_refused(broker):
    await fill(broker, 1, replace(ORDERED, ordered=False))
    with pytest.raises(UsageError, match=r"'shop\.book' cannot keep order.*delete it"):
        await broker.declare(ORDERED)


@only("rabbitmq", "redis")
async def test_a_cut_connection_leaves_no_gap(connect, broker_url, proxy):
    link = proxy(broker_url)
    broker = connect(link.url, lease=3600)
    await fill(broker, 200, ORDERED)
    reader, seen = broker.consumer(ORDERED, "a", 10), []
    while len(set(seen)) < 200:
        batch = await persistently(reader.receive)
        if len(seen) // 30 < (len(seen) + len(batch)) // 30:
            link.cut()
        seen += numbers(batch)
        await persistently(reader.ack, batch)
    assert list(dict.fromkeys(seen)) == list(range(200))


@only("redis")
async def test_a_lost_reply_leaves_no_gap(connect, broker_url, proxy):
    link = proxy(broker_url)
    broker = connect(link.url, lease=3600)
    await fill(broker, 2, ORDERED)
    reader = broker.consumer(ORDERED, "a", 10)
    await take(reader, 2)
    await broker.publish(numbered(2, start=2))
    link.lose_reply(b"XREADGROUP")
    with pytest.raises(Unavailable):
        await reader.receive()
    await broker.publish(numbered(2, start=4))
    assert numbers(await take(reader, 4)) == [2, 3, 4, 5]


@only("redis")
async def test_trimmed_entries_hide_no_pending_one(broker, broker_url, caplog):
    await fill(broker, 30, ORDERED)
    with redis.Redis.from_url(broker_url) as client:
        client.xreadgroup(ORDERED.queue, "dead", {"orders": ">"}, count=28)
        client.xtrim("orders", maxlen=4, approximate=False)
    assert numbers(await take(broker.consumer(ORDERED, "a", 2), 4, ack=True)) == [26, 27, 28, 29]
    assert "'orders' lost" in caplog.text


@only("redis")
async def test_order_across_streams_is_refused(broker):
    with pytest.raises(UsageError, match="no order between streams"):
        await broker.declare(replace(ORDERED, topics=("created", "paid")))
