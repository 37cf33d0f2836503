"""In these tests a message's ordering key is the first letter of its id."""

import asyncio
import random
from collections import defaultdict
from contextlib import suppress

import asyncpg
import pytest
from msgspec.structs import replace

from semel.dedupe.model import BlockedKey, ClaimRefusal, Commit, Counts, Fenced, PartialCommit
from semel.dedupe.postgres.database import lock_id
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import HOUR, Worker, dead_letters, find, ids, request, reschedule
from tests.waiting import eventually

DEAD = {"reason": "failed", "error": "boom"}


async def enqueue(store, names, **fields):
    return await store.ordering.enqueue(
        [request(id, ordering_key=id[0], **fields) for id in names.split()]
    )


async def commit_shared(store, claim):
    await store.effects.commit([Commit(claim, HOUR)])


async def commit_unrecorded(store, claim):
    await store.effects.commit([Commit(claim, 0)])


async def commit_live(store, claim):
    transaction = await store.effects.begin()
    try:
        with suppress(Fenced):
            await transaction.commit(Commit(claim, HOUR))
    finally:
        await transaction.rollback()


async def skip(store, claim):
    await store.records.reschedule([reschedule(claim, leaves_ordering_key=True, **DEAD)])


async def discard(store, claim):
    if await store.records.reschedule([reschedule(claim, **DEAD)]) == [True]:
        read = await dead_letters(store, handler=claim.handler, message_id=claim.message_id)
        assert [await store.dead_letters.discard(read, HOUR) for _ in range(2)] == [1, 0]


EXITS = [commit_shared, commit_live, skip, discard]
every_exit = pytest.mark.parametrize("leave", EXITS)


async def drain(worker):
    """The ids that each `take` gives, when everything taken is committed."""
    rounds = []
    while claims := await worker.take(book=1000):
        assert not any(await worker.store.effects.commit([Commit(one, HOUR) for one in claims]))
        rounds.append(" ".join(sorted(ids(claims))))
    return rounds


async def test_ordering_keys_run_side_by_side_and_each_in_order(store, worker):
    assert await enqueue(store, "a3 b1 a1") == [None] * 3
    assert await enqueue(store, "a2 c1 b0") == [None] * 3
    assert await enqueue(store, "") == []
    assert await store.handlers.counts() == {"book": Counts(waiting=6, behind=3)}
    assert await drain(worker) == ["a3 b1 c1", "a1 b0", "a2"]
    assert await store.handlers.counts() == {}


async def test_only_the_first_is_due(store, worker):
    await enqueue(store, "a1 a2", envelope=b"\xc4\0whole")
    first, behind = await find(store, "a1"), await find(store, "a2")
    assert first.due_at <= await store.now()
    assert (behind.state, behind.ordering_key, behind.due_at) == ("waiting", "a", None)
    await store.advance(HOUR)
    [claim] = await store.records.take(worker.claimant(), {"book": 9}, ahead=HOUR)
    assert (claim.message_id, claim.ordering_key, claim.envelope) == ("a1", "a", b"\xc4\0whole")
    assert await worker.claim("a2") is ClaimRefusal.DUPLICATE


@pytest.mark.parametrize("leave", [*EXITS, commit_unrecorded])
async def test_first_that_leaves_makes_one_record_due_however_often_it_asks(store, worker, leave):
    await enqueue(store, "a1 a2 a3")
    [claim] = await worker.take()
    await leave(store, claim)
    await leave(store, claim)
    left = await find(store, "a1")
    assert left is None if leave is commit_unrecorded else left.ordering_key is None
    assert await drain(worker) == ["a2", "a3"]


async def test_emptied_ordering_key_starts_again(store, worker):
    for names in ("a1 a2", "a3 a4"):
        await enqueue(store, names)
        assert await drain(worker) == names.split()
        assert await store.ordering.first("book", "a") is None


