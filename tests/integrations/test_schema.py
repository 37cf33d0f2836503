"""`semel setup --sql`, for teams that own their migrations."""

import re
import sqlite3
from contextlib import closing
from urllib.parse import urlsplit

import asyncpg
import pytest

from semel import App
from semel.errors import UsageError
from tests.dedupe.cast import HOUR, outgoing
from tests.processes import ROOT
from tests.trial import on_sql
from tests.waiting import eventually


@pytest.fixture
def printed(processes, tmp_path):
    (tmp_path / "shop.py").write_text('import semel\napp = semel.App("shop", schema="inbox")')

    async def run(store):
        command = processes.semel("setup", "--sql", "-A", "shop:app", "--store", store)
        assert await command.exited() == 0
        return command

    return run


def documented_grants():
    page = (ROOT / "docs/stores.md").read_text()
    [grants] = re.findall(r"```sql\n(grant.*?)```", page, re.DOTALL)
    return re.sub(r"\bsemel\b", "inbox", grants)


async def test_worker_needs_only_the_documented_grants(printed, postgres_url, proxy, tmp_path):
    unreachable = proxy(postgres_url)
    unreachable.down()
    schema = (await printed(unreachable.url)).output
    database = urlsplit(postgres_url).path[1:]
    worker, web = f"worker_{database}", f"web_{database}"
    owner = await asyncpg.connect(postgres_url)
    await owner.execute(f"""
        create role {worker} login password 'swordfish'; create role {web};
        revoke create on schema public from public;
        revoke temporary on database {database} from public;
        create table ledger (entry text); grant insert on ledger to {worker}
    """)
    store = postgres_url.replace("//semel:", f"//{worker}:")
    app = App("shop", broker=f"sqlite:///{tmp_path}/broker.db", store=store, schema="inbox")

    @app.handler("first")
    async def first(payload, ctx):
        await ctx.step("call", lambda key: "answer")
        await ctx.db.execute("set local work_mem = '8MB'")
        ctx.publish("second", {})

    @app.handler("second")
    async def second(payload, ctx):
        ctx.stage("insert into ledger values ('booked')")

    with pytest.raises(UsageError, match="semel setup"):
        async with app.running():
            pass
    grants = documented_grants().replace("shop_worker", worker).replace("shop_web", web)
    await owner.execute(schema + grants)
    async with owner.transaction():
        await owner.execute(f"set local role {web}")
        await app.publish("first", {}, tx=owner)
    async with app.running():
        await eventually(lambda: owner.fetchval("select entry from ledger"))
    await owner.close()


async def test_producer_cancels_with_only_the_documented_grants(postgres_url, make_trial):
    await make_trial(store=postgres_url).store.migrate()
    web = f"web_{urlsplit(postgres_url).path[1:]}"
    page = " ".join((ROOT / "docs/stores.md").read_text().split())
    [sentence] = re.findall(r"A producer that cancels timers .*?\. ", page)
    owner = await asyncpg.connect(postgres_url)
    await owner.execute(f"""
        create role {web} login password 'swordfish'; grant usage on schema semel to {web};
        grant select on {", ".join(re.findall(r"semel[.][a-z]+", sentence))} to {web};
        grant delete on semel.outbox to {web}
    """)
    app = make_trial(store=postgres_url.replace("//semel:", f"//{web}:")).app
    await app.publish("t", {}, id="timer", delay=600, tx=owner)
    await app.cancel("timer")
    assert await owner.fetch("select from semel.outbox") == []
    await owner.close()


@on_sql
async def test_delayed_message_added_between_two_statements_of_a_migration_is_a_timer(
    make_trial, store_url
):
    """psql commits each statement by itself, while producers of 0.1.0 go on."""
    store = make_trial(store=store_url).store
    released, later = store.schema().split("-- Migration 3")
    run = store.effects.execute
    await run(released, ())
    statements = re.split(r"(?<=;)\n\n", later)
    for statement in statements:
        await run(statement, ())
        sql, args = store.outbox.addition(outgoing("timer", HOUR))
        await run(sql, args)
    assert (await store.outbox.counts()).timers == len(statements)


async def test_sqlite_schema_is_all_that_a_worker_would_create(printed, make_trial, tmp_path):
    path = tmp_path / "own.db"
    schema = (await printed(f"sqlite:///{path}")).output
    assert not path.exists()
    with closing(sqlite3.connect(path)) as database:
        database.executescript(schema)
        before = database.execute("select sql from sqlite_master").fetchall()
        await make_trial(store=f"sqlite:///{path}", schema="inbox").store.migrate()
        assert database.execute("select sql from sqlite_master").fetchall() == before
        assert database.execute("select count(*) from inbox_outbox").fetchone() == (0,)


async def test_redis_has_no_schema(printed, redis_url):
    command = await printed(redis_url)
    assert command.output == "" and "no schema" in command.log
