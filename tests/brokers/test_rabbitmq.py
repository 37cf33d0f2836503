"""What is particular to RabbitMQ. Other producers' messages are sent with pika."""

import asyncio
import json
import logging
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import aio_pika
import aiormq
import pika
import pytest
from msgspec.structs import replace

from semel.brokers.contract import RawMessage, Subscription
from semel.brokers.rabbitmq.nodes import Nodes
from semel.brokers.rabbitmq.probes import queue_settings
from semel.brokers.raw_messages import is_plain
from semel.errors import Unavailable, UsageError
from tests.brokers.test_topics import CASES
from tests.brokers.traffic import (
    ORDERS,
    assert_drained,
    assert_silent,
    await_ready,
    fill,
    numbered,
    numbers,
    persistently,
    take,
)
from tests.servers import RabbitMQ

NOON = datetime(2024, 5, 1, 12, tzinfo=UTC)


@pytest.fixture
def broker(connect, rabbitmq_url):
    return connect(rabbitmq_url)


@pytest.fixture
def channel(rabbitmq_url):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


@pytest.fixture
async def arrival(broker, channel):
    """`await arrival(**properties)` is the raw message that pika's message becomes."""
    await broker.declare(ORDERS)
    consumer = broker.consumer(ORDERS, "a", 10)

    async def arrival(**properties):
        channel.basic_publish("semel", "orders", b"body", pika.BasicProperties(**properties))
        [delivery] = await take(consumer, 1, ack=True)
        return delivery.raw

    return arrival


@pytest.fixture
def brief_elections(monkeypatch):
    monkeypatch.setattr("semel.brokers.rabbitmq.publisher._ELECTION_TRIES", 2)


async def send_with_aio_pika(url, **properties):
    async with await aio_pika.connect(url) as connection:
        exchange = await (await connection.channel()).get_exchange("semel")
        await exchange.publish(aio_pika.Message(b"body", **properties), "orders")


async def test_own_queues_are_quorum_queues_and_messages_are_persistent(broker, channel):
    await fill(broker, 1)
    # Declaring with other arguments would close the channel.
    arguments = {"x-queue-type": "quorum", "x-delivery-limit": 2147483647}
    channel.queue_declare(ORDERS.queue, durable=True, arguments=arguments)
    channel.exchange_declare("semel", "topic", durable=True)
    _, properties, body = channel.basic_get(ORDERS.queue)
    assert (properties.delivery_mode, properties.message_id, body) == (2, "0", b"body 0")


async def test_another_client_reads_the_headers(broker, channel):
    headers = {"rate": 0.1, "raw": b"\xff", "deep": {"list": [1, "é", None, True], "empty": {}}}
    await broker.declare(ORDERS)
    assert await broker.publish([RawMessage("orders", b"", headers=headers)]) == [None]
    _, properties, _ = channel.basic_get(ORDERS.queue)
    assert {name: properties.headers[name] for name in headers} == headers


async def test_semel_and_rabbitmq_agree_on_what_a_pattern_matches(connect, rabbitmq_url, channel):
    channel.queue_declare("sink", durable=True)
    for number, (pattern, topic, expected) in enumerate(CASES):
        channel.exchange_declare(f"x{number}", "topic")
        channel.queue_bind("sink", f"x{number}", pattern)
        [refusal] = await connect(rabbitmq_url, exchange=f"x{number}").publish(
            [RawMessage(topic, b"")]
        )
        assert (refusal is None) == expected, (pattern, topic)


async def test_an_existing_exchange_is_used_as_it_is(connect, rabbitmq_url, channel):
    channel.exchange_declare("legacy", "direct", durable=False)
    broker = connect(rabbitmq_url, exchange="legacy")
    await fill(broker, 1)
    assert numbers(await take(broker.consumer(ORDERS, "a", 1), 1)) == [0]


