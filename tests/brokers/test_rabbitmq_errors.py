"""Each error of RabbitMQ is an outage, a mistake in the configuration, a message's, or unknown."""

import asyncio
import json
from contextlib import asynccontextmanager

import pamqp.exceptions
import pamqp.frame
import pika
import pytest
from msgspec.structs import replace
from pamqp.commands import Connection

from semel import errors
from semel.brokers.contract import Subscription
from semel.errors import Unavailable, UsageError
from tests.brokers.traffic import ORDERS, fill, numbered, take
from tests.waiting import eventually

THEIRS = Subscription("theirs", ("#",), foreign=True)


@pytest.fixture
def channel(rabbitmq_url):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq_url)) as connection:
        yield connection.channel()


@asynccontextmanager
async def closing_with(code, text):
    """The URL of a server that lets a client in, and answers its first request with this."""

    async def serve(reader, writer):
        async def skip_frame():
            await reader.readexactly(int.from_bytes((await reader.readexactly(7))[3:]) + 1)

        await reader.readexactly(8)
        for reply, requests in [
            (Connection.Start(server_properties={"capabilities": {}}, mechanisms="PLAIN"), 1),
            (Connection.Tune(frame_max=131072), 2),
            (Connection.OpenOk(), 1),
            (Connection.Close(code, text, 0, 0), 0),
        ]:
            writer.write(pamqp.frame.marshal(reply, 0))
            for _ in range(requests):
                await skip_frame()
        await reader.read(1)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        yield f"amqp://127.0.0.1:{server.sockets[0].getsockname()[1]}/"


def test_every_reply_code_has_a_kind_whatever_its_text():
    from semel.brokers.rabbitmq.faults import REPLIES

    assert set(REPLIES) == set(pamqp.exceptions.CLASS_MAPPING)
    assert all(list(phrases)[-1] == "" for phrases in REPLIES.values())


@pytest.mark.parametrize(
    ("code", "text", "kind"),
    [
        (320, "CONNECTION_FORCED - Node was put into maintenance mode", "Unavailable"),
        (404, "NOT_FOUND - home node 'a@b' of durable queue 'q' is down", "Unavailable"),
        (406, "PRECONDITION_FAILED - delivery acknowledgement timed out", "Unavailable"),
        (506, "RESOURCE_ERROR - no room", "Unavailable"),
        (530, "NOT_ALLOWED - number of channels has reached the maximum", "Unavailable"),
        (541, "INTERNAL_ERROR - timed out consuming from quorum queue 'q'", "Unavailable"),
        (402, "INVALID_PATH - no such path", "UsageError"),
        (503, "COMMAND_INVALID - unknown exchange type 'x-delayed-message'", "UsageError"),
        (540, "NOT_IMPLEMENTED - prefetch_size!=0", "UsageError"),
        (505, "UNEXPECTED_FRAME - expected content header", "UnknownError"),
        (541, "INTERNAL_ERROR", "UnknownError"),
        (599, "NOVELTY - from a later version", "UnknownError"),
    ],
)
async def test_a_reply_has_its_kind_and_keeps_the_servers_words(connect, code, text, kind):
    async with closing_with(code, text) as url:
        with pytest.raises(errors.SemelError) as caught:
            await connect(url).declare(ORDERS)
    assert type(caught.value).__name__ == kind
    assert text in str(caught.value)
    assert text in caught.value.__cause__.args


async def test_an_error_of_the_client_library_is_unknown(connect, rabbitmq_url, monkeypatch):
    async def broken(*_, **__):
        raise KeyError("a bug")

    monkeypatch.setattr("aiormq.Channel.queue_bind", broken)
    with pytest.raises(Unavailable, match="KeyError: 'a bug'") as caught:
        await connect(rabbitmq_url).declare(ORDERS)
    assert (type(caught.value), type(caught.value.__cause__)) == (errors.UnknownError, KeyError)


