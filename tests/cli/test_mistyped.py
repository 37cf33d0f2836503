"""A store or queue that was never set up does not pass for an empty one."""

import json
import sqlite3
from contextlib import closing

import pytest
from typer.testing import CliRunner

from semel.cli import cli
from semel.errors import UsageError
from tests.cli.errands import REFERENCE, make_app

COMMANDS = [
    *("status", "status --watch", "inspect m", "ui --http 127.0.0.1:0", "pause errand"),
    *("resume errand", "retire gone", "dlq summary", "dlq list", "dlq show 1234abcd", "dlq export"),
    *("dlq replay --all", "dlq discard --all --yes", "steps list", "outbox list"),
]


@pytest.fixture
def semel(tmp_path, monkeypatch):
    """Runs a command in this process, in an empty folder, on an app that is new each time."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("semel.cli.options.load_app", lambda _: make_app())
    for name in ("SEMEL_BROKER", "SEMEL_STORE"):
        monkeypatch.delenv(name, raising=False)

    def run(command):
        return CliRunner().invoke(cli, ["-A", REFERENCE, *command.split()], catch_exceptions=False)

    return run


@pytest.mark.parametrize("command", COMMANDS)
def test_command_in_the_wrong_directory_names_the_path_and_creates_nothing(
    command, semel, tmp_path
):
    with pytest.raises(UsageError, match=rf"{tmp_path}/\.semel/store\.db does not exist.*setup"):
        semel(command)
    assert list(tmp_path.iterdir()) == []


def test_doctor_finds_both_mistyped_paths_and_creates_nothing(semel, tmp_path):
    result = semel("doctor --json --broker sqlite:///a/queue.db --store sqlite:///b/store.db")
    assert result.exit_code == 1
    assert "queue.db does not exist" in result.output
    assert "store.db does not exist" in result.output
    assert list(tmp_path.iterdir()) == []


def test_status_does_not_take_a_mistyped_queue_for_an_empty_one(semel, tmp_path):
    semel("setup --broker sqlite:///queue.db --store sqlite:///store.db")
    result = semel("status --json --broker sqlite:///qeue.db --store sqlite:///store.db")
    assert "qeue.db does not exist" in json.loads(result.stdout)["broker_error"]
    assert not list(tmp_path.glob("qeue*"))


def test_another_database_is_refused_and_left_as_it_was(semel, tmp_path):
    with closing(sqlite3.connect("other.db")) as connection:
        connection.execute("create table theirs (x)")
    before = (tmp_path / "other.db").read_bytes()
    with pytest.raises(UsageError, match=r"other\.db has no table semel_migrations"):
        semel("dlq list --store sqlite:///other.db")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize("first", ["setup", "dlq import empty.jsonl"])
def test_every_store_is_refused_until_a_command_has_set_it_up(first, semel, store_url, tmp_path):
    urls = f"--broker sqlite:///queue.db --store {store_url}"
    for _ in range(2):
        with pytest.raises(UsageError, match="run `semel setup`"):
            semel(f"dlq list {urls}")
    (tmp_path / "empty.jsonl").touch()
    assert semel(f"{first} {urls}").exit_code == 0
    assert semel(f"dlq list {urls}").exit_code == 0


def test_status_follows_a_first_publish_in_a_new_folder(semel):
    semel("publish errand {}")
    handlers = json.loads(semel("status --json").stdout)["handlers"]
    assert {one["name"]: one["backlog"] for one in handlers} == {"errand": 1, "chore": 0}


async def test_the_refusal_is_one_line_and_wrong_use(processes):
    command = processes.semel("status", "-A", REFERENCE)
    assert await command.exited() == 2
    [line] = command.log.splitlines()
    assert "store.db does not exist" in line
