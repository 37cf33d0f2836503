"""The table that every contender writes. Each row is stamped by the store's own clock."""

import sqlite3

import psycopg
import redis

from benchmarks.work import BALANCES


class SqlLedger:
    def size(self):
        return self.query("select count(*) from ledger")[0]

    def books(self):
        """Rows and distinct ids."""
        return self.query("select count(*), count(distinct id) from ledger")

    def time_of(self, row):
        """The Unix time of a row, counting from 1."""
        return self.query(f"select at from ledger order by at limit 1 offset {row - 1}")[0]

    def query(self, sql):
        return self.connection.execute(sql).fetchone()


class PostgresLedger(SqlLedger):
    def __init__(self, url):
        self.connection = psycopg.connect(url, autocommit=True)
        self.connection.execute(
            "drop table if exists ledger, inbox, balances;"
            "create table ledger (id text, cents integer, "
            "at double precision default date_part('epoch', clock_timestamp()));"
            "create table inbox (id text primary key, done boolean);"
            "create table balances (id integer primary key, cents bigint);"
            f"insert into balances select generate_series(0, {BALANCES - 1}), 0;"
            "analyze balances"
        )

    def balances(self):
        return dict(self.connection.execute("select id, cents from balances where cents <> 0"))


class SqliteLedger(SqlLedger):
    def __init__(self, url):
        self.connection = sqlite3.connect(url.removeprefix("sqlite:///"), isolation_level=None)
        self.connection.execute(
            "create table ledger (id text, cents integer, "
            "at default ((julianday('now') - julianday('1970-01-01')) * 86400))"
        )


class RedisLedger:
    def __init__(self, url):
        self.connection = redis.from_url(url, socket_timeout=60)

    def size(self):
        return self.connection.xlen("ledger")

    def books(self):
        entries = self.connection.xrange("ledger")
        return len(entries), len({id for _, row in entries for id in row})

    def time_of(self, row):
        id, _ = self.connection.xrange("ledger", count=row)[-1]
        return int(id.partition(b"-")[0]) / 1000


LEDGERS = {"postgres": PostgresLedger, "sqlite": SqliteLedger, "redis": RedisLedger}
