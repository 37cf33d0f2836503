"""Servers that go away, and replies that never come. None of it costs a message an attempt."""

import asyncio

import pytest

from tests.faults.app import Order
from tests.faults.shop import Shop, both_ways, on
from tests.servers import Proxy, RabbitMQ


def orders_with_some_held():
    """Those that are held keep the run from ending before the outage."""
    busy = [Order(f"o-{n}", ("staged", "direct")[n % 2]) for n in range(600)]
    return [Order("held", held=True), Order("held-too", held=True), *busy]


async def outlast(shop, server, how):
    orders = orders_with_some_held()
    await shop.send(*orders)
    worker = shop.run()
    await shop.journal.wait("held", times=2)

    await asyncio.to_thread(getattr(server, how))
    shop.release("held")
    await worker.logged("Waiting for it")
    await asyncio.to_thread(server.start)
    shop.release()

    await shop.until_booked(len(orders))
    await shop.send(late := Order("late"))
    await shop.until_booked(len(orders) + 1)
    assert worker.running
    await shop.assert_booked_once(*orders, late)


@pytest.mark.parametrize("how", ["stop", "kill"])
@on(("rabbitmq", "sqlite"), ("redis", "postgres"))
@pytest.mark.slow_except("kill")
async def test_worker_outlasts_a_restart_of_its_broker(shop, broker_url, server_of, how):
    await outlast(shop, server_of(broker_url), how)


@pytest.mark.parametrize("how", ["stop", "kill"])
@on(("redis", "postgres"), ("embedded", "redis"))
async def test_worker_outlasts_a_restart_of_its_store(shop, store_url, server_of, how):
    await outlast(shop, server_of(store_url), how)


@both_ways
@on(("rabbitmq", "postgres"), ("embedded", "redis"))
async def test_commit_whose_reply_is_lost_takes_effect_once(shop, store_url, proxy, way):
    network = proxy(store_url)
    shop.settings["store"] = network.url
    async with shop.worker().running():
        await shop.send(first := Order("a", way))  # Redis has the script after this one
        await shop.journal.wait("acknowledged")
        lost = network.lose_reply(b"RPUSH" if shop.ledger.on_redis else b".finish(")
        await shop.send(second := Order("b", way))
        await shop.journal.wait("acknowledged", id="b")

    assert lost.is_set()
    await shop.assert_booked_once(first, second)
    assert len(shop.journal.find("began", id="b")) == 1


@on(("rabbitmq", "postgres"), ("embedded", "redis"))
async def test_claim_whose_reply_is_lost_is_taken_again(shop, store_url, proxy):
    network = proxy(store_url)
    shop.settings["store"] = network.url
    async with shop.worker().running():
        await shop.send(first := Order("a"))
        await shop.journal.wait("acknowledged")
        lost = network.lose_reply(b"unanswered")
        await shop.send(second := Order("unanswered"))
        await shop.until_booked(2)

    assert lost.is_set()
    await shop.assert_booked_once(first, second)


@on(("redis", "postgres"))
async def test_handler_transaction_whose_connection_is_cut_runs_again(shop, store_url, proxy):
    network = proxy(store_url)
    shop.settings["store"] = network.url
    async with shop.worker().running():
        await shop.send(order := Order("a", "direct", held=True))
        await shop.journal.wait("held")
        network.cut()
        shop.release()
        await shop.until_booked(1)

    await shop.assert_booked_once(order)
    assert len(shop.journal.find("began")) == 2


class ShutdownAtLogin(Proxy):
    """While `armed`, PostgreSQL's last words arrive with its greeting, and ahead of its close."""

    armed = False
    _READY = b"Z\0\0\0\5I"
    _FATAL = b"SFATAL\0C57P01\0Mterminating connection due to administrator command\0\0"

    async def _replies(self, reader, writer, sprung):
        while self.armed and (data := await reader.read(2**16)):
            if data.endswith(self._READY):
                data += b"E" + (len(self._FATAL) + 4).to_bytes(4) + self._FATAL
            writer.write(data)
        await super()._replies(reader, writer, sprung)


@on(("redis", "postgres"))
async def test_shutdown_just_as_a_handler_connection_opens_costs_no_attempt(shop, store_url):
    with ShutdownAtLogin(store_url) as network:
        shop.settings["store"] = network.url
        async with shop.worker().running():
            await shop.send(first := Order("a"))  # so that the other connections are open
            await shop.journal.wait("acknowledged")
            network.armed = True
            await shop.send(second := Order("b", "direct"))
            await shop.journal.wait("began", id="b", times=2)
            network.armed = False
            await shop.until_booked(2)

    await shop.assert_booked_once(first, second)


async def test_delivery_held_past_the_consumer_timeout_takes_effect_once(
    private_server, sqlite_url, tmp_path, processes
):
    impatient = RabbitMQ({"consumer_timeout": 500}, advanced={"channel_tick_interval": 200})
    url = private_server(impatient).url
    async with Shop(url, sqlite_url, tmp_path, processes).opened() as shop:
        await shop.send(slow := Order("slow", held=True))
        async with shop.worker().running():
            await shop.journal.wait("received", times=3)
            shop.release()
            await shop.send(later := Order("later"))
            await shop.until_booked(2)
        await shop.drain()

        await shop.assert_booked_once(slow, later)
        assert len(shop.journal.find("began", id="slow")) == 1


@pytest.mark.parametrize(
    ("store_url", "use"),
    [("redis", "read"), ("redis", "step"), ("postgres", "step")],
    indirect=["store_url"],
)
async def test_a_timeout_that_comes_before_silence_is_noticed_spends_no_attempt(
    store_url, use, proxy, make_trial
):
    network, attempts = proxy(store_url), []
    trial = make_trial(store=network.url)

    @trial.app.handler("t", timeout=0.3)
    async def handle(payload, ctx):
        attempts.append(ctx.attempt)
        for name in ("first", "second"):
            await (ctx.db.fetchval("GET", name) if use == "read" else ctx.step(name, str))
            if len(attempts) == 1:
                network.silence()
        trial.book(ctx, "m")

    await trial.app.publish("t", {})
    await trial.drain(lease=2)
    assert (set(attempts), await trial.ledger()) == ({1}, ["m"])


async def test_a_timeout_amid_reads_that_redis_answers_is_the_handlers(redis_url, make_trial):
    trial = make_trial(store=redis_url)

    @trial.app.handler("t", timeout=0.05)
    async def poll(payload, ctx):
        while not await ctx.db.fetchval("GET", "never"):
            pass

    await trial.deliver()
    assert trial.tally() == {"waiting": 2, "failed": 1}
