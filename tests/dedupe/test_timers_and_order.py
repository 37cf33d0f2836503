"""The outbox's timers and ordering keys, and the bookmarks of schedules."""

import asyncio
import random
from datetime import timedelta

from semel.dedupe import sql_outbox
from semel.dedupe.model import Bookmark, Cancel, Commit, Fenced, OutboxCounts, Registration
from tests.dedupe.cast import HOUR, find, ids, outgoing, request


def in_order(*names):
    """The first letter of each name is its key."""
    return [outgoing(name, order_key=name[0]) for name in names]


async def send(store, limit=100):
    taken = await store.outbox.take(limit, HOUR)
    await store.outbox.remove([one.id for one in taken])
    return ids(taken)


async def test_cancel_removes_this_apps_timers_with_the_id_and_nothing_else(
    store, worker, stranger
):
    long = random.randbytes(5000).hex()
    await stranger.finish("m", outgoing=[outgoing("a", HOUR)])
    timers = [outgoing(id, HOUR) for id in ("a", "a", "ab", long, "direct")]
    await worker.finish("m", outgoing=[*timers, outgoing("a"), *in_order("a")])
    await worker.finish("n", outgoing=[Cancel("a"), Cancel(long), Cancel("unknown")])
    await store.outbox.cancel("direct")
    left = await store.outbox.page(0, 10)
    assert [(one.message_id, bool(one.timer_at)) for one in left] == [
        *(("ab", True), ("a", False), ("a", False))
    ]
    assert ids(await stranger.store.outbox.page(0, 10)) == ["a"]


async def test_cancels_and_timers_of_a_shared_commit_take_effect_in_order(store, worker):
    await worker.finish("m", outgoing=[outgoing("reset", 10), outgoing("kept", 10)])
    changes = {
        "a": [outgoing("own", 10), Cancel("own"), outgoing("next", 10)],
        "b": [Cancel("next"), Cancel("reset"), outgoing("reset", 20)],
    }
    commits = [Commit(await worker.claim(id), HOUR, (), each) for id, each in changes.items()]
    assert await store.effects.commit(commits) == [None, None]
    [refusal] = await store.effects.commit([Commit(commits[0].claim, HOUR, (), [Cancel("kept")])])
    assert isinstance(refusal, Fenced)
    left = await store.outbox.page(0, 10)
    delays = [(one.message_id, (one.due_at - one.created_at).seconds) for one in left]
    assert delays == [("kept", 10), ("reset", 20)]


async def test_timer_is_counted_apart_and_ages_from_its_own_time(store, worker):
    at = await store.now() + timedelta(hours=2)
    await worker.finish("m", outgoing=[outgoing("timer", 1e-6, at=at)])
    assert await store.outbox.counts() == OutboxCounts(1, 0, None, timers=1)
    await store.advance(3 * HOUR)
    overdue = OutboxCounts(1, 0, at - timedelta(hours=3))
    assert await store.outbox.counts() == overdue
    [taken] = await store.outbox.take(10, HOUR)
    assert await store.outbox.counts() == overdue
    await store.outbox.refuse([(taken.id, "no route", HOUR)])
    assert await store.outbox.counts() == OutboxCounts(1, 1, overdue.oldest)
    await store.outbox.cancel("timer")
    assert await store.outbox.counts() == OutboxCounts(0, 0, None)


async def test_timer_for_a_time_long_past_is_due_and_young(store, worker):
    began = await store.now()
    await worker.finish("m", outgoing=[outgoing("late", 1e-6, at=began - timedelta(days=9))])
    assert (await store.outbox.counts()).oldest >= began
    assert await send(store) == ["late"]


async def test_count_of_timers_says_if_it_stopped_short(store, worker, store_url, monkeypatch):
    monkeypatch.setattr(sql_outbox, "MOST_TIMERS_COUNTED", 2)
    await worker.finish("m", outgoing=[outgoing("now"), *[outgoing("later", HOUR)] * 4])
    counts = await store.outbox.counts()
    expected = (4, False) if store_url.startswith("redis") else (2, True)
    assert (counts.due, counts.timers, counts.more_timers) == (1, *expected)


