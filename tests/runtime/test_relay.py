import asyncio
import sqlite3
from contextlib import closing

import asyncpg
import pytest

from semel import App, UsageError
from semel.runtime import relay
from semel.runtime.drain import Stuck
from tests.waiting import eventually


def chain(trial, **publishing):
    @trial.app.handler("first")
    async def first(payload, ctx):
        ctx.publish("second", payload, headers={"from": ctx.message.id}, **publishing)

    @trial.app.handler("second")
    async def second(payload, ctx):
        trial.book(ctx, ctx.message.headers.get("from", ctx.message.id))


@pytest.fixture
def no_polling(monkeypatch):
    monkeypatch.setattr(relay, "_POLL", 3600)


async def test_chain_of_handlers_takes_effect_once(broker_url, store_url, make_trial):
    chain(trial := make_trial(broker_url, store_url))
    async with trial.app as app:
        await asyncio.gather(*(app.publish("first", {}, id=f"m{n % 300:03}") for n in range(400)))
    await trial.drain()
    assert await trial.ledger() == [f"m{n:03}" for n in range(300)]
    assert (await trial.store.outbox.counts()).size == 0


async def test_idle_app_relays_without_waiting_for_a_poll(trial, no_polling):
    chain(trial)
    async with trial.running():
        for turn in (1, 2):
            await trial.app.publish("first", {}, id=turn)
            await trial.settled(2 * turn)
    assert await trial.ledger() == ["1", "2"]


async def test_delayed_message_stays_in_the_outbox_until_it_is_due(trial):
    chain(trial, delay=600)
    async with trial.running():
        await trial.app.publish("first", {}, id="late")
        await trial.settled(1)
        [queued] = await trial.store.outbox.page(0, 10)
        assert 599 < (queued.due_at - queued.created_at).total_seconds() < 601
        assert await trial.ledger() == []
        await trial.advance(600)
        await trial.settled(2)
    assert await trial.ledger() == ["late"]


@pytest.mark.parametrize("broker_url", ["rabbitmq", "embedded"], indirect=True)
async def test_unroutable_message_is_kept_blocks_nothing_and_goes_once_it_can(
    broker_url, store_url, make_trial
):
    trial = make_trial(broker_url, store_url)
    chain(trial)

    @trial.app.handler("first")
    async def astray(payload, ctx):
        ctx.publish("nowhere", {}, id="kept")
        ctx.publish("never", {}, if_unrouted="drop")

    await trial.app.publish("first", {}, id="m")
    with pytest.raises(Stuck, match="'nowhere'"):
        await trial.drain()
    [queued] = await trial.store.outbox.page(0, 10)
    assert (queued.message_id, await trial.ledger()) == ("kept", ["m"])
    await trial.store.outbox.refuse([(queued.id, "as after many tries", 3600)])

    @trial.app.handler("nowhere")
    async def found(payload, ctx):
        trial.book(ctx, ctx.message.id)

    await trial.drain()
    assert await trial.ledger() == ["kept", "m"]


async def test_producer_publishes_in_its_own_postgres_transaction(
    postgres_url, make_trial, no_polling
):
    chain(trial := make_trial(store=postgres_url))
    producer = App("shop", store=postgres_url)
    connection = await asyncpg.connect(postgres_url)
    async with trial.running():
        for id, ending in [("undone", "rollback"), ("one", "commit"), ("two", "commit")]:
            await connection.execute("begin")
            await producer.publish("second", {}, id=id, tx=connection)
            await connection.execute(ending)
            if ending == "commit":
                await eventually(lambda id=id: booked(trial, id))
    await connection.close()
    assert await trial.ledger() == ["one", "two"]


async def test_producer_publishes_in_its_own_sqlite_transaction(sqlite_url, make_trial, no_polling):
    chain(trial := make_trial(store=sqlite_url))
    producer = App("shop", store=sqlite_url)
    async with trial.running():
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as connection:
            for id, ending in [("undone", "rollback"), ("one", "commit"), ("two", "commit")]:
                await producer.publish("second", {}, id=id, tx=connection)
                getattr(connection, ending)()
                if ending == "commit":
                    await eventually(lambda id=id: booked(trial, id))
    assert await trial.ledger() == ["one", "two"]


async def booked(trial, entry):
    return entry in await trial.ledger()


async def test_outbox_takes_messages_while_the_broker_is_down(
    postgres_url, redis_url, proxy, make_trial
):
    network = proxy(redis_url)
    chain(trial := make_trial(network.url, postgres_url))
    connection = await asyncpg.connect(postgres_url)
    async with trial.running():
        network.down()
        await trial.app.publish("second", {}, id="m", tx=connection)
        assert (await trial.store.outbox.counts()).size == 1
        network.up()
        await trial.settled(1)
    await connection.close()
    assert await trial.ledger() == ["m"]


async def test_wrong_kind_of_transaction_is_refused(trial):
    with pytest.raises(UsageError, match="tx="):
        await trial.app.publish("t", {}, tx=object())


@pytest.mark.parametrize("store_url", ["postgres", "sqlite"], indirect=True)
async def test_producer_on_a_store_that_was_never_set_up_is_told_so(store_url):
    if store_url.startswith("sqlite"):
        connection = sqlite3.connect(store_url.removeprefix("sqlite:///"))
    else:
        connection = await asyncpg.connect(store_url)
    with pytest.raises(UsageError, match="semel setup"):
        await App("shop", store=store_url).publish("t", {}, tx=connection)
    if closed := connection.close():
        await closed


async def test_chain_of_ordered_handlers_keeps_each_keys_order(broker_url, store_url, make_trial):
    trial, seen = make_trial(broker_url, store_url), []

    @trial.app.handler("first", order_by="key")
    async def first(payload, ctx):
        for half in (0, 1):
            number = 2 * payload["number"] + half
            ctx.publish("second", payload | {"number": number}, order_key=payload["key"])

    @trial.app.handler("second", order_by="key")
    async def second(payload):
        seen.append((payload["key"], payload["number"]))

    async with trial.app as app:
        for number in range(10):
            await asyncio.gather(
                *(app.publish("first", {"key": k, "number": number}) for k in "abc")
            )
    await trial.drain()
    assert sorted(seen, key=lambda one: one[0]) == [(k, n) for k in "abc" for n in range(20)]
