"""FastStream on uvloop, with a pool of connections, acknowledging after the handler."""

import asyncio
import os
import sys

import asyncpg
import uvloop
from faststream import AckPolicy, FastStream

from benchmarks.work import (
    BOOK,
    BROKER,
    CREDIT,
    DATABASE,
    ON_REDIS,
    REMEMBER,
    STYLE,
    TOPIC,
    send_each,
)

LATE = AckPolicy.NACK_ON_ERROR
CONNECTIONS = int(os.environ["BENCH_CONNECTIONS"])
PREFETCH = 8 * CONNECTIONS

if ON_REDIS:
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(BROKER, logger=None)
    stream = StreamSub(TOPIC, group="book", consumer="one", max_records=PREFETCH)
    subscriber = broker.subscriber(stream=stream, max_workers=CONNECTIONS, ack_policy=LATE)
    destination = {"stream": TOPIC}
else:
    from faststream.rabbit import Channel, RabbitBroker, RabbitQueue

    broker = RabbitBroker(BROKER, logger=None, default_channel=Channel(prefetch_count=PREFETCH))
    queue = RabbitQueue(TOPIC, durable=True)
    subscriber = broker.subscriber(queue, ack_policy=LATE)
    destination = {"queue": TOPIC, "persist": True}


async def work():
    pool = await asyncpg.create_pool(
        DATABASE, min_size=CONNECTIONS, max_size=CONNECTIONS, reset=_no_reset
    )

    @subscriber
    async def book(payment: dict):
        async with pool.acquire() as connection, connection.transaction():
            if await connection.fetchval(REMEMBER, payment["id"]):
                await connection.execute(BOOK, payment["id"], payment["cents"])
                if STYLE == "two":
                    await connection.execute(CREDIT, payment["cents"], payment["balance"])

    await FastStream(broker, logger=None).run()


async def _no_reset(connection):
    """Spares a round trip for each message."""


async def send():
    client = await broker.connect()
    if not ON_REDIS:
        await broker.declare_queue(queue)
    elif not await client.exists(TOPIC):
        await client.xgroup_create(TOPIC, "book", id="0", mkstream=True)
    slots = asyncio.Semaphore(32)

    async def publish(payment):
        async with slots:
            await broker.publish(payment, **destination)

    await send_each(publish)
    await broker.stop()


if __name__ == "__main__":
    uvloop.run(work() if sys.argv[1:] == ["work"] else send())
