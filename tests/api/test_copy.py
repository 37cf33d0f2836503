"""`ctx.db.copy`, the bulk insert."""

import asyncio
from contextlib import suppress

import pytest

from semel import App, Retry
from semel.testing import Harness
from tests.trial import on_sql

ROWS = [(1, "a"), (2, None)]


async def copied(store_url, copy):
    """The handler's error, and the table."""
    app = App("shop", retry=Retry(1))

    @app.handler("t")
    async def load(payload, ctx):
        await copy(ctx.db)

    async with Harness(app, store=store_url) as harness:
        await harness.execute('create table "Order" (n integer not null, "group" text)')
        result = await harness.deliver("t", {})
        return result.error, await harness.fetch('select * from "Order" order by n')


@pytest.mark.parametrize("server", ["postgres", "pgbouncer", "sqlite"])
def test_rows_go_in_by_position_or_by_the_columns_named(server, request):
    async def copy(db):
        await db.copy("Order", iter(ROWS))
        await db.copy("Order", [])
        await db.connection()
        schema = "main" if server == "sqlite" else await db.fetchval("select current_schema()")
        await db.copy(f"{schema}.Order", [["c", 3]], columns=["group", "n"])
        with suppress(Exception):  # and none of a copy that fails
            await db.copy("Order", [(4, "d"), (None, "e")])

    url = request.getfixturevalue(f"{server}_url")
    assert asyncio.run(copied(url, copy)) == (None, [*ROWS, (3, "c")])


@on_sql
@pytest.mark.parametrize(
    ("rows", "columns", "words"),
    [
        ([(1, "a", "spare")], None, "2 columns"),
        (ROWS, ["n"], "row 0 has 2 values, not 1"),
        ([{"n": 1, "group": "a"}], None, "Give tuples"),
        ([(1,)], "n", "Give a list of names"),
    ],
)
async def test_rows_that_do_not_fit_are_refused(store_url, rows, columns, words):
    error, table = await copied(store_url, lambda db: db.copy("Order", rows, columns=columns))
    assert words in error and table == []


async def test_redis_store_refuses_it_with_the_remedy(make_trial, redis_url):
    trial = make_trial(store=redis_url)

    @trial.app.handler("t")
    async def load(payload, ctx):
        await ctx.db.copy("orders", ROWS)

    await trial.deliver()
    assert "Use ctx.stage" in (await trial.dead_letters())[0].error
