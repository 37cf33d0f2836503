"""One commit for several records, and the records that stand behind a claim."""

import pytest

from semel.dedupe.model import Commit, Fenced
from tests.dedupe.cast import HOUR, find, ids, outgoing, request, reschedule


@pytest.fixture(params=["shared", "own transaction"])
def commit(request, store):
    async def commit(claims, writes=(), successors=()):
        others = [Commit(claim, HOUR) for claim in claims[1:]]
        whole = Commit(
            claims[0], HOUR, writes, [outgoing("o")], others=others, successors=successors
        )
        if request.param == "shared":
            return (await store.effects.commit([whole]))[0]
        transaction = await store.effects.begin()
        try:
            await transaction.commit(whole)
        except Fenced as error:
            await transaction.rollback()
            return error

    return commit


async def enqueue(store, *names):
    """A name's first letter is its key."""
    await store.ordering.enqueue([request(name, ordering_key=name[0]) for name in names])


async def test_batch_commits_only_if_every_claim_holds(store, worker, ledger, commit):
    claims = await worker.claim_many(4)
    await store.records.reschedule([reschedule(claims[2])])
    assert isinstance(await commit(claims, [ledger.add("a")]), Fenced)
    assert (await ledger.balances(), (await store.outbox.counts()).size) == ({}, 0)
    del claims[2]
    assert await commit(claims, [ledger.add("a")]) is None
    assert [(await find(store, id)).state for id in ids(claims)] == ["done"] * 3
    assert (await ledger.balances(), (await store.outbox.counts()).size) == ({"a": 1}, 1)


async def test_those_behind_are_read_in_order_and_nobody_else_takes_them(store, worker, rival):
    await enqueue(store, "a1", "b1", "a2", "b2", "a3", "b3", "a4")
    firsts = sorted(await worker.take(), key=lambda claim: claim.message_id)
    assert ids(await store.ordering.behind(firsts, 9, 9)) == ["a2", "a3", "a4", "b2", "b3"]
    assert ids(await store.ordering.behind(firsts, 2, 3)) == ["a2", "a3", "b2"]
    await worker.die()
    assert sorted(ids(await rival.take())) == ["a1", "b1"]
    assert await store.ordering.behind(firsts, 9, 9) == []


async def test_successor_stays_with_the_worker_and_the_next_after_it_is_due(
    store, worker, rival, commit
):
    await enqueue(store, "a1", "a2", "a3", "a4", "a5")
    [a1] = await worker.take()
    a2, a3, a4 = await store.ordering.behind([a1], 3, 3)
    assert await commit([a1, a2], successors=[a3]) is None
    assert ((await find(store, "a3")).owner, await rival.take()) == (worker.id, [])
    assert await commit([a3, a4]) is None
    assert ids(await rival.take()) == ["a5"]
    assert (await store.handlers.counts())["book"].waiting == 0


async def test_those_behind_a_lost_claim_are_not_committed(store, worker, rival, commit):
    await enqueue(store, "a1", "a2", "a3")
    [a1] = await worker.take()
    a2, a3 = await store.ordering.behind([a1], 2, 2)
    plain = await worker.claim("plain")
    await worker.die()
    await rival.take()
    for claims in ([a1, a2], [plain, a1, a2]):
        assert isinstance(await commit(claims, successors=[a3]), Fenced)
    assert [(await find(store, id)).state for id in ("a2", "a3")] == ["waiting"] * 2
