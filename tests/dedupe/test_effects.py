"""Commits and handlers' transactions, as far as a store with no rollback can follow."""

import asyncio
from datetime import timedelta

import pytest

from semel.dedupe.model import ClaimRefusal, Commit, Fenced
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import HOUR, find, ids, outgoing, reschedule

on_servers = pytest.mark.parametrize("store_url", ["postgres", "pgbouncer", "redis"], indirect=True)


async def test_commit_applies_writes_outbox_and_record_together(store, worker, ledger):
    await worker.reschedule("m", error="first try")
    [claim] = await worker.take()
    commit = Commit(claim, HOUR, [ledger.add("a", 5), ledger.add("b")], [outgoing("out")])
    assert await store.effects.commit([commit]) == [None]
    assert await ledger.balances() == {"a": 5, "b": 1}
    assert ids(await store.outbox.page(0, 10)) == ["out"]
    record = await find(store, "m")
    assert (record.state, record.owner, record.envelope, record.size) == ("done", None, None, 0)
    assert (record.attempts, record.error, record.due_at) == (2, None, None)
    assert record.expires_at - record.changed_at == timedelta(hours=1)


async def test_ttl_of_none_is_for_ever_and_zero_not_at_all(store, worker):
    await worker.finish("never", ttl=0)
    await worker.finish("always", ttl=None)
    assert await find(store, "never") is None
    await store.advance(100_000 * HOUR)
    assert await worker.claim("always") is ClaimRefusal.DUPLICATE


async def test_fenced_commit_does_nothing_and_spares_its_group(store, worker, rival, ledger):
    claims = await worker.claim_many(3)
    await worker.die()
    await rival.claim("m1")
    commits = [
        Commit(claim, HOUR, [ledger.add(claim.message_id)], [outgoing(claim.message_id)])
        for claim in claims
    ]
    first, fenced, last = await store.effects.commit(commits)
    assert (first, type(fenced), last) == (None, Fenced, None)
    assert await ledger.balances() == {"m0": 1, "m2": 1}
    assert ids(await store.outbox.page(0, 10)) == ["m0", "m2"]
    assert (await find(store, "m1")).owner == rival.id


async def test_commit_uses_the_token_up_even_within_one_group(store, worker, ledger):
    commit = Commit(await worker.claim("m"), HOUR, [ledger.add("a")])
    first, second = await store.effects.commit([commit, commit])
    [third] = await store.effects.commit([commit])
    assert (first, type(second), type(third)) == (None, Fenced, Fenced)
    assert await store.records.reschedule([reschedule(commit.claim)]) == [False]
    assert await ledger.balances() == {"a": 1}


async def test_old_and_new_owner_committing_at_once_have_one_effect(worker, rival, ledger):
    old = await worker.claim_many(50)
    await worker.die()

    async def commit(owner, claims):
        commits = [Commit(c, HOUR, [ledger.add(c.message_id)]) for c in claims]
        await owner.store.effects.commit(commits)

    async def take_over():
        await commit(
            rival, [c for c in await rival.claim_many(50) if c is not ClaimRefusal.DUPLICATE]
        )

    await asyncio.gather(commit(worker, old), take_over())
    assert await ledger.balances() == {f"m{number}": 1 for number in range(50)}


async def test_writes_keep_their_order_within_and_across_messages(store, worker, ledger):
    writes = [
        [ledger.add("a", 1), ledger.put("a", 10)],
        [ledger.add("a", 2), ledger.put("b", 5)],
        [ledger.add("b", 3), ledger.add("a", 4)],
    ]
    claims = await worker.claim_many(3)
    commits = [Commit(claim, HOUR, each) for claim, each in zip(claims, writes, strict=True)]
    assert await store.effects.commit(commits) == [None] * 3
    assert await ledger.balances() == {"a": 16, "b": 8}


async def test_one_failing_write_in_a_group_of_500_fails_alone(store, worker, ledger):
    claims = await worker.claim_many(500)
    commits = [Commit(claim, HOUR, [ledger.add("a")]) for claim in claims]
    commits[321] = Commit(claims[321], HOUR, [ledger.add("b"), ledger.broken()], [outgoing("out")])
    answers = await store.effects.commit(commits)
    assert [place for place, answer in enumerate(answers) if answer] == [321]
    assert not isinstance(answers[321], Fenced | Unavailable)
    assert await ledger.balances() == {"a": 499}
    assert await store.outbox.page(0, 10) == []
    assert await store.records.reschedule([reschedule(claims[321])]) == [True]