async def test_a_deleted_exchange_is_an_outage_and_is_then_declared_anew(broker, channel):
    await fill(broker, 1)
    channel.exchange_delete("semel")
    with pytest.raises(Unavailable, match="no exchange"):
        await broker.publish(numbered(1))
    [refusal] = await broker.publish(numbered(1))
    assert refusal.unrouted


async def test_a_message_without_an_id_gets_none(arrival):
    assert await arrival() == RawMessage("orders", b"body")


async def test_properties_become_headers_unless_a_header_has_the_name(arrival):
    raw = await arrival(
        correlation_id="c",
        reply_to="r",
        type="property",
        app_id="shop",
        user_id="semel",
        priority=3,
        expiration="600000",
        delivery_mode=2,
        headers={"type": "header", "at": NOON, "price": Decimal("-1.25"), "deep": [{"at": NOON}]},
    )
    assert raw.headers == {
        "correlation_id": "c",
        "reply_to": "r",
        "type": "header",
        "app_id": "shop",
        "user_id": "semel",
        "priority": 3,
        "expiration": "600000",
        "at": NOON.isoformat(),
        "price": "-1.25",
        "deep": [{"at": NOON.isoformat()}],
    }


async def test_odd_properties_harm_neither_the_message_nor_the_connection(arrival):
    for scale in (1, 10**3, 10**6, 10**9):
        raw = await arrival(timestamp=int(NOON.timestamp()) * scale)
        assert raw.headers == {"timestamp": NOON.isoformat()}

    raw = await arrival(
        message_id=b"id\xff", content_type=b"\xfe", headers={b"n\xff": {b"\xfd": b"\xfc"}}
    )
    assert (raw.message_id, raw.content_type) == ("id\\xff", "\\xfe")
    assert raw.headers == {"n\\xff": {"\\xfd": b"\xfc"}}


async def test_no_header_can_close_the_connection(arrival, monkeypatch):
    def sized(kind, data):
        return kind + len(data).to_bytes(4) + data

    def nest(depth):
        value = sized(b"S", b"core")
        for _ in range(depth):
            value = sized(b"A", value)
        return value

    async def headers_with(value):
        """pika cannot write these values, so it is given the table ready-made."""
        table = sized(b"", b"\x04kept" + sized(b"S", b"yes") + b"\x03odd" + value)
        with monkeypatch.context() as patch:
            patch.setattr(pika.data, "encode_table", lambda pieces, _: pieces.append(table))
            headers = (await arrival(headers={})).headers
        assert is_plain(headers)
        return headers

    for scale in (10**6, 10**9):
        stamp = b"T" + (int(NOON.timestamp()) * scale).to_bytes(8)
        assert await headers_with(stamp) == {"kept": "yes", "odd": NOON.isoformat()}
    for value in (b"T" + b"\xff" * 8, b"D" + b"\xff" * 5, sized(b"x", b"\xff"), nest(300)):
        assert (await headers_with(value))["kept"] == "yes"
    assert "core" in str((await headers_with(nest(300)))["odd"])
    assert b"core" in (await headers_with(nest(5000)))["headers"]


async def test_a_message_without_an_id_is_still_found_unrouted(broker):
    await broker.declare(ORDERS)
    lost, taken = await broker.publish([RawMessage("nowhere", b""), RawMessage("orders", b"")])
    assert (lost.unrouted, taken) == (True, None)


@pytest.mark.parametrize(
    "arguments",
    [
        {"x-queue-type": "classic"},
        {"x-queue-type": "quorum", "x-delivery-limit": 5},
        {"x-message-ttl": 600_000, "x-dead-letter-exchange": "", "x-dead-letter-routing-key": "7"},
    ],
)
async def test_a_foreign_queue_is_refused_if_it_cannot_keep_order(broker, channel, arguments):
    single = arguments | {"x-single-active-consumer": True}
    for name, given in (("plain", arguments), ("single", single)):
        channel.queue_declare(name, durable=True, arguments=given)
    with pytest.raises(UsageError, match=r"'plain' cannot keep order.*drop order_by"):
        await broker.declare(Subscription("plain", (), foreign=True, ordered=True))
    channel.basic_publish("", "single", b"")
    await take(broker.consumer(Subscription("single", (), foreign=True, ordered=True), "a", 1), 1)


