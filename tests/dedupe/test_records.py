import asyncio
import random
from datetime import timedelta

import pytest

from semel.dedupe.model import Claim, Claimant, ClaimRefusal, Commit
from tests.dedupe.cast import HOUR, Worker, find, ids, key, request, reschedule


async def test_absent_record_is_claimed_to_a_new_life(store, worker):
    claimant = worker.claimant()
    [claim] = await store.records.claim(claimant, [request("m")])
    assert claim == Claim(key("m"), claimant.token, "book", "m", b"\1same", life=claimant.token)
    record = await find(store, "m")
    assert (record.state, record.owner, record.life) == ("running", worker.id, claimant.token)
    assert record.envelope is None


async def test_each_request_of_a_batch_gets_its_own_answer_in_order(store, worker, rival):
    await worker.finish("done")
    await worker.finish("expired", ttl=0)
    await worker.finish("changed")
    await worker.reschedule("waiting", delay=HOUR)
    await worker.fail("dead")
    await rival.claim("running")
    requests = [request(id) for id in ("done", "new", "waiting", "running", "expired", "dead")]
    requests.append(request("changed", content=b"\1other"))
    answers = await store.records.claim(worker.claimant(), requests)
    assert [getattr(answer, "message_id", answer) for answer in answers] == [
        *(ClaimRefusal.DUPLICATE, "new", ClaimRefusal.DUPLICATE, ClaimRefusal.RUNNING),
        *("expired", ClaimRefusal.DUPLICATE, ClaimRefusal.CONFLICT),
    ]


async def test_empty_batches_are_answered_with_nothing(store, worker):
    assert await store.records.claim(worker.claimant(), []) == []
    assert await store.records.take(worker.claimant(), {}) == []
    assert await store.records.reschedule([]) == []
    assert await store.records.find([]) == []
    assert await store.records.count_crashes([], True) is None
    assert await store.effects.commit([]) == []


async def test_other_content_conflicts_in_every_state_and_changes_nothing(store, worker, rival):
    await worker.finish("done")
    await worker.reschedule("waiting")
    await worker.fail("dead")
    await worker.claim("running")
    await rival.claim("abandoned")
    assert await worker.claim("abandoned") is ClaimRefusal.RUNNING  # which leaves it an envelope
    await rival.die()
    for id in ("done", "waiting", "dead", "running", "abandoned"):
        before = await find(store, id)
        assert await worker.claim(id, content=b"\1other") is ClaimRefusal.CONFLICT
        assert await find(store, id) == before


async def test_abandoned_record_with_no_envelope_goes_to_any_content(store, worker, rival):
    await rival.claim("m")
    await rival.die()
    claim = await worker.claim("m", content=b"\1other")
    assert claim.content == (await find(store, "m")).content == b"\1other"
    assert await worker.claim("m") is ClaimRefusal.CONFLICT


async def test_hashes_of_different_versions_never_conflict(worker):
    await worker.finish("m")
    assert await worker.claim("m", content=b"\2other") is ClaimRefusal.DUPLICATE


async def test_copy_of_a_running_message_leaves_the_first_envelope_handed_over(worker, rival):
    await worker.claim("m")
    assert await rival.claim("m", envelope=b"second") is ClaimRefusal.RUNNING
    assert await rival.claim("m", envelope=b"third") is ClaimRefusal.RUNNING
    assert await rival.take() == []
    await worker.die()
    [claim] = await rival.take()
    assert claim.envelope == b"second"


async def test_dead_workers_record_is_claimed_with_what_it_holds(worker, rival):
    first = await worker.reschedule("m", attempts=3, history=b"\0history")
    await worker.take()
    await worker.die()
    claim = await rival.claim("m")
    assert (claim.token, claim.life) == (rival.held[-1], first.life)
    assert (claim.attempts, claim.envelope, claim.history) == (3, b"\xc4\0stored", b"\0history")


async def test_claim_whose_reply_was_lost_is_retaken_without_a_crash(worker):
    lost = await worker.claim("m")
    worker.held.remove(lost.token)
    claim = await worker.claim("m")
    assert claim.token > lost.token
    assert (claim.life, claim.crashes) == (lost.life, 0)
    assert await worker.store.records.reschedule([reschedule(lost)]) == [False]


async def test_take_whose_reply_was_lost_is_taken_again(worker):
    await worker.reschedule("m")
    [lost] = await worker.take()
    assert await worker.take() == []
    worker.held.remove(lost.token)
    assert [(claim.message_id, claim.crashes) for claim in await worker.take()] == [("m", 0)]


async def test_own_claim_that_is_held_or_newer_is_not_abandoned(store, worker):
    overtaken = worker.claimant()
    await worker.claim("m")
    assert await worker.claim("m") is ClaimRefusal.RUNNING
    late = Claimant(worker.id, overtaken.token)
    assert await store.records.claim(late, [request("m")]) == [ClaimRefusal.RUNNING]
    assert await store.records.take(late, {"book": 1}) == []


