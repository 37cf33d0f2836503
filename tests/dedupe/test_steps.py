from datetime import timedelta

import pytest
from msgspec.structs import replace

from semel.dedupe.model import Commit, Fenced, Step
from tests.dedupe.cast import HOUR, find, reschedule


@pytest.fixture
async def claim(worker):
    return await worker.claim("m")


async def opened(store, claim, name="charge", input=b"\0input", key="key"):
    step, _ = await store.steps.open(claim, name, input, key)
    return step


async def logged(store):
    return list((await find(store, "m")).steps)


async def retried(worker, claim):
    await worker.store.records.reschedule([reschedule(claim)])
    [claim] = await worker.take()
    return claim


async def test_open_logs_an_intent_and_is_safe_to_repeat(store, claim):
    before = await store.now()
    step, now = await store.steps.open(claim, "charge", b"\0input", "key")
    assert step == Step("charge", b"\0input", "key", claim.token, began_at=now)
    assert before <= now <= await store.now()
    assert await opened(store, claim, input=b"other", key="other") == step
    assert await logged(store) == [step]


async def test_intent_of_another_claim_is_marked_as_ended_once(store, worker, claim):
    intent = await opened(store, claim)
    second = await retried(worker, claim)
    step, now = await store.steps.open(second, "charge", b"other", "other")
    assert step == replace(intent, ended_at=now)
    await store.advance(HOUR)
    again = await opened(store, await retried(worker, second))
    assert again.ended_at == now - timedelta(hours=1)
    assert again.began_at == intent.began_at - timedelta(hours=1)


async def test_open_and_renew_are_fenced(store, worker, rival, claim):
    intent = await opened(store, claim)
    await worker.die()
    await rival.claim("m")
    for name in ("charge", "mail"):
        with pytest.raises(Fenced):
            await opened(store, claim, name)
    with pytest.raises(Fenced):
        await store.steps.renew(claim, "charge")
    assert await logged(store) == [intent]


async def test_renew_puts_the_intent_under_the_new_claim(store, worker, claim):
    intent = await opened(store, claim)
    second = await retried(worker, claim)
    await opened(store, second)
    await store.steps.renew(second, "charge")
    assert await logged(store) == [replace(intent, token=second.token)]


async def test_first_result_stands_even_from_a_stale_owner(store, worker, claim):
    intent = await opened(store, claim)
    second = await retried(worker, claim)
    await store.steps.renew(second, "charge")
    assert await store.steps.finish(claim, intent, b"\xfffirst") == b"\xfffirst"
    assert await store.steps.finish(second, intent, b"second") == b"\xfffirst"
    assert (await opened(store, second)).result == b"\xfffirst"


async def test_result_is_logged_even_if_its_intent_was_cleared(store, claim):
    intent = await opened(store, claim)
    await store.steps.abandon(claim, "charge", clear=True)
    assert await logged(store) == []
    await store.steps.finish(claim, intent, b"late")
    [step] = await logged(store)
    assert replace(step, ended_at=None) == replace(intent, result=b"late")


async def test_abandon_marks_the_intent_as_ended(store, claim):
    intent = await opened(store, claim)
    await store.steps.abandon(claim, "charge", clear=False)
    [step] = await logged(store)
    assert intent.began_at <= step.ended_at <= await store.now()
    assert replace(step, ended_at=None) == intent


@pytest.mark.parametrize("clear", [False, True])
async def test_abandon_spares_a_result_and_the_intent_of_another_claim(store, worker, claim, clear):
    await store.steps.finish(claim, await opened(store, claim, "mail"), b"sent")
    await opened(store, claim)
    await store.steps.renew(await retried(worker, claim), "charge")
    before = await logged(store)
    for name in ("mail", "charge", "absent"):
        await store.steps.abandon(claim, name, clear=clear)
    assert await logged(store) == before


async def test_log_is_found_in_the_order_that_steps_began(store, claim):
    for name in ("zebra", "äpfel", "charge"):
        await opened(store, claim, name)
    assert [step.name for step in await logged(store)] == ["zebra", "äpfel", "charge"]


async def test_resolve_replaces_or_deletes_a_step_of_a_dead_letter(store, claim):
    intent = await opened(store, claim)
    await opened(store, claim, "mail")
    await store.records.reschedule([reschedule(claim, reason="step-unknown", error="charge")])
    dead_letter = await find(store, "m")
    settled = replace(intent, input=None, result=b"paid")
    assert await store.steps.resolve(dead_letter, "charge", settled)
    assert await store.steps.resolve(dead_letter, "mail", None)
    assert await logged(store) == [settled]
    assert await store.dead_letters.replay([dead_letter]) == 1


@pytest.mark.parametrize("purged", [False, True])
async def test_steps_of_an_expired_record_belong_to_an_earlier_life(store, worker, claim, purged):
    intent = await opened(store, claim)
    await store.steps.finish(claim, intent, b"old")
    await store.effects.commit([Commit(claim, HOUR)])
    assert [step.result for step in await logged(store)] == [b"old"]
    await store.advance(HOUR)
    if purged:
        await store.records.purge(10)
    reborn = await worker.claim("m")
    assert await logged(store) == []
    fresh = await opened(store, reborn)
    assert (fresh.token, fresh.result) == (reborn.token, None)
    await store.steps.finish(claim, intent, b"stale")
    assert await store.records.purge(10) == 0
    assert await logged(store) == [fresh]


async def test_purge_deletes_the_steps_with_the_record(store, claim):
    intent = await opened(store, claim)
    await store.steps.finish(claim, intent, b"old")
    await store.effects.commit([Commit(claim, 0)])
    await store.records.purge(10)
    assert await store.steps.finish(claim, intent, b"none stood") == b"none stood"
