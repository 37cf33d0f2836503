import shutil
from datetime import UTC, datetime, timedelta
from importlib import import_module

import pytest

from semel.testing import Harness, crashtest
from tests.test_docs import follow


def test_readme_leaves_the_timer_of_the_unpaid_order(example, tmp_path):
    folder = shutil.copytree(example, tmp_path / "copy", ignore=shutil.ignore_patterns(".semel"))
    output = follow(example / "README.md", folder)
    assert "Timers: 1 pending." in output
    assert "(outbox): waiting (timer)" in output
    assert "0 3 * * * (Europe/Berlin)" in output


async def test_unpaid_order_expires_and_a_late_payment_is_refunded(example):
    noon = datetime(2031, 6, 2, 12, tzinfo=UTC)
    async with Harness(import_module("saga").app, now=noon) as t:
        await t.deliver("orders.placed", {"id": "early"})
        await t.deliver("orders.placed", {"id": "late"})
        await t.deliver("payment.received", {"id": "early"})
        assert [timer.id for timer in await t.scheduled()] == ["timeout-late"]

        await t.advance(timedelta(days=1))
        await t.drain()
        await t.deliver("payment.received", {"id": "late"})

        mails = await t.fetch("select * from mails order by order_id, rowid")
        assert [news for _, news in mails] == ["placed", "paid", "placed", "expired", "refunded"]
        assert await t.fetch("select * from reports") == [("2031-06-03", 1)]


@pytest.mark.slow
def test_saga_ends_the_same_wherever_it_is_killed(example):
    report = crashtest("saga:app", example / "messages.jsonl")
    handlers = {trial.boundary.handler for trial in report.trials}
    assert handlers == {"place", "pay", "mail", "report", ""}  # the timeout was cancelled
