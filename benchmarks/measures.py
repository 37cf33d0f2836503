"""Each function takes one measurement, on a broker and a store of its own."""

import asyncio
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import time
import timeit
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import asyncpg
import psycopg

from benchmarks.bench import Rate, Run
from benchmarks.contenders import STAGE, TWO, semel
from benchmarks.work import TOPIC, backlog, balance_of, line
from semel import App
from semel.api.events import MessageRef
from semel.app import definition_of
from semel.brokers.contract import RawMessage
from semel.messages.envelope import Envelope
from semel.messages.outcomes import Dead
from semel.operations.status import status
from semel.runtime.dead_letters import unkeyed_dead_letter
from semel.runtime.services import Services

_ANNOUNCE_ROWS = """
create function announce() returns trigger language plpgsql as
    $$ begin perform pg_notify('booked', ''); return null; end $$;
create trigger announce after insert on ledger for each row execute function announce();
listen booked
"""

_ADD_DONE_RECORDS = """
insert into semel.records
    (key, app, handler, message_id, content, life, state, attempts, expires_at)
select decode(md5(n::text), 'hex'), app, handler, message_id, content, life, state, attempts,
    expires_at - n * interval '1 ms'
from (select * from semel.records limit 1) model, generate_series(1, {count}) n
"""

_ADD_TIMERS = """
insert into semel.outbox (app, topic, message_id, envelope, due_at)
select 'bench', 'later', convert_to('timer-' || n, 'utf8'), convert_to(repeat('x', 200), 'utf8'),
    now() + interval '1 hour' + n * interval '10 ms'
from generate_series(1, {count}) n
"""


def throughput(servers, contender, broker, store="postgres", *, first=0, **how):
    with Run(servers, contender, broker, store, **how) as run:
        run.send(backlog(contender.distinct, first=first))
        rate = run.rate(contender.distinct)
        if "cProfile" in contender.worker:  # which writes its file at a clean exit
            run.worker.signal(signal.SIGTERM)
            run.wait_until(lambda: not run.worker.running)
        return rate


