import asyncio
import time
from functools import partial

import pytest

from semel import Breaker, Reject, Retry, UsageError
from semel.operations import handlers
from semel.operations.status import status
from semel.runtime.drain import Stuck
from tests.waiting import eventually

each_broker_and_store = pytest.mark.parametrize(
    ("broker_url", "store_url"),
    [("rabbitmq", "postgres"), ("redis", "redis"), ("embedded", "sqlite")],
    indirect=True,
)


async def send(trial, ids, topic="t"):
    async with trial.app as app:
        await asyncio.gather(*(app.publish(topic, n, id=n) for n in ids))


async def state_of(trial):
    return (await status(trial.services)).handlers[0]


@each_broker_and_store
async def test_pause_leaves_the_backlog_in_the_broker_and_spends_nothing(
    broker_url, store_url, make_trial, caplog
):
    trial, finish, attempts = make_trial(broker_url, store_url), asyncio.Event(), []

    @trial.app.handler("t", concurrency=2, prefetch=10)
    async def slow(n, ctx):
        attempts.append(ctx.attempt)
        await finish.wait()
        trial.book(ctx, f"{n:03}")

    @trial.app.handler("other")
    async def other(n): ...

    await send(trial, range(200))
    async with trial.running():
        await eventually(lambda: len(attempts) == 2)
        assert await handlers.pause(trial.services, "slow")
        await eventually(lambda: "handler 'slow' is paused" in caplog.text)
        finish.set()
        await send(trial, ["unaffected"], "other")
        await eventually(lambda: trial.tally()["done"] == 3)
    state = await state_of(trial)
    assert (state.paused, state.running, len(attempts)) == (True, 0, 2)
    assert state.waiting <= 10

    with pytest.raises(Stuck, match="semel resume slow"):
        await trial.drain()
    assert (await state_of(trial)).backlog >= 188

    async with trial.running():
        assert await handlers.resume(trial.services, "slow")
        assert not await handlers.resume(trial.services, "slow")
        await eventually(lambda: trial.tally()["done"] == 201)
    assert await trial.ledger() == [f"{n:03}" for n in range(200)]
    assert attempts == [1] * 200


async def test_pausing_an_unknown_handler_is_refused(make_trial):
    with pytest.raises(UsageError, match="no handler 'nobody'"):
        await handlers.pause(make_trial().services, "nobody")


@each_broker_and_store
@pytest.mark.slow_except("redis-redis")
async def test_rate_holds_across_three_workers_and_duplicates_do_not_count(
    broker_url, store_url, make_trial
):
    trial, runs = make_trial(broker_url, store_url), []

    @trial.app.handler("t", rate="50/s")
    async def limited(n):
        runs.append(time.monotonic())

    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", n // 3, id=n // 3) for n in range(4500)))
    async with trial.running(), trial.running(), trial.running():
        began = time.monotonic()
        await eventually(lambda: runs and runs[-1] > began + 10)
        assert (await state_of(trial)).backlog > 1000
    assert 450 <= sum(began <= at < began + 10 for at in runs) <= 550
    assert trial.tally()["duplicate"] >= 900


@each_broker_and_store
@pytest.mark.slow_except("redis-redis")
async def test_breaker_keeps_a_backlog_from_the_dead_letters_and_finishes_once_fixed(
    broker_url, store_url, make_trial
):
    trial, fixed, runs = make_trial(broker_url, store_url, retry=Retry(2, first=0)), False, []

    @trial.app.handler("t", breaker=Breaker(failures=20, cooldown=0.3))
    async def broken(n, ctx):
        runs.append(n)
        assert fixed
        trial.book(ctx, f"{n:05}")

    await send(trial, range(6000))
    async with trial.running(), trial.running():
        await eventually(lambda: is_open(trial))
        at_opening = len(runs)
        await eventually(lambda: len(runs) >= at_opening + 4)
        state = await state_of(trial)
        assert (state.dead, state.backlog > 2000) == (0, True)
        fixed = True
        await eventually(lambda: trial.tally()["done"] == 6000, 120)
    assert await trial.ledger() == [f"{n:05}" for n in range(6000)]
    assert not await is_open(trial)


async def is_open(trial):
    state = await state_of(trial)
    return state.breaker_open_until and not state.running


async def test_open_breaker_lets_one_message_try_and_bad_ones_do_not_keep_it_open(
    make_trial, caplog
):
    trial, runs = make_trial(retry=Retry(1)), []

    @trial.app.handler("t", breaker=Breaker(failures=1, cooldown=600))
    async def picky(n):
        runs.append(n)
        assert n >= 5

    await send(trial, range(5))
    async with trial.running(), trial.running():
        # Until a worker has heard of it, it goes on running what the other has deferred.
        await eventually(lambda: caplog.text.count("stopped by its breaker") == 2)
        await eventually(lambda: is_open(trial))
        for _ in range(2):
            before, failures = len(runs), (await state_of(trial)).failures_in_a_row
            await trial.advance(600)
            await eventually(partial(has_failed, trial, failures + 1))
            assert len(runs) == before + 1
        await send(trial, [5])
        await trial.advance(600)
        await eventually(lambda: trial.tally()["done"])
        assert runs[before + 1] == 5


async def has_failed(trial, times):
    return await is_open(trial) and (await state_of(trial)).failures_in_a_row == times


async def test_scattered_failures_and_rejections_do_not_open_the_breaker(make_trial, caplog):
    trial = make_trial(retry=Retry(1))

    @trial.app.handler("t", breaker=Breaker(failures=5, cooldown=600))
    async def mostly(n, ctx):
        if n >= 450:
            raise Reject("no")
        assert n % 10
        ctx.stage("insert into nowhere values (1)" if n % 10 == 5 else "select 1")

    await send(trial, range(500))
    await trial.drain()
    assert trial.tally() == {"done": 360, "failed": 90, "rejected": 50}
    assert "stopped by its breaker" not in caplog.text


async def test_staged_writes_that_fail_open_the_breaker_and_resume_closes_it(make_trial):
    trial = make_trial(retry=Retry(5, first=0))

    @trial.app.handler("t", breaker=Breaker(failures=3, cooldown=600))
    async def early(n, ctx):
        ctx.stage("insert into later values ($1)", n)

    async with trial.running():
        await send(trial, [1])
        await eventually(lambda: is_open(trial))
        await trial.app.execute("create table later (n integer)")
        assert await handlers.resume(trial.services, "early")
        await eventually(lambda: trial.tally()["done"])
    assert [outcome.spent for outcome in trial.outcomes[:3]] == [True, True, False]


async def test_message_that_only_ever_fails_is_given_up_even_behind_a_breaker(make_trial):
    trial = make_trial(retry=Retry(2, first=0, give_up_after=0.01))

    @trial.app.handler("t", order_by=lambda m: 1, breaker=Breaker(failures=1, cooldown=0.05))
    async def poison(n):
        raise ValueError

    await send(trial, [1])
    await trial.drain()
    assert trial.tally()["failed"] == 1
