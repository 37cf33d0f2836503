"""A released worker knows nothing of the messages that the present one stores unread."""

import signal

import pytest

from semel import App
from semel.app import definition_of
from semel.brokers.contract import Subscription
from semel.runtime.services import Services
from tests.compatibility.releases import each_pair, notes
from tests.faults.ledger import Ledger
from tests.waiting import eventually

pytestmark = [
    pytest.mark.slow,
    pytest.mark.parametrize(("broker_url", "store_url"), each_pair, indirect=True),
]

RUN = "run", "--lease", 2, "--grace", 30
IDS = [str(number) for number in range(21)]


@pytest.fixture
async def ledger(old, new, broker_url, store_url, tmp_path):
    """All messages but the last have come back to the broker. The last one is behind them."""
    for release in old, new:
        release.variables["SEMEL_APP"] = "tests.compatibility.unread_app"
    await new.run("setup", "create_ledger")
    (tmp_path / "slow").touch()
    app = App("shop", broker=broker_url, store=store_url)
    async with app, Services(definition_of(app)) as services:
        for id in IDS[:-1]:
            await app.publish("ordered", {}, id=id)
        queue = Subscription("shop.ordered", ("ordered",), ordered=True)
        earlier, received = services.broker.consumer(queue, "earlier", len(IDS)), []
        earlier.resize(len(IDS))
        while len(received) < len(IDS) - 1:
            received += await earlier.receive()
        await earlier.close()
        await app.publish("ordered", {}, id=IDS[-1])
    return Ledger(store_url)


async def start_reading(new, folder):
    worker = new.start(*RUN)
    await eventually(lambda: len(notes(folder, "read")) >= 3, 60)
    return worker


async def booked(ledger, count):
    async def is_enough():
        return await ledger.size() >= count

    await eventually(is_enough, 60)
    return [row.id for row in await ledger.rows()]


async def test_order_holds_if_a_present_worker_dies_beside_a_released_one(
    old, new, ledger, tmp_path
):
    await new.run("pause ordered")
    released = old.start("run", "--lease", 60)
    await released.logged("is running")
    released.signal(signal.SIGSTOP)  # so that the present worker gets the queue
    [_, status] = await new.run("resume ordered", "status")
    (await start_reading(new, tmp_path)).kill()
    (tmp_path / "slow").unlink()
    released.kill()
    old.start(*RUN)
    assert await booked(ledger, len(IDS)) == IDS
    assert "Still on semel 0.1.0" in status


async def test_order_holds_if_a_present_worker_stops_and_a_released_one_starts(
    old, new, ledger, tmp_path
):
    worker = await start_reading(new, tmp_path)
    worker.signal(signal.SIGTERM)
    old.start(*RUN)
    assert await worker.exited(60) == 0
    assert "would overtake" not in worker.log
    (tmp_path / "slow").unlink()
    assert await booked(ledger, len(IDS)) == IDS


async def test_present_workers_warn_of_messages_that_a_released_one_may_overtake(
    old, new, ledger, tmp_path
):
    worker = await start_reading(new, tmp_path)
    worker.signal(signal.SIGTERM)
    await worker.logged("stopping")
    worker.signal(signal.SIGTERM)  # which ends the grace
    await worker.logged("a worker of semel 0.1.0 would overtake them")
    await worker.exited(60)
    (tmp_path / "slow").unlink()
    await old.start(*RUN).logged("is running")
    await new.start(*RUN).logged("later ones may have overtaken them")
    assert sorted(await booked(ledger, len(IDS))) == sorted(IDS)
