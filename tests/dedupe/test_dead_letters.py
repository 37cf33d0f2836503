import asyncio
from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from semel.dedupe.model import (
    DISCARDED,
    UNSTORABLE,
    ClaimRefusal,
    Commit,
    Filter,
    Group,
    Record,
    Step,
)
from tests.dedupe.cast import HOUR, dead_letters, find, ids, key, reschedule

NOON = datetime(2024, 5, 1, 12, 0, 0, 123457, tzinfo=UTC)
TICK = timedelta(microseconds=1)
STEP = Step("charge", b"\0input", "key", 2**53 - 1, NOON, NOON + TICK, b"\xffresult")


def dead_letter(id, at=NOON, **fields):
    plain = Record(key(id), "book", id, b"\1same", 7, "dead", at, topic="orders", reason="failed")
    return replace(plain, **{"error": "boom", "envelope": b"\0bytes", "size": 6} | fields)


async def test_added_dead_letter_comes_back_whole(store):
    whole = dead_letter("a\0b", attempts=3, crashes=1, history=b"\xff", steps=(STEP,))
    assert await store.dead_letters.add([whole]) == [True]
    found = await find(store, "a\0b")
    assert replace(found, steps=tuple(found.steps)) == whole


async def test_dead_letter_with_no_time_gets_the_stores(store):
    before = await store.now()
    await store.dead_letters.add([dead_letter("m", at=None)])
    assert before <= (await find(store, "m")).changed_at <= await store.now()


async def test_unkeyed_dead_letter_is_replayed_and_leaves_nothing_behind(store, worker):
    await store.dead_letters.add([dead_letter("m", message_id=None, content=None, reason="no-id")])
    assert await store.dead_letters.replay(await dead_letters(store)) == 1
    [claim] = await worker.take()
    assert (claim.message_id, claim.content, claim.envelope) == (None, None, b"\0bytes")
    assert await store.effects.commit([Commit(claim, 0)]) == [None]
    assert await find(store, "m") is None


async def test_add_overwrites_no_record_but_a_discarded_or_expired_one(store, worker):
    await worker.claim("running")
    await worker.reschedule("waiting")
    await worker.fail("dead")
    await worker.finish("done")
    await worker.finish("expired", ttl=0)
    await store.dead_letters.discard([await worker.fail("discarded")], None)
    kept = ["running", "waiting", "dead", "done"]
    before = await store.records.find([key(id) for id in kept])
    added = [dead_letter(id, steps=(STEP,)) for id in [*kept, "expired", "discarded", "new", "new"]]
    assert await store.dead_letters.add(added) == [False] * 4 + [True] * 3 + [False]
    assert await store.records.find([key(id) for id in kept]) == before
    await store.advance(10 * HOUR)
    await store.records.purge(10)
    assert sorted(ids(await dead_letters(store))) == ["dead", "discarded", "expired", "new"]


async def test_dead_letter_added_over_a_discarded_one_has_only_its_own_steps(store):
    await store.dead_letters.add([dead_letter("m", steps=(STEP, replace(STEP, name="mail")))])
    await store.dead_letters.discard(await dead_letters(store), HOUR)
    await store.dead_letters.add([dead_letter("m", steps=(STEP,))])
    assert list((await find(store, "m")).steps) == [STEP]


async def test_pages_go_by_time_and_key_and_miss_nothing(store):
    added = [dead_letter(f"m{number}", NOON + number % 3 * TICK) for number in range(20)]
    await store.dead_letters.add(added)
    seen = []
    while page := await store.dead_letters.page(Filter(), seen[-1] if seen else None, 3):
        assert len(page) <= 3
        seen += page
        await store.dead_letters.discard(page[-1:], HOUR)
    assert ids(seen) == ids(sorted(added, key=lambda one: (one.changed_at, one.key)))


async def test_page_leaves_out_what_is_large_but_gives_the_size(store):
    await store.dead_letters.add([dead_letter("m", history=b"h", steps=(STEP,))])
    [listed] = await dead_letters(store)
    assert replace(listed, steps=tuple(listed.steps)) == dead_letter("m", envelope=None)


async def test_filter_matches_every_field_given(store, worker):
    await worker.reschedule("waiting", error="boom")
    await store.dead_letters.add(
        [
            dead_letter("a", NOON, handler="mail", cause="abc"),
            dead_letter("b", NOON + TICK, topic="refunds", error="100% [Bad_].*"),
            dead_letter("c\0", NOON + 2 * TICK, reason="rejected"),
        ]
    )
    for where, expected in [
        ({}, ["a", "b", "c\0"]),
        ({"handler": "mail"}, ["a"]),
        ({"topic": "refunds"}, ["b"]),
        ({"reason": "rejected"}, ["c\0"]),
        ({"message_id": "c\0"}, ["c\0"]),
        ({"message_id": "c"}, []),
        ({"error": "oo"}, ["a", "c\0"]),
        ({"error": "% [Bad_].*"}, ["b"]),
        ({"error": "b_om"}, []),
        ({"error": "BOOM"}, []),
        ({"error": "% [bAD_]", "any_case": True}, ["b"]),
        ({"cause": "ab"}, ["a"]),
        ({"since": NOON + TICK}, ["b", "c\0"]),
        ({"until": NOON + TICK}, ["a", "b"]),
        ({"handler": "book", "error": "boom", "until": NOON + TICK}, []),
    ]:
        assert ids(await dead_letters(store, **where)) == expected, where
        groups = await store.dead_letters.summary(Filter(**where))
        assert sum(group.count for group in groups) == len(expected), where


