"""`semel ui` and `semel status --watch` as real processes."""

import re
import signal

import orjson
import pytest
from aiohttp import ClientSession

from tests.cli.errands import REFERENCE
from tests.waiting import eventually

# So that a broken refusal could not make this test listen beyond loopback.
WITHOUT_AIOHTTP = "import sys; sys.modules['aiohttp'] = None; from semel.cli import main; main()"
ON_A_TERMINAL = "import pty, sys; pty.spawn([sys.executable, '-m', 'semel', *sys.argv[1:]])"


@pytest.mark.parametrize(
    ("address", "variables", "remedy"),
    [
        ("0.0.0.0:0", {}, "SEMEL_UI_TOKEN"),
        ("127.0.0.1:0", {"SEMEL_UI_TOKEN": ""}, "the token is empty"),
        ("127.0.0.1:0", {}, "`dashboard` extra"),
    ],
)
async def test_ui_refuses_to_start_in_one_line(processes, address, variables, remedy):
    arguments = "ui", "--http", address, "-A", REFERENCE
    ui = processes.python("-c", WITHOUT_AIOHTTP, *arguments, **variables)
    assert await ui.exited() == 2
    [line] = ui.log.splitlines()
    assert remedy in line


async def test_ui_serves_until_it_is_stopped_and_never_prints_its_token(processes):
    await processes.semel("setup", "-A", REFERENCE).exited()
    ui = processes.semel("ui", "-A", REFERENCE, "--http", "127.0.0.1:0", SEMEL_UI_TOKEN="s3cret")
    await ui.logged("The dashboard of errands is at")
    async with ClientSession(re.search(r"http://\S+", ui.log)[0]) as client:
        for token, status in {"s3cret": 200, "s3cret!": 401, "s3cret" * 2000: 400}.items():
            headers = {"Authorization": f"Bearer {token}"}
            async with client.get("/api/overview", headers=headers) as response:
                assert response.status == status
    ui.signal(signal.SIGTERM)
    assert await ui.exited() == 0
    assert "s3cret" not in ui.log + ui.output


async def test_watch_prints_a_json_line_for_each_look(processes):
    await processes.semel("setup", "-A", REFERENCE).exited()
    watch = processes.semel("status", "--watch", "--json", "-A", REFERENCE)
    await eventually(lambda: watch.output.count("\n") >= 2, 90)
    watch.signal(signal.SIGINT)
    assert (await watch.exited(), watch.log) == (0, "")
    first, second, *_ = map(orjson.loads, watch.output.splitlines())
    assert first["time"] < second["time"]
    assert second["throughput"]["errand"]["done"] == 0


async def test_watch_redraws_on_a_terminal(processes):
    await processes.semel("setup", "-A", REFERENCE).exited()
    arguments = "status", "--watch", "-A", REFERENCE
    watch = processes.python("-c", ON_A_TERMINAL, *arguments, TERM="xterm")
    await eventually(lambda: watch.output.count("DONE/S") >= 2, 90)
    assert "\x1b[1A\x1b[2K" in watch.output.split("DONE/S")[1]  # up a line, and erase it
