"""A released worker neither commits nor runs again what the present code has aborted."""

import pytest

from semel import App
from tests.compatibility.releases import each_pair, notes, order
from tests.faults.ledger import Ledger
from tests.waiting import eventually

APP = """
import asyncio, pathlib
from tests.compatibility.app import Context, Order, app, book, note


@app.handler("slow")
async def slow(order: Order, ctx: Context):
    note("began", order.id)
    while not pathlib.Path("go").exists():
        await asyncio.sleep(0.02)
    book(ctx, order.id)
"""

pairs = [pytest.param(*each_pair[0], marks=pytest.mark.slow), *each_pair[1:]]


@pytest.mark.parametrize(("broker_url", "store_url"), pairs, indirect=True)
async def test_released_worker_gives_an_aborted_message_up_whole(
    old, broker_url, store_url, tmp_path
):
    (tmp_path / "slow.py").write_text(APP)
    old.variables["SEMEL_APP"] = "slow"
    ledger = Ledger(store_url)
    async with App("shop", broker=broker_url, store=store_url) as app:
        await ledger.create(app)
        worker = old.start("run", "--only", "slow")
        await worker.logged("is running")
        await app.publish(**order("slow", "m"))
        await eventually(lambda: notes(tmp_path, "began"))

        [result] = await app.messages.abort("m", wait=0)
        assert result.outcome == "aborting"
        await old.run("status")
        (tmp_path / "go").touch()
        [result] = await app.messages.abort("m", wait=60)
        assert (result.outcome, await ledger.size()) == ("aborted", 0)
        assert len(notes(tmp_path, "began")) == 1

        await app.dead_letters.replay("m")
        await eventually(ledger.size)
    assert [row.id for row in await ledger.rows()] == ["m"] and worker.running
