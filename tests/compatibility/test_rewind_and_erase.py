"""A rewind refuses a released worker, and that worker honours what an erasure leaves."""

import signal

import pytest

from semel import App
from tests.compatibility.releases import order
from tests.faults.ledger import Ledger
from tests.waiting import eventually


@pytest.mark.slow
@pytest.mark.parametrize("broker_url", ["redis"], indirect=True)
async def test_a_released_worker_is_named_by_a_rewind_and_drops_copies_of_erased_messages(
    old, new, broker_url, store_url
):
    ledger, producer = Ledger(store_url), App("producer", broker=broker_url, store=store_url)
    old.variables["DEPLOY"] = new.variables["DEPLOY"] = 1
    await new.run("setup", "create_ledger")
    worker = old.start("run")
    about_ann = order("plain", "done-annette"), order("ordered", "dead-annette", "reject", key="k")

    async def send_and_await(last):
        for message in *about_ann, order("plain", last), order("ordered", f"{last}-k", key="k"):
            await producer.publish(**message)
        await eventually(lambda: _has(ledger, f"receipt {last}", "receipt done-annette"), 90)

    await send_and_await("first")
    [(status, _)] = await new.attempt("rewind plain --to beginning --yes")
    assert status == 1 and "runs on semel 0.1.0" in new._processes.started[-1].log
    await new.run("erase --containing annette --discard --yes")
    await send_and_await("second")
    await eventually(lambda: _has(ledger, "first-k", "second-k"), 90)
    await old.run("status", "inspect done-annette", "inspect dead-annette")
    worker.signal(signal.SIGTERM)
    assert await worker.exited(30) == 0
    booked = [row.id for row in await ledger.rows()]
    assert (booked.count("done-annette"), booked.count("dead-annette")) == (1, 0)


async def _has(ledger, *ids):
    return set(ids) <= {row.id for row in await ledger.rows()}
