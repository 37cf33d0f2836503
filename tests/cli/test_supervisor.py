"""`semel run --processes` and `--reload`."""

import os
import signal

import pytest

from semel.processes.supervisor import restart_pause
from semel.runtime.services import Services
from tests.cli.errands import Errands, began, is_alive, workers_of
from tests.waiting import eventually


@pytest.fixture
def errands(processes, tmp_path):
    return Errands(processes, tmp_path)


def test_restarts_are_quick_at_first_then_slower_but_never_rare():
    pauses = [restart_pause(crashes) for crashes in range(1, 5000)]
    assert sum(pauses[:5]) < 1
    assert pauses == sorted(pauses) and pauses[-1] == 5


async def test_children_drain_together_and_the_supervisor_exits(errands):
    for number in range(20):
        await errands.send("nothing", f"m{number}")
    supervisor = errands.run("--processes", "2", "--drain")
    assert await supervisor.exited() == 0
    assert supervisor.output.count("finished m") == 20
    assert len({*workers_of(supervisor)} - {supervisor.pid}) == 2


async def test_dead_childs_message_is_taken_over_without_waiting_for_the_lease(
    processes, tmp_path, broker_url
):
    errands = Errands(processes, tmp_path, broker_url)
    await errands.send("wait")
    supervisor = errands.run("--processes", "1", "--drain", "--lease", "600")
    first = await began(supervisor)
    os.kill(first, signal.SIGKILL)
    assert await began(supervisor, times=2) != first
    errands.release()
    assert await supervisor.exited() == 0
    assert supervisor.output.count("finished m") == 1
    assert f"worker process {first} ended (signal 9" in supervisor.log


@pytest.mark.parametrize("deed", ["exit 0", "exit 2"])
async def test_handler_that_exits_has_died_whatever_its_status(errands, deed):
    await errands.send(deed, "poison")
    await errands.send("nothing", "innocent")
    supervisor = errands.run("--processes", "1", "--drain", "--lease", "600")
    assert await supervisor.exited(150) == 0
    dead_letters = await errands.app.dead_letters.list()
    assert [(one.message_id, one.reason) for one in dead_letters] == [("poison", "crashed")]
    assert "finished innocent" in supervisor.output


async def test_drain_fails_once_when_only_refused_outbox_messages_are_left(errands):
    await errands.send("publish")
    supervisor = errands.run("--processes", "2", "--drain")
    assert await supervisor.exited() == 1
    assert supervisor.log.count("semel: the outbox holds messages for 'nowhere'") == 1
    assert "restarting" not in supervisor.log


@pytest.mark.parametrize(
    "fault", [{"AT_START": "raise"}, {"AT_START": "exit 0"}, {"AT_END": "raise"}], ids=str
)
async def test_drain_gives_up_on_a_lifespan_that_always_fails(errands, fault):
    supervisor = errands.run("--processes", "1", "--drain", **fault)
    assert await supervisor.exited() == 1
    assert "failed 3 times in a row" in supervisor.log.splitlines()[-1]


@pytest.mark.slow
async def test_restarts_go_on_through_a_store_outage(processes, tmp_path, postgres_url, proxy):
    store = proxy(postgres_url)
    errands = Errands(processes, tmp_path, store=store.url)
    await errands.send("wait")
    supervisor = errands.run("--processes", "1", "--drain", "--lease", "600")
    victim = await began(supervisor)
    store.down()
    os.kill(victim, signal.SIGKILL)
    await supervisor.logged("restarting", times=5)
    store.up()
    errands.release()
    assert await supervisor.exited() == 0
    assert "finished m" in supervisor.output


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to the supervisor", "to all"])
async def test_one_signal_is_one_graceful_stop(errands, send):
    await errands.send("wait")
    supervisor = errands.run("--processes", "2", "--grace", "600")
    busy = await began(supervisor)
    await supervisor.logged("app errands is running", times=2)
    send(supervisor.pid, signal.SIGINT)
    [idle] = {*workers_of(supervisor)} - {busy}
    await eventually(lambda: not is_alive(idle))
    await supervisor.logged("stopping")
    errands.release()
    assert await supervisor.exited() == 0
    assert "finished m" in supervisor.output
    assert supervisor.output.count("lifespan ended") == 2
    assert "restarting" not in supervisor.log and "Traceback" not in supervisor.log


async def test_second_signal_ends_the_childrens_grace(errands):
    await errands.send("wait")
    supervisor = errands.run("--processes", "1", "--grace", "600")
    await began(supervisor)
    supervisor.signal(signal.SIGTERM)
    await supervisor.logged("stopping")
    supervisor.signal(signal.SIGTERM)
    assert await supervisor.exited() == 0
    assert "finished" not in supervisor.output and "lifespan ended" in supervisor.output


async def test_child_that_outlives_the_grace_is_killed_and_declared_dead(errands):
    await errands.send("freeze")
    supervisor = errands.run("--processes", "1", "--grace", "0", "--lease", "600")
    frozen = await began(supervisor)
    supervisor.signal(signal.SIGTERM)
    assert await supervisor.exited() == 0
    assert not is_alive(frozen)
    async with Services(errands.definition) as services:
        assert await services.store.workers.members() == []


async def test_killed_supervisor_leaves_no_orphans_not_even_a_blocked_one(errands):
    await errands.send("block")
    supervisor = errands.run("--processes", "2", "--grace", "0")
    await began(supervisor)
    await supervisor.logged("app errands is running", times=2)
    supervisor.signal(signal.SIGKILL)
    await eventually(lambda: not any(map(is_alive, workers_of(supervisor))), 60)


async def test_signal_during_a_childs_hanging_lifespan_stops_all(errands):
    supervisor = errands.run("--processes", "1", "--grace", "600", AT_START="wait")
    child = await began(supervisor, "start")
    supervisor.signal(signal.SIGTERM)
    assert await supervisor.exited() == 0
    assert not is_alive(child)


SOURCE = """
import sys
from semel import App
app = App("edited")

@app.lifespan
async def lifespan(app):
    print("version {0} began", file=sys.stderr)
    yield
    print("version {0} ended", file=sys.stderr)
"""


async def test_reload_restarts_gracefully_and_outlasts_a_syntax_error(processes, tmp_path):
    source = tmp_path / "edited.py"
    source.write_text(SOURCE.format(1))
    with_bytecode = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": tmp_path / "bytecode"}
    supervisor = processes.semel("run", "edited", "--reload", **with_bytecode)
    await supervisor.logged("app edited is running")

    # The same size and time, which is all that Python compares before it trusts its bytecode.
    before = source.stat()
    source.write_text(SOURCE.format(2))
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    await supervisor.logged("version 2 began")
    assert supervisor.log.index("version 1 ended") < supervisor.log.index("version 2 began")

    source.write_text("def broken(:")
    await supervisor.logged("SyntaxError")
    source.write_text(SOURCE.format(3))
    await supervisor.logged("version 3 began")
    supervisor.signal(signal.SIGTERM)
    assert await supervisor.exited() == 0
    assert "Traceback" not in supervisor.log and "change detected" not in supervisor.log


async def test_due_only_needs_a_drain(errands):
    worker = errands.run("--due-only")
    assert await worker.exited() == 2
    assert "Give --drain too" in worker.log
