from msgspec.structs import replace

from tests.dedupe.cast import HOUR, Worker
from tests.waiting import eventually


async def listed(store):
    return {member.id for member in await store.workers.members()}


async def test_worker_is_listed_once_however_often_it_joins(store, worker):
    await worker.join()
    [member] = await store.workers.members()
    assert replace(member, seen_at=None) == worker.member
    assert member.seen_at <= await store.now()


async def test_beat_renews_the_heartbeat(store, worker):
    before = await store.now()
    assert await store.workers.beat(worker.id) is True
    [member] = await store.workers.members()
    assert member.seen_at >= before


async def test_score_comes_back_as_last_given(store, worker):
    await store.workers.join(replace(worker.member, id="joined", score=b"\xff\0first"))
    await store.workers.beat(worker.id, b"first")
    await store.workers.beat(worker.id, b"\xff\0second")
    scores = {member.id: member.score for member in await store.workers.members()}
    assert scores == {"joined": b"\xff\0first", worker.id: b"\xff\0second"}


async def test_silent_worker_is_reaped_and_never_returns(store, worker):
    silent = await Worker(store, lease=0.05).join()
    [dead] = await eventually(lambda: store.workers.reap(2 * HOUR))
    assert replace(dead, seen_at=None) == silent.member
    assert await store.workers.beat(silent.id) is False
    assert await listed(store) == {worker.id}


async def test_reaper_needs_contact_for_the_whole_lease(store):
    silent = await Worker(store, lease=0.05).join()
    witness = await Worker(store, lease=0.05).join()
    [member] = [each for each in await store.workers.members() if each.id == witness.id]

    async def lease_has_passed():
        return (await store.now() - member.seen_at).total_seconds() > 0.06

    await eventually(lease_has_passed)
    assert await store.workers.reap(0.04) == []
    assert {dead.id for dead in await store.workers.reap(0.05)} == {silent.id, witness.id}


async def test_deregister_ends_every_worker_of_that_process_only(store, worker):
    first, _ = [await Worker(store, process="doomed").join() for _ in range(2)]
    await store.workers.deregister("doomed")
    assert await listed(store) == {worker.id}
    assert await store.workers.beat(first.id) is False


async def test_store_sees_the_workers_of_one_app_only(store, stranger):
    other = stranger.store
    await store.workers.deregister(stranger.process)
    assert await listed(store) == set()
    assert await listed(other) == {stranger.id}


async def test_dead_worker_is_listed_as_gone_for_an_hour_with_what_it_held(store, worker, stranger):
    silent, killed = await Worker(store, lease=0.05).join(), await Worker(store).join()
    await silent.claim_many(2)
    await silent.claim("m", handler="mail")
    await eventually(lambda: store.workers.reap(2 * HOUR))
    await store.workers.deregister(worker.process)
    await store.advance(HOUR / 2)
    for _ in range(2):
        await store.workers.deregister(killed.process, died=True)

    gone = await store.workers.gone(10)
    assert [(one.id, one.held) for one in gone] == [
        (killed.id, {}),
        (silent.id, {"book": 2, "mail": 1}),
    ]
    assert gone[0].seen_at <= gone[0].gone_at <= await store.now()
    assert await listed(store) == set()
    assert await stranger.store.workers.gone(10) == []
    await store.advance(HOUR / 2)
    assert [one.id for one in await store.workers.gone(10)] == [killed.id]
