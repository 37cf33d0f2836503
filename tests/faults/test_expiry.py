"""Records whose TTL has ended."""

import os
import re
from pathlib import Path

import pytest

from semel.dedupe.model import Claimant, ClaimRequest, Commit
from tests.faults.app import Order
from tests.faults.shop import each_broker_and_store, on
from tests.waiting import eventually

_WEEK = 7 * 86400


@each_broker_and_store
async def test_id_that_returns_after_its_ttl_is_new_and_the_purge_spares_it(shop, monkeypatch):
    monkeypatch.setattr("semel.runtime.worker._PURGE_INTERVAL", 600)  # the test purges
    store, order = shop.services.store, Order("a", charges=True)
    async with shop.worker().running():
        await shop.send(order, Order("b"))
        await shop.journal.wait("acknowledged", times=2)
        await store.advance(_WEEK + 1)
        await shop.send(order)
        await shop.journal.wait("acknowledged", times=3)
        # Only "b" is left to purge. Redis has deleted it by itself.
        assert await store.records.purge(100) == (0 if shop.ledger.on_redis else 1)
        await shop.send(order)
        await shop.journal.wait("acknowledged", times=4)

    assert await shop.booked() == ["a", "a", "b"]
    assert len(shop.journal.find("charged")) == 2
    assert len((await shop.record(order)).steps) == 1


async def add_expired_records(shop, count):
    store = shop.services.store
    for start in range(0, count, 5000):
        numbers = range(start, start + 5000)
        requests = [ClaimRequest(os.urandom(16), "staged", f"old-{n}", b"\1", b"") for n in numbers]
        claims = await store.records.claim(Claimant("long gone", start + 1), requests)
        await store.effects.commit([Commit(claim, ttl=0.001) for claim in claims])


def peak_memory(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) * 1024


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads memory from /proc")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("count", [40_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
@on(("redis", "postgres"), ("embedded", "sqlite"))  # Redis expires keys by itself
async def test_purging_many_records_neither_stalls_handlers_nor_bloats_memory(
    shop, store_url, count
):
    table = "semel.records" if store_url.startswith("postgres") else "semel_records"
    orders, left_at_each = [], []

    async def book_one():
        orders.append(Order(f"o-{len(orders)}"))
        await shop.send(orders[-1])
        await shop.until_booked(len(orders))

    async def book_one_and_count():
        await book_one()
        [(size,)] = await shop.ledger.query(f"select count(*) from {table}")
        left_at_each.append(size - len(orders))
        return not left_at_each[-1]

    idle = await shop.started()
    await book_one()
    usual = peak_memory(idle)
    idle.kill()
    await shop.deregister(idle)
    await add_expired_records(shop, count)

    worker = shop.spawn("--consumer", idle.name)
    await eventually(book_one_and_count, timeout=900)

    assert any(0 < left < count for left in left_at_each), "no message was handled mid-purge"
    assert peak_memory(worker) - usual < 30 * 2**20
    await shop.assert_booked_once(*orders)
