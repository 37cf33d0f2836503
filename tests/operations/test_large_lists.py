"""Listing does not slow down with the number of waiting messages or dead letters."""

import time

import pytest

from semel.operations.steps import unresolved
from tests.dedupe.cast import HOUR, Worker, request, reschedule
from tests.operations.test_steps import Till


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ordered", [False, True], ids=["retries", "behind"])
async def test_listing_takes_under_a_second_with_a_million_waiting(trial, ordered):
    trial.app.handler("orders", name="book")(lambda payload: None)
    store = await trial.services.migrated_store()
    worker = await Worker(store).join()
    for start in range(0, 1_000_000, 2000):
        if ordered:
            ids = (f"m{start}-{number}" for number in range(2000))
            await store.ordering.enqueue([request(id, ordering_key="k") for id in ids])
        else:
            claims = await worker.claim_many(2000, f"m{start}-")
            await store.records.reschedule([reschedule(one, delay=HOUR) for one in claims])

    [first] = await trial.app.messages.list(limit=1)
    for ids, filters, count in [
        ((), {}, 50),
        ((), {"state": "waiting", "handler": "book"}, 50),
        ((), {"state": "running"}, 0),
        ((), {"state": "scheduled"}, 0),
        ([first.id], {}, 1),
    ]:
        began = time.monotonic()
        assert len(await trial.app.messages.list(*ids, limit=50, **filters)) == count
        print(f"{ids} {filters}: {(took := time.monotonic() - began):.3f} s")
        assert took < 1


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_steps_in_doubt_are_listed_as_fast_among_many_dead_letters(trial):
    await Till(trial).order()
    worker, took = await Worker(trial.store).join(), []
    for batches in 1, 49:
        for batch in range(batches):
            claims = await worker.claim_many(2000, f"m{batches}-{batch}-")
            await trial.store.records.reschedule([reschedule(c, reason="failed") for c in claims])
        took.append(min([await _time_of_steps_list(trial) for _ in range(5)]))
    print(f"among 2,000 dead letters: {took[0]:.4f} s, among 100,000: {took[1]:.4f} s")
    assert took[1] < 2 * took[0] + 0.02


async def _time_of_steps_list(trial):
    began = time.monotonic()
    assert len([one async for one in unresolved(trial.services)]) == 1
    return time.monotonic() - began
