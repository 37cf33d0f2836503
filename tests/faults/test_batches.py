"""Workers that die in the middle of a batch."""

import asyncio

import pytest

from semel import App
from tests.faults.sequences import Sequences

APP = "tests.faults.batch_app:app"


async def sent(processes, broker, store, **variables):
    variables |= {"SEMEL_BROKER": broker, "SEMEL_STORE": store}
    assert await processes.semel("setup", "-A", APP, **variables).exited() == 0
    async with App("producer", broker=broker) as app:
        await asyncio.gather(
            *(app.publish("changes", {"key": "k", "n": n}, id=f"m-{n}") for n in range(60))
        )
    return variables


@pytest.mark.parametrize(
    ("broker_url", "store_url", "order_by"),
    [("embedded", "postgres", "key"), ("embedded", "sqlite", "")],
    indirect=["broker_url", "store_url"],
)
@pytest.mark.slow_except("sqlite")
async def test_member_that_kills_its_process_is_the_only_dead_letter(
    broker_url, store_url, order_by, processes
):
    variables = await sent(processes, broker_url, store_url, ORDER_BY=order_by, POISON=25)
    crashes = 0
    while await processes.semel("run", APP, "--drain", "--lease", "1", **variables).exited(60):
        crashes += 1
        assert crashes <= 8
    [dead] = await App("batches", broker=broker_url, store=store_url).dead_letters.list()
    assert (dead.message_id, dead.reason) == ("m-25", "crashed")
    numbers = (await Sequences(store_url).read(["k"]))["k"]
    assert (numbers if order_by else sorted(numbers)) == [n for n in range(60) if n != 25]
