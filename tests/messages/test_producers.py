"""Real clients publish one payment twice, to the handlers that the manual gives for them."""

import asyncio
import inspect
import json
from contextlib import closing
from dataclasses import replace

import aio_pika
import pika
import pytest
import redis

from semel.app import definition_of
from semel.runtime.startup import set_up
from tests.test_docs import ROOT, blocks

PAYMENT = {"id": "p-1", "cents": 250}
BODY = json.dumps(PAYMENT).encode()


@pytest.fixture
def documented(make_trial):
    async def handled_by(name, broker, send):
        """Call `send` once the queue is there, and return what was booked."""
        page = {}
        exec(compile("\n".join(blocks(ROOT / "docs/producers.md", "python")), "page", "exec"), page)
        trial = make_trial(broker)

        async def book(payment, ctx):
            assert payment == page["Payment"](**PAYMENT)
            trial.book(ctx, ctx.message.id)

        handler = definition_of(page["app"]).handlers[name]
        definition_of(trial.app).add(replace(handler, function=book))
        if not handler.foreign:
            await trial.services.declare()
        await (send() if inspect.iscoroutinefunction(send) else asyncio.to_thread(send))
        await trial.drain()
        assert trial.tally() == {"done": 1, "duplicate": 1}
        return await trial.ledger()

    return handled_by


def pika_channel(url):
    connection = pika.BlockingConnection(pika.URLParameters(url))
    channel = connection.channel()
    channel.confirm_delivery()
    return closing(connection), channel


async def test_pika(documented, rabbitmq_url):
    def send():
        connection, channel = pika_channel(rabbitmq_url)
        with connection:
            for _ in range(2):
                channel.basic_publish("semel", "payments", BODY)

    assert await documented("by_payments_id", rabbitmq_url, send) == ["p-1"]


async def test_aio_pika(documented, rabbitmq_url):
    async def send():
        async with await aio_pika.connect(rabbitmq_url) as connection:
            exchange = await (await connection.channel()).get_exchange("semel")
            for _ in range(2):
                await exchange.publish(aio_pika.Message(BODY, message_id="m-1"), "payments")

    assert await documented("by_producers_id", rabbitmq_url, send) == ["m-1"]


async def test_kombu_in_two_formats_one_compressed(documented, rabbitmq_url):
    import kombu

    def send():
        with kombu.Connection(rabbitmq_url, transport_options={"confirm_publish": True}) as link:
            for form in ({"serializer": "json", "compression": "gzip"}, {"serializer": "msgpack"}):
                link.Producer().publish(PAYMENT, exchange="semel", routing_key="payments", **form)

    assert await documented("by_payments_id", rabbitmq_url, send) == ["p-1"]


async def test_celery(documented, rabbitmq_url):
    from celery import Celery

    def send():
        with Celery(broker=rabbitmq_url, set_as_current=False) as celery:
            celery.conf.broker_transport_options = {"confirm_publish": True}
            with celery.connection_for_write() as connection:
                for retries in (0, 1):
                    options = {"task_id": "t-1", "retries": retries, "connection": connection}
                    celery.send_task("book", [PAYMENT], **options)

    assert await documented("from_celery", rabbitmq_url, send) == ["t-1"]


async def test_dramatiq(documented, rabbitmq_url):
    from dramatiq import Message
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    message = Message("default", "book", (PAYMENT,), {}, {})

    def send():
        with closing(RabbitmqBroker(url=rabbitmq_url, confirm_delivery=True)) as broker:
            broker.enqueue(message)
            broker.enqueue(message.copy(options={"retries": 1}))

    assert await documented("from_dramatiq", rabbitmq_url, send) == [message.message_id]


async def test_faststream_on_rabbitmq(documented, rabbitmq_url):
    from faststream.rabbit import RabbitBroker

    async def send():
        async with RabbitBroker(rabbitmq_url, logger=None) as broker:
            for _ in range(2):
                await broker.publish(PAYMENT, exchange="semel", routing_key="payments")

    assert await documented("by_payments_id", rabbitmq_url, send) == ["p-1"]