async def test_asking_whether_a_queue_keeps_order_never_creates_it(broker, rabbitmq_url):
    """It can be deleted between the look and the question."""
    connection = await Nodes(rabbitmq_url, 15).connect()
    assert await queue_settings(connection, "absent") == {}
    await connection.close()
    assert await broker.backlog(Subscription("absent", ())) is None


async def test_aio_pika_works_beside_semel_and_still_logs(broker, rabbitmq_url, proxy, caplog):
    await broker.declare(ORDERS)
    await send_with_aio_pika(rabbitmq_url, message_id="7")
    [delivery] = await take(broker.consumer(ORDERS, "a", 1), 1)
    assert delivery.raw == RawMessage("orders", b"body", "7")
    link = proxy(rabbitmq_url)
    link.down()
    with pytest.raises(ConnectionError):
        await aio_pika.connect(link.url)
    assert any(each.name == "aiormq.connection" for each in caplog.records)


async def test_one_id_in_flight_twice_gets_two_right_answers(broker):
    await broker.declare(ORDERS)
    topics = ["nowhere", "orders", "orders", "nowhere", "nowhere"] * 300
    answers = await broker.publish([RawMessage(topic, b"", "same") for topic in topics])
    assert [bool(each and each.unrouted) for each in answers] == [t == "nowhere" for t in topics]
    await await_ready(broker, 600)


async def test_what_amqp_cannot_carry_is_refused_by_name_and_harms_no_other(broker):
    good = RawMessage("orders", b"", "é" * 127 + "x")
    causes = {
        "message id has 256 bytes": replace(good, message_id="é" * 128),
        "topic has 256 bytes": replace(good, topic="é" * 128),
        "content type has 300": replace(good, content_type="x" * 300),
        "header name has 129": replace(good, headers={"h": {"n" * 129: 1}}),
        "'rate' holds inf": replace(good, headers={"rate": [{"top": float("inf")}]}),
        "'CC'": replace(good, headers={"CC": "someone"}),
        "'BCC'": replace(good, headers={"BCC": ["orders"]}),
        "headers take": replace(good, headers={"large": "x" * 140_000}),
        "nan": replace(good, headers={"ratio": float("nan")}),
    }
    await broker.declare(ORDERS)
    first, *refusals, last = await broker.publish([good, *causes.values(), good])
    assert (first, last) == (None, None)
    for cause, refusal in zip(causes, refusals, strict=True):
        assert cause in refusal.error
        assert not refusal.unrouted
    consumer = broker.consumer(ORDERS, "a", 20)
    assert [each.raw for each in await take(consumer, 2, ack=True)] == [good, good]
    await consumer.close()
    await assert_drained(broker)


async def test_a_full_queue_refuses_without_saying_unrouted(broker, channel, brief_elections):
    await broker.declare(ORDERS)
    limits = {"x-max-length": 1, "x-overflow": "reject-publish"}
    channel.queue_declare("small", durable=True, arguments=limits)
    channel.queue_bind("small", "semel", "tight")
    taken, refusal, other = await broker.publish(numbered(2, "tight") + numbered(1))
    assert (taken, other, refusal.unrouted) == (None, None, False)
    assert "full" in refusal.error


