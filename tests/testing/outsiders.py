"""Apps whose handlers use connections of their own, to the servers that the environment names."""

import asyncio
import os
import sqlite3
import urllib.request

import asyncpg
import httpx
import psycopg
import psycopg2
import redis.asyncio

from semel import App

POSTGRES, REDIS, WEB = (os.environ[f"OUTSIDE_{name}"] for name in ("POSTGRES", "REDIS", "WEB"))

at_import = psycopg2.connect(POSTGRES)
file = sqlite3.connect("outside.db", check_same_thread=False)
app = App("outsiders")


@app.lifespan
async def lifespan(app):
    await app.execute("create table if not exists ledger (cents integer)")
    async with (
        redis.asyncio.from_url(REDIS) as cache,
        asyncpg.create_pool(POSTGRES, min_size=1) as pool,
    ):
        await cache.ping()
        yield cache, pool


@app.handler("orders")
async def mixed(order: dict, ctx):
    cache, pool = ctx.state
    at_import.cursor().execute("select 1")
    await cache.get("a")
    await pool.fetchval("select 1")
    async with await psycopg.AsyncConnection.connect(POSTGRES) as own:
        await own.execute("select 1")
    await asyncio.get_running_loop().run_in_executor(None, file.execute, "select 1")
    await asyncio.to_thread(lambda: urllib.request.urlopen(WEB).close())

    # None of these is out of sight.
    await ctx.step("ask", lambda key: httpx.get(WEB, verify=False).status_code, idempotent=True)
    await (await ctx.db.connection()).execute("insert into ledger values (1)")