async def test_first_that_waits_fails_or_is_replayed_stays_first(store, worker):
    await enqueue(store, "a1 a2")
    [claim] = await worker.take()
    await store.records.reschedule([reschedule(claim, delay=HOUR)])
    assert await worker.take() == []
    await store.advance(HOUR)
    [claim] = await worker.take()
    await store.records.reschedule([reschedule(claim, **DEAD)])
    await enqueue(store, "a3 b1")
    assert await drain(worker) == ["b1"]
    await store.dead_letters.replay(await dead_letters(store))
    assert await drain(worker) == ["a1", "a2", "a3"]


async def test_reschedules_of_one_call_each_stay_or_leave(store, worker):
    await enqueue(store, "a1 a2 b1 b2")
    a, b = sorted(await worker.take(), key=lambda claim: claim.ordering_key)
    plain = await worker.claim("plain")
    reschedules = [
        reschedule(one, leaves_ordering_key=one is not b, **DEAD) for one in (a, b, plain)
    ]
    assert await store.records.reschedule(reschedules) == [True] * 3
    assert await drain(worker) == ["a2"]


async def test_skipped_dead_letter_is_replayed_outside_its_ordering_key(store, worker):
    await enqueue(store, "a1 a2 a3")
    await skip(store, *await worker.take())
    assert ids(await worker.take()) == ["a2"]
    await store.dead_letters.replay(await dead_letters(store))
    assert await drain(worker) == ["a1"]


async def test_added_dead_letter_is_in_no_ordering_key(store, worker):
    await enqueue(store, "a1 a2 a3")
    [claim] = await worker.take()
    await store.records.reschedule([reschedule(claim, **DEAD)])
    exported = await find(store, "a1")
    await store.dead_letters.discard([exported], HOUR)
    assert await store.dead_letters.add([exported]) == [True]
    [dead_letter] = await dead_letters(store)
    assert dead_letter.ordering_key is None
    await store.dead_letters.discard([dead_letter], HOUR)
    assert await drain(worker) == ["a2", "a3"]


@every_exit
async def test_first_that_was_taken_over_moves_only_for_its_new_owner(store, worker, rival, leave):
    await enqueue(store, "a1 a2")
    [stale] = await rival.take()
    await rival.die()
    [claim] = await worker.take()
    await leave(rival.store, stale)
    assert await worker.take() == []
    await leave(store, claim)
    assert await drain(worker) == ["a2"]


async def test_failed_commit_moves_no_key_but_those_of_its_neighbours(store, worker, ledger):
    await enqueue(store, "a1 a2 b1 b2")
    a, b = sorted(await worker.take(), key=lambda claim: claim.ordering_key)
    commits = [Commit(a, HOUR, [ledger.broken()]), Commit(b, HOUR)]
    errors = await store.effects.commit([*commits, Commit(await worker.claim("plain"), HOUR)])
    assert [error is None for error in errors] == [False, True, True]
    assert await drain(worker) == ["b2"]


@pytest.mark.parametrize("store_url", ["redis"], indirect=True)
async def test_partial_dead_letter_stays_first(store, worker):
    await enqueue(store, "a1 a2")
    [claim] = await worker.take()
    writes = [("SET", ("text", "x")), ("INCR", ("text",))]
    [error] = await store.effects.commit([Commit(claim, HOUR, writes)])
    assert isinstance(error, PartialCommit)
    [blocked_key] = await store.ordering.blocked(9)
    assert (blocked_key.first.reason, blocked_key.behind, await worker.take()) == ("partial", 1, [])


async def test_request_that_has_a_record_takes_no_place(store, worker, rival):
    await worker.finish("a-done")
    await worker.fail("a-dead")
    await worker.claim("a-other", content=b"\1other")
    await enqueue(store, "a1")
    assert await enqueue(store, "a-done a1 a2 a-dead a-other a3") == [
        *(
            ClaimRefusal.DUPLICATE,
            ClaimRefusal.DUPLICATE,
            None,
            ClaimRefusal.DUPLICATE,
            ClaimRefusal.CONFLICT,
            None,
        )
    ]
    assert await drain(worker) == ["a1", "a2", "a3"]


