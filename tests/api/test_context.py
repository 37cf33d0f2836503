import asyncio
import sys
import threading
from dataclasses import dataclass

import pytest

from semel import Reject, Retry, RetryLater, SyncContext, UsageError
from semel.api.events import handling
from semel.messages.envelope import failures_in
from tests.trial import on_sql


async def test_failed_attempt_leaves_no_write_and_no_message(trial):
    @trial.app.handler("t")
    async def flaky(payload, ctx):
        trial.book(ctx, f"attempt {ctx.attempt}")
        ctx.publish("next", ctx.attempt)
        if ctx.attempt == 2:
            await ctx.db.fetch(*(["LLEN", "ledger"] if trial.on_redis else ["select 1"]))
        assert ctx.attempt == 3

    @trial.app.handler("next")
    async def follow(attempt: int, ctx):
        trial.book(ctx, f"message {attempt}")

    await trial.deliver()
    assert await trial.ledger() == ["attempt 3", "message 3"]


@on_sql
async def test_staged_and_direct_writes_keep_program_order(trial):
    seen = []

    @trial.app.handler("t")
    async def mixed(payload, ctx):
        ctx.stage("insert into ledger values ($1)", "a")
        seen.append(await ctx.db.execute("update ledger set entry = entry || $1", "b"))
        await ctx.db.executemany("insert into ledger values ($1)", ([x] for x in "xy"))
        ctx.stage("update ledger set entry = $2 || entry where entry <> $1", "x", "c")
        seen.append([row["entry"] for row in await ctx.db.fetch("select * from ledger order by 1")])
        seen.append(await ctx.db.fetchrow("select 1 where 1 = 2"))
        seen.extend(await asyncio.gather(*(ctx.db.fetchval(f"select {n}") for n in (1, 2))))
        ctx.stage("delete from ledger where entry = 'x'")

    await trial.deliver()
    assert seen == [1, ["cab", "cy", "x"], None, 1, 2]
    assert await trial.ledger() == ["cab", "cy"]


@on_sql
async def test_staged_write_that_fails_is_not_undone_by_swallowing_its_error(trial):
    @trial.app.handler("t")
    async def careless(payload, ctx):
        trial.book(ctx, "half")
        ctx.stage("insert into nowhere values (1)")
        with pytest.raises(Exception, match="nowhere"):
            await ctx.db.fetchval("select 1")

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert "nowhere" in dead_letter.error
    assert await trial.ledger() == []


async def test_context_refuses_all_use_after_its_attempt(make_trial):
    trial, kept = make_trial(), []

    @trial.app.handler("t")
    async def leak(payload, ctx):
        kept.append(ctx)

    await trial.deliver()
    [ctx] = kept
    for use in (lambda: ctx.stage("select 1"), lambda: ctx.publish("t", 1), lambda: ctx.key("k")):
        with pytest.raises(UsageError, match="after its attempt"):
            use()
    for use in (ctx.db.fetch("select 1"), ctx.step("s", str)):
        with pytest.raises(UsageError, match="after its attempt"):
            await use


@pytest.mark.parametrize("swallows", [False, True])
async def test_handler_that_times_out_commits_nothing(trial, swallows):
    @trial.app.handler("t", timeout=0.2, retry=Retry(2, first=0))
    async def slow(payload, ctx):
        trial.book(ctx, "late")
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            if not swallows:
                raise

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert (dead_letter.reason, dead_letter.attempts) == ("failed", 2)
    assert "timeout of 0.2 s" in dead_letter.error
    assert swallows or "in slow" in failures_in(dead_letter.history)[0].traceback
    assert await trial.ledger() == []


@pytest.mark.parametrize("error", [SystemExit(0), KeyboardInterrupt(), asyncio.CancelledError()])
async def test_no_exception_of_a_handler_stops_the_worker(make_trial, error):
    trial = make_trial()

    @trial.app.handler("t")
    async def abrupt(payload):
        raise error

    await trial.deliver()
    assert trial.tally() == {"waiting": 2, "failed": 1}


async def test_retry_later_spends_no_attempt_until_it_gives_up(trial):
    attempts = []

    @trial.app.handler("t", retry=Retry(2, give_up_after=250))
    async def busy(payload, ctx):
        attempts.append(ctx.attempt)
        raise RetryLater(100)

    await trial.app.publish("t", {})
    async with trial.running():
        for turn in (1, 2, 3):
            await trial.settled(turn)
            await trial.advance(100)
        await trial.settled(4)
    assert attempts == [1, 1, 1, 1]
    assert "give_up_after" in (await trial.dead_letters())[0].error


async def test_reject_makes_a_dead_letter_at_once_and_copies_are_duplicates(trial):
    @trial.app.handler("t")
    async def picky(payload):
        raise Reject("stolen card")

    await trial.deliver()
    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert (dead_letter.reason, dead_letter.error, dead_letter.attempts) == (
        "rejected",
        "stolen card",
        1,
    )
    assert trial.tally() == {"rejected": 1, "duplicate": 1}


