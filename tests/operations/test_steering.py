"""Listing, retrying and aborting messages beside a running worker."""

import asyncio
import random
import threading
from collections import Counter
from contextlib import suppress

import pytest

from semel import App, Batch, BatchContext, Context, Retry, SemelError, SyncContext, UsageError
from semel.operations.status import status
from semel.testing import Harness
from tests.waiting import eventually

SLOWLY = Retry(3, first=3600, cap=3600)


@pytest.fixture(autouse=True)
def _brisk(monkeypatch):
    monkeypatch.setattr("semel.runtime.aborts._POLL", 0.05)
    monkeypatch.setattr("semel.runtime.heartbeat.LONGEST_INTERVAL", 0.1)


@pytest.fixture
def local(make_trial):
    return make_trial()


class Stuck:
    """A handler that hangs on the ids in `hanging`, and fails on those in `failing`."""

    def __init__(self, trial, *hanging, failing=(), topic="t", **options):
        self.trial, self.messages = trial, trial.app.messages
        self.hanging, self.failing, self.began = set(hanging), set(failing), []

        @trial.app.handler(topic, timeout=3600, retry=SLOWLY, **options)
        async def book(payload: dict, ctx: Context):
            trial.book(ctx, id := ctx.message.id)
            ctx.publish("booked", id, if_unrouted="drop")
            if payload.get("live"):  # on SQLite, it then holds the lock that an abort needs
                await (
                    ctx.db.fetchval("GET", "x") if trial.on_redis else ctx.db.fetchval("select 1")
                )
            self.began.append(id)
            if id in self.failing:
                raise ValueError(f"no luck with {id}")
            if id in self.hanging:
                await asyncio.Event().wait()

    async def send(self, *ids, topic="t", **payload):
        for id in ids:
            await self.trial.app.publish(topic, payload, id=id)

    async def states(self, *ids, **filters):
        listed = await self.messages.list(*ids, **filters)
        return {one.message_id: one.claim or one.state for one in listed}

    async def until(self, **states):
        await eventually(lambda: is_equal(self.states(), states))


async def is_equal(awaitable, expected):
    return await awaitable == expected


async def outcomes(abort):
    return [one.outcome for one in await abort]


async def dead(trial):
    return {one.message_id: one.reason for one in await trial.app.dead_letters.list()}


async def test_running_message_is_interrupted_commits_nothing_and_replays_whole(trial):
    stuck = Stuck(trial, "m", concurrency=1)
    async with trial.app, trial.running():
        await stuck.send("m", live=True)
        await stuck.until(m="running")
        assert await outcomes(stuck.messages.abort("m", dry_run=True)) == ["aborted"]
        assert await stuck.states() == {"m": "running"}

        for _ in range(2):
            assert await outcomes(stuck.messages.abort("m", wait=60)) == ["aborted"]
        await stuck.send("m", live=True)
        await stuck.send("next")
        await trial.settled(3)
        assert (stuck.began, await trial.ledger()) == (["m", "next"], ["next"])
        assert (await trial.app.dead_letters.show("m")).payload == {"live": True}

        stuck.hanging.clear()
        await trial.app.dead_letters.replay("m")
        await trial.settled(4)
        assert await trial.ledger() == ["m", "next"]
        assert await outcomes(stuck.messages.abort("m")) == ["done"]


async def test_message_that_is_only_claimed_never_starts(local):
    stuck = Stuck(local, "a", concurrency=1)
    async with local.app, local.running():
        await stuck.send("a", "b")
        await stuck.until(a="running", b="claimed")
        [book] = (await status(local.services)).handlers
        assert (book.running, book.claims.running, book.claims.claimed) == (2, 1, 1)
        for id in "ba":
            assert await outcomes(stuck.messages.abort(id, wait=60)) == ["aborted"]
        await local.settled(2)
    assert (stuck.began, await local.ledger()) == (["a"], [])


async def test_abort_that_is_cut_short_is_finished_by_the_next_worker(trial):
    stuck = Stuck(trial, "m")
    await stuck.send("m")
    await trial.services.migrated_store()
    crashed = asyncio.create_task(trial.drain(consumer="one"))
    await eventually(lambda: stuck.began)
    crashed.cancel()
    await asyncio.wait([crashed])
    assert await stuck.states() == {"m": "orphaned"}

    assert await outcomes(stuck.messages.abort("m", wait=0)) == ["aborting"]
    assert await stuck.states() == {"m": "aborting"}
    await trial.drain(consumer="one")
    assert (stuck.began, await dead(trial), await trial.ledger()) == (["m"], {"m": "aborted"}, [])


