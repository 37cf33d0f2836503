"""Sending and receiving, as every broker test does it."""

import asyncio

import pytest

from semel.brokers.contract import RawMessage, Subscription
from semel.errors import Unavailable
from tests.waiting import eventually

ORDERS = Subscription("shop.book", ("orders",))


def numbered(count, topic="orders", start=0):
    return [RawMessage(topic, b"body %d" % n, str(n)) for n in range(start, start + count)]


def numbers(deliveries):
    return [int(each.raw.message_id) for each in deliveries]


async def fill(broker, count, subscription=ORDERS):
    await broker.declare(subscription)
    assert await broker.publish(numbered(count, subscription.topics[0])) == [None] * count


async def take(consumer, count, *, ack=False):
    """Receive exactly `count` deliveries."""
    deliveries = []
    async with asyncio.timeout(60):
        while len(deliveries) < count:
            batch = await consumer.receive()
            assert batch
            deliveries += batch
            if ack:
                await consumer.ack(batch)
    assert len(deliveries) == count
    return deliveries


async def assert_silent(consumer, seconds=0.3):
    with pytest.raises(TimeoutError):
        print(await asyncio.wait_for(consumer.receive(), seconds))


async def assert_drained(broker, subscription=ORDERS):
    """Call with the subscription's consumers closed: nothing comes before a new message."""
    last = RawMessage(subscription.topics[0], b"", "last")
    assert await broker.publish([last]) == [None]
    consumer = broker.consumer(subscription, "auditor", 100)
    [delivery] = await take(consumer, 1, ack=True)
    assert delivery.raw.message_id == "last"
    await consumer.close()


async def await_ready(broker, count, subscription=ORDERS):
    async def reached():
        return (await broker.backlog(subscription)).ready == count

    await eventually(reached)


async def persistently(call, *arguments):
    """Call again after `Unavailable`, as the runtime does."""
    async with asyncio.timeout(150):
        while True:
            try:
                return await call(*arguments)
            except Unavailable:
                await asyncio.sleep(0.02)
