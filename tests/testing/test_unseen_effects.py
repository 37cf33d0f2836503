import json
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import psycopg
import pytest

from semel import App
from semel.testing import crashtest
from tests.processes import Processes
from tests.testing.test_crashtest import ORDERS, failure

pytestmark = [pytest.mark.usefixtures("world"), pytest.mark.timeout(400)]

OWN_CONNECTION = """
import psycopg, semel
app = semel.App("own")

@app.handler("orders")
def book(order: dict):
    with psycopg.connect({url!r}) as connection:
        connection.execute("insert into ledger values (1)")
"""

seeded = App("seeded")


@seeded.lifespan
async def seed(app):
    await app.execute("create table if not exists rates as select 1 as rate")
    await app.execute("create table if not exists visits (note text)")
    yield


@seeded.handler("orders")
async def visit(order: dict, ctx):
    ctx.stage("insert into visits values ('seen')")


async def test_an_app_that_writes_only_out_of_sight_fails_naming_its_connection(
    world, postgres_url
):
    with psycopg.connect(postgres_url) as connection:
        connection.execute("create table ledger (cents integer)")
    (world / "own.py").write_text(OWN_CONNECTION.format(url=postgres_url))
    (world / "messages.jsonl").write_text(json.dumps(ORDERS[0]))
    url = urlsplit(postgres_url)

    with Processes(world / "logs") as processes:
        words = "crashtest", "-A", "own:app", "--messages", "messages.jsonl"
        command = processes.semel(*words, cwd=world)

        assert await command.exited(300) == 1, command.log
    assert "No effect was seen" in command.output
    assert f"book: psycopg connection to {url.hostname}:{url.port}{url.path}\n" in command.output


def test_seeded_rows_ignored_tables_and_an_observer_that_never_changes_are_no_effect():
    report = failure(seeded, ignore="visits", observe=lambda: {"balance": 100})

    assert (report.failures, report.fault[:18]) == ([], "No effect was seen")


def test_connections_used_outside_steps_are_named_wherever_they_were_opened(
    world, monkeypatch, postgres, postgres_url, redis_url
):
    scratch = postgres.fresh_url()
    with ThreadingHTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        urls = {
            "POSTGRES": postgres_url,
            "REDIS": redis_url,
            "WEB": f"http://127.0.0.1:{web.server_port}",
        }
        for name, url in urls.items():
            monkeypatch.setenv(f"OUTSIDE_{name}", url)
        try:
            report = crashtest("tests.testing.outsiders:app", ORDERS, scratch=scratch)
        finally:
            web.shutdown()
            postgres.drop(scratch)

    database = postgres_url.partition("@")[2]
    assert {one.library: one.target for one in report.connections} == {
        "asyncpg": database,
        "psycopg": database,
        "psycopg2": database,
        "redis": f"127.0.0.1:{urlsplit(redis_url).port}",
        "http": f"127.0.0.1:{web.server_port}",
        "sqlite3": str(world / "outside.db"),
    }
    assert len(report.connections) == 6