async def test_retry_makes_only_the_chosen_due_and_keeps_their_attempts(trial):
    stuck = Stuck(trial, failing="abc", topic="t.*")
    async with trial.app, trial.running():
        await stuck.send("a", "b", topic="t.one")
        await stuck.send("c", topic="t.two")
        await stuck.until(a="waiting", b="waiting", c="waiting")
        assert await stuck.states(topic="t.two") == await stuck.states(error="with c")
        assert (await stuck.messages.retry(handler="book", dry_run=True)).count == 3

        stuck.failing = {"b"}
        assert (await stuck.messages.retry(topic="t.one")).count == 2
        await trial.settled(5)
        listed = await stuck.messages.list(state="waiting")
        assert {one.message_id: one.attempts for one in listed} == {"b": 2, "c": 1}
        assert [one.due_at for one in listed] == sorted(one.due_at for one in listed)

        assert await outcomes(stuck.messages.abort("b")) == ["aborted"]
        tally = await stuck.messages.retry("a", "b", "c")
        assert (tally.count, sum(tally.skipped.values())) == (1, 2)
        await trial.settled(6)
    assert (await trial.ledger(), await dead(trial)) == (["a", "c"], {"b": "aborted"})


@pytest.mark.parametrize(("on_dead", "booked"), [("hold", ["a"]), ("skip", ["a", "c"])])
async def test_message_behind_another_dies_in_its_turn(local, on_dead, booked):
    stuck = Stuck(local, failing="a", order_by="key", on_dead=on_dead)
    async with local.app, local.running():
        await stuck.send(*"abc", key="k")
        await local.settled(1)
        await stuck.until(a="waiting", b="waiting", c="waiting")
        assert (await stuck.messages.retry("c")).count == 0
        [result] = await stuck.messages.abort("b")
        assert (result.outcome, result.blocks_key) == ("behind", "k" if on_dead == "hold" else None)
        assert await dead(local) == {}

        stuck.failing.clear()
        await stuck.messages.retry("a")
        await eventually(lambda: dead(local))
        await stuck.until(**{} if "c" in booked else {"c": "waiting"})
        assert await local.ledger() == booked
        await local.app.dead_letters.replay("b")
        await stuck.until()
    assert stuck.began == [*"aa", *("bc" if on_dead == "hold" else "cb")]


@pytest.mark.parametrize("order", [{}, {"order_by": "key", "on_dead": "skip"}], ids=["any", "kept"])
async def test_other_members_of_a_batch_run_again_at_no_cost(trial, order):
    runs = []

    @trial.app.handler("t", batch=Batch(3, wait=0.1), timeout=3600, **order)
    async def book(payloads: list[dict], ctx: BatchContext):
        runs.append(ids := [one.id for one in ctx.messages])
        for id in ids:
            trial.book(ctx, id)
        if "b" in ids:
            await asyncio.Event().wait()

    for id in "abc":
        await trial.app.publish("t", {"key": "k"}, id=id)
    async with trial.app, trial.running():
        await eventually(lambda: runs)
        assert runs == [[*"abc"]]
        await trial.app.messages.abort("b", wait=0)
        await eventually(lambda: is_equal(trial.ledger(), [*"ac"]))
        await eventually(lambda: is_equal(dead(trial), {"b": "aborted"}))
    assert [(await trial.app.messages.inspect(id))[0].attempts for id in "ac"] == [1, 1]


async def test_stack_shows_a_def_handler_in_its_step_which_stays_in_doubt(local):
    calls, release = [], threading.Event()

    def charge_card(key):
        calls.append(key)
        release.wait()

    @local.app.handler("t", timeout=3600)
    def pay(payload: dict, ctx: SyncContext):
        ctx.step("charge", charge_card)
        local.book(ctx, "paid")

    async def stack():
        runs = [one.run for one in await local.app.messages.inspect("m", stack=True) if one.run]
        return runs and "release.wait()" in "".join(runs[0].stack or ()) and runs[0]

    try:
        async with local.app, local.running():
            await local.app.publish("t", {}, id="m")
            run = await eventually(stack)
            assert (run.deadline - run.began_at).total_seconds() == pytest.approx(3600, abs=60)
            assert run.stack[0].endswith("in pay")
            [result] = await local.app.messages.abort("m", wait=60)
            assert (result.outcome, result.steps_in_doubt) == ("aborted", ["charge"])
            await local.settled(1)
        await local.app.dead_letters.replay("m")
        await local.drain()
    finally:
        release.set()
    assert (len(calls), await dead(local), await local.ledger()) == (1, {"m": "step-unknown"}, [])


