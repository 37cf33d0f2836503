"""What is particular to the embedded queue."""

import asyncio
import re
import sqlite3
import sys
from contextlib import closing

import pytest

from semel.brokers.contract import Backlog
from semel.brokers.embedded.file import SQL
from semel.brokers.embedded.reader import Reader
from semel.errors import UsageError
from tests.brokers.traffic import ORDERS, assert_silent, fill, numbered, numbers, take

PEER = """
import asyncio, sys
from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, RawMessage, Subscription

async def exchange(url, name):
    broker = broker_for(url, BrokerOptions(lease=600))
    orders = Subscription("shop.book", ("orders",))
    await broker.declare(orders)
    consumer = broker.consumer(orders, name, 1)
    for number in range(40):
        await broker.publish([RawMessage("orders", b"", f"{name}-{number}")])
        [delivery] = await consumer.receive()
        print(delivery.raw.message_id)
        await consumer.ack([delivery])
    await broker.close()

asyncio.run(exchange(*sys.argv[1:]))
"""


@pytest.fixture
def broker(connect, sqlite_url):
    return connect(sqlite_url)


@pytest.fixture
def db(sqlite_url):
    with closing(
        sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), isolation_level=None)
    ) as db:
        yield db


async def test_processes_that_start_together_get_each_message_once(sqlite_url):
    peers = [
        await asyncio.create_subprocess_exec(
            sys.executable, "-c", PEER, sqlite_url, name, stdout=asyncio.subprocess.PIPE
        )
        for name in "abc"
    ]
    received = [line for peer in peers for line in (await peer.communicate())[0].decode().split()]
    assert sorted(received) == sorted(f"{name}-{n}" for name in "abc" for n in range(40))


async def test_the_file_can_hold_other_tables(broker, db):
    db.execute("create table ledger (cents)")
    await fill(broker, 1)
    names = {name for (name,) in db.execute("select name from sqlite_master")}
    assert {name for name in names if not name.startswith(("semel_queue", "sqlite_"))} == {"ledger"}


async def test_an_idle_consumer_needs_no_write_lock(broker, db):
    await fill(broker, 1)
    consumer = broker.consumer(ORDERS, "a", 1)
    await take(consumer, 1, ack=True)
    db.execute("begin immediate")
    await assert_silent(consumer, 0.7)
    # This shares the consumer's connection, so it would queue behind a wait for the lock.
    assert await asyncio.wait_for(broker.backlog(ORDERS), 3) == Backlog(0, 0)
    db.execute("rollback")


async def test_an_idle_consumer_still_sleeps_after_the_broker_was_closed(broker, monkeypatch):
    await fill(broker, 0)
    await broker.close()
    looks, has_work = [], Reader._has_work
    monkeypatch.setattr(Reader, "_has_work", lambda *args: looks.append(1) or has_work(*args))
    await assert_silent(broker.consumer(ORDERS, "a", 1))
    assert len(looks) < 10


async def test_an_emptied_queue_goes_on(broker):
    await broker.declare(ORDERS)
    consumer = broker.consumer(ORDERS, "a", 1)
    for number in range(3):
        await broker.publish(numbered(1, start=number))
        assert numbers(await take(consumer, 1, ack=True)) == [number]


async def test_removing_a_long_queue_leaves_no_row(broker, db):
    await fill(broker, 11_000)
    await take(broker.consumer(ORDERS, "a", 3), 3)
    await broker.remove(ORDERS)
    for table in ("queues", "queue_bindings", "queue_messages", "queue_leases"):
        assert db.execute(f"select count(*) from semel_{table}").fetchone() == (0,)


async def test_no_query_scans_messages_or_leases(broker, db):
    await fill(broker, 1)
    for name in SQL.keys() - {"schema"}:
        arguments = [1] * SQL[name].count("?") or dict.fromkeys(re.findall(r":(\w+)", SQL[name]), 1)
        plan = str(db.execute(f"explain query plan {SQL[name]}", arguments).fetchall())
        assert "SCAN semel_queue_messages" not in plan, name
        assert "SCAN semel_queue_leases" not in plan, name
        assert "TEMP B-TREE" not in plan or name in ("abandoned", "unacknowledged"), name


async def test_a_newer_format_is_refused(broker, connect, sqlite_url, db):
    await fill(broker, 1)
    db.execute("update semel_queue_format set version = 2")
    with pytest.raises(UsageError, match="Upgrade semel"):
        await connect(sqlite_url).publish(numbered(1))


async def test_a_file_of_another_kind_is_named_and_left_alone(connect, tmp_path):
    path = tmp_path / "notes.txt"
    path.write_text("my notes\n" * 100)
    with pytest.raises(UsageError, match=r"notes\.txt.*SQLite file"):
        await connect(f"sqlite:///{path}").declare(ORDERS)
    assert path.read_text() == "my notes\n" * 100
