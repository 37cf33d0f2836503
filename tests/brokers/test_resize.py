"""What a consumer does not need yet stays in the broker."""

import asyncio

import pytest

from semel.brokers import leasing
from semel.brokers.contract import RawMessage
from semel.brokers.rabbitmq import inbox
from tests.brokers.traffic import ORDERS, assert_silent, fill, numbers, take
from tests.waiting import eventually


@pytest.fixture
def broker(broker_url, connect):
    return connect(broker_url)


async def test_resizing_neither_loses_nor_repeats_a_message(broker):
    await fill(broker, 3000)
    consumer, seen = broker.consumer(ORDERS, "a", 2), []
    sizes = iter([8, 100, 700, 3, 50, 1, 400] * 1000)
    while len(seen) < 3000:
        batch = await consumer.receive()
        consumer.resize(next(sizes))
        seen += batch
        await consumer.ack(batch)
    assert sorted(numbers(seen)) == list(range(3000))
    assert not any(each.redelivered for each in seen)


async def test_larger_prefetch_brings_more_and_a_smaller_one_leaves_the_rest(broker):
    await fill(broker, 200)
    consumer = broker.consumer(ORDERS, "a", 2)
    held = await take(consumer, 2)
    consumer.resize(50)
    held += await take(consumer, 48)
    await assert_silent(consumer, 0.1)
    consumer.resize(2)
    await assert_silent(consumer, 0.1)
    await consumer.ack(held)
    await take(consumer, 2)
    await assert_silent(consumer, 0.1)
    assert (await broker.backlog(ORDERS)).ready >= 140


async def test_consumer_stops_reading_while_it_holds_too_many_bytes(broker, monkeypatch):
    for module in (leasing, inbox):
        monkeypatch.setattr(module, "MOST_BYTES_HELD", 2**20)
    monkeypatch.setattr(leasing, "_MOST_IN_ONE_READ", 4)
    await broker.declare(ORDERS)
    await broker.publish([RawMessage("orders", bytes(2**19), str(n)) for n in range(30)])
    consumer, held = broker.consumer(ORDERS, "a", 100), []

    async def is_silent():
        try:
            held.extend(await asyncio.wait_for(consumer.receive(), 0.7))
        except TimeoutError:
            return bool(held)

    await eventually(is_silent)
    assert len(held) <= 5
    await consumer.ack(held)
    await take(consumer, 30 - len(held), ack=True)