async def test_a_queue_that_another_client_keeps_to_itself_is_no_outage(
    connect, rabbitmq_url, channel
):
    broker = connect(rabbitmq_url)
    channel.queue_declare("private", exclusive=True)
    with pytest.raises(UsageError, match=r"RESOURCE_LOCKED.*without exclusive"):
        await broker.declare(replace(THEIRS, queue="private"))
    channel.queue_declare("theirs", durable=True)
    channel.basic_consume("theirs", print, exclusive=True)
    with pytest.raises(UsageError, match="Stop the queue's exclusive consumer"):
        await broker.consumer(THEIRS, "a", 1).receive()


async def test_an_exchange_that_cannot_serve_is_no_outage(connect, rabbitmq_url, channel):
    channel.exchange_declare("inner", "topic", internal=True)
    with pytest.raises(UsageError, match="not internal"):
        await connect(rabbitmq_url, exchange="inner").publish(numbered(1))
    channel.exchange_declare("exact", "direct")
    patterned = replace(ORDERS, topics=("orders", "orders.*"))
    with pytest.raises(UsageError, match=r"direct exchange, so nothing matches 'orders\.\*'"):
        await connect(rabbitmq_url, exchange="exact").declare(patterned)
    channel.exchange_declare("passing", "topic", durable=False)
    await connect(rabbitmq_url, exchange="passing").declare(patterned)


async def test_a_mistake_in_the_url_is_no_outage(connect, rabbitmq_url, tmp_path):
    (tmp_path / "junk.pem").write_text("junk")
    secure = rabbitmq_url.replace("amqp:", "amqps:")
    for url, remedy in {
        f"{rabbitmq_url}?heartbeat=5&ca_file=x": "unknown option 'ca_file'.*cafile",
        secure: "serves TLS on that port",
        f"{secure}?cafile={tmp_path}": "its cafile",
        f"{secure}?cafile={tmp_path}/junk.pem": "its cafile",
        f"{secure}?certfile={tmp_path}/junk.pem": "its cafile",
        f"{secure}?cadata=abc": "its cafile",
    }.items():
        with pytest.raises(UsageError, match=remedy):
            await connect(url).declare(ORDERS)


async def test_a_limit_on_connections_passes_and_one_on_queues_does_not(
    connect, rabbitmq, rabbitmq_url
):
    limits = f"vhost-limits/{rabbitmq_url.rpartition('/')[2]}"
    broker = connect(rabbitmq_url)
    rabbitmq.api("PUT", f"{limits}/max-connections", json.dumps({"value": 0}))
    with pytest.raises(Unavailable, match="connection limit"):
        await broker.declare(ORDERS)
    rabbitmq.api("DELETE", f"{limits}/max-connections")
    rabbitmq.api("PUT", f"{limits}/max-queues", json.dumps({"value": 0}))
    with pytest.raises(UsageError, match="queue limit"):
        await broker.declare(ORDERS)


async def test_a_queue_with_no_leader_is_an_outage(connect, rabbitmq, rabbitmq_url):
    vhost = rabbitmq_url.rpartition("/")[2]
    queue = f'rabbit_misc:r(<<"{vhost}">>, queue, <<"{ORDERS.queue}">>)'
    member = f"amqqueue:get_pid(element(2, rabbit_amqqueue:lookup({queue})))"
    broker = connect(rabbitmq_url)
    await fill(broker, 1)
    consumer = broker.consumer(ORDERS, "a", 1)
    await asyncio.to_thread(rabbitmq.ctl, "eval", f"ra:stop_server(quorum_queues, {member}).")
    with pytest.raises(Unavailable):
        await consumer.receive()
    await asyncio.to_thread(rabbitmq.ctl, "eval", f"ra:restart_server(quorum_queues, {member}).")

    async def is_served():
        try:
            return await take(consumer, 1)
        except Unavailable:
            return False

    await eventually(is_served)
