"""A stream that something else trims can lose entries that a group has yet to read."""

import pytest
import redis

from semel.brokers.contract import Backlog, Subscription
from tests.brokers.traffic import ORDERS, fill, numbered, take
from tests.waiting import eventually


@pytest.fixture
def trim(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield lambda length: client.xtrim("orders", maxlen=length, approximate=False)


@pytest.mark.parametrize(("read", "left"), [(0, 3), (2, 3), (2, 0)])
async def test_entries_trimmed_before_they_were_read_are_counted(
    read, left, connect, redis_url, trim
):
    broker = connect(redis_url)
    await fill(broker, 8)
    await take(broker.consumer(ORDERS, "a", read), read, ack=True)
    trim(8 - read)
    assert await broker.warnings(ORDERS) == []
    trim(left)
    [warning] = await broker.warnings(ORDERS)
    assert f"'orders' lost {8 - read - left} entries before group 'shop.book' read" in warning


@pytest.mark.parametrize(("start", "ready"), [("beginning", 5), ("new", 2)])
async def test_what_lies_before_a_groups_start_is_no_loss(start, ready, connect, redis_url, trim):
    broker, late = connect(redis_url), Subscription("shop.late", ("orders",), start=start)
    assert await broker.warnings(late) == []
    await broker.publish(numbered(8))
    trim(3)
    await fill(broker, 2, late)
    assert await broker.backlog(late) == Backlog(ready, 0)
    trim(ready)
    assert await broker.warnings(late) == []
    trim(ready - 1)
    [warning] = await broker.warnings(late)
    assert "lost 1 entries" in warning


async def test_a_worker_that_trimming_overtakes_says_so(connect, redis_url, trim, caplog):
    broker = connect(redis_url, lease=0.15)
    await fill(broker, 8)
    await take(broker.consumer(ORDERS, "a", 1), 1)
    trim(2)
    await eventually(lambda: "lost 5 entries before group 'shop.book' read them" in caplog.text)
