"""Schedules and drains on real workers, by the store's real clock."""

import asyncio
import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise

import msgspec
import pytest

from semel import RetryLater, UsageError
from semel.dedupe.model import Bookmark
from semel.operations.handlers import retire
from semel.operations.status import status
from semel.runtime import scheduler
from semel.runtime.drain import Stuck
from tests.trial import on_sql
from tests.waiting import eventually


@pytest.fixture
def scheduled(make_trial, store_url):
    def make(*cron, **options):
        trial = make_trial(store=store_url)

        @trial.app.schedule(*cron, **options)
        async def job(tick: datetime, ctx):
            trial.book(ctx, tick.isoformat(timespec="milliseconds"))

        return trial

    return make


async def ticks_of(trial):
    return list(map(datetime.fromisoformat, await trial.ledger()))


async def move_back(trial, **downtime):
    """As if no worker had run for so long."""
    [bookmark] = (await trial.store.schedules.read())[0].values()
    old = scheduler.position_in(bookmark)
    earlier = msgspec.structs.replace(old, through=old.through - timedelta(**downtime))
    data = msgspec.msgpack.encode(earlier)
    assert await trial.store.schedules.swap("job", Bookmark(bookmark.version + 1, data), None)


def join_late(monkeypatch, workers):
    join = workers.join

    async def late(self, member):
        await asyncio.sleep(0.4)
        await join(self, member)

    monkeypatch.setattr(workers, "join", late)


async def test_each_tick_takes_effect_once_on_several_workers(scheduled):
    one, other = scheduled(every=0.1), scheduled(every=0.1)
    async with one.running(), other.running():
        await eventually(lambda: len(one.outcomes) + len(other.outcomes) >= 10)
    ticks = (await ticks_of(one))[:5]
    assert {later - earlier for earlier, later in pairwise(ticks)} == {timedelta(seconds=0.1)}


@pytest.mark.parametrize(("catch_up", "count"), [("latest", 1), ("all", 3), ("none", 0)])
async def test_drain_catches_up_and_waits_for_no_future_tick(scheduled, catch_up, count):
    trial = scheduled(f"0 {(datetime.now(UTC).hour + 12) % 24} * * *", catch_up=catch_up)
    await trial.drain()
    await move_back(trial, days=3)
    await trial.drain()
    await trial.drain()
    assert len(await trial.ledger()) == count
    [shown] = (await status(trial.services)).schedules
    assert shown.last_tick == max(await ticks_of(trial), default=None)
    assert timedelta(hours=10) < shown.next_tick - datetime.now(UTC) < timedelta(hours=13)


async def test_changed_schedule_starts_from_now(scheduled):
    await (old := scheduled("0 3 1 1 *", catch_up="all")).drain()
    await move_back(old, days=30)
    began = await old.store.now()
    await (new := scheduled("0 * * * *", catch_up="all")).drain()
    assert all(tick > began for tick in await ticks_of(new))


async def test_in_a_deploy_the_newer_schedule_counts_while_its_worker_lives(
    scheduled, caplog, monkeypatch
):
    old, new = scheduled(every=0.1), scheduled("0 3 1 1 *")
    async with old.running():
        await old.settled(1)
        join_late(monkeypatch, type(old.store.workers))
        async with new.running():
            await eventually(lambda: "as a newer worker has it" in caplog.text)
            stored = (await old.store.schedules.read())[0]
            await asyncio.sleep(0.3)
            assert (await old.store.schedules.read())[0] == stored
        await old.settled(len(old.outcomes) + 3)


async def test_newer_schedule_counts_until_the_last_of_its_workers_has_gone(scheduled, caplog):
    old, new = scheduled("0 3 1 1 *"), scheduled(every=0.1)
    async with old.running():
        await eventually(lambda: old.worker.wake() or not old.worker.is_ticking)
        async with new.running():
            await eventually(lambda: old.worker.wake() or "newer worker" in caplog.text)
            await scheduled(every=0.1).drain()
            old.worker.wake()
            await asyncio.sleep(0.3)
            [shown] = (await status(new.services)).schedules
            assert shown.next_tick


async def test_schedule_goes_on_if_the_store_forgets_it_under_a_worker(scheduled):
    """As when it is retired while that worker is silent, or a failover loses its registration."""
    trial = scheduled(every=0.1)
    async with trial.running():
        await trial.settled(1)
        await trial.store.handlers.forget("job")
        await trial.settled(len(trial.outcomes) + 3)
    assert [one.name for one in await trial.store.handlers.known()] == ["job"]


async def test_removed_schedule_stops_and_is_shown_until_it_is_retired(scheduled, trial):
    await (old := scheduled(every=3600)).drain()
    await move_back(old, days=1)
    await trial.drain()
    report = await status(trial.services)
    assert [(one.name, one.in_app, one.waiting) for one in report.handlers] == [("job", False, 0)]
    assert [(one.handler, one.next_tick) for one in report.schedules] == [("job", None)]
    assert (await retire(trial.services, "job")).was_schedule
    assert (await status(trial.services)).schedules == []