@pytest.mark.parametrize("before", ["absent", "expired", "abandoned"])
async def test_workers_claiming_at_once_own_each_message_once(store, connect, worker, before):
    if before != "absent":
        claims = await worker.claim_many(60)
        if before == "expired":
            await store.effects.commit([Commit(claim, 0) for claim in claims])
        await worker.die()

    async def race(seed):
        requests = [request(f"m{number}") for number in range(60)]
        random.Random(seed).shuffle(requests)
        answers = await rivals[seed].store.records.claim(rivals[seed].claimant(), requests)
        return [answer.message_id for answer in answers if answer is not ClaimRefusal.RUNNING]

    rivals = [await Worker(connect()).join() for _ in range(3)]
    won = await asyncio.gather(*map(race, range(3)))
    assert sorted(id for each in won for id in each) == sorted(f"m{n}" for n in range(60))


async def test_workers_taking_at_once_own_each_record_once(store, worker, rival):
    await store.records.reschedule([reschedule(claim) for claim in await worker.claim_many(60)])
    taken = await asyncio.gather(*(each.take(book=20) for each in (worker, rival) * 2))
    taken.append(await worker.take())
    assert sorted(id for each in taken for id in ids(each)) == sorted(f"m{n}" for n in range(60))


async def test_take_gives_the_abandoned_then_the_longest_due(store, worker, rival):
    for id, delay in [("late", 300), ("early", 100), ("never", HOUR), ("middle", 200)]:
        await worker.reschedule(id, delay=delay)
    await rival.reschedule("abandoned")
    assert ids(await rival.take()) == ["abandoned"]
    await rival.claim("no envelope")
    await rival.die()
    await store.advance(1000)
    assert ids(await worker.take(book=3)) == ["abandoned", "early", "middle"]
    assert ids(await worker.take(book=3)) == ["late"]


async def test_take_can_reach_what_is_not_yet_due(store, worker):
    for id, delay in [("soon", HOUR), ("late", 3 * HOUR)]:
        await worker.reschedule(id, delay=delay)
    assert ids(await store.records.take(worker.claimant(), {"book": 9}, ahead=2 * HOUR)) == ["soon"]


async def test_take_keeps_to_the_room_of_each_handler(worker):
    for handler in ("book", "mail", "full", "unasked"):
        for id in "abc":
            await worker.reschedule(id, handler)
    taken = await worker.take(book=2, mail=1, full=0)
    assert sorted(claim.handler for claim in taken) == ["book", "book", "mail"]


async def test_taken_record_is_running_and_keeps_its_envelope(store, worker, rival):
    first = await worker.reschedule("m", attempts=2, crashes=1, history=b"h")
    [claim] = await rival.take()
    assert claim == Claim(
        *(first.key, rival.held[-1], "book", "m", first.content, first.life),
        attempts=2,
        crashes=1,
        envelope=b"\xc4\0stored",
        history=b"h",
    )
    record = await find(store, "m")
    assert (record.state, record.owner, record.envelope) == ("running", rival.id, claim.envelope)


async def test_crash_counts_only_against_a_record_that_is_marked_for_it(store, worker):
    async def succeed(dying):
        await dying.die()
        heir = await Worker(store).join()
        return heir, await heir.claim("m")

    await worker.claim("m")
    worker, claim = await succeed(worker)
    assert claim.crashes == 1
    worker, claim = await succeed(worker)
    assert claim.crashes == 1
    await store.records.count_crashes([claim], True)
    worker, stale = await succeed(worker)
    assert stale.crashes == 2
    worker, claim = await succeed(worker)
    await store.records.count_crashes([stale], True)
    assert (await succeed(worker))[1].crashes == 2


async def test_owner_can_shield_a_new_claim_from_its_crash(store, worker, rival):
    shielded, _ = await worker.claim_many(2)
    await store.records.count_crashes([shielded], False)
    await worker.die()
    assert [claim.crashes for claim in await rival.claim_many(2)] == [0, 1]


async def test_owner_can_shield_a_claim_whose_transaction_is_open(store, worker, rival):
    claim = await worker.claim("m")
    transaction = await store.effects.begin()
    await asyncio.wait_for(store.records.count_crashes([claim], False), 30)
    await transaction.rollback()
    await worker.die()
    assert (await rival.claim("m")).crashes == 0


async def test_crash_counts_against_a_taken_record_only_if_it_has_none_yet(worker, rival):
    await worker.reschedule("clean", crashes=0)
    await worker.reschedule("crashed", crashes=2)
    await worker.take()
    await worker.die()
    assert {c.message_id: c.crashes for c in await rival.take()} == {"clean": 1, "crashed": 2}