async def test_argument_that_cannot_be_encoded_fails_only_its_message(store, worker, ledger):
    claims = await worker.claim_many(3)
    commits = [Commit(claim, HOUR, [ledger.add("a")]) for claim in claims]
    commits[1] = Commit(claims[1], HOUR, [ledger.add("b"), ledger.add("b", object())])
    assert [bool(answer) for answer in await store.effects.commit(commits)] == [False, True, False]
    assert await ledger.balances() == {"a": 2}


async def test_check_refuses_what_may_not_be_staged(store, ledger, store_url):
    store.effects.check(ledger.add("a"))
    with pytest.raises(UsageError):
        store.effects.check(("EXEC" if store_url.startswith("redis") else "commit", ()))


@on_servers
@pytest.mark.parametrize("live", [False, True], ids=["staged", "live"])
async def test_commit_sent_again_after_a_lost_reply_has_one_effect(
    store_url, connect, proxy, worker, ledger, live
):
    async def send(commit):
        if not live:
            return (await remote.effects.commit([commit]))[0]
        transaction = await remote.effects.begin()
        try:
            await transaction.commit(commit)
        except Fenced as error:
            return error
        finally:
            await transaction.rollback()

    network = proxy(store_url)
    remote = connect(network.url)
    assert await send(Commit(await worker.claim("warm-up"), HOUR)) is None
    commit = Commit(await worker.claim("m"), HOUR, [ledger.add("a")], [outgoing("out")])
    marker = b"commit;" if live else b"commit\0"
    lost = network.lose_reply(b"ledger" if store_url.startswith("redis") else marker)
    with pytest.raises(Unavailable):
        await send(commit)
    assert lost.is_set()
    assert isinstance(await send(commit), Fenced)
    assert await worker.claim("m") is ClaimRefusal.DUPLICATE
    assert await ledger.balances() == {"a": 1}
    assert ids(await worker.store.outbox.page(0, 10)) == ["out"]


async def test_handlers_transaction_reads_and_commits_all_it_was_given(store, worker, ledger):
    await store.effects.execute(*ledger.put("a", 7))
    claim = await worker.claim("m")
    transaction = await store.effects.begin()
    assert int(await transaction.fetchval(*ledger.query("a"))) == 7
    assert await transaction.fetchval(*ledger.query("absent")) is None
    assert await transaction.fetch(*ledger.query("absent")) == []
    await transaction.apply([ledger.put("a", 10)])
    await transaction.commit(Commit(claim, HOUR, [ledger.add("a")], [outgoing("out")]))
    await transaction.rollback()
    assert await ledger.balances() == {"a": 11}
    assert ids(await store.outbox.page(0, 10)) == ["out"]
    assert (await find(store, "m")).state == "done"


async def test_rollback_undoes_and_can_be_repeated(store, ledger):
    transaction = await store.effects.begin()
    await transaction.apply([ledger.add("a")])
    await transaction.rollback()
    await transaction.rollback()
    assert await ledger.balances() == {}


async def test_paused_worker_cannot_commit_live_after_takeover(store, worker, rival, ledger):
    claim = await worker.claim("m")
    await worker.die()
    await rival.claim("m")
    transaction = await store.effects.begin()
    await transaction.apply([ledger.add("a")])
    with pytest.raises(Fenced):
        await transaction.commit(Commit(claim, HOUR, outgoing=[outgoing("out")]))
    await transaction.rollback()
    assert await ledger.balances() == {}
    assert await store.outbox.page(0, 10) == []


async def test_steps_heartbeats_and_reads_work_while_every_handlers_connection_is_in_use(
    connect, worker, ledger
):
    store = connect(pool_size=1)
    claim = await worker.claim("m")
    transaction = await store.effects.begin()
    await transaction.apply([ledger.add("a")])
    step, _ = await store.steps.open(claim, "charge", b"input", "key")
    assert await store.steps.finish(claim, step, b"paid") == b"paid"
    assert await store.workers.beat(worker.id)
    assert await store.workers.reap(HOUR) == []
    await transaction.rollback()
    assert [step.result for step in (await find(store, "m")).steps] == [b"paid"]


@on_servers
async def test_lost_connection_is_the_cause_even_if_the_handler_hides_it(
    store_url, connect, proxy, worker, ledger
):
    network = proxy(store_url)
    claim = await worker.claim("m")
    transaction = await connect(network.url).effects.begin()
    await transaction.apply([ledger.add("a")])
    network.down()
    with pytest.raises(Unavailable):
        await transaction.fetch(*ledger.query("a"))
    network.up()
    with pytest.raises(Unavailable):
        await transaction.commit(Commit(claim, HOUR))
    with pytest.raises(Unavailable):
        await transaction.rollback()
    assert await ledger.balances() == {}