async def test_handler_cannot_silently_become_a_schedule(scheduled, trial):
    trial.app.handler("t", name="job")(lambda payload: None)
    await trial.drain()
    with pytest.raises(UsageError, match="has moved from queue"):
        await scheduled(every=5).drain()


SKEWED = """
import datetime, time
real_time, real_ns = time.time, time.time_ns
time.time = lambda: real_time() + {skew}
time.time_ns = lambda: real_ns() + {skew} * 10**9

class Skewed(datetime.datetime):
    @classmethod
    def now(cls, tz=None):
        return datetime.datetime.fromtimestamp(time.time(), tz)

import sys, semel
for name, module in list(sys.modules.items()):
    if name.startswith("semel.runtime") and hasattr(module, "datetime"):
        module.datetime = Skewed
app = semel.App("shop")

@app.schedule(every=0.2)
async def job(tick, ctx):
    ctx.stage({statement}, tick.isoformat(timespec="milliseconds"))
"""


@pytest.mark.parametrize("store_url", ["postgres", "redis"], indirect=True)
async def test_workers_whose_clocks_disagree_tick_by_the_stores(
    trial, store_url, processes, tmp_path
):
    await trial.drain()
    statement = '"RPUSH", "ledger"' if trial.on_redis else '"insert into ledger values ($1)"'
    urls = {"SEMEL_STORE": store_url, "SEMEL_BROKER": f"sqlite:///{tmp_path}/skewed.db"}
    began, workers = await trial.store.now(), []
    for name, skew in ("fast", 3600), ("slow", -3600):
        (tmp_path / f"{name}.py").write_text(SKEWED.format(skew=skew, statement=statement))
        workers.append(processes.semel("run", f"{name}:app", **urls))
    for worker in workers:
        await worker.logged("is running")
    both_up = await trial.store.now()

    async def recent():
        ticks = [tick for tick in await ticks_of(trial) if tick > both_up]
        return len(ticks) > 8 and ticks[:5]

    gaps = {later - earlier for earlier, later in pairwise(await eventually(recent))}
    assert gaps == {timedelta(seconds=0.2)}
    ticks = await ticks_of(trial)
    assert began < ticks[0] <= ticks[-1] <= await trial.store.now()


async def test_due_only_drain_leaves_timers_and_later_retries(trial):
    @trial.app.handler("t")
    async def book(payload, ctx):
        if ctx.message.id == "m":
            ctx.publish("t", {}, id="now")
            ctx.publish("t", {}, id="timer", delay=600)
        elif ctx.message.id == "retry" and not await trial.ledger():
            raise RetryLater(600)
        trial.book(ctx, ctx.message.id)

    for id, booked in ("retry", []), ("m", ["m", "now"]):
        await trial.app.publish("t", {}, id=id)
        await trial.drain(due_only=True)
        assert await trial.ledger() == booked
    await trial.store.advance(600)
    await trial.drain(due_only=True)
    assert await trial.ledger() == ["m", "now", "retry", "timer"]


async def test_drain_says_once_that_it_waits_for_timers(make_trial, caplog):
    trial = make_trial()
    caplog.set_level("INFO", "semel")

    @trial.app.handler("t")
    async def book(payload, ctx):
        if ctx.message.id == "m":
            ctx.publish("t", {}, id="timer", at=datetime(2100, 1, 2, tzinfo=UTC))

    await trial.app.publish("t", {}, id="m")
    draining = asyncio.create_task(trial.drain())
    await eventually(lambda: "the next is due at 2100-01-02 00:00:00 UTC" in caplog.text)
    await asyncio.sleep(0.3)
    await trial.app.cancel("timer")
    await draining
    assert caplog.text.count("only timers are left") == 1


async def test_timer_fires_at_its_time(trial):
    @trial.app.handler("t")
    async def book(due: float, ctx):
        if due:
            trial.book(ctx, str(time.time() >= due))
        else:
            at = datetime.now(UTC) + timedelta(seconds=0.7)
            ctx.publish("t", at.timestamp(), at=at)

    await trial.app.publish("t", 0)
    await trial.drain()
    assert await trial.ledger() == ["True"]


async def test_drain_names_the_refusal_that_holds_back_a_key(trial):
    @trial.app.handler("t")
    async def book(payload, ctx):
        if payload:
            trial.book(ctx, *payload)
            return
        for topic, key in ("nowhere", "a"), ("t", "a"), ("t", "b"):
            ctx.publish(topic, [key], order_key=key)

    with pytest.raises(Stuck, match="nowhere"):
        await trial.deliver()
    assert await trial.ledger() == ["b"]


@on_sql
async def test_next_worker_frees_a_key_whose_first_message_was_deleted_by_hand(trial, store_url):
    @trial.app.handler("t")
    async def book(payload, ctx):
        if payload:
            trial.book(ctx, *payload)
            return
        for topic, entry in ("nowhere", "a"), ("t", "b"), ("t", "c"):
            ctx.publish(topic, [entry], order_key="key")

    with pytest.raises(Stuck):
        await trial.deliver()
    table = "semel.outbox" if store_url.startswith("postgres") else "semel_outbox"
    await trial.app.execute(f"delete from {table} where topic = 'nowhere'")
    await trial.drain()
    assert await trial.ledger() == ["b", "c"]
