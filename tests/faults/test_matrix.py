"""The main promise, on every pair of broker and store."""

import asyncio
import random
import signal
from itertools import product

import pytest

from tests.faults.app import Order
from tests.faults.shop import on
from tests.waiting import eventually

_MESSAGES = 3000
_ALWAYS = ("rabbitmq", "postgres"), ("redis", "redis"), ("embedded", "sqlite")
_PAIRS = [
    pytest.param(*pair, marks=() if pair in _ALWAYS else pytest.mark.slow)
    for pair in product(("rabbitmq", "redis", "embedded"), ("postgres", "redis", "sqlite"))
]


@on(*_PAIRS)
async def test_each_message_takes_effect_once_through_duplicates_and_kills(shop):
    chance = random.Random(1)
    orders = [Order(f"o-{n}", ("staged", "direct")[n % 2]) for n in range(_MESSAGES)]
    deliveries = orders + chance.choices(orders, k=_MESSAGES // 2)
    chance.shuffle(deliveries)
    await shop.send(*deliveries)

    for _ in range(2):
        await asyncio.gather(kill_mid_run(shop, shop.run()), kill_mid_run(shop, shop.run()))
    assert 0 < await shop.ledger.size() < _MESSAGES

    assert await shop.run("--drain").exited(timeout=150) == 0
    await shop.assert_booked_once(*orders)


async def kill_mid_run(shop, worker):
    """SIGKILL a worker that has committed some messages, and is in the midst of others."""

    async def is_caught():
        worker.signal(signal.SIGSTOP)  # so that what we see is still so when it is killed
        begun = {entry.id for entry in shop.journal.find("began", pid=worker.pid)}
        rows = await shop.ledger.rows() if begun else []
        if any(row.pid == worker.pid for row in rows) and begun - {row.id for row in rows}:
            return True
        worker.signal(signal.SIGCONT)
        return False

    await worker.logged("app shop is running")
    await eventually(is_caught, timeout=90)
    worker.kill()
    assert worker.returncode == -signal.SIGKILL
