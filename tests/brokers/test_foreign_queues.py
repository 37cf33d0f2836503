"""Someone else's queue on RabbitMQ that would lose or strand messages is refused, or warned of."""

import json
import time
import uuid
from contextlib import closing

import pika
import pytest

from semel.brokers.contract import Subscription
from semel.errors import UsageError
from tests.brokers.traffic import ORDERS, take
from tests.test_docs import ROOT, blocks

QUORUM = {"x-queue-type": "quorum"}


def foreign(queue):
    return Subscription(queue, ("#",), foreign=True)


@pytest.fixture
def broker(connect, rabbitmq_url):
    return connect(rabbitmq_url)


@pytest.fixture
def channel(rabbitmq_url):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        yield channel


async def test_a_stream_is_refused_even_to_a_user_who_may_only_read(
    connect, rabbitmq, rabbitmq_url, channel
):
    channel.queue_declare("log", durable=True, arguments={"x-queue-type": "stream"})
    channel.queue_declare("plain", durable=True)
    user, vhost = uuid.uuid4().hex, rabbitmq_url.rpartition("/")[2]
    rabbitmq.api("PUT", f"users/{user}", json.dumps({"password": "swordfish", "tags": ""}))
    rights = {"configure": "^$", "write": "^$", "read": ".*"}
    rabbitmq.api("PUT", f"permissions/{vhost}/{user}", json.dumps(rights))
    for url in (rabbitmq_url, rabbitmq_url.replace("//semel:", f"//{user}:")):
        broker = connect(url)
        with pytest.raises(UsageError, match="queue 'log' is a stream") as refusal:
            await broker.declare(foreign("log"))
        with pytest.raises(UsageError, match="queue 'log' is a stream"):
            await broker.importer("log").receive()
        assert await broker.warnings(foreign("log")) == [str(refusal.value)]
        assert await broker.warnings(foreign("plain")) == []


async def test_each_setting_that_drops_messages_is_named(broker, channel):
    dead_lettered = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "7"}
    several = {"x-expires": 600_000, "x-message-ttl": 0, "x-max-length": 5, "x-max-priority": 3}
    cases = [
        ({}, {}, []),
        ({}, QUORUM | {"x-single-active-consumer": True, "x-delivery-limit": 5}, []),
        ({}, {"x-max-length": 5, "x-overflow": "reject-publish"}, []),
        ({}, {"x-max-length": 5, "x-message-ttl": 5} | dead_lettered, []),
        ({"durable": False, "auto_delete": True}, {}, ["not durable", "auto-delete"]),
        ({}, several, ["600000 ms with no worker", "waited 0 ms", "x-max-length=5"]),
        ({}, QUORUM | {"x-message-ttl": 2**33}, [f"waited {2**33} ms"]),
        ({}, QUORUM | {"x-max-length-bytes": 9, "x-overflow": "drop-head"}, ["bytes=9"]),
    ]
    for number, (flags, arguments, losses) in enumerate(cases):
        channel.queue_declare(f"q{number}", arguments=arguments, **{"durable": True} | flags)
        warnings = await broker.warnings(foreign(f"q{number}"))
        assert len(warnings) == len(losses), warnings
        for warning, loss in zip(warnings, losses, strict=True):
            assert f"'q{number}'" in warning and loss in warning
    await broker.declare(ORDERS)
    assert await broker.warnings(ORDERS) == []


async def test_looking_at_a_queue_neither_takes_a_message_nor_deletes_it(broker, channel):
    channel.queue_declare("brief", durable=True, auto_delete=True)
    channel.basic_publish("", "brief", b"")
    await broker.declare(foreign("brief"))
    assert await broker.warnings(foreign("brief"))
    [delivery] = await take(broker.consumer(foreign("brief"), "a", 1), 1)
    assert not delivery.redelivered


async def test_dramatiqs_delayed_messages_are_reported_and_the_guide_drains_them(
    rabbitmq_url, make_trial, processes, sqlite_url, tmp_path
):
    import dramatiq
    from dramatiq.brokers.rabbitmq import RabbitmqBroker

    with closing(RabbitmqBroker(url=rabbitmq_url, confirm_delivery=True)) as theirs:
        book = dramatiq.actor(lambda payment: None, actor_name="book", broker=theirs)
        book.send({"id": "now"})
        book.send_with_options(args=({"id": "overdue"},), delay=1)
        later = book.send_with_options(args=({"id": "later"},), delay=3000)
    trial = make_trial(rabbitmq_url)
    await trial.app.execute("create table ledger (entry text)")
    urls = {"SEMEL_BROKER": rabbitmq_url, "SEMEL_STORE": sqlite_url}
    pages = (ROOT / "docs").rglob("*.md")
    [recipe] = (one for page in pages for one in blocks(page, "python") if "default.DQ" in one)
    guide = f"from semel import App\napp = App('billing')\n{recipe}"
    (tmp_path / "billing.py").write_text(guide)
    (tmp_path / "unaware.py").write_text(guide.rpartition("@app.handler")[0])

    warning = "'default.DQ' holds 2 messages and has no consumer"
    doctor = processes.semel("doctor", "--app", "unaware", **urls)
    assert await doctor.exited() == 1
    assert warning in doctor.output
    worker = processes.semel("run", "unaware", "--drain", **urls)
    assert await worker.exited() == 0
    assert warning in worker.log

    worker = processes.semel("run", "billing", "--drain", **urls)
    assert await worker.exited() == 0
    assert time.time() > later.options["eta"] / 1000
    assert await trial.ledger() == ["later", "now", "overdue"]
    assert "has no consumer" not in worker.log
