"""`semel demo`."""

import re
import signal
import sqlite3
from contextlib import closing

import aio_pika
import asyncpg
import pytest
import redis

from tests.waiting import eventually


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


def assert_whole_story(output):
    assert 0 < int(re.search(r"SIGKILL .* with ([\d,]+) ", output)[1].replace(",", "")) < 2000
    assert "pay-2000 is a dead letter, rejected" in output
    assert "Dead letters left: 0" in output
    assert "2,000 entries: 0 lost, 0 doubled" in output
    assert "The books are right" in output


async def remains(url):
    if url.startswith("redis"):
        with redis.Redis.from_url(url) as client:
            return client.keys()
    if url.startswith("sqlite"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as file:
            return [line for line in file.iterdump() if "semel_demo" in line]
    async with asyncpg.create_pool(url, min_size=1) as pool:
        return await pool.fetch("select nspname from pg_namespace where nspname like 'semel%'")


async def test_demo_needs_no_server_ignores_the_environment_and_leaves_nothing(
    processes, tmp_path, scratch
):
    mine = {"SEMEL_BROKER": "sqlite:///mine.db", "SEMEL_STORE": "sqlite:///mine.db"}
    demo = processes.semel("demo", TMPDIR=scratch, SEMEL_APP="gone", SEMEL_ONLY="gone", **mine)
    assert (await demo.exited(170), demo.log) == (0, "")
    assert_whole_story(demo.output)
    assert not [*scratch.iterdir(), *tmp_path.glob("mine.db*"), *tmp_path.glob(".semel")]


@pytest.mark.parametrize(
    ("broker_url", "store_url"), [("rabbitmq", "redis"), ("redis", "postgres")], indirect=True
)
@pytest.mark.slow_except("redis-postgres")
async def test_demo_on_servers_cleans_up_after_itself(processes, broker_url, store_url):
    demo = processes.semel("demo", "--broker", broker_url, "--store", store_url)
    assert (await demo.exited(170), demo.log) == (0, "")
    assert_whole_story(demo.output)
    assert not await remains(store_url)
    if broker_url.startswith("redis"):
        assert not await remains(broker_url)
        return
    name = re.search(r"semel_demo_\w+", demo.output)[0]
    async with await aio_pika.connect(broker_url) as connection:
        with pytest.raises(aio_pika.exceptions.ChannelNotFoundEntity):
            await (await connection.channel()).get_exchange(name)
        with pytest.raises(aio_pika.exceptions.ChannelNotFoundEntity):
            await (await connection.channel()).get_queue(f"{name}.book")


async def test_demo_fails_if_the_books_are_wrong(processes, redis_url):
    demo = processes.semel("demo", "--store", redis_url)
    with redis.Redis.from_url(redis_url) as client:
        [balances] = await eventually(lambda: client.keys("*_balances"), 90)
        client.hincrby(balances, "ada", 1)
        client.rpush(balances.replace(b"balances", b"ledger"), "pay-0001")
    assert await demo.exited(170) == 1
    assert "lost: 0, doubled: 1, wrong balances: 1" in demo.log
    assert "WRONG" in demo.output and "are right" not in demo.output


async def test_interrupted_demo_cleans_up_too(processes, scratch, tmp_path):
    demo = processes.semel("demo", "--store", "sqlite:///my.db", TMPDIR=scratch)
    await eventually(lambda: "SIGKILL" in demo.output or not demo.running, 120)
    demo.signal(signal.SIGTERM)
    assert (await demo.exited(), demo.log) == (1, "semel: interrupted.\n")
    for file in ("my.db", "my.db-semel"):
        assert not await remains(f"sqlite:///{tmp_path}/{file}")
    assert not list(scratch.iterdir())
