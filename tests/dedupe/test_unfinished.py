"""Paging through unfinished records. The state machine covers what changes them."""

from datetime import timedelta

from semel.dedupe.model import Filter
from tests.dedupe.cast import HOUR, ids, outgoing, request, reschedule


async def listed(stream):
    return ids([one async for one in stream])


async def test_pages_miss_nothing_though_due_times_are_equal(store, worker):
    claims = await worker.claim_many(7)
    await store.records.reschedule([reschedule(claim, delay=HOUR) for claim in claims])
    await worker.reschedule("soon", delay=1)
    ordered = [request(f"{key}{n}", ordering_key=key) for key in "ab" for n in range(4)]
    await store.ordering.enqueue(ordered)
    await store.advance(2)
    book = Filter(handler="book")

    waiting = await listed(store.unfinished.waiting(book, 2))
    assert (sorted(waiting[:3]), sorted(waiting[3:])) == (["a0", "b0", "soon"], ids(claims))
    assert await listed(store.unfinished.waiting(book, 3, await store.now())) == waiting[3:]
    behind = await listed(store.unfinished.behind(book, 2))
    assert sorted(behind) == ["a1", "a2", "a3", "b1", "b2", "b3"]


async def test_filters_take_text_as_text_and_see_one_app(store, worker, stranger):
    await worker.reschedule("old", error="100% [x]", topic="orders")
    await store.advance(HOUR)
    await worker.reschedule("new", error="100 x", topic="refunds")
    await worker.reschedule("mailed", handler="mail")
    await stranger.reschedule("foreign", error="100% [x]")
    half = await store.now() - timedelta(minutes=30)

    async def matching(**where):
        return await listed(store.unfinished.waiting(Filter(handler="book", **where), 10))

    assert await store.unfinished.handlers() == ["book", "mail"]
    assert await matching(error="0% [") == await matching(until=half) == ["old"]
    assert await matching(error="[X]") == []
    assert await matching(error="[X]", any_case=True) == ["old"]
    assert await matching(topic="refunds") == await matching(since=half) == ["new"]


async def test_timers_come_soonest_first_though_they_share_a_time(store, worker):
    at = await store.now() + timedelta(hours=2)
    timers = [outgoing(f"t{number}", delay=1, at=at) for number in range(5)]
    others = [outgoing("plain"), outgoing("due", delay=1), outgoing("soon", delay=HOUR)]
    await worker.finish("m", outgoing=timers + others)
    await store.advance(2)
    assert await listed(store.outbox.timers(2)) == ["soon", *ids(timers)]
