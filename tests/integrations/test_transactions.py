"""`tx=`: a message goes with the producer's transaction, whichever library holds that."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from inspect import isawaitable

import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import NullPool, create_engine
from sqlalchemy.ext.asyncio import (
    AsyncSession,
    async_scoped_session,
    async_sessionmaker,
    create_async_engine,
)
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from semel import App
from semel.errors import UsageError
from semel.runtime import relay

DRIVERS = {
    "postgresql": (["psycopg", "psycopg2"], ["asyncpg", "psycopg"]),
    "sqlite": (["pysqlite"], ["aiosqlite"]),
}


async def settled(result):
    return await result if isawaitable(result) else result


@pytest.fixture
async def holders(store_url):
    """All that can hold a transaction on the store: the blocking ones, and the async ones."""
    dialect, _, address = store_url.partition(":")
    blocking, awaiting = [], []
    for driver in DRIVERS[dialect][0]:
        engine = create_engine(f"{dialect}+{driver}:{address}", poolclass=NullPool)
        blocking += [Session(engine), scoped_session(sessionmaker(engine)), engine.connect()]
    for driver in DRIVERS[dialect][1]:
        engine = create_async_engine(f"{dialect}+{driver}:{address}", poolclass=NullPool)
        scoped = async_scoped_session(async_sessionmaker(engine), lambda: "one scope")
        awaiting += [AsyncSession(engine), scoped, await engine.connect()]
    if dialect == "sqlite":
        blocking.append(sqlite3.connect(store_url.removeprefix("sqlite:///")))
    else:
        blocking += [psycopg.connect(store_url), psycopg2.connect(store_url)]
        awaiting.append(await psycopg.AsyncConnection.connect(store_url))
    yield blocking, awaiting
    for tx in (*blocking, *awaiting):
        await settled(tx.close())


@pytest.fixture
def producer(store_url):
    """It has no broker to reach."""
    return App("shop", store=store_url)


def booking(trial):
    @trial.app.handler("t")
    async def book(payload, ctx):
        trial.book(ctx, ctx.message.id)

    return trial


async def test_committed_message_wakes_the_relay_and_no_other_is_sent(
    trial, producer, holders, monkeypatch
):
    monkeypatch.setattr(relay, "_POLL", 3600)
    blocking, awaiting = holders
    ways = [(producer.publish, tx) for tx in (*blocking, *awaiting)]
    ways += [(producer.publish_sync, tx) for tx in blocking]
    async with booking(trial).running():
        for number, (publish, tx) in enumerate(ways):
            for ending in ("rollback", "commit"):
                await settled(publish("t", b"%s :p1 $1", id=f"{ending} {number}", tx=tx))
                await settled(getattr(tx, ending)())
            await trial.settled(number + 1)
    assert await trial.ledger() == sorted(f"commit {number}" for number in range(len(ways)))


async def test_store_that_was_never_set_up_is_named(producer, holders):
    for tx in (*holders[0], *holders[1]):
        with pytest.raises(UsageError, match="semel setup") as refusal:
            await producer.publish("t", {}, tx=tx)
        assert "swordfish" not in str(refusal.value)
        await settled(tx.rollback())


async def test_delayed_message_waits_in_the_outbox(trial, producer, holders):
    await trial.store.migrate()
    session = holders[0][0]
    producer.publish_sync("t", {}, delay=3600, tx=session)
    session.commit()
    assert await trial.store.outbox.take(1, 1) == []
    await trial.store.advance(3600)
    assert len(await trial.store.outbox.take(1, 1)) == 1


async def test_connection_from_an_asyncpg_pool_is_taken(postgres_url, make_trial):
    trial = make_trial(store=postgres_url)
    await trial.store.migrate()
    async with asyncpg.create_pool(postgres_url, min_size=1) as pool, pool.acquire() as connection:
        await trial.app.publish("t", {}, tx=connection)
        with pytest.raises(UsageError, match="tx= got a Pool"):
            await trial.app.publish("t", {}, tx=pool)
        with pytest.raises(UsageError, match=r"await app\.publish"):
            trial.app.publish_sync("t", {}, tx=connection)
    assert (await trial.store.outbox.counts()).size == 1


def test_transaction_on_another_kind_of_database_is_refused():
    app = App("shop", store="postgresql://shop:swordfish@127.0.0.1/shop")
    with closing(sqlite3.connect(":memory:")) as tx, pytest.raises(UsageError) as refusal:
        app.publish_sync("t", {}, tx=tx)
    assert "tx= is on sqlite, and the store is postgresql://shop:***@" in str(refusal.value)


DJANGO = """
import os, urllib.parse
from django.conf import settings
from django.db import connection, transaction
from semel import App

url = urllib.parse.urlsplit(os.environ["SEMEL_STORE"])
settings.configure(DEBUG=True, DATABASES={"default": {
    "ENGINE": "django.db.backends." + url.scheme.replace("sqlite", "sqlite3"), "NAME": url.path[1:],
    "USER": url.username, "PASSWORD": url.password, "HOST": url.hostname, "PORT": url.port,
}})
for id in ("undone", "kept"):
    with transaction.atomic():
        App("shop").publish_sync("t", {}, id=id, tx=connection)
        transaction.set_rollback(id == "undone")
"""


async def test_message_goes_with_djangos_atomic_block(trial, store_url, processes):
    await trial.store.migrate()
    assert await processes.python("-c", DJANGO, SEMEL_STORE=store_url).exited() == 0
    assert [one.message_id for one in await trial.store.outbox.page(0, 9)] == ["kept"]


async def test_timers_and_ordered_messages_go_with_the_transaction(trial, producer, holders):
    await trial.store.migrate()
    at, outbox = datetime.now(UTC) + timedelta(days=1), trial.store.outbox
    ways = [(producer.publish, producer.cancel, tx) for tx in (*holders[0], *holders[1])]
    ways.append((producer.publish_sync, producer.cancel_sync, holders[0][0]))
    for number, (publish, cancel, tx) in enumerate(ways):
        await settled(publish("t", {}, id="timer", at=at, tx=tx))
        await settled(publish("t", {}, id=number, order_key=("account", 7), tx=tx))
        await settled(tx.commit())
        for ending, left in ("rollback", [at]), ("commit", []):
            await settled(cancel("timer", tx=tx))
            await settled(getattr(tx, ending)())
            assert [one.due_at for one in await outbox.find("timer")] == left
    for number in range(len(ways)):
        [first] = await outbox.take(100, 60)
        assert first.message_id == str(number)
        await outbox.remove([first.id])
