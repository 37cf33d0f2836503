"""FastStream on uvloop, with a pool of connections, acknowledging after the handler."""

import asyncio
import os
import sys

import asyncpg
import uvloop
from faststream import AckPolicy, FastStream

from benchmarks.work import (
    BATCH,
    BOOK,
    BROKER,
    CREDIT,
    CREDIT_ALL,
    DATABASE,
    ON_REDIS,
    REMEMBER,
    REMEMBER_ALL,
    STYLE,
    TOPIC,
    credits,
    send_each,
)

LATE = AckPolicy.NACK_ON_ERROR
CONNECTIONS = int(os.environ["BENCH_CONNECTIONS"])
PREFETCH = 8 * CONNECTIONS

if ON_REDIS:
    from faststream.redis import RedisBroker, StreamSub

    broker = RedisBroker(BROKER, logger=None)
    reading = (
        {"batch": True, "max_records": BATCH} if STYLE == "batch" else {"max_records": PREFETCH}
    )
    stream = StreamSub(TOPIC, group="book", consumer="one", **reading)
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

    async def book(payment: dict):
        async with pool.acquire() as connection, connection.transaction():
            if await connection.fetchval(REMEMBER, payment["id"]):
                await connection.execute(BOOK, payment["id"], payment["cents"])
                if STYLE == "two":
                    await connection.execute(CREDIT, payment["cents"], payment["balance"])

    async def book_all(payments: list[dict]):
        by_id = {one["id"]: one for one in payments}
        async with pool.acquire() as connection, connection.transaction():
            new = [by_id[id] for (id,) in await connection.fetch(REMEMBER_ALL, list(by_id))]
            rows = [(one["id"], one["cents"]) for one in new]
            await connection.copy_records_to_table("ledger", records=rows, columns=["id", "cents"])
            await connection.execute(
                CREDIT_ALL, *credits((one["balance"], one["cents"]) for one in new)
            )

    subscriber(book_all if STYLE == "batch" else book)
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
