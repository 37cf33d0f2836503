"""A URL of several nodes, and what a cluster or a hosted plan does, shown on one server."""

import asyncio
import json
import socket
import time
import uuid
from urllib.parse import urlsplit

import aiormq
import pika
import pytest
from aiormq.exceptions import DeliveryError
from pamqp.commands import Basic

from semel.brokers.contract import Backlog, Subscription
from semel.errors import SemelError, Unavailable, UsageError
from tests.brokers.traffic import ORDERS, fill, numbered, numbers, take

THEIRS = Subscription("theirs", ("#",), foreign=True)


def listing(url, *ports):
    hosts = ",".join(f"127.0.0.1:{port}" for port in ports)
    return url.replace(f"127.0.0.1:{urlsplit(url).port}", hosts)


@pytest.fixture
def silent():
    """A socket that takes connections, and says nothing."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture
def channel(rabbitmq_url):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


async def test_a_dead_and_a_silent_node_are_passed_over_and_not_tried_again(
    connect, rabbitmq, rabbitmq_url, proxy, silent, monkeypatch
):
    (dead := proxy(rabbitmq_url)).down()
    monkeypatch.setattr("semel.brokers.rabbitmq.nodes._CONNECT_TIMEOUT", 1000)
    broker = connect(listing(rabbitmq_url, dead.port, silent.getsockname()[1], rabbitmq.port))
    await broker.declare(ORDERS)
    silent.accept()[0].close()
    monkeypatch.setattr("semel.brokers.rabbitmq.nodes._HEAD_START", 1000)
    await fill(broker, 1)
    await take(broker.consumer(ORDERS, "a", 1), 1)
    with pytest.raises(BlockingIOError):
        silent.accept()


async def test_when_no_node_serves_each_is_named_and_a_refusal_counts_most(
    connect, rabbitmq, rabbitmq_url, proxy
):
    one, two = proxy(rabbitmq_url), proxy(rabbitmq_url)
    one.down()
    two.down()
    with pytest.raises(Unavailable, match=f"{one.port}: Conn.*{two.port}: Conn"):
        await connect(listing(rabbitmq_url, one.port, two.port)).diagnose()
    wrong = listing(rabbitmq_url.replace("swordfish", "pike"), one.port, rabbitmq.port, two.port)
    with pytest.raises(UsageError, match="user and password"):
        await connect(wrong).diagnose()


async def test_every_kind_of_connection_notices_silence(connect, rabbitmq_url, proxy, monkeypatch):
    monkeypatch.setattr("semel.brokers.rabbitmq.nodes._SHORTEST_REPLY_TIMEOUT", 1000)
    link = proxy(rabbitmq_url)
    broker = connect(link.url, lease=2)
    await fill(broker, 1)
    consumer = broker.consumer(ORDERS, "a", 5)
    await take(consumer, 1)
    link.silence()
    calls = consumer.receive(), broker.publish(numbered(1)), broker.backlog(ORDERS)
    for error in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(error, Unavailable) and "silent for 2.5 s" in str(error)
    assert await broker.publish(numbered(1, start=1)) == [None]
    assert sorted(numbers(await take(consumer, 2))) == [0, 1]


async def test_a_producer_whose_loop_stood_still_connects_anew(connect, rabbitmq_url):
    broker = connect(rabbitmq_url, lease=1)
    await fill(broker, 1)
    time.sleep(3.6)
    assert await broker.publish(numbered(1)) == [None]


@pytest.mark.parametrize("error", [DeliveryError(None, Basic.Nack()), KeyError("a crash")])
async def test_what_an_election_does_to_a_publish_refuses_and_reorders_nothing(
    connect, rabbitmq_url, monkeypatch, error
):
    errors, publish = [error] * 3, aiormq.Channel.basic_publish

    async def electing(*arguments, **options):
        if errors:
            raise errors.pop()
        return await publish(*arguments, **options)

    monkeypatch.setattr(aiormq.Channel, "basic_publish", electing)
    await fill(broker := connect(rabbitmq_url), 5)
    assert numbers(await take(broker.consumer(ORDERS, "a", 5), 5)) == [0, 1, 2, 3, 4]


async def test_a_nacked_message_that_was_overtaken_is_refused_and_not_sent_late(
    connect, rabbitmq_url, monkeypatch
):
    await fill(broker := connect(rabbitmq_url), 1)
    nacks, publish = [True, False, True], aiormq.Channel.basic_publish

    async def electing(*arguments, **options):
        if nacks and nacks.pop(0):
            raise DeliveryError(None, Basic.Nack())
        return await publish(*arguments, **options)

    monkeypatch.setattr(aiormq.Channel, "basic_publish", electing)
    assert list(map(bool, await broker.publish(numbered(3, start=1)))) == [True, False, False]
    assert numbers(await take(broker.consumer(ORDERS, "a", 5), 3)) == [0, 2, 3]


async def test_the_server_never_counts_more_than_the_largest_prefetch(connect, rabbitmq_url):
    await fill(broker := connect(rabbitmq_url), 1500)
    consumer, held, acknowledged, peak = broker.consumer(ORDERS, "a", 100), [], 0, 0
    for size in [40, 100, 100, 3, 100, 70, 10, 100] * 4:
        consumer.resize(size)
        try:
            while True:
                held += await asyncio.wait_for(consumer.receive(), 0.03)
        except TimeoutError:
            peak = max(peak, 1500 - acknowledged - (await broker.backlog(ORDERS)).ready)
        done, held = held[: len(held) // 2 + 1], held[len(held) // 2 + 1 :]
        await consumer.ack(done)
        acknowledged += len(done)
    assert 50 < peak <= 100


async def test_a_user_who_may_not_declare_passively_still_reads_and_writes(
    connect, rabbitmq, rabbitmq_url, channel, make_trial, monkeypatch
):
    """RabbitMQ 4.2.6 and 4.3.0 check a passive declare as all versions check an active one."""

    def never_passive(declare):
        return lambda *arguments, **options: declare(*arguments, **options | {"passive": False})

    for name in ("queue_declare", "exchange_declare"):
        monkeypatch.setattr(aiormq.Channel, name, never_passive(getattr(aiormq.Channel, name)))
    channel.exchange_declare("semel", "topic", durable=True)
    channel.queue_declare("theirs", durable=True)
    channel.queue_bind("theirs", "semel", "#")
    user, vhost = uuid.uuid4().hex, rabbitmq_url.rpartition("/")[2]
    rabbitmq.api("PUT", f"users/{user}", json.dumps({"password": "swordfish", "tags": ""}))
    rights = {"configure": "^$", "write": "^semel$", "read": "^(theirs|absent)$"}
    rabbitmq.api("PUT", f"permissions/{vhost}/{user}", json.dumps(rights))
    broker = connect(url := rabbitmq_url.replace("//semel:", f"//{user}:"))
    assert await broker.backlog(THEIRS) == Backlog(None, None)
    assert await broker.warnings(THEIRS) == []
    for name, remedy in {"absent": "has no queue", "forbidden": "Grant the user"}.items():
        with pytest.raises(UsageError, match=remedy):
            await broker.consumer(Subscription(name, (), foreign=True), "a", 1).receive()

    trial = make_trial(broker=url)

    @trial.app.handler("#", queue="theirs")
    async def book(payload, ctx):
        trial.book(ctx, "booked")

    async with trial.app, trial.running():
        await trial.app.publish("t", {})
        await trial.settled(1)
    assert await trial.ledger() == ["booked"]
    with pytest.raises(SemelError, match="count queue 'theirs'"):
        await trial.drain()


async def test_a_queue_with_too_few_copies_is_a_finding_only_on_a_cluster(
    connect, rabbitmq, rabbitmq_url, channel
):
    channel.queue_declare("theirs", durable=True)
    channel.queue_declare("safe", durable=True, arguments={"x-queue-type": "quorum"})
    assert await connect(rabbitmq_url).warnings(THEIRS) == []
    broker = connect(listing(rabbitmq_url, rabbitmq.port, rabbitmq.port))
    [warning] = await broker.warnings(THEIRS)
    assert "x-queue-type=quorum" in warning
    assert await broker.warnings(Subscription("safe", (), foreign=True)) == []
    arguments = {"x-queue-type": "quorum", "x-quorum-initial-group-size": 1}
    channel.queue_declare("lone", durable=True, arguments=arguments)
    [warning] = await broker.warnings(Subscription("lone", (), foreign=True))
    assert "declared with 1 member," in warning


async def test_doctor_names_each_node_that_is_out_and_a_cluster_of_two(
    connect, rabbitmq, rabbitmq_url, proxy, silent
):
    (dead := proxy(rabbitmq_url)).down()
    live, mute = rabbitmq.port, silent.getsockname()[1]
    first, second = await connect(listing(rabbitmq_url, live, dead.port, mute)).diagnose()
    assert f"node 127.0.0.1:{dead.port} cannot be used" in first
    assert f"node 127.0.0.1:{mute} cannot be used (no answer" in second
    [finding] = await connect(listing(rabbitmq_url, live, live)).diagnose()
    assert "lists two nodes" in finding and "swordfish" not in finding
    assert await connect(listing(rabbitmq_url, live, live, live)).diagnose() == []