async def test_keys_and_derived_ids_are_the_same_on_every_run_and_differ_otherwise(make_trial):
    trial, runs = make_trial(), {}

    @trial.app.handler("t")
    async def keyed(payload, ctx):
        keys = ctx.key("a"), ctx.key("b"), ctx.key("a", {"n": 1}), ctx.key("a", {"n": 2})
        ids = [ctx.publish(topic, {}, if_unrouted="drop") for topic in ("x", "x", "y")]
        runs[ctx.message.id, ctx.attempt] = (*keys, *ids)
        assert ctx.attempt == 2

    await trial.deliver("m-1")
    await trial.deliver("m-2")
    assert runs["m-1", 1] == runs["m-1", 2]
    assert len({*runs["m-1", 1], *runs["m-2", 1]}) == 14


@pytest.mark.parametrize("call", ["publish", "execute"])
async def test_app_calls_inside_a_handler_name_the_right_one(make_trial, call):
    trial = make_trial()

    @trial.app.handler("t")
    async def impatient(payload):
        await getattr(trial.app, call)("t", {})

    await trial.deliver()
    assert "Use ctx." in (await trial.dead_letters())[0].error


async def test_concurrency_bounds_the_runs_at_once(make_trial):
    trial, running, most = make_trial(), set(), 0
    full = asyncio.Event()

    @trial.app.handler("t", concurrency=3)
    async def counted(payload, ctx):
        nonlocal most
        running.add(ctx.message.id)
        most = max(most, len(running))
        if most == 3:
            full.set()
        await full.wait()
        await asyncio.sleep(0)
        running.remove(ctx.message.id)

    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", {}) for _ in range(30)))
    await trial.drain()
    assert (most, trial.tally()) == (3, {"done": 30})


@on_sql
async def test_plain_function_runs_in_a_thread_with_the_same_context(trial):
    threads = set()

    @trial.app.handler("t")
    def plain(payload, ctx: SyncContext):
        threads.add(threading.current_thread())
        trial.book(ctx, ctx.step("call", lambda key: "result"))
        ctx.db.executemany("insert into ledger values ($1)", [["many"]])
        ctx.db.execute(
            "insert into ledger values ($1)", str(len(ctx.db.fetch("select * from ledger")))
        )
        assert ctx.db.fetchrow("select 1")[0] == ctx.db.fetchval("select 1")
        if ctx.attempt == 1:
            next(iter(()))
        if ctx.attempt == 2:
            sys.exit(1)

    await trial.deliver()
    assert threading.current_thread() not in threads
    assert await trial.ledger() == ["2", "many", "result"]


async def test_plain_functions_context_refuses_to_block_the_event_loop(make_trial):
    trial, refusals = make_trial(), []

    @trial.app.handler("t")
    def plain(payload, ctx: SyncContext):
        async def act(key):
            with pytest.raises(UsageError, match="ctx was used in an async function") as refusal:
                ctx.db.fetchval("select 1")
            refusals.append(refusal)

        ctx.step("call", act)

    await trial.deliver()
    assert (len(refusals), trial.tally()) == (1, {"done": 1})


async def test_task_group_that_fails_is_an_ordinary_failure(make_trial):
    trial = make_trial()

    async def child():
        await asyncio.sleep(0)
        raise ValueError

    @trial.app.handler("t")
    async def grouped(payload: dict):
        async with asyncio.TaskGroup() as group:
            group.create_task(child())

    @trial.app.on_dead
    async def cancelled(dead_letter):
        raise asyncio.CancelledError

    await trial.deliver()
    await trial.app.publish("t", b"{")
    await trial.drain()
    assert trial.tally() == {"waiting": 2, "failed": 1, "undecodable": 1}


@on_sql
async def test_waiting_for_a_connection_is_not_counted_as_the_handlers_time(store_url, make_trial):
    trial = make_trial(store=store_url, pool_size=1)

    @trial.app.handler("t", timeout=1.5, retry=Retry(1))
    async def live(payload, ctx):
        await ctx.db.fetchval("select 1")
        await asyncio.sleep(0.1)

    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", {}) for _ in range(25)))
    await trial.drain()
    assert trial.tally() == {"done": 25}


@on_sql
async def test_timeout_goes_on_once_the_handler_has_its_connection(trial):
    @trial.app.handler("t", timeout=0.3, retry=Retry(1))
    async def hung(payload, ctx):
        await ctx.db.fetchval("select 1")
        await asyncio.Event().wait()

    await trial.deliver()
    assert "timeout" in (await trial.dead_letters())[0].error


@pytest.mark.parametrize("state", ["40001", "40P01", "55P03", "53200"])
async def test_staged_write_that_is_always_deferred_stalls_no_other(
    postgres_url, make_trial, state
):
    trial = make_trial(store=postgres_url, retry=Retry(give_up_after=0.01))
    await trial.app.execute(
        "create function clash() returns void language plpgsql as "
        f"$$ begin raise exception 'clash' using errcode = '{state}'; end $$"
    )

    @trial.app.handler("t")
    async def book(n, ctx):
        trial.book(ctx, str(n))
        if n == 2:
            ctx.stage("select clash()")

    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", n) for n in range(5)))
    await trial.drain()
    assert await trial.ledger() == ["0", "1", "3", "4"]
    assert "give_up_after" in (await trial.dead_letters())[0].error


async def test_validation_is_blamed_for_a_crash_like_the_handler(make_trial):
    trial, seen = make_trial(), []

    @dataclass
    class Checked:
        def __post_init__(self):
            seen.append(handling.get())
            sys.exit(1)

    @trial.app.handler("t", retry=Retry(1))
    async def never(payload: Checked): ...

    await trial.deliver()
    assert ([ref.message_id for ref in seen], trial.tally()) == (["m-1"], {"failed": 1})