async def test_faststream_on_redis(documented, redis_url):
    from faststream.redis import RedisBroker

    async def send():
        async with RedisBroker(redis_url, logger=None) as broker:
            for _ in range(2):
                await broker.publish(PAYMENT, stream="payments", headers={"message_id": "m-1"})

    assert await documented("by_producers_id", redis_url, send) == ["m-1"]


async def test_flat_stream_entry(documented, redis_url):
    def send():
        with redis.from_url(redis_url) as client:
            for _ in range(2):
                client.xadd("payments", PAYMENT)

    assert await documented("by_payments_id", redis_url, send) == ["p-1"]


def booking(trial, topic, name, **options):
    @trial.app.handler(topic, name=name, **options)
    async def book(payload, ctx):
        trial.book(ctx, f"{name} {ctx.message.id}")


async def test_handlers_share_a_queue_of_someone_elses_and_a_stray_waits_for_its_handler(
    rabbitmq_url, make_trial
):
    connection, channel = pika_channel(rabbitmq_url)
    with connection:
        channel.queue_declare("legacy", durable=True, arguments={"x-max-length": 100})
        channel.queue_bind("legacy", "amq.topic", "#")
        for id, key in enumerate(["orders.paid", "refunds.made", ""]):
            channel.basic_publish("amq.topic", key, BODY, pika.BasicProperties(message_id=str(id)))
    trial = make_trial(rabbitmq_url)
    booking(trial, "orders.*", "orders", queue="legacy")
    booking(trial, "refunds.#", "refunds", queue="legacy")
    await trial.drain(only=("orders",))
    assert await trial.ledger() == ["orders 0", "refunds 1"]
    assert [dead_letter.reason for dead_letter in await trial.dead_letters()] == ["no-handler"]

    fixed = make_trial(rabbitmq_url)
    booking(fixed, "#", "orders", queue="legacy")
    await set_up(fixed.services, accepted=["orders"])  # it takes over the topics of `refunds`
    await fixed.replay()
    await fixed.drain()
    assert await fixed.ledger() == ["orders 0", "orders 2", "refunds 1"]
    assert await fixed.dead_letters() == []


async def test_app_binds_to_the_exchange_that_it_names(rabbitmq_url, make_trial):
    trial = make_trial(rabbitmq_url, exchange="amq.topic")
    booking(trial, "orders.*", "paid", when=lambda message: message.headers.get("paid"))
    await trial.services.declare()
    connection, channel = pika_channel(rabbitmq_url)
    with connection:
        for id, paid in [("a", True), ("b", False)]:
            properties = pika.BasicProperties(message_id=id, headers={"paid": paid})
            channel.basic_publish("amq.topic", "orders.new", BODY, properties)
    await trial.drain()
    assert (await trial.ledger(), trial.tally()) == (["paid a"], {"done": 1, "skipped": 1})


async def test_groups_start_where_they_are_told_and_what_all_have_read_is_trimmed(
    redis_url, make_trial
):
    trial = make_trial(redis_url, trim=True)
    booking(trial, "orders", "all")
    booking(trial, "orders", "new", start="new")
    booking(trial, "orders", "theirs", queue="legacy")
    with redis.from_url(redis_url) as client:
        client.xadd("orders", PAYMENT, id="1-0")
        client.xadd("orders", PAYMENT, id="2-0")
        client.xgroup_create("orders", "legacy", id="1-0")
        await trial.services.declare()
        client.xadd("orders", PAYMENT, id="3-0")
        await trial.drain()
        booked = {"all": "123", "new": "3", "theirs": "23"}
        assert await trial.ledger() == [
            f"{name} orders/{n}-0" for name in booked for n in booked[name]
        ]
        assert client.xlen("orders") == 0
