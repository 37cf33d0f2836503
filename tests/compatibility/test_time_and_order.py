"""Timers, ordered messages and ticks, on a store that the released semel made and still uses."""

import signal
from datetime import UTC, datetime, timedelta

import pytest

from semel.app import definition_of
from semel.messages.outgoing import envelope_for, for_outbox
from semel.runtime.scheduler import tick_request
from tests.compatibility import timing
from tests.compatibility.releases import each_pair, order
from tests.dedupe.cast import Worker, ids
from tests.faults.ledger import Ledger
from tests.waiting import eventually

pytestmark = pytest.mark.parametrize(("broker_url", "store_url"), each_pair, indirect=True)


def receipt(text, **when):
    limits = definition_of(timing.app).limits
    return for_outbox(
        envelope_for("receipts", text, text, None, None, "keep", limits), None, **when
    )


@pytest.mark.slow_except("redis-redis")
async def test_released_workers_send_timers_and_leave_ticks_and_ordered_messages_alone(
    old, new, broker_url, store_url, make_trial
):
    for release in old, new:
        release.variables["SEMEL_APP"] = "tests.compatibility.timing"
    trial, ledger = make_trial(broker_url, store_url), Ledger(store_url)
    store = trial.store
    await old.run("setup")
    await ledger.create(trial.app)

    async def delay(*names):
        for name in names:
            await trial.app.publish(**order("do", name))
        await eventually(lambda: has_rows(*names), 60)

    async def has_rows(*names):
        if trial.on_redis:
            return set(names) <= set(ids(await store.outbox.page(0, 10)))
        table = "semel.outbox" if store_url.startswith("postgres") else "semel_outbox"
        rows = await ledger.query(f"select message_id from {table}")
        return set(names) <= {bytes(id).decode() for (id,) in rows}

    async def booked():
        return [row.id for row in await ledger.rows()]

    worker = old.start("run")
    await delay("before the migration", "kept")
    await new.run("setup")
    await delay("after the migration")

    committer = await Worker(store).join()
    for name in "before the migration", "after the migration":
        await store.outbox.cancel(name)
    tick = tick_request(definition_of(timing.app).handlers["yearly"], datetime.now(UTC))
    await store.ordering.enqueue([tick])
    in_order = [receipt(f"ordered {number}", order_key="key") for number in range(3)]
    soon = receipt("timer", at=datetime.now(UTC) + timedelta(seconds=0.2))
    await committer.finish("m", outgoing=[*in_order, soon])
    assert await eventually(booked, 60) == ["timer"]
    reports = await old.reports("status", "outbox list")
    assert reports["status"]["broker_error"] is None
    assert {one["message_id"] for one in reports["outbox list"]} <= {"kept"}
    assert worker.running
    worker.signal(signal.SIGTERM)
    assert await worker.exited(30) == 0

    await new.run("run --drain --due-only --lease 2")
    rows = await booked()
    assert rows.count("tick") == 1
    assert [id for id in rows if id != "tick"] == ["timer", "ordered 0", "ordered 1", "ordered 2"]
    counts = await store.outbox.counts()
    assert (counts.size, counts.timers, counts.oldest) == (1, 1, None)
    assert ids(await store.outbox.page(0, 10)) == ["kept"]