async def test_running_record_gets_the_envelope_even_if_abandoned(store, worker, rival):
    await rival.claim("a1")
    await rival.die()
    assert await enqueue(store, "a1", envelope=b"copy") == [ClaimRefusal.RUNNING]
    assert await enqueue(store, "a1", envelope=b"later") == [ClaimRefusal.RUNNING]
    [claim] = await worker.take()
    assert (claim.envelope, claim.ordering_key) == (b"copy", None)


async def test_expired_record_is_enqueued_to_a_new_life(store, worker):
    await enqueue(store, "a1")
    [claim] = await worker.take()
    await store.steps.open(claim, "charge", b"input", "key")
    await commit_shared(store, claim)
    await store.advance(HOUR)
    assert await enqueue(store, "a1", content=b"\1other") == [None]
    record = await find(store, "a1")
    assert (record.attempts, list(record.steps)) == (0, [])
    assert record.life != claim.life


async def test_keys_of_other_handlers_and_apps_stand_apart(store, worker, stranger):
    odd = "größe:'%\\ 🙂".ljust(120, "🙂")
    names = [("book", odd), ("book", ""), ("book", "x:y"), ("book:x", "y"), ("mail", odd)]
    await stranger.store.ordering.enqueue([request("theirs", app="other", ordering_key=odd)])
    for id in ("1\0\ud800", "2"):
        for handler, ordering_key in names:
            await store.ordering.enqueue(
                [request(id + ordering_key, handler, ordering_key=ordering_key)]
            )
    for id in ("1\0\ud800", "2"):
        claims = await worker.take(**{handler: 9 for handler, _ in names})
        assert sorted((one.handler, one.ordering_key) for one in claims) == sorted(names)
        assert all(one.message_id == id + one.ordering_key for one in claims)
        assert not any(await store.effects.commit([Commit(one, HOUR) for one in claims]))


async def test_keys_behind_an_error_are_blocked_the_longest_first(store, worker, stranger):
    await enqueue(store, "a1 b1 b2 b3 c1 c2 d1 d2 e1 e2 f1 f2")
    firsts = {claim.ordering_key: claim for claim in await worker.take()}
    await store.records.reschedule(
        [
            reschedule(firsts["a"], **DEAD),
            reschedule(firsts["b"], error="boom", delay=HOUR),
            reschedule(firsts["c"], **DEAD),
            reschedule(firsts["d"], delay=HOUR),
            reschedule(firsts["e"], leaves_ordering_key=True, **DEAD),
        ]
    )
    await worker.fail("plain")
    expected = [
        BlockedKey(replace(await find(store, id), envelope=None), behind)
        for id, behind in [("b1", 2), ("c1", 1), ("a1", 0)]
    ]
    assert await store.ordering.blocked(9) == expected
    assert await store.ordering.blocked(2) == expected[:2]
    assert await store.ordering.first("book", "b") == expected[0].first
    assert (await store.ordering.first("book", "f")).owner == worker.id
    assert await stranger.store.ordering.blocked(9) == []
    assert await stranger.store.ordering.first("book", "b") is None
    await store.dead_letters.discard([expected[1].first], HOUR)
    await store.advance(HOUR)
    await worker.take()
    assert ids(blocked_key.first for blocked_key in await store.ordering.blocked(9)) == ["a1"]


async def test_longest_blocked_keys_are_found_among_many(store, worker):
    ordering_keys = [*range(1200), 700, 700, 3]
    await store.ordering.enqueue(
        [
            request(str(n), ordering_key=str(ordering_key))
            for n, ordering_key in enumerate(ordering_keys)
        ]
    )
    await store.records.reschedule(
        [reschedule(claim, **DEAD) for claim in await worker.take(book=2000)]
    )
    blocked = await store.ordering.blocked(2000)
    assert len(blocked) == 1200
    assert [
        (blocked_key.first.ordering_key, blocked_key.behind) for blocked_key in blocked[:2]
    ] == [("700", 2), ("3", 1)]


