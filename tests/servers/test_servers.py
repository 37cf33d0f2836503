"""The throwaway servers keep the promises that other tests build on."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import aio_pika
import asyncpg
import pytest
import redis

from tests.servers import Postgres, RabbitMQ, Redis
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]


async def mark_rabbitmq(url):
    async with await aio_pika.connect(url) as connection:
        channel = await connection.channel()
        queue = await channel.declare_queue(
            "marks", durable=True, arguments={"x-queue-type": "quorum"}
        )
        await channel.default_exchange.publish(aio_pika.Message(b"", delivery_mode=2), "marks")
        marks = 0
        while await queue.get(fail=False, timeout=60):
            marks += 1
        return marks


async def mark_redis(url):
    with redis.Redis.from_url(url) as client:
        return client.incr("marks")


async def mark_postgres(url):
    connection = await asyncpg.connect(url)
    try:
        await connection.execute("create table if not exists marks ()")
        await connection.execute("insert into marks default values")
        return await connection.fetchval("select count(*) from marks")
    finally:
        await connection.close()


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize(
    ("name", "mark"),
    [("rabbitmq", mark_rabbitmq), ("redis_server", mark_redis), ("postgres", mark_postgres)],
)
@pytest.mark.slow_except("postgres")
async def test_data_survives_a_crash_and_stays_in_its_own_url(request, name, mark):
    server = request.getfixturevalue(name)
    url, other = server.fresh_url(), server.fresh_url()
    assert await mark(url) == 1
    server.kill()
    assert not listens(server.port)
    server.start()
    assert (await mark(url), await mark(other)) == (2, 1)
    server.drop(url)
    server.drop(other)


@pytest.mark.parametrize("turn", ["first", "second"])
def test_a_server_left_stopped_does_not_harm_the_next_test(redis_server, turn):
    assert listens(redis_server.port)
    redis_server.stop()
    assert not listens(redis_server.port)


@pytest.mark.parametrize("broker_url", ["redis"], indirect=True)
@pytest.mark.parametrize("store_url", ["redis"], indirect=True)
async def test_broker_and_store_get_different_redis_databases(broker_url, store_url, server_of):
    assert server_of(broker_url) is server_of(store_url)
    assert (await mark_redis(broker_url), await mark_redis(store_url)) == (1, 1)


@pytest.mark.usefixtures("redis_server")
async def test_a_killed_run_leaves_nothing_behind(tmp_path):
    script = (
        "from tests.servers import Redis\nwith Redis() as r: print(r.port, flush=True); input()"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=ROOT,
        env=os.environ | {"TMPDIR": str(tmp_path)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as run:
        port = int(run.stdout.readline())
        assert listens(port)
        run.kill()
    await eventually(lambda: not listens(port) and not any(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("ci", "status", "verdict"), [("", 0, "1 skipped: "), ("true", 1, "1 error")]
)
def test_a_missing_server_skips_its_tests_but_fails_in_ci(tmp_path, ci, status, verdict):
    (tmp_path / "test_it.py").write_text("def test_it(store_url): pass")
    empty = {server.variable: str(tmp_path) for server in (Postgres, RabbitMQ, Redis)}
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-p", "tests.conftest", "-k", "not redis", tmp_path],
        cwd=ROOT,
        env=os.environ | empty | {"CI": ci},
        capture_output=True,
        text=True,
    )
    assert run.returncode == status, run.stdout
    assert "1 passed" in run.stdout
    assert verdict in run.stdout
    assert "SEMEL_TEST_POSTGRES_BIN" in run.stdout