async def test_handler_that_ignores_the_interruption_commits_nothing(local):
    began, release = asyncio.Event(), asyncio.Event()

    @local.app.handler("t", timeout=3600)
    async def book(payload: dict, ctx: Context):
        local.book(ctx, "m")
        began.set()
        while not release.is_set():
            with suppress(asyncio.CancelledError):
                await release.wait()

    async with local.app, local.running():
        await local.app.publish("t", {}, id="m")
        await began.wait()
        assert await outcomes(local.app.messages.abort("m", wait=60)) == ["aborted"]
        release.set()
        await local.settled(1)
    assert await local.ledger() == []


async def test_mistyped_id_or_filter_changes_nothing(local):
    stuck = Stuck(local, failing="a")
    await stuck.send("a")
    await local.drain(due_only=True)
    for change in stuck.messages.abort, stuck.messages.retry:
        with pytest.raises(SemelError, match="'typo'"):
            await change("a", "typo")
        with pytest.raises(UsageError, match="nothing is chosen"):
            await change()
    for wrong in {"handler": "typo"}, {"reason": "failed"}:
        with pytest.raises(UsageError, match="Choose from"):
            await stuck.messages.retry(**wrong)
    assert (await stuck.messages.retry(all=True)).count == 1


async def test_harness_follows_retry_and_abort():
    app = App("shop")

    @app.handler("t", retry=Retry(first=0.001))
    async def book(payload: dict, ctx: Context):
        if ctx.attempt == 1:
            raise ValueError
        ctx.publish("t", {}, id="later", delay=3600)

    async with Harness(app) as harness:
        for id in "abc":
            await harness.deliver("t", {}, id=id)
        assert await outcomes(app.messages.abort("b")) == ["aborted"]
        assert (await app.messages.retry("a")).count == 1
        assert [one.message_id for one in await harness.drain()] == ["a"]
        await harness.advance(1)
        assert [one.message_id for one in await harness.drain()] == ["c"]
        timers = await app.messages.list(handler="book")
        assert {(one.message_id, one.state) for one in timers} == {("later", "scheduled")}


@pytest.mark.slow
async def test_aborts_that_race_with_commits_lose_and_double_nothing(
    make_trial, broker_url, store_url
):
    trial, chance = make_trial(broker_url, store_url), random.Random(1)
    kinds = {"plain": {}, "ordered": {"order_by": "key"}}
    kinds |= {f"{name}-batch": {"batch": Batch(5, 0.01), **one} for name, one in kinds.items()}
    ids = [f"{kind} {number}" for number in range(100) for kind in kinds]

    async def book(payload, ctx):
        for message in getattr(ctx, "messages", None) or [ctx.message]:
            trial.book(ctx, message.id)
        await asyncio.sleep(chance.choice([0, 0.02, 0.2]))

    for kind, options in kinds.items():
        trial.app.handler(kind, name=kind, **options)(book)

    async def send():
        for id in ids:
            await trial.app.publish(id.split()[0], {"key": int(id[-1]) % 3}, id=id)

    outcomes = Counter()
    async with trial.app, trial.running(), trial.running():
        sending = asyncio.create_task(send())
        while outcomes.total() < 100 and len(await trial.ledger()) < len(ids):
            if unfinished := await trial.app.messages.list(limit=30):
                [result] = await trial.app.messages.abort(chance.choice(unfinished).id, wait=0)
                outcomes[result.outcome] += 1
                assert (result.message_id in await trial.ledger()) != result.is_stopped
            await trial.app.dead_letters.replay(all=True)
        await sending

        async def is_all_booked():
            await trial.app.dead_letters.replay(all=True)
            return len(await trial.ledger()) >= len(ids)

        await eventually(is_all_booked, 60)
    await trial.drain()
    assert await trial.ledger() == sorted(ids)
    assert outcomes.total() > outcomes["done"], "nothing was aborted"