async def test_rescheduled_record_waits_for_its_delay(store, worker):
    await worker.reschedule("m", delay=HOUR, attempts=2, crashes=1, error="bööm", history=b"\xff")
    record = await find(store, "m")
    assert (record.state, record.owner, record.topic) == ("waiting", None, "orders")
    assert (record.attempts, record.crashes, record.error, record.reason) == (2, 1, "bööm", None)
    assert (record.envelope, record.size, record.history) == (b"\xc4\0stored", 8, b"\xff")
    assert record.due_at - record.changed_at == timedelta(hours=1)
    assert await worker.take() == []
    await store.advance(HOUR)
    assert ids(await worker.take()) == ["m"]


async def test_dead_record_is_never_taken_and_never_expires(store, worker):
    dead_letter = await worker.fail("m")
    assert (dead_letter.state, dead_letter.reason, dead_letter.due_at) == ("dead", "failed", None)
    await store.advance(1000 * HOUR)
    assert await worker.take() == []
    assert await store.records.purge(10) == 0
    assert (await find(store, "m")).state == "dead"


async def test_reschedule_keeps_the_envelope_that_the_record_holds(store, worker, rival):
    claim = await worker.claim("m")
    await rival.claim("m", envelope=b"handed over")
    await store.records.reschedule([reschedule(claim)])
    assert (await find(store, "m")).envelope == b"handed over"


async def test_reschedule_is_fenced_and_uses_the_token_up(store, worker, rival):
    lost, kept = await worker.claim_many(2)
    await worker.die()
    await rival.claim("m0")
    assert await store.records.reschedule([reschedule(lost), reschedule(kept)]) == [False, True]
    assert await store.records.reschedule([reschedule(kept, reason="failed", error="late")]) == [
        False
    ]
    assert [(await find(store, id)).state for id in ("m0", "m1")] == ["running", "waiting"]


async def test_deferral_is_timed_from_the_first_of_an_unbroken_run(store, worker):
    await worker.reschedule("m", deferred=True)
    for hours, deferred in [(1, True), (2, False), (0, True), (1, True)]:
        await store.advance(HOUR)
        [claim] = await worker.take()
        assert round(claim.deferred_for / HOUR) == hours
        await store.records.reschedule([reschedule(claim, deferred=deferred)])


async def test_any_text_can_be_an_error_or_a_topic(store, worker):
    dead_letter = await worker.fail("m", error="bad \0 and \ud800 byte", topic="to\0pic\udcff")
    assert dead_letter.error.startswith("bad ")
    assert dead_letter.error.endswith(" byte")
    assert "pic" in dead_letter.topic


@pytest.mark.parametrize(
    "id",
    [random.Random(1).randbytes(50_000).hex(), "a\0b", "größe 🧾 '\"%", "\ud800"],
    ids=["100 kB", "NUL", "unicode", "surrogate"],
)
async def test_id_of_any_length_and_characters_is_kept_exactly(store, worker, id):
    await worker.reschedule(id)
    [claim] = await worker.take()
    assert claim.message_id == id
    assert await store.effects.commit([Commit(claim, HOUR)]) == [None]
    assert await worker.claim(id) is ClaimRefusal.DUPLICATE
    assert (await find(store, id)).message_id == id


async def test_find_gives_those_that_exist_in_the_order_asked(store, worker):
    await worker.claim_many(5)
    asked = [key(id) for id in ("m3", "absent", "m0", "m4", "m1")]
    assert ids(await store.records.find(asked)) == ["m3", "m0", "m4", "m1"]


async def test_expired_record_counts_as_absent_before_any_purge(store, worker):
    await worker.reschedule("m", attempts=4, crashes=1, history=b"h")
    [old] = await worker.take()
    await store.effects.commit([Commit(old, HOUR)])
    await store.advance(HOUR)
    assert await find(store, "m") is None
    claim = await worker.claim("m", content=b"\1other")
    assert claim == Claim(old.key, worker.held[-1], "book", "m", b"\1other", worker.held[-1])
    record = await find(store, "m")
    assert (record.attempts, record.crashes, record.history, record.expires_at) == (
        0,
        0,
        None,
        None,
    )
    assert await store.records.purge(10) == 0


# Redis deletes expired records by itself.
@pytest.mark.parametrize("store_url", ["postgres", "pgbouncer", "sqlite"], indirect=True)
async def test_purge_deletes_only_the_expired_and_keeps_to_its_limit(store, worker):
    await store.effects.commit([Commit(claim, HOUR) for claim in await worker.claim_many(5)])
    await worker.finish("young", ttl=3 * HOUR)
    await worker.finish("for ever", ttl=None)
    await store.advance(2 * HOUR)
    assert [await store.records.purge(3) for _ in range(3)] == [3, 2, 0]
    assert await worker.claim("young") is await worker.claim("for ever") is ClaimRefusal.DUPLICATE


async def test_store_sees_the_records_of_one_app_only(store, worker, stranger):
    await stranger.reschedule("waiting")
    await stranger.finish("expired", ttl=0)
    await stranger.reschedule("later", delay=HOUR)
    await store.advance(2 * HOUR)
    assert await worker.take() == []
    assert await store.records.purge(10) == 0
    assert await store.records.find([key("waiting", app="other")]) == []
    assert ids(await stranger.take()) == ["waiting"]
