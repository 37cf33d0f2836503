"""`semel run` as one process."""

import json
import signal

import pytest

from tests.cli.errands import Errands, began, workers_of


@pytest.fixture
def errands(processes, tmp_path):
    return Errands(processes, tmp_path)


async def test_quiet_worker_runs_in_the_commands_own_process_and_logs_two_lines(
    processes, tmp_path, broker_url
):
    errands = Errands(processes, tmp_path, broker_url)
    await errands.send("nothing")
    worker = errands.run("--drain")
    assert await worker.exited() == 0
    assert "finished m" in worker.output
    assert workers_of(worker) == [worker.pid]
    _, last = worker.log.splitlines()
    assert last.endswith("app errands has stopped: 1 done")


async def test_variables_stand_for_options_and_only_leaves_other_queues_alone(errands):
    await errands.send("nothing", "skipped")
    await errands.send("nothing", "chosen", topic="chore")
    worker = errands.run(SEMEL_ONLY="chore", SEMEL_DRAIN="1", SEMEL_LOG_LEVEL="DEBUG")
    assert await worker.exited() == 0
    assert "began chosen" in worker.output and "skipped" not in worker.output
    assert "DEBUG" in worker.log


async def test_concurrency_of_one_runs_messages_one_after_another(errands):
    await errands.send("wait", "first")
    await errands.send("nothing", "second")
    await errands.send("nothing", "witness", topic="chore")
    worker = errands.run("--concurrency", "1", "--drain")
    await began(worker, "first")
    await began(worker, "witness")
    errands.release()
    assert await worker.exited() == 0
    assert worker.output.index("finished first") < worker.output.index("began second")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_signal_lets_a_running_handler_finish_and_the_lifespan_end(errands, number):
    await errands.send("wait")
    worker = errands.run("--grace", "600")
    await began(worker)
    worker.signal(number)
    await worker.logged("stopping")
    errands.release()
    assert await worker.exited() == 0
    assert worker.output.splitlines()[1:] == ["finished m", "lifespan ended"]


async def test_second_signal_ends_the_grace_and_the_message_is_kept(errands):
    await errands.send("wait")
    worker = errands.run("--grace", "600")
    await began(worker)
    worker.signal(signal.SIGTERM)
    await worker.logged("stopping")
    worker.signal(signal.SIGTERM)
    assert await worker.exited() == 0
    assert "finished" not in worker.output
    errands.release()
    successor = errands.run("--drain")
    assert await successor.exited() == 0
    assert "finished m" in successor.output


@pytest.mark.parametrize(
    ("topic", "deed"), [("chore", "hang"), ("errand", "swallow"), ("errand", "block")]
)
async def test_handler_that_never_ends_does_not_keep_the_process(errands, topic, deed):
    await errands.send(deed, topic=topic)
    worker = errands.run("--grace", "0.1")
    await began(worker)
    worker.signal(signal.SIGTERM)
    assert await worker.exited() in (0, 1)
    assert "exiting without it" in worker.log


@pytest.mark.parametrize(("deed", "status"), [("wait", 0), ("block", 1)])
async def test_signal_ends_a_hanging_start_without_waiting_for_the_grace(errands, deed, status):
    worker = errands.run("--grace", "600", AT_START=deed)
    await began(worker, "start")
    worker.signal(signal.SIGTERM)
    assert await worker.exited() == status
    assert "Traceback" not in worker.log


async def test_ctrl_c_during_the_import_of_the_app_exits_cleanly(processes, tmp_path):
    source = "import sys, time\nprint('importing', file=sys.stderr)\ntime.sleep(600)"
    (tmp_path / "slow.py").write_text(source)
    worker = processes.semel("run", "slow")
    await worker.logged("importing")
    worker.signal(signal.SIGINT)
    assert (await worker.exited(), worker.log) == (0, "importing\n")


async def test_process_that_a_handler_forks_can_be_terminated(errands):
    await errands.send("fork")
    worker = errands.run("--drain")
    assert await worker.exited() == 0
    assert f"the fork ended with {-signal.SIGTERM}" in worker.output


async def test_failing_lifespan_shows_its_traceback_and_fails(errands):
    worker = errands.run(AT_START="raise")
    assert await worker.exited() == 1
    assert "RuntimeError: no luck" in worker.log and "errands.py" in worker.log


@pytest.mark.parametrize("supervision", [(), ("--processes", "1")])
async def test_every_line_of_a_json_log_is_json(errands, supervision):
    await errands.send("chatter")
    await errands.send("publish", "stuck")
    worker = errands.run("--drain", "--log-format", "json", *supervision)
    assert await worker.exited() == 1
    entries = [json.loads(line) for line in worker.log.splitlines()]
    [mine] = [entry for entry in entries if entry["logger"] == "mine"]
    assert mine["message"] == "one\ntwo"
    assert (mine["handler"], mine["message_id"], mine["attempt"]) == ("errand", "m", 1)
    for text in ("a warning", "a stray line", "ZeroDivisionError"):
        assert any(text in entry["message"] for entry in entries)
    assert entries[-1]["level"] == "error" and "'nowhere'" in entries[-1]["message"]
