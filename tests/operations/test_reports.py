"""Status, inspection and the doctor."""

from datetime import timedelta

import pytest

from semel import Retry, RetryLater
from semel.brokers.contract import RawMessage
from semel.dedupe.model import Member
from semel.operations.doctor import examine
from semel.operations.inspection import inspect
from semel.operations.status import status, workers
from tests.operations.shop import Shop
from tests.servers import Redis
from tests.waiting import eventually


async def test_status_counts_messages_wherever_they_are(shop):
    await shop.send("dead", "waiting")
    await shop.dead_letters.replay("waiting")
    for id in "abc":
        await shop.app.publish("orders", {}, id=id)
    await shop.trial.store.workers.join(Member("killed", "p", "host", 1, ("book",), lease=1e-6))
    report = await status(shop.services)
    [book] = report.handlers
    assert (book.backlog, book.running, book.waiting, book.dead, book.workers) == (3, 0, 1, 1, 0)
    assert [(worker.id, worker.live) for worker in report.workers] == [("killed", False)]


async def test_status_shows_live_workers_and_former_handlers(local_shop, make_trial):
    async with local_shop.trial.running():
        await eventually(lambda: workers(local_shop.services))
        report = await status(make_trial().services)
    assert [(one.name, one.in_app, one.workers) for one in report.handlers] == [("book", False, 1)]


@pytest.mark.parametrize("broker_url", ["rabbitmq", "redis"], indirect=True)
async def test_status_and_doctor_work_while_the_broker_is_down(broker_url, make_trial, proxy):
    link = proxy(broker_url)
    link.down()
    shop = Shop(make_trial(broker=link.url))
    await shop.stock(2)
    report = await status(shop.services)
    assert [(one.backlog, one.dead) for one in report.handlers] == [(None, 2)]
    assert await examine(shop.services) == [report.broker_error]


async def test_inspect_finds_a_message_in_every_handler(shop):
    async def later(order):
        raise RetryLater(3600)

    shop.app.handler("orders", name="later")(later)
    shop.app.handler("orders", name="by_field", id="order", ttl=60)(lambda order: None)
    shop.app.handler("#", name="wild", id="order")(lambda order: None)
    async with shop.trial.running():
        await shop.app.publish("orders", {"order": "m"}, id="m")
        await shop.trial.settled(4)
    message_statuses = {
        message_status.handler: message_status
        for message_status in await inspect(shop.services, "m")
    }
    states = {name: message_status.state for name, message_status in message_statuses.items()}
    assert states == {"book": "dead", "later": "waiting", "by_field": "done"}
    assert message_statuses["by_field"].expires_at - message_statuses[
        "by_field"
    ].since == timedelta(seconds=60)
    assert message_statuses["later"].due_at - message_statuses["later"].since == timedelta(hours=1)
    assert [failure.error for failure in message_statuses["book"].history] == ["closed"]
    assert len(await inspect(shop.services, "m", ["orders"])) == 4
    assert await inspect(shop.services, message_statuses["book"].id) == [message_statuses["book"]]


async def test_inspect_shows_a_conflict_beside_the_record_of_a_former_handler(
    local_shop, make_trial
):
    local_shop.error = None
    await local_shop.send("m")
    await local_shop.send_raw_messages(RawMessage("orders", b"{}", "m"))
    message_statuses = await inspect(make_trial().services, "m")
    assert [
        (message_status.state, message_status.reason) for message_status in message_statuses
    ] == [("done", None), ("dead", "conflict")]


async def test_doctor_names_a_backlog_until_a_worker_runs(local_shop):
    assert await examine(local_shop.services) == []
    await local_shop.app.publish("orders", {}, id="m")
    [finding] = await examine(local_shop.services)
    assert "'book' has 1 message and no worker" in finding
    await local_shop.fix()
    assert await examine(local_shop.services) == []


async def test_doctor_calls_timers_timers(make_trial):
    trial = make_trial()

    @trial.app.handler("t")
    async def remind(payload, ctx):
        ctx.publish("t", {}, delay=3600)

    await trial.app.publish("t", {}, id="m")
    await trial.drain(due_only=True)
    [finding] = await examine(trial.services)
    assert "1 pending timer and no worker" in finding


async def test_doctor_names_every_fault_at_once(private_server, make_trial):
    url = private_server(Redis({"maxmemory-policy": "allkeys-lru", "appendonly": "no"})).url
    shop = Shop(make_trial(broker=url, store=url, ttl=60, retry=Retry()))
    findings = " ".join(await examine(shop.services))
    for fault in ("noeviction", "appendonly", "evict whole streams", "shorter than its retries"):
        assert fault in findings
