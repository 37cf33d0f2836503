"""Batch handlers: what a run holds, what commits together, and who is blamed for a failure."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from semel import (
    App,
    Batch,
    BatchContext,
    Breaker,
    Context,
    Message,
    Reject,
    Retry,
    RetryLater,
    SyncBatchContext,
    UsageError,
)
from semel.dedupe.model import Claimant
from semel.messages.identity import record_key
from semel.operations.inspection import inspect
from semel.operations.jsonable import jsonable
from semel.operations.status import status
from semel.testing import Harness
from tests.dedupe.cast import request
from tests.trial import Trial, on_sql
from tests.waiting import eventually


async def send(trial, payloads):
    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", one, id=f"m-{one}") for one in payloads))


def booking(trial, then=lambda numbers, ctx: None, size=50, wait=0.1, **options):
    """A handler that books its numbers before `then` may fail. Returns the list of its calls."""
    calls = []

    @trial.app.handler("t", batch=Batch(size, wait), **options)
    async def book(numbers: list[int], ctx: BatchContext):
        calls.append(list(numbers))
        assert [message.id for message in ctx.messages] == [f"m-{n}" for n in numbers]
        for n in numbers:
            trial.book(ctx, str(n))
        then(numbers, ctx)

    return calls


def failing_for(*bad, error=ValueError):
    def then(numbers, ctx):
        if not set(bad).isdisjoint(numbers):
            raise error("no")

    return then


def rejecting(*bad):
    def then(numbers, ctx):
        for n, message in zip(numbers, ctx.messages, strict=True):
            if n in bad:
                ctx.reject(message, f"not {n}")

    return then


async def booked(trial):
    return sorted(map(int, await trial.ledger()))


async def dead(trial):
    return {one.message_id: one.reason for one in await trial.dead_letters()}


async def test_batches_hold_only_new_valid_distinct_messages(make_trial, broker_url, store_url):
    trial = make_trial(broker_url, store_url)
    calls = booking(trial)
    await send(trial, [0])
    await trial.drain()
    await send(trial, [*range(60), 0.5, *range(40, 120)])
    await trial.drain()
    assert sorted(n for call in calls for n in call) == await booked(trial) == list(range(120))
    assert 25 < max(map(len, calls)) <= 50
    assert trial.tally() == {"done": 120, "duplicate": 21, "invalid": 1}


async def test_full_batch_runs_at_once_and_the_rest_when_it_has_waited(make_trial):
    trial, times = make_trial(), []
    calls = booking(trial, lambda *_: times.append(time.monotonic()), size=20, wait=1.5)
    await send(trial, range(25))
    await trial.drain()
    assert list(map(len, calls)) == [20, 5]
    assert times[1] - times[0] > 0.5


async def test_stop_gives_back_what_has_gathered_at_no_cost(make_trial):
    trial = make_trial()
    calls = booking(trial, wait=600)
    await send(trial, range(3))
    async with trial.running(grace=60):
        await eventually(lambda: running(trial, 3))
    assert (calls, trial.tally()) == ([], {"waiting": 3})
    assert (await inspect(trial.services, "m-1"))[0].attempts == 0


async def running(trial, count):
    return (await status(trial.services)).handlers[0].running == count


@pytest.mark.parametrize("bad", [0, 317])
async def test_one_bad_message_among_500_costs_about_20_calls(trial, bad):
    calls = booking(trial, failing_for(bad), size=500, wait=60)
    await send(trial, range(500))
    await trial.drain()
    assert await booked(trial) == [n for n in range(500) if n != bad]
    assert trial.tally() == {"done": 499, "waiting": 2, "failed": 1}
    assert len(calls) <= 21 and calls[-2:] == [[bad], [bad]]


async def test_long_row_of_bad_messages_costs_the_others_no_attempt(make_trial):
    trial = make_trial()
    booking(trial, failing_for(*range(30)), size=100, wait=60, retry=Retry(2, first=0))
    await send(trial, range(100))
    await trial.drain()
    assert trial.tally() == {"done": 70, "waiting": 30, "failed": 30}


async def test_handler_that_fails_for_everything_is_called_seldom_until_the_last_attempt(
    make_trial,
):
    trial = make_trial()
    calls = booking(trial, failing_for(*range(200)), size=200, wait=2, retry=Retry(2, first=600))
    await send(trial, range(200))
    async with trial.running():
        await trial.settled(200)
        assert len(calls) < 20 and trial.tally() == {"waiting": 200}
        [waiting] = await inspect(trial.services, "m-150")
        assert waiting.error == "ValueError: no (in a batch of 200)"
        await trial.advance(600)
        await trial.settled(400)
    assert {call[0] for call in calls if len(call) == 1} == set(range(200))
    assert trial.tally()["failed"] == 200


async def test_raising_reject_blames_only_the_message_that_does_so_alone(make_trial):
    trial = make_trial()
    booking(trial, failing_for(3, error=Reject), size=10, wait=60)
    await send(trial, range(10))
    await trial.drain()
    assert (await dead(trial), trial.tally()["done"]) == ({"m-3": "rejected"}, 9)


async def test_rejected_members_roll_the_run_back_and_the_rest_run_again(trial):
    calls = booking(trial, rejecting(0, 7), size=10, wait=60)
    await send(trial, range(10))
    await trial.drain()
    assert calls[1:] == [await booked(trial)] == [[1, 2, 3, 4, 5, 6, 8, 9]]
    assert {one.error for one in await trial.dead_letters()} == {"not 0", "not 7"}
    assert trial.tally() == {"done": 8, "rejected": 2}


async def test_retry_later_defers_the_whole_batch_once_and_then_only_its_cause(make_trial):
    trial = make_trial()
    later = failing_for(5, error=lambda _: RetryLater(600))
    calls = booking(trial, later, size=8, wait=60)
    await send(trial, range(8))
    async with trial.running():
        await trial.settled(8)
        assert len(calls) == 1
        await trial.advance(600)
        await trial.settled(16)
    assert trial.tally() == {"waiting": 9, "done": 7}
    assert not any(getattr(outcome, "spent", False) for outcome in trial.outcomes)


@on_sql
@pytest.mark.parametrize("staged", [True, False])
async def test_write_that_the_store_refuses_is_narrowed_too(trial, staged):
    await trial.store.migrate()
    await trial.app.execute("create table ledger (entry text check (entry <> '6'))")

    @trial.app.handler("t", batch=Batch(10, 60))
    def book(numbers: list[int], ctx: SyncBatchContext):
        if staged:
            for n in numbers:
                trial.book(ctx, str(n))
        else:
            ctx.db.copy("ledger", ((str(n),) for n in numbers))

    await send(trial, range(10))
    await trial.drain()
    assert (await booked(trial), await dead(trial)) == ([*range(6), 7, 8, 9], {"m-6": "failed"})


async def test_lost_claims_roll_the_run_back_at_no_cost_in_attempts(trial):
    attempts = []

    @trial.app.handler("t", batch=Batch(5, 0.5))
    async def book(numbers: list[int], ctx: BatchContext):
        attempts.append(ctx.attempt)
        for n in numbers:
            trial.book(ctx, str(n))
        if len(attempts) == 1:  # another worker takes one member over, and dies
            await trial.store.workers.deregister("first")
            taken = request("m-3", content=None)
            taken = replace(taken, key=record_key("shop", "book", "m-3"))
            assert (await trial.store.records.claim(Claimant("gone", 1), [taken]))[0].token == 1

    await send(trial, range(5))
    await trial.drain(process="first", lease=1)
    assert await booked(trial) == list(range(5))
    assert len(attempts) > 1 and set(attempts) == {1}


async def test_commit_that_redis_applies_halfway_makes_every_member_partial(make_trial, redis_url):
    trial = make_trial(store=redis_url)
    await trial.app.execute("SET", "count", "text")
    calls = booking(trial, lambda numbers, ctx: ctx.stage("INCR", "count"), size=4, wait=60)
    await send(trial, range(4))
    await trial.drain()
    assert (len(calls), list((await dead(trial)).values())) == (1, ["partial"] * 4)


async def test_breaker_is_not_opened_by_scattered_bad_messages(make_trial):
    trial = make_trial(retry=Retry(1))
    booking(trial, failing_for(*range(0, 40, 8)), size=40, wait=60, breaker=Breaker(3, 600))
    await send(trial, range(40))
    await trial.drain()
    assert trial.tally() == {"done": 35, "failed": 5}


async def test_status_and_metrics_show_batches(make_trial):
    trial = make_trial(retry=Retry(1))
    booking(trial, failing_for(0), size=4, wait=60)
    async with trial.running() as worker:
        worker.counters.measure_all()
        await send(trial, range(4))
        await trial.settled(4)
    totals = worker.counters.totals.of("book")
    assert (sum(totals.runs.buckets), sum(totals.commits.buckets), totals.failed_batches) == (
        5,
        2,
        2,
    )
    assert jsonable(await status(trial.services))["handlers"][0]["batch"] == {"size": 4, "wait": 60}


# With order_by. A number's hundreds are its key.

BY_HUNDREDS = {"order_by": lambda message: str(message.payload)[:1]}


async def test_batch_holds_several_messages_of_a_key_in_order(make_trial, broker_url, store_url):
    trial = make_trial(broker_url, store_url)
    calls = booking(trial, size=30, wait=0.02, concurrency=3, **BY_HUNDREDS)
    sent = [key + n for n in range(80) for key in (100, 200)]
    await send(trial, sent)
    await trial.drain()
    ran = [n for call in calls for n in call]
    assert sorted(ran, key=lambda n: n // 100) == sorted(sent) == await booked(trial)
    assert len(calls) < 40 and max(map(len, calls)) <= 30


@pytest.mark.parametrize("blame", [failing_for, rejecting])
async def test_failed_member_holds_back_its_key_and_no_other(store_url, blame):
    trial = Trial("sqlite:///unused", store_url, retry=Retry(1))
    then = blame(113)
    calls = booking(trial, lambda *args: then(*args), size=64, **BY_HUNDREDS)
    sent = [key + n for n in range(32) for key in (100, 200)]
    async with Harness(trial.app, store=store_url) as harness:
        await harness.deliver_batch("t", sent, [f"m-{n}" for n in sent])
        ran = [n for call in calls if 113 not in call for n in call]
        assert sorted(ran, key=lambda n: n // 100) == [*range(100, 113), *range(200, 232)]
        assert len(calls[0]) == 64 and len(calls) <= 13
        assert [one.message_id for one in await harness.dead_letters()] == ["m-113"]
        then = blame()
        await trial.replay()
        await harness.drain()
    assert (calls[-1], await booked(trial)) == (list(range(113, 132)), sorted(sent))
    await trial.services.close()


async def test_skipped_dead_letter_lets_its_key_go_on_in_order(trial):
    calls = booking(trial, failing_for(104), wait=0.02, on_dead="skip", **BY_HUNDREDS)
    await send(trial, [*range(100, 110), 1.5, *range(110, 120)])
    await trial.drain()
    ran = [n for call in calls if 104 not in call for n in call]
    assert ran == await booked(trial) == [n for n in range(100, 120) if n != 104]
    assert await dead(trial) == {"m-104": "failed", "m-1.5": "invalid"}


# What a handler is given


def app_with(function, **options):
    app = App("shop", retry=Retry(1))
    app.handler("t", **{"batch": Batch(10)} | options)(function)
    return app


async def test_middleware_runs_once_for_each_run():
    async def book(numbers): ...

    app, seen = app_with(book), []

    @app.middleware
    async def count(ctx, call_next):
        seen.append(len(ctx.messages))
        await call_next()

    async with Harness(app) as harness:
        results = await harness.deliver_batch("t", range(25))
    assert (seen, Counter(one.outcome for one in results)) == ([10, 10, 5], {"done": 25})


async def test_outgoing_ids_derive_from_all_members_in_any_order():
    async def book(messages: Sequence[Message], ctx: BatchContext):
        assert list(messages) == list(ctx.messages)
        ctx.publish("out", None)

    async def published(*ids):
        async with Harness(app_with(book)) as harness:
            await harness.deliver_batch("t", ids, ids)
            [message] = harness.published("out")
            return message.id

    assert await published("a", "b") == await published("b", "a") != await published("a", "c")


@pytest.mark.parametrize(
    ("misuse", "remedy"),
    [
        (lambda ctx: ctx.step("upload", print), "a handler without batch="),
        (lambda ctx: ctx.key("upload"), "a handler without batch="),
        (lambda ctx: ctx.message, "Use ctx.messages"),
        (lambda ctx: ctx.reject({"n": 1}, "why"), "Pass one of ctx.messages"),
    ],
)
async def test_what_is_tied_to_one_message_is_refused(misuse, remedy):
    def book(numbers: list[int], ctx: BatchContext):
        misuse(ctx)

    async with Harness(app_with(book)) as harness:
        assert remedy in (await harness.deliver("t", 1)).error


@dataclass
class Click:
    url: str


async def takes_one(click: Click): ...
async def takes_context(clicks: list[Click], ctx: Context): ...
async def takes_list(clicks: list[Click], ctx: BatchContext): ...


@pytest.mark.parametrize(
    ("define", "remedy"),
    [
        *((lambda size=size: Batch(size), "from 1 to 10,000") for size in (0, 1.5, True, 10**5)),
        (lambda: Batch(wait=-1), "Give seconds or a timedelta"),
        (lambda: app_with(takes_list, batch=500), "such as Batch"),
        (lambda: app_with(takes_list, prefetch=5), "Raise prefetch"),
        (lambda: app_with(takes_list, batch=None), "or pass batch="),
        (lambda: app_with(takes_one), r"Annotate 'click' as list\[Click\]"),
        (lambda: app_with(takes_context), "gets a BatchContext"),
    ],
)
def test_wrong_definition_is_refused_with_the_remedy(define, remedy):
    with pytest.raises(UsageError, match=remedy):
        define()
