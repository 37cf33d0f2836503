from semel.dedupe.model import Claimant, Counts, Registration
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


async def test_dead_workers_claim_is_orphaned_unless_it_holds_an_envelope(store, worker):
    await worker.claim_many(3)
    await (await Worker(store).join()).claim("m0")
    await worker.die()
    assert await store.handlers.counts() == {"book": Counts(running=1, orphaned=2)}
    await (await Worker(store).join()).take()
    assert await store.handlers.counts() == {"book": Counts(running=1, orphaned=2)}
    assert {one.message_id for one in await store.orphans.of("book")} == {"m1", "m2"}


async def test_worker_disowns_only_the_claims_that_it_does_not_hold(store, worker, rival):
    forgotten, held, later = [await worker.claim(id) for id in ("forgotten", "held", "later")]
    await rival.claim("another's")
    await store.orphans.disown(Claimant(worker.id, later.token, [held.token]))
    assert [one.key for one in await store.orphans.of("book")] == [forgotten.key]
    assert await store.handlers.counts() == {"book": Counts(running=3, orphaned=1)}
    assert (await rival.claim("forgotten")).crashes == 0


async def test_dismissed_claim_is_not_counted_and_its_message_can_still_run(store, worker, rival):
    first, _ = await worker.claim_many(2)
    await worker.die()
    orphans = await store.orphans.of("book")
    await rival.claim("m1")
    assert await store.orphans.dismiss(orphans) == 1
    assert await store.orphans.of("book") == []
    assert await store.handlers.counts() == {"book": Counts(running=1)}
    assert (await rival.claim("m0")).life == first.life


async def test_store_sees_the_handlers_of_one_app_only(store, stranger):
    await stranger.store.handlers.remember([BOOK])
    await stranger.fail("m")
    await store.handlers.forget("book")
    assert (await store.handlers.known(), await store.handlers.counts()) == ([], {})
    assert await stranger.store.handlers.known() == [BOOK]