async def test_messages_of_every_kind_are_found_by_their_id(store, worker):
    await worker.finish("m", outgoing=[outgoing("a"), outgoing("a", HOUR), *in_order("a", "a2")])
    await store.outbox.take(1, HOUR)
    found = await store.outbox.find("a")
    assert [(bool(one.timer_at), one.order_key, one.envelope) for one in found] == [
        *((False, None, b"\xc4\0a"), (True, None, b"\xc4\0a"), (False, "a", b"\xc4\0a"))
    ]


async def test_only_the_first_message_of_each_key_is_handed_out(store, worker):
    await worker.finish("m", outgoing=[*in_order("a1", "a2", "b1", "a3"), outgoing("plain")])
    await worker.finish("n", outgoing=in_order("b2"))
    assert len(await store.outbox.take(10, HOUR)) == 3
    assert await store.outbox.take(10, HOUR) == []
    await store.advance(HOUR)  # the relay has died
    rounds = [await send(store) for _ in range(4)]
    assert rounds == [["a1", "b1", "plain"], ["a2", "b2"], ["a3"], []]


async def test_refused_message_holds_back_its_own_key_only(store, worker):
    await worker.finish("m", outgoing=in_order(*(f"a{number}" for number in range(9)), "b0"))
    [first] = await store.outbox.take(1, HOUR)
    await store.outbox.refuse([(first.id, "no route", HOUR)])
    assert await send(store, limit=2) == ["b0"]
    assert await send(store) == []
    assert await store.outbox.counts() == OutboxCounts(9, 1, first.created_at, behind=8)
    assert ids(await store.outbox.page(0, 10, refused=True)) == ["a0"]
    await store.outbox.hurry()
    assert [await send(store) for _ in range(2)] == [["a0"], ["a1"]]


async def test_discarding_any_part_of_a_key_leaves_the_rest_in_order(store, worker):
    await worker.finish("m", outgoing=in_order(*(f"a{number}" for number in range(6))))
    await store.outbox.take(10, HOUR)
    rows = await store.outbox.page(0, 10)
    assert [one.due_at for one in rows[1:]] == [None] * 5
    assert await store.outbox.remove([rows[2].id]) == 1
    assert await send(store) == []
    assert await store.outbox.remove([rows[0].id, rows[1].id, rows[4].id]) == 3
    assert [await send(store) for _ in range(3)] == [["a3"], ["a5"], []]


async def test_racing_relays_and_publishers_keep_each_key_in_order(store, worker, rival):
    sent, count = [], 40

    async def publish(key):
        for number in range(0, count, 2):
            await worker.finish(
                f"{key}{number}", outgoing=in_order(f"{key}{number}", f"{key}{number + 1}")
            )

    async def relay(outbox):
        while len(sent) < 3 * count:
            taken = await outbox.take(4, HOUR)
            sent.extend(ids(taken))
            await asyncio.sleep(random.random() / 500)
            await outbox.remove([one.id for one in taken])

    relays = [relay(one.store.outbox) for one in (worker, rival, rival)]
    await asyncio.wait_for(asyncio.gather(*map(publish, "abc"), *relays), 60)
    for key in "abc":
        assert [id for id in sent if id[0] == key] == [f"{key}{n}" for n in range(count)]


async def test_one_of_two_racing_swaps_stores_its_bookmark_and_its_tick(store, worker, rival):
    registration = Registration("book", ("t",), "q", True, None)
    await store.handlers.remember([registration])
    assert (await store.schedules.read())[0] == {}
    swaps = [
        one.store.schedules.swap("book", Bookmark(1, b"\xc4\0" + id.encode()), request(id))
        for one, id in ((worker, "a"), (rival, "b"))
    ]
    won = await asyncio.gather(*swaps)
    assert sorted(won) == [False, True]
    assert [bool(await find(store, id)) for id in "ab"] == won
    assert await store.handlers.has_due("book")
    await store.handlers.remember([registration])
    bookmarks, now = await store.schedules.read()
    assert bookmarks == {"book": Bookmark(1, b"\xc4\0a" if won[0] else b"\xc4\0b")}
    assert now <= await store.now()
    await store.handlers.forget("book")
    assert (await store.schedules.read())[0] == {}
