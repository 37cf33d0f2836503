"""Some supervisors start a program with a standard stream closed."""

import pytest

from tests.cli.errands import REFERENCE, Errands

CLOSING = """
import os, sys
for number in sys.argv[1]:
    os.close(int(number))
os.execv(sys.executable, [sys.executable, "-m", "semel", *sys.argv[2:]])
"""


@pytest.mark.parametrize(
    ("closed", "options"), [("1", ()), ("02", ()), ("012", ("--processes", "1"))]
)
async def test_a_worker_drains_and_exits_cleanly(processes, tmp_path, closed, options):
    errands = Errands(processes, tmp_path)
    await errands.send("chatter")
    urls = {f"SEMEL_{role.upper()}": errands.definition.url(role) for role in ("broker", "store")}
    command = "run", REFERENCE, "--drain", "--log-format", "json", *options
    assert await processes.python("-c", CLOSING, closed, *command, **urls).exited() == 0
    done = processes.python("-c", CLOSING, "02", "inspect", "m", "--app", REFERENCE, **urls)
    assert await done.exited() == 0
    assert "done" in done.output
