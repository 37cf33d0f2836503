"""`semel list`, `retry`, `abort` and `inspect --stack`, and what `status` says of workers."""

# ruff: noqa: F811
import asyncio
import io
import linecache
import os
import re
import signal
import sys
from datetime import timedelta
from unittest.mock import Mock

import pytest

from semel import RetryLater
from semel.monitoring.event_loop import LoopProbe
from semel.operations.status import status
from tests.cli.errands import Errands, began
from tests.cli.test_operating import HOSTILE, semel, shop  # noqa: F401
from tests.dedupe.cast import Worker
from tests.waiting import eventually


async def test_waiting_message_is_listed_retried_and_aborted_only_after_a_yes(
    shop, semel, monkeypatch
):
    shop.error = RetryLater(3600)
    for id in "a", HOSTILE:
        await shop.app.publish("orders", {}, id=id)
    await shop.trial.drain(due_only=True)
    listed = await semel("list", "--state", "waiting", "--json")
    assert {"message_id", "handler", "state", "attempts", "due_at"} < listed[0].keys()
    printed = await semel("list")
    assert "due in 60m" in printed.out and "\x1b" not in printed.out
    assert "more than these 1" in (await semel("list", "--limit", 1)).err
    await semel("list", "--state", "dead", code=2)

    await semel("retry", code=2)
    assert "Would make 2 messages" in (await semel("retry", "--all", "--dry-run")).out
    assert await semel("retry", "a", "--json") == {"count": 1, "skipped": {}}

    assert "would be aborted" in (await semel("abort", HOSTILE, "--dry-run")).out
    monkeypatch.setattr("semel.cli.output.signal", Mock())  # the command is not on the main thread
    monkeypatch.setattr(sys, "stdin", io.StringIO("n\ny\n"))
    assert "Abort 1 message?" in (await semel("abort", HOSTILE, code=1)).err
    assert await shop.dead() == []
    assert "is aborted" in (await semel("abort", HOSTILE)).out
    assert await shop.dead(reason="aborted") == [HOSTILE]
    assert "dlq replay" in (await semel("retry", HOSTILE, code=1)).err
    assert await shop.fix() == ["a"]
    assert "has been committed" in (await semel("abort", "a", "--yes", code=1)).out


async def test_status_says_why_a_handler_on_a_shared_queue_is_stopped(shop, semel):
    for name in "one", "other":
        shop.app.handler(name, name=name, queue="shared")(lambda payload: None)
    await shop.services.migrated_store()
    assert "shares with other" in (await semel("pause", "one")).out
    handlers = (await semel("status", "--json"))["handlers"]
    assert [one["stopped_by"] for one in handlers] == [
        [],
        [],
        [{"handler": "one", "reason": "paused"}],
    ]
    assert "other: stopped, as one shares queue shared and is paused" in (await semel("status")).out


@pytest.mark.parametrize(
    ("silence", "state", "missed", "orphaned"),
    [(2.5, "live", 0, 0), (6, "late", 2, 0), (16, "overdue", 7, 1)],
)
async def test_status_counts_missed_heartbeats(shop, monkeypatch, silence, state, missed, orphaned):
    store = await shop.services.migrated_store()
    await (await Worker(store, lease=15).join()).claim("m")
    [member] = await store.workers.members()

    async def read():
        return {}, member.seen_at + timedelta(seconds=silence)

    monkeypatch.setattr(store.flow_control, "read", read)
    report = await status(shop.services)
    [worker], [book] = report.workers, report.handlers
    assert (worker.state, worker.missed_heartbeats, worker.held) == (state, missed, {"book": 1})
    assert (book.claims.running, book.claims.orphaned) == (1 - orphaned, orphaned)


async def test_blocked_event_loop_is_named_by_the_log_and_by_status_doctor_and_abort(
    processes, tmp_path, semel, monkeypatch
):
    errands = Errands(processes, tmp_path)
    monkeypatch.setattr(sys.modules["operated"], "app", errands.app)
    await errands.send("block")
    worker = errands.run("--lease", 3)
    warning = re.compile(r"the event loop has been blocked for \d+ s at (\S+):(\d+), so no")
    file, line = (await eventually(lambda: warning.search(worker.log))).groups()
    assert "time.sleep(600)" in linecache.getline(file, int(line))

    async def has_beaten_again():
        [one] = (await semel("status", "--json"))["workers"]
        return one["state"] == "live" and (one["score"]["blocked"] or {}).get("seconds", 0) > 6.5

    await eventually(has_beaten_again)
    assert len(warning.findall(worker.log)) == 1
    assert "Warning: worker" in (await semel("status")).out
    [finding] = await semel("doctor", "--json", code=1)
    assert f"pid {worker.pid} " in finding and warning.search(finding)
    assert "restart" in (await semel("abort", "m", "--yes", "--wait", 0)).err


async def test_loop_that_runs_again_is_no_longer_reported_as_blocked(monkeypatch):
    monkeypatch.setattr("semel.monitoring.event_loop._PATIENCE", -1)
    probe = LoopProbe()
    assert probe.check() is None
    assert probe.check().place.startswith(__file__)
    await asyncio.sleep(0)
    assert probe.check() is None


async def test_stack_shows_what_blocks_a_worker_and_status_shows_it_gone(
    processes, tmp_path, semel, monkeypatch
):
    errands = Errands(processes, tmp_path)
    monkeypatch.setattr(sys.modules["operated"], "app", errands.app)
    await errands.send("block")
    supervisor = errands.run("--processes", 1, "--lease", 3)
    pid = await began(supervisor)

    async def stack():
        printed = (await semel("inspect", "m", "--stack")).out
        return "time.sleep(600)" in printed and printed

    assert "deadline:" in await eventually(stack)
    [result] = await semel("abort", "m", "--yes", "--wait", 0, "--json")
    assert result["outcome"] == "aborting"
    await errands.send("hang", "held", "chore")
    os.kill(pid, signal.SIGKILL)

    await began(supervisor, "held")
    await eventually(errands.app.dead_letters.list)
    assert supervisor.output.count("began m ") == 1
    [gone] = (await semel("status", "--json"))["gone_workers"]
    assert gone["pid"] == pid and gone["id"] in (await semel("status")).out