async def test_no_message_overtakes_one_that_an_election_nacks(broker, monkeypatch):
    """A queue with no leader nacks the first message that a channel has for it."""
    queue = Subscription("shop.audit", ("b",))
    await broker.declare(ORDERS)
    await broker.declare(queue)
    publish, nacked = aiormq.Channel.basic_publish, []

    async def during_an_election(channel, body, **options):
        if options["routing_key"] == "b" and not nacked:
            nacked.append(body)
            raise aiormq.exceptions.DeliveryError(None, aiormq.spec.Basic.Nack())
        return await publish(channel, body, **options)

    monkeypatch.setattr(aiormq.Channel, "basic_publish", during_an_election)
    assert await broker.publish(numbered(2, start=7) + numbered(3, "b")) == [None] * 5
    assert nacked
    assert numbers(await take(broker.consumer(queue, "a", 3), 3)) == [0, 1, 2]


async def test_an_import_restores_the_first_topic(broker, channel):
    await broker.declare(ORDERS)

    def expire_into(queue):
        return {
            "x-message-ttl": 0,
            "x-dead-letter-exchange": "",
            "x-dead-letter-routing-key": queue,
        }

    channel.queue_declare("dead", durable=True)
    channel.queue_declare("wait", durable=True, arguments=expire_into("dead"))
    channel.queue_declare("work", durable=True, arguments=expire_into("wait"))
    channel.queue_bind("work", "semel", "payments.*")
    channel.basic_publish("", "dead", b"put here")
    channel.basic_publish("semel", "payments.due", b"died twice")
    await await_ready(broker, 2, Subscription("dead", ()))
    deliveries = await take(broker.importer("dead"), 2)
    assert [each.raw.topic for each in deliveries] == ["dead", "payments.due"]


async def test_an_old_delivery_cannot_acknowledge_one_with_its_tag(connect, rabbitmq_url, proxy):
    link = proxy(rabbitmq_url)
    broker = connect(link.url)
    await fill(broker, 2)
    consumer = broker.consumer(ORDERS, "a", 2)
    old = await take(consumer, 2)
    link.cut()
    with pytest.raises(Unavailable):
        await consumer.receive()
    await take(consumer, 2)
    await consumer.ack(old)
    await consumer.close()
    assert numbers(await take(broker.consumer(ORDERS, "b", 100_000), 2)) == [0, 1]


async def test_a_consumer_that_is_never_idle_keeps_its_connection(connect, rabbitmq_url):
    """The server then sends no heartbeats, for longer than aiormq waits for one (6 s)."""
    broker = connect(rabbitmq_url, lease=1)
    await broker.declare(ORDERS)
    consumer = broker.consumer(ORDERS, "a", 1)
    for number in range(80):
        await broker.publish(numbered(1, start=number))
        assert numbers(await take(consumer, 1, ack=True)) == [number]
        await asyncio.sleep(0.1)


async def test_mistakes_are_one_line_with_the_remedy(connect, rabbitmq_url, channel, caplog):
    channel.queue_declare("classic", durable=True)
    mistakes = [
        (rabbitmq_url.replace("swordfish", "swordfish2"), ORDERS, "user and password"),
        (rabbitmq_url + "-absent", ORDERS, "Create the virtual host"),
        (rabbitmq_url + "?auth=external", ORDERS, "auth="),
        (rabbitmq_url, replace(ORDERS, queue="classic"), "'classic'.*queue="),
        (rabbitmq_url, replace(ORDERS, queue="shop.größe"), "größe.*name="),
        (rabbitmq_url, replace(ORDERS, queue="shop.<lambda>"), "lambda.*name="),
        (rabbitmq_url, replace(ORDERS, queue="q" * 256), "255"),
        (rabbitmq_url, replace(ORDERS, queue="amq.book"), "Choose a name"),
        (rabbitmq_url, replace(ORDERS, topics=("é" * 128,)), "255 bytes"),
        (rabbitmq_url.replace("amqp:", "amqps:") + "?cafile=/absent.pem", ORDERS, "cafile"),
    ]
    for url, subscription, remedy in mistakes:
        with pytest.raises(UsageError, match=remedy) as caught:
            await connect(url).declare(subscription)
        assert "swordfish" not in str(caught.value)
        assert "\n" not in str(caught.value)
    with pytest.raises(UsageError, match="exchange="):
        connect(rabbitmq_url, exchange="größe")
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


