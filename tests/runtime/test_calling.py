import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from uuid import UUID

import pytest

from semel import Reject, Retry
from semel.messages.envelope import failures_in


@pytest.fixture
def trial(make_trial):
    return make_trial(retry=Retry(1))


async def error_of_sole_dead_letter(trial):
    await trial.deliver()
    assert await trial.ledger() == []
    [dead_letter] = await trial.dead_letters()
    return dead_letter.error


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("ctx.db.execute", lambda ctx: ctx.db.execute("delete from ledger")),
        ("ctx.db.executemany", lambda ctx: ctx.db.executemany("delete from ledger", [()])),
        ("ctx.db.fetch", lambda ctx: ctx.db.fetch("select 1")),
        ("ctx.db.fetchrow", lambda ctx: ctx.db.fetchrow("select 1")),
        ("ctx.db.fetchval", lambda ctx: ctx.db.fetchval("select 1")),
        ("ctx.db.connection", lambda ctx: ctx.db.connection()),
        ("ctx.step", lambda ctx: ctx.step("charge", str)),
    ],
)
async def test_forgotten_await_fails_the_attempt(trial, name, call):
    @trial.app.handler("t")
    async def forgetful(payload, ctx):
        call(ctx)
        await ctx.db.execute("insert into ledger values ('awaited')")

    assert (
        await error_of_sole_dead_letter(trial) == f"{name} was called but never awaited. Add await."
    )


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("ctx.db.fetch", lambda ctx: ctx.db.fetch("select 1")),
        ("ctx.step", lambda ctx: ctx.step("charge", str)),
    ],
)
async def test_call_left_running_fails_the_attempt(trial, name, call):
    tasks = []

    @trial.app.handler("t")
    async def hasty(payload, ctx):
        trial.book(ctx, "entry")
        tasks.append(asyncio.create_task(call(ctx)))
        await asyncio.sleep(0)

    assert (await error_of_sole_dead_letter(trial)).startswith(f"{name} was left running.")
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_step_left_running_by_a_plain_handler_fails_the_attempt(trial):
    acting = threading.Event()

    @trial.app.handler("t")
    def hasty(payload, ctx):
        async def act(key):
            acting.set()
            while not ctx._work.ended:
                await asyncio.sleep(0.01)
            raise OSError("not sent")

        trial.book(ctx, "entry")
        pool.submit(ctx.step, "mail", act)
        acting.wait()

    with ThreadPoolExecutor(1) as pool:
        assert (await error_of_sole_dead_letter(trial)).startswith("ctx.step was left running.")


async def test_call_that_was_cancelled_before_it_began_is_not_a_forgotten_one(trial):
    @trial.app.handler("t")
    async def hedging(payload, ctx):
        task = asyncio.create_task(ctx.db.fetch("select 1"))
        task.cancel()
        await asyncio.wait([task])

    await trial.deliver()
    assert trial.tally() == {"done": 1}


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (lambda: Reject("no"), "the handler returned Reject. Raise it instead."),
        (lambda: asyncio.sleep(0), "the handler returned sleep() unawaited. Add await."),
        (asyncio.Future, "the handler returned a task or gather() unfinished. Add await."),
    ],
)
async def test_result_that_shows_a_slip_fails_the_attempt(trial, result, error):
    @trial.app.handler("t")
    async def slipping(payload, ctx):
        trial.book(ctx, "entry")
        return result()

    assert await error_of_sole_dead_letter(trial) == error


async def lingers(ctx, call_next):
    await call_next(ctx)
    for _ in range(10):  # turns of the event loop, in which whatever was left running ends
        await asyncio.sleep(0)


async def swallows(ctx, call_next):
    with suppress(ValueError):
        await call_next(ctx)


async def forgets(ctx, call_next):
    call_next(ctx)


async def repeats(ctx, call_next):
    for _ in range(2):
        with suppress(Exception):
            await call_next(ctx)


async def leaves(ctx, call_next):
    task = ctx.message.headers["task"] = asyncio.create_task(call_next(ctx))
    task.add_done_callback(asyncio.Task.exception)  # or a later test would find it in its log
    await asyncio.sleep(0)


async def gives_up(ctx, call_next):
    task = asyncio.create_task(call_next(ctx))
    await asyncio.sleep(0)
    task.cancel()


async def cancels_at_once(ctx, call_next):
    asyncio.create_task(call_next(ctx)).cancel()


async def translates(ctx, call_next):
    try:
        await call_next(ctx)
    except ValueError:
        raise Reject("translated") from None


@pytest.mark.parametrize(
    ("middleware", "error"),
    [
        (swallows, "ValueError: halfway"),
        (forgets, "a middleware returned before call_next had ended"),
        (repeats, "a middleware ran the handler twice"),
        (leaves, "a middleware returned before call_next had ended"),
        (gives_up, "a middleware returned before call_next had ended"),
        (cancels_at_once, "a middleware returned before call_next had ended"),
        (translates, "translated"),
    ],
)
@pytest.mark.parametrize("outer", [[], [lingers]], ids=["alone", "within another"])
async def test_middleware_cannot_commit_half_a_handler(trial, outer, middleware, error):
    for layer in (*outer, middleware):
        trial.app.middleware(layer)

    @trial.app.handler("t")
    async def transfer(payload, ctx):
        trial.book(ctx, "debit")
        await asyncio.sleep(0)
        raise ValueError("halfway")

    assert (await error_of_sole_dead_letter(trial)).startswith(error)


async def test_middleware_cannot_run_the_handler_after_it_has_returned(trial):
    trial.app.middleware(lingers)
    tasks = []

    @trial.app.middleware
    async def later(ctx, call_next):
        tasks.append(asyncio.create_task(swallows(ctx, call_next)))

    @trial.app.handler("t")
    async def transfer(payload, ctx):
        trial.book(ctx, "debit")
        raise ValueError("halfway")

    assert "after it had returned" in await error_of_sole_dead_letter(trial)
    await asyncio.gather(*tasks, return_exceptions=True)


async def test_middleware_cannot_hide_the_error_of_one_within(trial):
    trial.app.middleware(swallows)

    @trial.app.middleware
    async def tenant(ctx, call_next):
        raise ValueError("no tenant")

    @trial.app.handler("t")
    async def never_run(payload): ...

    assert await error_of_sole_dead_letter(trial) == "ValueError: no tenant"


async def test_middleware_may_skip_the_handler(trial):
    @trial.app.middleware
    async def instead(ctx, call_next):
        trial.book(ctx, "middleware")

    @trial.app.handler("t")
    async def skipped(payload, ctx):
        trial.book(ctx, "handler")

    await trial.deliver()
    assert (await trial.ledger(), trial.tally()) == (["middleware"], {"done": 1})


async def test_traceback_begins_in_the_users_code(trial, caplog):
    @trial.app.handler("t")
    async def broken(payload):
        raise ValueError("no")

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    [failure] = failures_in(dead_letter.history)
    for text in (failure.traceback, caplog.text):
        assert text.count('File "') == 1
        assert "in broken" in text


async def test_worker_ends_by_saying_what_it_did(trial, caplog):
    caplog.set_level("INFO", "semel")
    ids = []

    @trial.app.handler("t")
    async def book(payload, ctx):
        ids.append(ctx.message.id)

    for id in (UUID(int=1), str(UUID(int=1))):
        await trial.app.publish("t", {}, id=id)
    await trial.drain()
    assert ids == [str(UUID(int=1))]
    assert caplog.messages[-1] == "app shop has stopped: 1 done, 1 duplicate"
