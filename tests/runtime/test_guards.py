"""Habits that would lose or double a write, and what semel makes of each."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps

import asyncpg
import pytest
from sqlalchemy import text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from semel import Retry
from tests.trial import on_sql
from tests.waiting import eventually

INSERT = "insert into ledger values ('inside')"


class Base(DeclarativeBase):
    pass


class Entry(Base):
    __tablename__ = "ledger"
    entry: Mapped[str] = mapped_column(primary_key=True)


@on_sql
@pytest.mark.parametrize("way", ["ctx.db", "driver"])
async def test_savepoint_undoes_what_was_staged_or_published_in_it_and_nothing_else(trial, way):
    @trial.app.handler("t")
    async def partly(payload, ctx):
        connection = await ctx.db.connection()

        async def run(sql):
            ran = (connection if way == "driver" else ctx.db).execute(sql)
            if asyncio.iscoroutine(ran):
                await ran

        trial.book(ctx, "before")
        await run("SAVEPOINT part;")
        trial.book(ctx, "sent")
        await ctx.db.fetchval("select 1")
        trial.book(ctx, "unsent")
        ctx.publish("u", "undone")
        await run("ROLLBACK TO part;")
        ctx.publish("u", "after")

    @trial.app.handler("u")
    async def follow(entry: str, ctx):
        trial.book(ctx, entry)

    await trial.deliver()
    assert await trial.ledger() == ["after", "before"]


async def test_asyncpgs_transaction_block_undoes_what_was_staged_in_it(make_trial, postgres_url):
    trial = make_trial(store=postgres_url)

    @trial.app.handler("t")
    async def partly(payload, ctx):
        connection = await ctx.db.connection()
        for entry, divisor in ("kept", 1), ("undone", 0), ("kept too", 1):
            with suppress(asyncpg.DivisionByZeroError):
                async with connection.transaction():
                    trial.book(ctx, entry)
                    await ctx.db.fetchval("select 1 / $1::int", divisor)

    await trial.deliver()
    assert await trial.ledger() == ["kept", "kept too"]


def in_pool(function, *args):
    with ThreadPoolExecutor() as pool:
        pool.submit(function, *args).result()


WRITES = {
    "fetch": lambda ctx, session, row: ctx.db.fetch(f"{INSERT} returning entry"),
    "driver": lambda ctx, session, row: ctx.db.connection().execute(INSERT),
    "pool": lambda ctx, session, row: in_pool(ctx.stage, INSERT),
    "add": lambda ctx, session, row: session.add(Entry(entry="inside")),
    "execute": lambda ctx, session, row: session.execute(text(INSERT)),
    "attribute": lambda ctx, session, row: setattr(row, "entry", "inside"),
    "read": lambda ctx, session, row: ctx.db.fetch("select * from ledger"),
}


@pytest.mark.parametrize("way", WRITES)
async def test_any_write_inside_a_step_is_a_dead_letter_but_a_read_is_not(make_trial, way):
    trial = make_trial()

    @trial.app.handler("t")
    def charge(payload, ctx, session: Session):
        session.add(row := Entry(entry="before"))
        ctx.step("charge", lambda key: str(WRITES[way](ctx, session, row)))

    await trial.deliver()
    errors = ["was used inside step 'charge'" in one.error for one in await trial.dead_letters()]
    assert (errors, await trial.ledger()) == (([], ["before"]) if way == "read" else ([True], []))


DYING = """
import os, semel
app = semel.App("shop")

@app.handler("t")
async def charge(payload, ctx):
    async def act(key):
        open("acted", "x").close()
        ctx.publish("u", {}, if_unrouted="drop")

    acted = os.path.exists("acted")
    await ctx.step("charge", act)
    if not acted:
        os.kill(os.getpid(), 9)
"""


async def test_write_inside_a_step_is_a_dead_letter_even_if_its_worker_dies_first(
    make_trial, store_url, processes, tmp_path
):
    broker = f"sqlite:///{tmp_path}/broker.db"
    trial = make_trial(broker, store_url)
    (tmp_path / "dying.py").write_text(DYING)

    @trial.app.handler("t")
    async def charge(payload, ctx):
        await ctx.step("charge", pytest.fail)

    await trial.app.publish("t", {}, id="m-1")
    urls = {"SEMEL_BROKER": broker, "SEMEL_STORE": store_url}
    assert await processes.semel("run", "dying", "--lease", 1, **urls).exited() == -9
    await trial.drain(lease=2)
    [dead_letter] = await trial.dead_letters()
    assert dead_letter.error.startswith("ctx.publish was used inside step 'charge'")
    await trial.replay()
    await trial.drain()
    assert await trial.dead_letters() == []


async def test_task_that_uses_ctx_after_the_handler_is_logged_as_an_error(make_trial, caplog):
    trial, tasks, drained = make_trial(), [], asyncio.Event()

    async def late(ctx):
        await drained.wait()
        with suppress(Exception):
            trial.book(ctx, "late")

    @trial.app.handler("t")
    async def hasty(payload, ctx):
        tasks.append(asyncio.create_task(late(ctx)))

    await trial.deliver()
    drained.set()
    await asyncio.gather(*tasks)
    assert "handler 'hasty', message 'm-1': ctx was used after the handler" in caplog.text


def retrying(function):
    async def wrapper(payload, ctx):
        with suppress(ValueError):
            return await function(payload, ctx)
        return await function(payload, ctx)

    return wrapper


@pytest.mark.parametrize("wrap", [retrying, lambda function: wraps(function)(retrying(function))])
@pytest.mark.parametrize("writes_first", [True, False])
async def test_wrapper_that_retries_never_keeps_a_failed_trys_writes(
    make_trial, wrap, writes_first
):
    trial, errors = make_trial(), [ValueError()]

    @trial.app.handler("t")
    @wrap
    async def flaky(payload, ctx):
        if writes_first or not errors:
            trial.book(ctx, f"attempt {ctx.attempt}")
        if errors:
            raise errors.pop()

    await trial.deliver()
    assert await trial.ledger() == ["attempt 2" if writes_first else "attempt 1"]


@on_sql
async def test_handler_that_ignores_its_timeout_loses_its_transaction(
    make_trial, store_url, caplog
):
    trial, over = make_trial(store=store_url, pool_size=1, retry=Retry(1)), asyncio.Event()

    @trial.app.handler("t", timeout=0.5)
    async def deaf(payload, ctx):
        await ctx.db.execute(INSERT)
        with suppress(BaseException):
            await asyncio.Event().wait()
        while not over.is_set():
            with suppress(BaseException):
                await ctx.db.fetchval("select 1")

    @trial.app.handler("u")
    async def other(payload, ctx):
        await ctx.db.execute("insert into ledger values ('other')")

    async with trial.running():
        await trial.app.publish("t", {}, id="m-1")
        try:
            await eventually(lambda: "ignores its timeout" in caplog.text)
            await trial.app.publish("u", {}, id="m-2")
            await trial.settled(1)
        finally:
            over.set()
        await trial.settled(2)
    assert await trial.ledger() == ["other"]
