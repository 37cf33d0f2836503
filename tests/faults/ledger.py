"""The users' table in these tests. It has no unique key, so an effect that is doubled shows.

Handlers write it through semel. Tests read it with the server's own driver, which is imported only
then, so that the many worker processes start quickly.
"""

import asyncio
import json
import os
import sqlite3
from contextlib import closing
from typing import NamedTuple

_CREATE = "create table if not exists ledger (id text, attempt integer, pid integer)"
_INSERT = "insert into ledger values ($1, $2, $3)"


class Row(NamedTuple):
    id: str
    attempt: int
    pid: int


class Ledger:
    def __init__(self, url):
        self._url = url
        self.on_redis = url.startswith("redis")

    async def create(self, app):
        if not self.on_redis:
            await app.execute(_CREATE)

    def stage(self, ctx, id):
        row = Row(id, ctx.attempt, os.getpid())
        ctx.stage(*(("RPUSH", "ledger", json.dumps(row)) if self.on_redis else (_INSERT, *row)))

    async def write_direct(self, ctx, id):
        """Through `ctx.db`, which on Redis only reads."""
        if self.on_redis:
            await ctx.db.fetchval("LLEN", "ledger")
            self.stage(ctx, id)
        else:
            await ctx.db.execute(_INSERT, id, ctx.attempt, os.getpid())

    async def rows(self):
        if self.on_redis:
            return [Row(*json.loads(row)) for row in await self.query("LRANGE ledger 0 -1")]
        return [Row(*row) for row in await self.query("select * from ledger")]

    async def size(self):
        if self.on_redis:
            return await self.query("LLEN ledger")
        [(size,)] = await self.query("select count(*) from ledger")
        return size

    async def query(self, text):
        """On a connection of its own each time, so that a server's restart does not matter."""
        if not self._url.startswith("postgres"):
            return await asyncio.to_thread(self._query_blocking, text)
        import asyncpg

        connection = await asyncpg.connect(self._url, ssl=False)
        try:
            return await connection.fetch(text)
        finally:
            await connection.close()

    def _query_blocking(self, text):
        if self.on_redis:
            import redis

            with redis.Redis.from_url(self._url, socket_timeout=60) as client:
                return client.execute_command(*text.split())
        path = self._url.removeprefix("sqlite:///")
        with closing(sqlite3.connect(path, timeout=60, isolation_level=None)) as connection:
            return connection.execute(text).fetchall()
