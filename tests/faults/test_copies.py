"""Several copies of one message."""

from semel import Retry
from tests.faults.app import Order
from tests.faults.shop import each_broker_and_store

pytestmark = each_broker_and_store


async def two_workers_get_a_copy(shop, order):
    """Returns the worker that runs the order, once the other has acknowledged its copy."""
    shop.settings["prefetch"] = 1  # the first worker is then full, and the copy goes to the second
    await shop.send(order)
    first = await shop.started()
    await shop.journal.wait("held", pid=first.pid)
    second = await shop.started()
    await shop.send(order)
    await shop.journal.wait("acknowledged", pid=second.pid)
    return first


async def test_copies_that_reach_two_workers_at_once_run_once(shop):
    shop.settings |= {"prefetch": 4}
    orders = [Order(f"o-{n}", ("staged", "direct")[n % 2]) for n in range(100)]
    async with shop.worker(lease=15).running(), shop.worker(lease=15).running():
        for order in orders:
            await shop.send(order, order)
        await shop.journal.wait("acknowledged", times=200)

    await shop.assert_booked_once(*orders)
    assert len(shop.journal.find("began")) == 100


async def test_copy_does_not_run_beside_the_first_on_another_worker(shop):
    first = await two_workers_get_a_copy(shop, order := Order("a", held=True))
    shop.release()
    await shop.journal.wait("acknowledged", pid=first.pid)

    await shop.assert_booked_once(order)
    assert [entry.pid for entry in shop.journal.find("began")] == [first.pid]


async def test_message_survives_when_the_first_copy_fails_after_the_second_was_acked(shop):
    order = Order("a", held=True, fails=1, held_to_fail=True)
    await two_workers_get_a_copy(shop, order)
    shop.release()

    await shop.until_booked(1)
    await shop.assert_booked_once(order)


async def test_second_copy_is_kept_in_case_the_first_copys_worker_dies(shop):
    first = await two_workers_get_a_copy(shop, order := Order("a", held=True))
    assert (await shop.record(order)).envelope
    first.kill()
    await shop.deregister(first)
    shop.release()

    await shop.until_booked(1)
    await shop.drain(consumer=first.name)
    await shop.assert_booked_once(order)


async def test_redelivery_of_a_failed_message_neither_skips_nor_hastens_its_retry(shop):
    shop.settings["retry"] = Retry(first=600, cap=600)
    order = Order("a", fails=2)
    async with (worker := shop.worker()).running():
        for attempt in (1, 2):
            await shop.send(order)
            await shop.journal.wait("settled", detail="Waiting", times=attempt)
            await shop.send(order)
            await shop.journal.wait("acknowledged", times=2 * attempt)
            assert len(shop.journal.find("began")) == attempt
            await shop.services.store.advance(600)
            worker.wake()
            await shop.journal.wait("began", times=attempt + 1)
        await shop.until_booked(1)

    await shop.assert_booked_once(order)
