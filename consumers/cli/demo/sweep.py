"""Removing all that a demo made. No app ever needs that, so it is done through the drivers."""

import sqlite3
from contextlib import closing
from typing import Any

from semel.drivers.sqlite import path_of
from semel.runtime.services import Services


async def sweep_broker(services: Services) -> None:
    app = services.definition
    url = app.url("broker")
    for queue in app.queues():
        await services.broker.remove(queue.subscription)
    if url.startswith("redis"):
        await _delete_keys("broker", url, app.name)
    elif url.startswith("amqp"):
        import aio_pika

        async with await aio_pika.connect(url) as connection:
            await (await connection.channel()).exchange_delete(app.exchange)


async def sweep_store(services: Services) -> None:
    app = services.definition
    url = app.url("store")
    if url.startswith("redis"):
        await _delete_keys("store", url, app.schema)
    elif url.startswith("sqlite"):
        path = path_of(url).resolve()
        for file in (str(path), f"{path}-semel"):
            _drop_tables(file, app.schema)
    else:
        await services.store.effects.execute(f"drop schema {app.schema} cascade", ())


async def _delete_keys(role: str, url: str, prefix: str) -> None:
    from semel.drivers.redis import RedisServer

    server = RedisServer(role, url)
    client: Any = server.client
    try:
        with server.faults():
            if keys := [key async for key in client.scan_iter(f"{prefix}*", count=5000)]:
                await client.unlink(*keys)
    finally:
        await server.close()


def _drop_tables(file: str, prefix: str) -> None:
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        listing = "select name from sqlite_master where type = 'table' and name glob ?"
        for (table,) in connection.execute(listing, [f"{prefix}_*"]).fetchall():
            connection.execute(f'drop table "{table}"')
