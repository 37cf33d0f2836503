"""When a task runs, and which calls are one."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest

from semel import App, Context, Retry, RetryLater
from semel.operations.inspection import inspect
from semel.testing import Harness, crashtest

DAY = 86400

app = App("shop", id="not.for.tasks", retry=Retry(2, first=60, give_up_after=3600))


@app.lifespan
async def ledger(app):
    await app.execute("create table if not exists ledger (order_id integer, amount text)")
    yield []


@app.celery_task("pay")
async def pay(order_id: int, amount: Decimal = Decimal(1), *, ctx: Context):
    if ctx.state:
        raise ctx.state.pop()
    ctx.stage("insert into ledger values ($1, $2)", order_id, str(amount))


@app.celery_task("ship", id="order_id")
async def ship(order_id: int): ...


async def after(harness, seconds):
    await harness.advance(seconds)
    return [one.reason or one.outcome for one in await harness.drain()]


async def test_wait_for_the_eta_is_no_attempt_and_does_not_count_as_deferred(client, deliver):
    async with Harness(app, state=[RetryLater(60)]) as harness:
        client.send_task("pay", [1], eta=harness.now + timedelta(days=30))
        assert (await deliver(harness)).outcome == "waiting"
        assert await after(harness, 30 * DAY - 1) == []
        assert await after(harness, 1) == ["waiting"]
        assert await after(harness, 60) == ["done"]
        assert harness.results[-1].attempt == 1


async def test_eta_without_a_time_zone_is_utc_and_one_in_the_past_is_now(client, deliver):
    now = datetime(2031, 1, 1, tzinfo=UTC)
    async with Harness(app, now=now) as harness:
        for hours in (-1, 1):
            client.send_task("pay", [1], eta=now.replace(tzinfo=None) + timedelta(hours=hours))
        assert [(await deliver(harness)).outcome for _ in range(2)] == ["done", "waiting"]
        assert (await after(harness, 3599), await after(harness, 1)) == ([], ["done"])


async def test_waiting_tasks_hold_no_delivery_and_block_no_other(trial):
    @trial.app.celery_task("pay", concurrency=1, prefetch=1, rate="1/h")
    async def pay(order_id: str, ctx):
        trial.book(ctx, order_id)

    @trial.app.celery_task("ship", concurrency=1, prefetch=1)
    async def ship(order_id: str, ctx):
        trial.book(ctx, order_id)

    eta = datetime.now(UTC) + timedelta(days=2)
    for id in ("a", "b", "a"):
        await trial.app.publish("pay", [[id], {}], id, {"eta": eta})
    await trial.app.publish("pay", [["now"], {}])
    await trial.app.publish("ship", [["later"], {}], headers={"eta": eta - timedelta(days=1)})
    await trial.drain(due_only=True)
    assert await trial.ledger() == ["now"]
    [waiting] = await inspect(trial.services, "a")
    assert (waiting.state, waiting.attempts, waiting.history) == ("waiting", 0, [])
    assert abs(waiting.due_at - eta) < timedelta(seconds=30)
    await trial.store.advance(DAY)
    await trial.drain(due_only=True)
    assert await trial.ledger() == ["later", "now"]


async def test_retry_by_a_filter_leaves_a_task_that_waits_for_its_eta(client, deliver):
    async with Harness(app, state=[RetryLater(600)]) as harness:
        client.send_task("pay", [1], countdown=DAY, task_id="tomorrow")
        client.send_task("pay", [2])
        assert [(await deliver(harness)).outcome for _ in range(2)] == ["waiting"] * 2
        assert (await app.messages.retry(handler="pay")).count == 1
        await harness.drain()
        assert await harness.fetch("select order_id from ledger") == [(2,)]
        assert (await app.messages.retry("tomorrow")).count == 1


async def test_task_never_starts_after_it_expires_unless_a_replay_is_forced(client, deliver):
    async with Harness(app, state=(faults := [])) as harness:
        soon, late = (harness.now + timedelta(seconds=seconds) for seconds in (10, 20))
        client.send_task("pay", [1], expires=soon)
        client.send_task("pay", [2], eta=late, expires=soon)
        client.send_task("pay", [3], eta=soon, expires=late)
        results = [await deliver(harness) for _ in range(3)]
        assert [one.reason or one.outcome for one in results] == ["done", "expired", "waiting"]
        faults.append(OSError())
        client.send_task("pay", [4], expires=late)
        await deliver(harness)
        assert await after(harness, 60) == ["expired", "expired"]

        assert (await app.dead_letters.replay(all=True)).count == 0
        faults.append(OSError())
        assert (await app.dead_letters.replay(all=True, force=True)).count == 3
        await harness.drain()
        assert await after(harness, 60) == ["done"]
        assert await harness.fetchval("select sum(order_id) from ledger") == 10


@pytest.mark.parametrize(
    ("again", "end"),
    [
        ({"args": [1, Decimal("2.50")]}, "duplicate"),
        ({"args": [1], "kwargs": {"amount": Decimal("2.50")}, "countdown": 5}, "duplicate"),
        ({"args": [1, Decimal("2.51")]}, "conflict"),
    ],
)
async def test_celerys_retry_is_a_copy_of_its_task_unless_its_arguments_differ(
    client, deliver, again, end
):
    client.send_task("pay", [1, Decimal("2.50")], task_id="t-1")
    client.send_task("pay", task_id="t-1", retries=1, **again)
    async with Harness(app) as harness:
        await deliver(harness)
        result = await deliver(harness)
        assert (result.reason or result.outcome) == end
        assert await harness.fetch("select * from ledger") == [(1, "2.50")]


async def test_id_can_name_an_argument_so_that_two_calls_are_one(client, deliver):
    client.send_task("ship", [1])
    client.send_task("ship", [], {"order_id": 1})
    async with Harness(app) as harness:
        assert [(await deliver(harness)).outcome for _ in range(2)] == ["done", "duplicate"]


def test_delayed_task_survives_a_kill_at_every_boundary():
    eta = (datetime.now(UTC) + timedelta(seconds=30)).isoformat()
    report = crashtest(app, [{"topic": "pay", "payload": [[1], {}], "headers": {"eta": eta}}])
    assert len(report.trials) >= 6
