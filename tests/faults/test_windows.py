"""A worker holds as much as it will finish soon, and as much as fits its memory."""

import asyncio
import gzip
import re
from collections import Counter
from pathlib import Path

import pytest

from semel.brokers.contract import RawMessage
from tests.waiting import eventually

APP = """
from semel import App

app = App("shop")

@app.handler("t")
async def book(order: dict):
    order["itself"] = order  # as an exception's traceback does, this outlives the last reference
"""


async def test_worker_that_starts_later_gets_its_share_of_slow_messages(broker_url, make_trial):
    first, second = make_trial(broker_url), make_trial(broker_url)
    handled = Counter()
    for trial in (first, second):

        @trial.app.handler("t", concurrency=2)
        async def book(n: int, trial=trial):
            await eventually(lambda: second.worker and second.worker.started.is_set())
            await asyncio.sleep(0.2)
            handled[trial] += 1

    await first.services.publish([RawMessage("t", b"%d" % n, f"m-{n}") for n in range(48)])
    async with first.running():
        await eventually(first.store.handlers.counts)
        async with second.running():
            await eventually(lambda: handled.total() == 48)
    assert handled[second] >= 12


async def peak_megabytes(trial, processes, tmp_path, urls, batches):
    """Of a worker process that handles these batches of messages."""
    trial.app.handler("t", name="book")(lambda order: None)
    (tmp_path / "shop.py").write_text(APP)
    for batch in batches:
        await trial.services.publish(batch)
    await trial.store.migrate()
    worker = processes.semel("run", "shop:app", "--log-level", "debug", **urls)
    await worker.logged("message_id=", times=sum(map(len, batches)), timeout=150)
    status = Path(f"/proc/{worker.pid}/status")
    if not status.exists():
        pytest.skip("peak memory is read from /proc")
    return int(re.search(r"VmHWM:\s+(\d+)", status.read_text())[1]) / 1000


@pytest.mark.slow_except("rabbitmq")
async def test_backlog_of_large_bodies_fits_in_little_memory(
    broker_url, sqlite_url, make_trial, processes, tmp_path
):
    trial, body = make_trial(broker_url), b'{"text": "%s"}' % (b"x" * 2**20)
    batches = [[RawMessage("t", body, f"m-{n}-{m}") for m in range(20)] for n in range(12)]
    urls = {"SEMEL_BROKER": broker_url, "SEMEL_STORE": sqlite_url}
    assert await peak_megabytes(trial, processes, tmp_path, urls, batches) < 300


@pytest.mark.parametrize(("mebibytes", "dead_letters"), [(17, 40), (12, 0)])
async def test_bodies_that_inflate_are_never_all_in_memory(
    _embedded_broker_url, sqlite_url, make_trial, processes, tmp_path, mebibytes, dead_letters
):
    trial, body = make_trial(), gzip.compress(b'{"text": "%s"}' % (b"x" * mebibytes * 2**20))
    batch = [RawMessage("t", body, f"m-{n}", content_encoding="gzip") for n in range(40)]
    urls = {"SEMEL_BROKER": _embedded_broker_url, "SEMEL_STORE": sqlite_url}
    assert await peak_megabytes(trial, processes, tmp_path, urls, [batch]) < 300
    assert [dead_letter.reason for dead_letter in await trial.dead_letters()] == [
        "too-large"
    ] * dead_letters


async def test_full_window_on_rabbitmq_does_not_block_acknowledgements(
    make_trial, rabbitmq_url, monkeypatch, caplog
):
    monkeypatch.setattr("semel.brokers.rabbitmq.inbox.MOST_BYTES_HELD", 2**22)
    trial = make_trial(rabbitmq_url)

    @trial.app.handler("t")
    async def book(body: bytes):
        await asyncio.sleep(1.2)  # long enough for the unread socket to look quiet

    await trial.services.publish([RawMessage("t", bytes(2**20), f"m-{n}") for n in range(8)])
    await trial.drain()
    assert trial.tally() == {"done": 8}
    assert "unavailable" not in caplog.text
