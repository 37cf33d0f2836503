from semel.dedupe.model import Counts, Registration
from tests.dedupe.cast import HOUR, Worker

BOOK = Registration("book", ("orders.*", "größe"), "shop.book", False, 0.5)
MAIL = Registration("mail", ("orders.paid",), "theirs", True, None)


async def test_handlers_are_remembered_as_last_told_until_forgotten(store):
    await store.handlers.remember([MAIL, Registration("book", ("old",), "old", True, None)])
    await store.handlers.remember([BOOK])
    await store.handlers.remember([])
    assert await store.handlers.known() == [BOOK, MAIL]
    await store.handlers.forget("book")
    await store.handlers.forget("unknown")
    assert await store.handlers.known() == [MAIL]


async def test_counts_give_the_unfinished_records_by_handler(store, worker):
    await worker.claim_many(3)
    await worker.reschedule("a", delay=HOUR)
    await worker.reschedule("b")
    await worker.fail("c")
    await worker.fail("d", "mail")
    await worker.finish("done")
    assert await store.handlers.counts() == {"book": Counts(3, 2, 1), "mail": Counts(dead=1)}


async def test_dead_workers_claim_is_counted_only_if_it_holds_an_envelope(store, worker):
    await worker.claim_many(3)
    await (await Worker(store).join()).claim("m0")
    await worker.die()
    assert await store.handlers.counts() == {"book": Counts(running=1)}


async def test_store_sees_the_handlers_of_one_app_only(store, stranger):
    await stranger.store.handlers.remember([BOOK])
    await stranger.fail("m")
    await store.handlers.forget("book")
    assert (await store.handlers.known(), await store.handlers.counts()) == ([], {})
    assert await stranger.store.handlers.known() == [BOOK]
