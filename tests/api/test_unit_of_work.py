"""What handlers do by habit, and what becomes of their writes."""

import asyncio
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import asyncpg
import pytest

from semel import Breaker, NotApplied, Reject, Retry, RetryLater
from tests.trial import on_sql

_SLOW_INSERTS = {
    "postgresql": "insert into ledger select 'slow' from pg_sleep(60)",
    "sqlite": "insert into ledger with recursive n(i) as"
    " (select 1 union all select i + 1 from n) select max(i) from n",
}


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

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert dead_letter.error.startswith(f"{name} was used inside step 'charge'")
    assert await trial.ledger() == []
    await trial.replay()
    await trial.drain()
    assert (await trial.ledger(), len(calls)) == (["charged"], 1)


@pytest.mark.parametrize("fault", ["cancelled statement", "lost connection"])
async def test_no_other_fault_hides_an_effect_inside_a_step(make_trial, postgres_url, fault):
    trial = make_trial(store=postgres_url)

    @trial.app.handler("t")
    async def charge(payload, ctx):
        await ctx.db.fetchval("select 1")
        if fault == "cancelled statement" and not trial.outcomes:
            with suppress(TimeoutError):
                await asyncio.wait_for(ctx.db.execute("select pg_sleep(60)"), 0.1)
        await ctx.step("charge", lambda key: trial.book(ctx, "inside"))
        if fault == "lost connection" and not trial.outcomes:
            await ctx.db.execute("select pg_terminate_backend(pg_backend_pid())")

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert dead_letter.error.startswith("ctx.stage was used inside step 'charge'")


@pytest.mark.parametrize(
    ("chunk", "add", "argument"),
    [
        ([], list.append, lambda chunk: chunk),
        ([], list.append, lambda chunk: [chunk]),
        (set(), set.add, lambda chunk: chunk),
        (deque(), deque.append, lambda chunk: chunk),
        ({}, dict.setdefault, dict.keys),
    ],
    ids=["list", "nested", "set", "deque", "keys"],
)
async def test_staged_argument_is_sent_as_it_was_when_staged(
    make_trial, postgres_url, chunk, add, argument
):
    trial = make_trial(store=postgres_url)

    @trial.app.handler("t")
    async def in_chunks(payload, ctx):
        for entry in "ab":
            add(chunk, entry)
            ctx.stage("insert into ledger select unnest($1::text[])", argument(chunk))
            chunk.clear()

    await trial.deliver()
    assert await trial.ledger() == ["a", "b"]


async def test_staged_list_may_hold_values_that_cannot_be_copied(make_trial, postgres_url):
    trial = make_trial(store=postgres_url, retry=Retry(1))

    @trial.app.handler("t")
    async def place(payload, ctx):
        ctx.stage("insert into ledger select unnest($1::point[])", [asyncpg.Point(1, 2)])
        ctx.stage("insert into ledger select unnest($1::bytea[])", [memoryview(b"a")])

    await trial.deliver()
    assert set(await trial.ledger()) == {"(1,2)", r"\x61"}


@on_sql
@pytest.mark.parametrize("plain", [False, True], ids=["async", "plain"])
async def test_executemany_takes_each_row_as_it_is_yielded(make_trial, store_url, plain):
    trial, row = make_trial(store=store_url), [None]

    def rows():
        for row[0] in "abc":
            yield row

    def bulk(payload, ctx):
        return ctx.db.executemany("insert into ledger values ($1)", rows())

    async def async_bulk(payload, ctx):
        await bulk(payload, ctx)

    trial.app.handler("t")(bulk if plain else async_bulk)
    await trial.deliver()
    assert await trial.ledger() == ["a", "b", "c"]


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

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert dead_letter.error.startswith("a statement was cancelled")
    assert await trial.ledger() == []


async def test_timeout_ends_a_large_executemany(make_trial, postgres_url):
    trial = make_trial(store=postgres_url, retry=Retry(1), timeout=0.5)

    @trial.app.handler("t")
    async def bulk(payload, ctx):
        sql = "insert into ledger select $1 from pg_sleep(0.001)"
        await ctx.db.executemany(sql, [("x" * 2000,)] * 50_000)

    await trial.deliver()
    assert (trial.tally(), await trial.ledger()) == ({"failed": 1}, [])


async def test_handler_that_swallows_its_timeout_is_cancelled_again(make_trial):
    trial = make_trial(retry=Retry(1), timeout=0.1)

    @trial.app.handler("t")
    async def deaf(payload):
        with suppress(BaseException):
            await asyncio.Event().wait()
        await asyncio.Event().wait()

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert "ran past its timeout" in dead_letter.error


async def test_publishes_from_several_threads_get_distinct_ids(make_trial):
    trial, ids = make_trial(), set()

    @trial.app.handler("t")
    def fan_out(payload, ctx):
        with ThreadPoolExecutor(8) as pool:
            ids.update(pool.map(lambda n: ctx.publish("u", [n] * 500), range(2000)))
        raise Reject("no need to send them")

    await trial.deliver()
    assert len(ids) == 2000


@dataclass
class Throttled(RetryLater):
    vendor: str


@dataclass
class Busy(RetryLater):
    delay: object


@dataclass(frozen=True)
class RateLimited(Exception):
    status: int


@pytest.mark.parametrize(
    ("error", "tally"),
    [
        (RetryLater(0), {"waiting": 1, "done": 1}),
        (Throttled("psp"), {"waiting": 1, "done": 1}),
        (Busy(timedelta(0)), {"waiting": 1, "done": 1}),
        (Busy("soon"), {"failed": 1}),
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

    await trial.deliver()
    assert trial.tally() == tally


async def test_error_that_steers_outranks_those_of_the_tasks_that_it_stops(make_trial):
    trial = make_trial(retry=Retry(1))

    async def untidy():
        try:
            await asyncio.Event().wait()
        finally:
            raise OSError("could not close")

    @trial.app.handler("t")
    async def grouped(payload):
        async with asyncio.TaskGroup() as group:
            group.create_task(untidy())
            await asyncio.sleep(0)
            raise Reject("no")

    await trial.deliver()
    assert trial.tally() == {"rejected": 1}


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

    await trial.deliver()
    assert trial.tally() == {"waiting": 1, "done": 1}
    assert (text in trial.outcomes[0].error, trial.outcomes[0].spent) == (True, spent)