async def test_a_server_of_another_kind_is_unavailable(connect):
    def greet(_, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with await asyncio.start_server(greet, "127.0.0.1") as server:
        with pytest.raises(Unavailable, match="Check that RabbitMQ is running"):
            await connect(f"amqp://127.0.0.1:{server.sockets[0].getsockname()[1]}/").diagnose()


async def test_missing_permissions_are_named(
    broker, connect, rabbitmq, rabbitmq_url, brief_elections
):
    await broker.declare(Subscription("shop.all", ("#",)))
    user, vhost = uuid.uuid4().hex, rabbitmq_url.rpartition("/")[2]
    rabbitmq.api("PUT", f"users/{user}", json.dumps({"password": "swordfish", "tags": ""}))
    guest = connect(rabbitmq_url.replace("//semel:", f"//{user}:"))
    with pytest.raises(UsageError, match="access to the virtual host"):
        await guest.diagnose()

    rights = {"configure": "^$", "write": ".*", "read": ".*"}
    rabbitmq.api("PUT", f"permissions/{vhost}/{user}", json.dumps(rights))
    rights = {"exchange": "semel", "write": "^orders$", "read": ".*"}
    rabbitmq.api("PUT", f"topic-permissions/{vhost}/{user}", json.dumps(rights))
    with pytest.raises(UsageError, match="Grant the user that permission"):
        await guest.declare(ORDERS)
    # On a long topic 3.10 cuts its reason short, perhaps inside a character, and 4.2 gives none.
    reasons = {"secret": "topic 'secret'", "é" * 125: "rejected", "x" + "é" * 125: "rejected"}
    for topic, reason in reasons.items():
        before, refusal, after = await guest.publish(numbered(1) + numbered(1, topic) + numbered(1))
        assert (before, after) == (None, None)
        assert reason in refusal.error


async def test_a_strict_server_times_out_rejects_and_blocks_without_loss(connect, private_server):
    """One test, since a server takes long to start."""
    settings = {"consumer_timeout": 1000, "max_message_size": 100_000}
    server = private_server(RabbitMQ(settings, advanced={"channel_tick_interval": 200}))
    broker = connect(server.url)
    await fill(broker, 2)

    # A delivery held past consumer_timeout comes again, and the prefetch is whole again.
    consumer = broker.consumer(ORDERS, "a", 2)
    stale = await take(consumer, 2)
    with pytest.raises(Unavailable, match=r"timed out|Timeout"):
        await consumer.receive()
    await consumer.ack(stale)
    assert numbers(await take(consumer, 2, ack=True)) == [0, 1]
    await assert_silent(consumer)
    await consumer.close()

    # A body over max_message_size closes the channel under the other messages in flight.
    large, huge = (RawMessage("orders", bytes(size), "-1") for size in (100_001, 2_000_000))
    answers = await broker.publish([*numbered(3), large, *numbered(3, start=3), huge])
    assert [bool(each) for each in answers] == [0, 0, 0, 1, 0, 0, 0, 1]
    assert "100000" in answers[3].error
    assert "100000" in answers[7].error
    seen = set()
    while seen != set(range(6)):
        seen.update(numbers(batch := await consumer.receive()))
        await consumer.ack(batch)
    await consumer.close()

    # In a disk alarm publishing fails, and consumers go on.
    audit = Subscription("shop.audit", ("audit",))
    await fill(broker, 4, audit)
    server.ctl("set_disk_free_limit", "1000000GB")
    with pytest.raises(Unavailable, match="low on disk"):
        while True:
            await broker.publish(numbered(1))
    await take(broker.consumer(audit, "a", 1), 4, ack=True)
    server.ctl("set_disk_free_limit", "1MB")
    assert await persistently(broker.publish, numbered(1)) == [None]