@every_exit
async def test_record_that_joins_as_the_first_leaves_becomes_due(store, worker, rival, leave):
    await enqueue(store, "a0")
    for number in range(25):
        [claim] = await worker.take()
        assert claim.message_id == f"a{number}"
        await asyncio.gather(leave(store, claim), enqueue(rival.store, f"a{number + 1}"))


async def test_enqueue_and_claim_never_both_get_a_message(store, worker, rival):
    for round in range(10):
        names = [f"a{round}-{number}" for number in range(20)]
        stored, claimed = await asyncio.gather(
            enqueue(rival.store, " ".join(names)),
            store.records.claim(worker.claimant(), list(map(request, names[::2]))),
        )
        assert [one is None for one in stored[::2]] == [
            isinstance(one, ClaimRefusal) for one in claimed
        ]
        assert stored[1::2] == [None] * 10


async def test_order_holds_among_racing_readers_and_workers(store, connect):
    chance = random.Random(7)
    sent = [f"{chance.choice('abcdef')}{number}" for number in range(240)]
    ran = defaultdict(list)

    async def read(reader, size):
        for start in range(0, len(sent), size):
            await enqueue(reader, " ".join(sent[start : start + size]))

    async def work(own):
        worker = await Worker(own).join()
        while sum(map(len, ran.values())) < len(sent):
            claims = await worker.take(book=3)
            if claims and chance.random() < 0.1:
                await worker.die()
                worker = await Worker(own).join()
                continue
            for claim in claims:
                assert (await own.ordering.first("book", claim.ordering_key)).key == claim.key
                ran[claim.ordering_key].append(claim.message_id)
            await asyncio.gather(*(chance.choice(EXITS)(own, claim) for claim in claims))

    async with asyncio.timeout(60), asyncio.TaskGroup() as group:
        for size in (2, 3):
            group.create_task(read(connect(), size))
            group.create_task(work(connect()))
    assert ran == {
        ordering_key: [id for id in sent if id[0] == ordering_key] for ordering_key in "abcdef"
    }
    assert await store.ordering.blocked(9) == []


@pytest.mark.parametrize("store_url", ["postgres", "redis"], indirect=True)
async def test_enqueue_can_be_sent_again_after_a_lost_reply(worker, store_url, connect, proxy):
    link = proxy(store_url)
    reader = connect(link.url)
    await enqueue(reader, "a1")
    link.lose_reply(b"commit\0" if store_url.startswith("postgres") else b"a2")
    with pytest.raises(Unavailable):
        await enqueue(reader, "a2 a3")
    assert await enqueue(reader, "a2 a3 a4") == [
        ClaimRefusal.DUPLICATE,
        ClaimRefusal.DUPLICATE,
        None,
    ]
    assert await drain(worker) == ["a1", "a2", "a3", "a4"]


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_live_commit_that_could_not_see_the_next_record_is_refused(
    worker, connect, store_url
):
    strict = connect(f"{store_url}?default_transaction_isolation=serializable")
    await enqueue(strict, "a1 a2")
    [claim] = await worker.take()
    with pytest.raises(UsageError, match="Set default_transaction_isolation"):
        await commit_live(strict, claim)
    await commit_shared(strict, claim)
    assert await drain(worker) == ["a2"]


@pytest.mark.parametrize("store_url", ["postgres"], indirect=True)
async def test_only_ordered_records_wait_for_the_ordering_lock(store, worker, store_url):
    await enqueue(store, "a1 a2")
    [first] = await worker.take()
    holder = await asyncpg.connect(store_url)
    try:
        await holder.execute("select pg_advisory_lock($1)", lock_id("semel lanes shop book"))
        ordered = asyncio.create_task(commit_shared(store, first))
        await eventually(lambda: holder.fetchval("select true from pg_locks where not granted"))
        async with asyncio.timeout(30):
            for leave in EXITS:
                await leave(store, await worker.claim(leave.__name__))
        assert await store.handlers.counts() == {"book": Counts(1, waiting=1, dead=1, behind=1)}
    finally:
        await holder.close()
    await ordered
    assert await drain(worker) == ["a2"]
