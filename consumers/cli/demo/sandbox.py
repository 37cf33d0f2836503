"""Where the demo runs: a folder, a broker, a store and workers, none of which outlast it.

No app ever needs to remove all that it made, so that is done through the drivers.
"""

import asyncio
import os
import secrets
import sqlite3
import sys
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from semel.app import App, definition_of
from semel.cli.demo.bank import RedisBooks, SqlBooks, bank, books_in
from semel.drivers.sqlite import path_of
from semel.errors import SemelError
from semel.runtime.services import Services
from semel.runtime.startup import set_up


@dataclass(frozen=True)
class Sandbox:
    app: App
    services: Services
    books: SqlBooks | RedisBooks
    folder: Path

    @asynccontextmanager
    async def draining(self, processes: int) -> AsyncIterator[asyncio.Task[int]]:
        """Run `semel run --drain` beside the body, which is to wait for the task of its end."""
        app = self.services.definition
        variables = {name: text for name, text in os.environ.items() if name[:6] != "SEMEL_"}
        variables |= {
            "SEMEL_DEMO": app.name,
            "SEMEL_BROKER": app.url("broker"),
            "SEMEL_STORE": app.url("store"),
        }
        command = f"-m semel run semel.cli.demo.worker:app --processes {processes} --drain"
        log = self.folder / "workers.log"
        with log.open("wb") as stderr:
            supervisor = await asyncio.create_subprocess_exec(
                sys.executable, *command.split(), cwd=self.folder, env=variables, stderr=stderr
            )
        ended = asyncio.create_task(supervisor.wait())
        try:
            yield ended
        finally:
            with suppress(ProcessLookupError):
                supervisor.terminate()
            status = await supervisor.wait()
        if status:
            last_words = log.read_text(errors="replace").strip().rpartition("\n")[2]
            raise SemelError(f"the demo's workers ended with status {status}: {last_words}")


@asynccontextmanager
async def sandboxed(broker: str | None, store: str | None) -> AsyncIterator[Sandbox]:
    name = f"semel_demo_{secrets.token_hex(4)}"
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="semel-demo-")))
        broker = _anchored(broker or f"sqlite:///{folder}/broker.db")
        store = _anchored(store or f"sqlite:///{folder}/store.db")
        app = await stack.enter_async_context(bank(name, broker, store))
        services = await stack.enter_async_context(Services(definition_of(app)))
        await services.migrated_store()
        stack.push_async_callback(sweep_store, services)
        await services.declare()
        stack.push_async_callback(sweep_broker, services)
        await set_up(services)
        books = books_in(store, name)
        for statement in books.creation():
            await app.execute(*statement)
        yield Sandbox(app, services, books, folder)


def _anchored(url: str) -> str:
    """The workers run in another folder."""
    return f"sqlite:///{path_of(url)}" if url.startswith("sqlite:") else url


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
    from semel.drivers.redis_cluster import RedisNodes

    server = RedisNodes(role, url)
    try:
        with server.faults():
            for client in (await server.primaries()).values():
                node: Any = client
                cursor = None
                while cursor != b"0":
                    scan = "SCAN", cursor or 0, "MATCH", f"{prefix}*", "COUNT", 5000
                    cursor, keys = await node.execute_command(*scan)
                    for key in keys:  # one by one, as they may be in different slots of a cluster
                        await node.unlink(key)
    finally:
        await server.close()


def _drop_tables(file: str, prefix: str) -> None:
    with closing(sqlite3.connect(file, isolation_level=None)) as connection:
        listing = "select name from sqlite_master where type = 'table' and name glob ?"
        for (table,) in connection.execute(listing, [f"{prefix}_*"]).fetchall():
            connection.execute(f'drop table "{table}"')
