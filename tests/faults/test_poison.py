"""A message that kills its process before it has a record, and queues that count deliveries."""

import os

import pika
import pytest

from semel import App
from semel.app import definition_of
from semel.runtime.services import Services
from semel.runtime.startup import set_up
from tests.faults.ledger import Ledger
from tests.faults.sequences import Sequences
from tests.faults.shop import on


def build(broker, store, killer=None, queue=None, ordered=False):
    """`killer` names the option, or the handler, that exits on a fatal message."""

    def reads(result):
        def read(message):
            if message.payload["fatal"]:
                os._exit(70)
            return result(message.payload)

        return read

    killers = {
        "decode": reads(lambda payload: payload),
        "when": reads(lambda payload: True),
        "id": reads(lambda payload: f"m-{payload['n']}"),
    }
    options = {killer: killers[killer]} if killer in killers else {}
    if ordered:
        options["order_by"] = "account"
    app = App("shop", broker=broker, store=store)
    ledger, sequences = Ledger(store), Sequences(store)

    @app.handler("t", queue=queue, **options)
    async def book(order: dict, ctx):
        if order["fatal"]:
            os._exit(70)
        ledger.stage(ctx, str(order["n"]))
        sequences.append(ctx, "a", order["n"])

    return app


async def survive(processes, tmp_path, broker, store, **options):
    """Run 100 messages, one of them fatal, and return the numbers in the order of their effects."""
    app = build(broker, store, **options)
    source = f"from {__name__} import build\napp = build({broker!r}, {store!r}, **{options})"
    (tmp_path / "poisoned.py").write_text(source)
    async with app, Services(definition_of(app)) as services:
        await set_up(services)
        await Ledger(store).create(app)
        await Sequences(store).create(app)
        for n in range(100):
            await app.publish("t", {"n": n, "fatal": n == 50, "account": "a"}, id=f"m-{n}")

        run = processes.semel("run", "poisoned:app", "--processes", 1, "--drain", "--lease", 2)
        assert await run.exited(timeout=150) == 0

        [dead_letter] = await app.dead_letters.list(handler="book")
        assert (dead_letter.message_id, dead_letter.reason) == ("m-50", "crashed")
        assert (await app.dead_letters.show(dead_letter.id)).payload["n"] == 50
    return (await Sequences(store).read(["a"]))["a"]


THE_OTHERS = [n for n in range(100) if n != 50]


@on(("rabbitmq", "postgres"))
@pytest.mark.parametrize("killer", ["decode", "handler"])
@pytest.mark.slow_except("handler")
async def test_crashes_do_not_spend_the_delivery_limit_of_a_foreign_queue(
    broker_url, store_url, processes, tmp_path, killer
):
    with pika.BlockingConnection(pika.URLParameters(broker_url)) as connection:
        channel = connection.channel()
        arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2}
        channel.exchange_declare("semel", "topic", durable=True)
        channel.queue_declare("theirs", durable=True, arguments=arguments)
        channel.queue_bind("theirs", "semel", "t")

    done = await survive(processes, tmp_path, broker_url, store_url, killer=killer, queue="theirs")
    assert sorted(done) == THE_OTHERS


@pytest.mark.parametrize(
    ("broker_url", "store_url", "killer"),
    [("redis", "redis", "when"), ("embedded", "sqlite", "id")],
    indirect=["broker_url", "store_url"],
)
@pytest.mark.slow_except("embedded-sqlite")
async def test_crash_before_the_claim_ends_as_a_crashed_dead_letter(
    broker_url, store_url, processes, tmp_path, killer
):
    done = await survive(processes, tmp_path, broker_url, store_url, killer=killer)
    assert sorted(done) == THE_OTHERS


@on(("rabbitmq", "redis"), ("redis", "postgres"))
@pytest.mark.slow_except("redis-postgres")
async def test_crash_in_decode_leaves_the_other_messages_in_order(
    broker_url, store_url, processes, tmp_path
):
    done = await survive(processes, tmp_path, broker_url, store_url, killer="decode", ordered=True)
    assert done == THE_OTHERS