async def test_dead_letters_with_a_step_to_resolve_are_found(store, worker):
    intent = replace(STEP, name="mail", result=None)
    added = [
        dead_letter("no steps"),
        dead_letter("finished", steps=(STEP,)),
        dead_letter("begun", steps=(STEP, intent)),
        dead_letter("unstorable", steps=(replace(STEP, result=UNSTORABLE + b"why"),)),
        dead_letter("changed", steps=(STEP,), reason="step-changed"),
    ]
    await store.dead_letters.add(added)
    await store.steps.open(await worker.claim("running"), "mail", b"input", "key")
    found = await store.dead_letters.unresolved(None, None, 10)
    assert sorted(ids(found)) == ["begun", "changed", "unstorable"]
    assert await store.dead_letters.unresolved("book", found[0], 1) == found[1:2]
    assert await store.dead_letters.unresolved("mail", None, 10) == []
    await store.dead_letters.replay(found[:1])
    await store.dead_letters.discard(found[1:2], HOUR)
    assert await store.dead_letters.unresolved(None, None, 10) == found[2:]


async def test_summary_groups_by_handler_reason_and_cause(store):
    await store.dead_letters.add(
        [
            dead_letter("a", NOON, error="rare"),
            *(dead_letter(f"b{n}", NOON + n * TICK, error=f"e{n}", cause="x") for n in (2, 1, 3)),
            *(dead_letter(f"c{n}", handler="mail", cause="x") for n in range(2)),
        ]
    )
    assert set(await store.dead_letters.summary(Filter())) == {
        Group("book", "failed", "x", "e1", 3, NOON + TICK, NOON + 3 * TICK),
        Group("mail", "failed", "x", "boom", 2, NOON, NOON),
        Group("book", "failed", None, "rare", 1, NOON, NOON),
    }


async def test_cause_lasts_for_one_death(store, worker):
    async def causes():
        return [one.cause for one in await dead_letters(store)]

    first = await worker.fail("m")
    await store.dead_letters.set_causes([replace(first, cause="first")])
    assert await causes() == ["first"]
    await store.dead_letters.replay([first])
    [claim] = await worker.take()
    await store.records.reschedule([reschedule(claim, reason="failed", error="e", cause="second")])
    await store.dead_letters.set_causes([replace(first, cause="late")])
    assert await causes() == ["second"]


async def test_replay_gives_fresh_attempts_and_keeps_the_rest(store, worker):
    await store.dead_letters.add(
        [dead_letter("m", attempts=12, crashes=3, history=b"h", steps=(STEP,))]
    )
    assert await store.dead_letters.replay(await dead_letters(store)) == 1
    record = await find(store, "m")
    assert (record.state, record.reason, list(record.steps)) == ("waiting", None, [STEP])
    assert await dead_letters(store) == []
    [claim] = await worker.take()
    assert (claim.attempts, claim.crashes, claim.life, claim.history) == (0, 0, 7, b"h")


async def test_two_operators_replay_each_dead_letter_once(store, connect, worker):
    await store.dead_letters.add([dead_letter(f"m{number}") for number in range(50)])
    read = await dead_letters(store)
    counts = await asyncio.gather(
        store.dead_letters.replay(read), connect().dead_letters.replay(read[::-1])
    )
    assert sum(counts) == len(await worker.take()) == 50


async def test_dead_letter_that_died_again_since_it_was_read_is_left_alone(store, worker):
    stale = await worker.fail("m")
    await store.dead_letters.replay([stale])
    for _ in ("waiting", "dead again"):
        before = await find(store, "m")
        assert await store.dead_letters.replay([stale]) == 0
        assert await store.dead_letters.discard([stale], HOUR) == 0
        assert not await store.dead_letters.edit(stale, b"edited")
        assert not await store.steps.resolve(stale, "charge", STEP)
        assert await find(store, "m") == before
        await store.records.reschedule(
            [reschedule(c, reason="failed", error="e") for c in await worker.take()]
        )


async def test_edit_replaces_the_envelope_and_nothing_else(store, worker):
    before = await worker.fail("m")
    assert await store.dead_letters.edit(before, b"new")
    assert await find(store, "m") == replace(before, envelope=b"new", size=3)
    assert await store.dead_letters.replay([before]) == 0
    assert await store.dead_letters.discard([before], HOUR) == 0
    await store.dead_letters.replay([await find(store, "m")])
    assert [claim.envelope for claim in await worker.take()] == [b"new"]


async def test_discarded_dead_letter_is_done_for_the_ttl(store, worker):
    assert await store.dead_letters.discard([await worker.fail("m")], HOUR) == 1
    assert await store.dead_letters.discard([await worker.fail("for ever")], None) == 1
    record = await find(store, "m")
    assert (record.state, record.reason, record.envelope) == ("done", DISCARDED, None)
    assert await worker.claim("m") is ClaimRefusal.DUPLICATE
    await store.advance(HOUR)
    assert await find(store, "m") is None
    assert await worker.claim("for ever") is ClaimRefusal.DUPLICATE


async def test_empty_batches_change_nothing(store):
    assert await store.dead_letters.add([]) == []
    assert await store.dead_letters.replay([]) == await store.dead_letters.discard([], HOUR) == 0


async def test_store_sees_the_dead_letters_of_one_app_only(store, stranger):
    await stranger.fail("m")
    assert await dead_letters(store) == await store.dead_letters.summary(Filter()) == []
