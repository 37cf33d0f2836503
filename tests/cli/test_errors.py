"""A user's mistake, or a server that is down, is one line with the remedy."""

import os
import socket
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import pytest

PASSWORD = "s3cret-word"
APP = 'from semel import App\napp = App("shop")\n'
HANDLER = APP + '@app.handler("t")\nasync def book(order): ...\n'
SUPERVISED = ("--processes", "2")
FULL = Path("/dev/full")


@pytest.fixture
def refused(processes, tmp_path):
    async def run(*arguments, status, source=HANDLER, **variables):
        (tmp_path / "shop.py").write_text(source)
        command = processes.semel(*arguments, **variables)
        assert await command.exited() == status
        [line] = command.log.splitlines()
        assert line.startswith("semel: ")
        assert PASSWORD not in line + command.output
        return line

    return run


@pytest.fixture
def closed_port():
    with socket.socket() as held:  # bound, so that nothing else can listen there
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        (["run"], "Pass --app"),
        (["run", "nowhere:app"], "Run semel from the folder"),
        (["run", "shop:missing", *SUPERVISED], "Give its name after the colon"),
        (["setup", "--app", "shop:App"], "Name the App"),
        (["run", "shop", "--only", "boko", *SUPERVISED], "Choose from book"),
        (["run", "shop", "--procs", "2"], "--processes). See `semel run --help`"),
        (["run", "shop", "--processes", "0"], "See `semel run --help`"),
        (["run", "shop", "--lease", "nan"], "Give seconds"),
        (["run", "shop", "--drain", "--reload"], "Give one of the two"),
        (["rnu"], "See `semel --help`"),
        (["setup", f"amqp://me:{PASSWORD}@127.0.0.1/"], "See `semel setup --help`"),
        (["run", "shop", "--broker", "sqlite:///broker.db"], "Set SEMEL_STORE"),
        (["run", "shop", "--store", "sqlite:///store.db", *SUPERVISED], "Set SEMEL_BROKER"),
        (["demo", "--store", f"mysql://me:{PASSWORD}@127.0.0.1/"], "Start it with one of"),
        (["publish", "t", "1", "--broker", f"amqp://me:{PASSWORD}/x@127.0.0.1/"], "percent-encode"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
async def test_wrong_use(refused, arguments, remedy):
    assert remedy in await refused(*arguments, status=2)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (APP + "import not_installed", ["not_installed", "shop.py:3", "python -c"]),
        (APP + "def broken(:", ["SyntaxError", "line 3"]),
        (APP + '@app.handler("t")\nasync def book(): ...', ["handler 'book'", "parameter"]),
        ("raise SystemExit(0)", ["SystemExit", "shop.py:1"]),
    ],
    ids=["import", "syntax", "signature", "exit"],
)
async def test_app_that_cannot_be_loaded(refused, source, words):
    line = await refused("run", "shop", *SUPERVISED, status=2, source=source)
    assert all(word in line for word in words)


async def test_text_that_the_terminal_cannot_encode_is_escaped(processes, tmp_path):
    (tmp_path / "shop.py").write_text(HANDLER)
    command = processes.semel(
        "publish", "t", "1", "--id", "Zoë", "-A", "shop", PYTHONIOENCODING="ascii"
    )
    assert await command.exited() == 0
    assert "Zo\\xeb" in command.output


async def test_misuse_that_only_a_child_meets_ends_the_supervisor(refused):
    lifespan = "@app.lifespan\nasync def f(app):\n    await app.publish('', 1)\n    yield"
    line = await refused("run", "shop", *SUPERVISED, status=2, source=APP + lifespan)
    assert "is not a topic" in line


@pytest.mark.parametrize(
    ("role", "scheme"),
    [("BROKER", "amqp"), ("BROKER", "redis"), ("STORE", "postgresql"), ("STORE", "redis")],
)
async def test_server_that_is_down(refused, closed_port, role, scheme):
    urls = {"SEMEL_BROKER": "sqlite:///broker.db", "SEMEL_STORE": "sqlite:///store.db"}
    urls[f"SEMEL_{role}"] = f"{scheme}://me:{PASSWORD}@127.0.0.1:{closed_port}/0"
    line = await refused("run", "shop", *SUPERVISED, status=1, **urls)
    assert f"{role.lower()} {scheme}://me:***@127.0.0.1:{closed_port}" in line
    assert "Check" in line


@pytest.mark.parametrize(
    ("role", "server"),
    [("BROKER", "rabbitmq_url"), ("BROKER", "redis_url"), ("STORE", "postgres_url")],
)
async def test_wrong_password(refused, request, role, server):
    url = urlsplit(request.getfixturevalue(server))
    wrong = url._replace(netloc=f"{url.username or 'me'}:{PASSWORD}@{url.hostname}:{url.port}")
    urls = {"SEMEL_BROKER": "sqlite:///broker.db", "SEMEL_STORE": "sqlite:///store.db"}
    urls[f"SEMEL_{role}"] = wrong.geturl()
    assert "password" in await refused("run", "shop", status=2, **urls)


def written_to(output, arguments, folder, unbuffered):
    (folder / "shop.py").write_text(HANDLER)
    (folder / ".semel").mkdir()
    (folder / ".semel/broker.db").touch()  # as in a folder where something was published
    return subprocess.run(
        [sys.executable, "-m", "semel", "--app", "shop", *arguments],
        stdout=output,
        stderr=subprocess.PIPE,
        text=True,
        cwd=folder,
        env=os.environ | {"PYTHONUNBUFFERED": unbuffered},
        check=False,
    )


@pytest.mark.skipif(not FULL.exists(), reason="this system has no /dev/full")
@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["status", "dlq list --json", "--help", "--version"])
def test_output_to_a_full_disk(tmp_path, arguments, unbuffered):
    with FULL.open("wb") as full:
        ended = written_to(full, arguments.split(), tmp_path, unbuffered)
    [line] = ended.stderr.splitlines()
    assert "No space left on device" in line
    assert ended.returncode == 1


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["status", "dlq list --json", "--version"])
def test_output_that_nobody_reads_is_no_error(tmp_path, arguments, unbuffered):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "wb") as pipe:
        assert written_to(pipe, arguments.split(), tmp_path, unbuffered).stderr == ""
