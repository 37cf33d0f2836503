"""The harness and the crash test on a Django project, whose real data they must never touch."""

import json
import shutil
from pathlib import Path

import pytest

from tests.faults.ledger import Ledger

PROJECT = Path(__file__).with_name("django_project")
_ONLY_DJANGO = "--disable-plugin-autoload", "-p", "pytest_django.plugin"
slow = pytest.mark.slow


def on(*stores):
    return pytest.mark.parametrize("store_url", stores, indirect=True)


@pytest.fixture
def python(store_url, processes, tmp_path):
    """Runs a module in a copy of the project, whose database is the store."""
    shutil.copytree(PROJECT, tmp_path, dirs_exist_ok=True)

    async def run(*arguments, status=0):
        variables = {"DATABASE": store_url, "DJANGO_SETTINGS_MODULE": "settings"}
        process = processes.python("-m", *arguments, **variables)
        assert await process.exited(170) == status
        return process.output + process.log

    return run


@pytest.fixture
def crashtest(python, tmp_path):
    def run(topic, *options, status=0):
        message = {"topic": topic, "id": "m-1", "payload": {"text": "scene"}}
        (tmp_path / "messages.jsonl").write_text(json.dumps(message))
        command = "django", "semel", "crashtest", "--messages", "messages.jsonl"
        return python(*command, *options, status=status)

    return run


@on(pytest.param("sqlite", marks=slow), "postgres")
async def test_harness_keeps_its_promises_under_pytest_django(python, tmp_path):
    await python("pytest", "harness_cases.py", "--tb=short", "-q", *_ONLY_DJANGO)
    assert not list(tmp_path.glob("real-*"))


@slow
@on("sqlite", "postgres")
async def test_crash_test_passes_on_an_empty_database_with_fixtures(crashtest, store_url, tmp_path):
    output = await crashtest("invoice", "--fixture", "scene.json")

    assert "after a statement" in output and "Passed" in output
    assert "Used outside steps" not in output
    assert not list(tmp_path.glob("real-*")) and not (tmp_path / "store.db").exists()
    if store_url.startswith("postgres"):
        query = Ledger(store_url).query
        assert not await query("select from pg_tables where schemaname in ('public', 'semel')")
        assert not await query("select from pg_database where datname ~ '^semel_crashtest'")


@slow
@on("sqlite", "postgres")
async def test_crash_test_runs_on_copies_of_a_scratch_database(crashtest, python, store_url):
    await python("django", "migrate", "--run-syncdb")
    await python("django", "loaddata", "scene.json")

    assert "Passed" in await crashtest("invoice", "--scratch", store_url)
    assert not await Ledger(store_url).query("select * from books_invoice")


@on(pytest.param("sqlite", marks=slow), "postgres")
async def test_crash_test_finds_repeated_mail_and_writes_to_another_database(crashtest, tmp_path):
    output = await crashtest("careless", status=1)

    assert '+ tables.audit.books_entry: {"parent_id":null,"text":"saw 0"} (2 of these' in output
    assert "+ tables.mail.outbox" in output and "Send it in ctx.step" in output
    assert not list(tmp_path.glob("real-*"))


@slow
@on("sqlite")
@pytest.mark.parametrize(
    ("options", "status", "words"),
    [
        ((), 1, "Name fixtures"),
        (("--fixture", "missing"), 2, "No fixture named 'missing'"),
        (("--scratch", "postgresql:///other"), 2, "not of the kind of DATABASES['default']"),
    ],
)
async def test_crash_test_says_what_is_wrong_with_its_data(crashtest, options, status, words):
    assert words in await crashtest("invoice", *options, status=status)