def on_one_core(servers, contender, broker):
    """The rate and CPU time of a worker whose processes all share one core, after a warm-up."""
    distinct = contender.distinct
    with Run(servers, contender, broker) as run:
        run.send(backlog(distinct))
        os.sched_setaffinity(run.start().pid, [max(os.sched_getaffinity(0))])
        run.wait_until(lambda: time.sleep(0.05) or run.ledger.size() >= distinct // 5)
        warm_up, cpu = run.ledger.size(), run.cpu_seconds()
        if warm_up == distinct:
            raise SystemExit(f"{contender.name} was done within its warm-up. Raise --messages.")
        run.wait_until(lambda: time.sleep(0.3) or run.ledger.size() >= distinct)
        cpu, count = run.cpu_seconds() - cpu, distinct - warm_up
        run.check_books(distinct)
        seconds = run.ledger.time_of(distinct) - run.ledger.time_of(warm_up)
        return Rate(count / seconds, cpu / count * 1e6)


def round_trip(servers, broker, delay):
    """The median milliseconds of an empty query."""
    with Run(servers, STAGE, broker, delay=delay) as run, psycopg.connect(run.store_url) as to:
        return (
            statistics.median(timeit.repeat(lambda: to.pgconn.exec_(b""), number=1, repeat=200))
            * 1000
        )


def latencies(servers, contender, broker, count=70, warm_up=10):
    """Milliseconds from handing a message to the producer until its commit is announced."""
    with Run(servers, contender, broker) as run:
        run.send([])  # declares the queue
        database, times = run.ledger.connection, []
        database.execute(_ANNOUNCE_ROWS)
        run.start()
        with run.producer() as producer:
            for n in range(warm_up + count):
                time.sleep(0.015)  # long enough for the worker to go idle
                began = time.perf_counter()
                print(line(n), end="", file=producer, flush=True)
                if not list(database.notifies(timeout=30, stop_after=1)):
                    raise SystemExit(f"{contender.name} did not handle a message in 30 s")
                times.append((time.perf_counter() - began) * 1000)
        return times[warm_up:]


def long_backlog(servers, contender, broker):
    """The rate and peak megabytes, with ten times the usual backlog."""
    with Run(servers, contender, broker) as run:
        run.send(backlog(10 * contender.distinct))
        return run.rate(10 * contender.distinct), run.peak_megabytes()


@contextmanager
def full_store(servers, broker, records):
    """Yields the URL of a store with that many done records."""
    with Run(servers, STAGE, broker) as run:
        run.send([line(-1)])
        run.seconds_to_drain()
        for sql in (_ADD_DONE_RECORDS.format(count=records), "vacuum analyze", "checkpoint"):
            run.ledger.connection.execute(sql)
        yield run.store_url


def deferred_key(servers, contender, broker):
    """The rate when the ledger has a deferred foreign key, as Django makes them."""
    with Run(servers, contender, broker) as run:
        run.ledger.connection.execute(
            "alter table ledger add balance integer default 0 "
            "references balances deferrable initially deferred"
        )
        run.send(backlog(contender.distinct))
        return run.rate(contender.distinct)


def held_rows(servers, broker, count=3000):
    """Seconds until all other messages are booked, while a transaction holds two balances."""
    with Run(servers, TWO, broker) as run, psycopg.connect(run.store_url) as holder:
        held = [balance_of(count // 3), balance_of(count // 2)]
        holder.execute("select from balances where id = any(%s) for update", [held])
        others = sum(balance_of(n) not in held for n in range(count))
        run.send(backlog(count))
        run.start_semel()
        began = time.monotonic()
        run.wait_until(lambda: run.ledger.size() >= others)
        return time.monotonic() - began


def hot_key(servers, contender, broker, earlier=0):
    """The rate of one ordering key, after `earlier` messages that an open snapshot still sees."""
    with Run(servers, contender, broker) as run, psycopg.connect(run.store_url) as reader:
        if earlier:
            reader.execute("set transaction isolation level repeatable read; table balances")
            run.send(backlog(earlier, first=1))
            run.seconds_to_drain()
        run.send(line(1000 * (earlier + 1 + n)) for n in range(contender.distinct))
        rows = earlier + contender.distinct
        run.start_semel()
        run.wait_until(lambda: time.sleep(0.5) or run.ledger.size() >= rows)
        return Rate((rows - earlier) / (run.ledger.time_of(rows) - run.ledger.time_of(earlier + 1)))


def large_bodies(servers, broker, count=40):
    """Peak megabytes."""
    with Run(servers, semel("semel", count, "large"), broker) as run:
        run.send(backlog(count, size=8 * 2**20))
        run.rate(count)
        return run.peak_megabytes()


def idle(servers, broker, seconds=5):
    """Percent of a core."""
    with Run(servers, STAGE, broker) as run:
        run.send(backlog(100))
        run.rate(100)
        before = run.cpu_seconds()
        time.sleep(seconds)
        return (run.cpu_seconds() - before) / seconds * 100


def duplicates(servers, contender, broker):
    """The rate when all messages have been handled before."""
    with Run(servers, contender, broker) as run:
        for _ in range(2):
            run.send(backlog(contender.distinct, duplicates=0))
            seconds = run.seconds_to_drain()
        run.check_books(contender.distinct)
        return Rate(contender.distinct / seconds)


def relay(servers, contender, broker, keys=0, timers=0):
    """The rate from a full outbox to the broker, with so many ordering keys and pending timers."""
    count, chance = contender.distinct, random.Random(1)
    options = [{"order_key": chance.randrange(keys)} if keys else {} for _ in range(count)]
    with Run(servers, STAGE, broker) as run:
        _set_up_with_timers(run, timers)
        asyncio.run(_fill_outbox(run.store_url, options))
        run.contender = semel("the relay", count, "stage", "--due-only", app="relay")
        seconds = run.seconds_to_drain()
        run.contender = STAGE
        run.rate(count)  # shows that all arrived
        return Rate(count / seconds)


def among_timers(servers, broker, timers, count=20):
    """Milliseconds, with so many pending: for a status, and by which a timer is late at worst."""

    async def time_status(run):
        app = App("bench", broker=run.broker_url, store=run.store_url)
        async with Services(definition_of(app)) as services:
            times = []
            for _ in range(9):
                began = time.perf_counter()
                await status(services)
                times.append(time.perf_counter() - began)
        return statistics.median(times)

    with Run(servers, STAGE, broker) as run:
        _set_up_with_timers(run, timers)
        seconds = asyncio.run(time_status(run))
        run.start_semel()
        due = [time.time() + 1 + 0.13 * n for n in range(count)]
        options = [{"at": datetime.fromtimestamp(at, UTC)} for at in due]
        asyncio.run(_fill_outbox(run.store_url, options))
        run.wait_until(lambda: run.ledger.size() >= count)
        late = max(run.ledger.time_of(n) - at for n, at in enumerate(due, 1))
        return seconds * 1000, late * 1000


def _set_up_with_timers(run, timers):
    run.seconds_to_drain()  # sets up the store and the queue
    if timers:
        for sql in (_ADD_TIMERS.format(count=timers), "vacuum analyze", "checkpoint"):
            run.ledger.connection.execute(sql)


async def _fill_outbox(url, options):
    """One message for each set of options."""
    connection = await asyncpg.connect(url)
    async with App("bench", store=url) as app, connection.transaction():
        for n, each in enumerate(options):
            await app.publish(TOPIC, json.loads(line(n)), id=n, tx=connection, **each)
    await connection.close()


def bytes_per_record(servers, store):
    """With its indexes, as a run leaves it: on PostgreSQL, before any vacuum."""
    with Run(servers, STAGE, "Redis", store) as run:
        ledger = run.ledger
        before = ledger.connection.info("memory")["used_memory"] if store == "redis" else 0
        run.send(backlog(STAGE.distinct))
        run.seconds_to_drain()
        if store == "redis":
            ledger.connection.delete("ledger")
            size = ledger.connection.info("memory")["used_memory"] - before
        elif store == "sqlite":
            [size] = ledger.query("select sum(pgsize) from dbstat where name like '%semel_rec%'")
        else:
            [size] = ledger.query("select pg_total_relation_size('semel.records')")
        return size / STAGE.distinct


def many_letters(servers, store, count=100_000):
    """By command: seconds and peak megabytes, with that many dead letters of 1 kB in 20 groups."""

    def letter(app, n):
        envelope = Envelope(RawMessage(TOPIC, line(n, 1000).encode(), str(n)))
        dead = Dead("failed", f"ValueError: kind {chr(ord('a') + n % 20)} of order {n}")
        return unkeyed_dead_letter(app, envelope, MessageRef("book", TOPIC, str(n)), dead)

    async def fill(url):
        app = definition_of(App("bench", store=url))
        async with Services(app) as services:
            letters = (await services.migrated_store()).dead_letters
            for start in range(0, count, 1000):
                await letters.add([letter(app, n) for n in range(start, start + 1000)])

    def command(run, words):
        app = "benchmarks.contenders.with_semel:app"
        run.contender = STAGE._replace(worker=("-m", "semel", "-A", app, *words.split()))
        began, process, megabytes = time.monotonic(), run.start(), 0
        while process.running:
            with suppress(IndexError):  # it has just ended
                megabytes = run.peak_megabytes()
            time.sleep(0.02)
        if process.returncode:
            raise SystemExit(f"semel {words} failed")
        return time.monotonic() - began, megabytes

    with Run(servers, STAGE, "Redis", store) as run:
        asyncio.run(fill(run.store_url))
        commands = "dlq summary", "dlq list", "steps list", "dlq export", "dlq replay --all"
        return {one: command(run, one) for one in commands}


def seconds_for_help():
    began = time.perf_counter()
    subprocess.run([sys.executable, "-m", "semel", "--help"], check=True, capture_output=True)
    return time.perf_counter() - began
