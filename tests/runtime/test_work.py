"""What handlers do by habit, and what becomes of their writes."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import pytest

from semel import Breaker, NotApplied, Reject, Retry, RetryLater

on_sql = pytest.mark.parametrize("store_url", ["postgres", "sqlite"], indirect=True)

_SLOW_INSERTS = {
    "postgresql": "insert into ledger select 'slow' from pg_sleep(60)",
    "sqlite": "insert into ledger with recursive n(i) as"
    " (select 1 union all select i + 1 from n) select max(i) from n",
}


async def deliver(trial):
    await trial.app.publish("t", {}, id="m-1")
    await trial.drain()


@pytest.mark.parametrize(
    ("name", "effect"),
    [
        ("ctx.stage", lambda ctx: ctx.stage("insert into ledger values ('inside')")),
        ("ctx.publish", lambda ctx: ctx.publish("u", {})),
        ("ctx.db.execute", lambda ctx: ctx.db.execute("insert into ledger values ('inside')")),
        ("ctx.db.executemany", lambda ctx: ctx.db.executemany("delete from ledger", [()])),
    ],
)
async def test_effect_inside_a_step_is_a_dead_letter_with_the_call_logged(make_trial, name, effect):
    trial, calls = make_trial(), []

    @trial.app.handler("t", breaker=Breaker(failures=1))
    def charge(payload, ctx):
        def act(key):
            calls.append(key)
            effect(ctx)
            return "charged"

        trial.book(ctx, ctx.step("charge", act))

    await deliver(trial)
    [letter] = await trial.letters()
    assert letter.error.startswith(f"{name} was used inside step 'charge'")
    assert await trial.ledger() == []
    await trial.replay()
    await trial.drain()
    assert (await trial.ledger(), len(calls)) == (["charged"], 1)


async def test_staged_argument_is_sent_as_it_was_when_staged(make_trial, postgres_url):
    trial = make_trial(store=postgres_url)

    @trial.app.handler("t")
    async def in_chunks(payload, ctx):
        chunk = []
        for entry in "ab":
            chunk.append(entry)
            ctx.stage("insert into ledger select unnest($1::text[])", chunk)
            chunk.clear()

    await deliver(trial)
    assert await trial.ledger() == ["a", "b"]


@on_sql
async def test_handler_that_goes_on_after_a_cancelled_statement_commits_nothing(
    make_trial, store_url
):
    trial = make_trial(store=store_url, retry=Retry(1))

    @trial.app.handler("t")
    async def impatient(payload, ctx):
        await ctx.db.fetchval("select 1")
        with suppress(TimeoutError):
            await asyncio.wait_for(ctx.db.execute(_SLOW_INSERTS[trial.store.effects.dialect]), 0.2)
        trial.book(ctx, "fallback")

    await deliver(trial)
    [letter] = await trial.letters()
    assert letter.error.startswith("a statement was cancelled")
    assert await trial.ledger() == []


async def test_timeout_ends_a_large_executemany(make_trial, postgres_url):
    trial = make_trial(store=postgres_url, retry=Retry(1), timeout=0.5)

    @trial.app.handler("t")
    async def bulk(payload, ctx):
        sql = "insert into ledger select $1 from pg_sleep(0.001)"
        await ctx.db.executemany(sql, [("x" * 2000,)] * 50_000)

    await deliver(trial)
    assert (trial.tally(), await trial.ledger()) == ({"failed": 1}, [])


async def test_handler_that_swallows_its_timeout_is_cancelled_again(make_trial):
    trial = make_trial(retry=Retry(1), timeout=0.1)

    @trial.app.handler("t")
    async def deaf(payload):
        with suppress(BaseException):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    await deliver(trial)
    [letter] = await trial.letters()
    assert "ran past its timeout" in letter.error


async def test_publishes_from_several_threads_get_distinct_ids(make_trial):
    trial, ids = make_trial(), set()

    @trial.app.handler("t")
    def fan_out(payload, ctx):
        with ThreadPoolExecutor(8) as pool:
            ids.update(pool.map(lambda n: ctx.publish("u", [n] * 500), range(2000)))
        raise Reject("no need to send them")

    await deliver(trial)
    assert len(ids) == 2000


@dataclass
class Throttled(RetryLater):
    vendor: str


@dataclass(frozen=True)
class RateLimited(Exception):
    status: int


@pytest.mark.parametrize(
    ("error", "tally"),
    [
        (RetryLater(0), {"waiting": 1, "done": 1}),
        (Throttled("psp"), {"waiting": 1, "done": 1}),
        (Reject("no"), {"rejected": 1}),
    ],
)
async def test_error_that_steers_does_so_from_within_a_task_group(make_trial, error, tally):
    trial, errors = make_trial(retry=Retry(1)), [error]

    async def check():
        if errors:
            raise errors.pop()

    @trial.app.handler("t")
    async def grouped(payload):
        async with asyncio.TaskGroup() as group:
            group.create_task(check())

    await deliver(trial)
    assert trial.tally() == tally


@pytest.mark.parametrize(
    ("make_error", "text", "spent"),
    [
        (lambda: NotApplied("rate limited"), "had no effect: rate limited", True),
        (lambda: NotApplied(retry_after="0"), "asked to run again", False),
        (lambda: RateLimited(429), "RateLimited", True),
    ],
)
async def test_refusal_in_any_form_leaves_no_doubt(make_trial, make_error, text, spent):
    trial = make_trial()

    @trial.app.handler("t")
    async def charge(payload, ctx):
        async def act(key):
            if not trial.outcomes:
                raise make_error()

        await ctx.step("charge", act, not_applied=RateLimited)

    await deliver(trial)
    assert trial.tally() == {"waiting": 1, "done": 1}
    assert (text in trial.outcomes[0].error, trial.outcomes[0].spent) == (True, spent)
