import sqlite3
from contextlib import closing

import asyncpg
import pytest

from semel import App, SemelError, UsageError
from semel.testing import CrashTestFailed, Harness, crashtest
from tests.processes import Processes
from tests.testing import apps

pytestmark = [pytest.mark.usefixtures("world"), pytest.mark.timeout(400)]

ORDERS = [{"topic": "orders", "id": "m-1", "payload": {"cents": 250}}]
MIGRATION = """
    create table invoices (id {serial} primary key, cents integer, at timestamp default {now});
    create table lines (id {serial} primary key, parent int references invoices, added timestamp);
"""
SCRIPT = """
from core import app
from semel.testing import crashtest

@app.handler("orders")
def book(order, ctx):
    ctx.publish("booked", order)

if __name__ == "__main__":
    print(crashtest(app, [{"topic": "orders", "payload": {}}]))
"""

local = App("local")


@local.handler("orders")
async def reject(order: dict, ctx):
    ctx.stage("insert into missing values (1)")


def failure(app, messages=ORDERS, **options):
    with pytest.raises(CrashTestFailed) as raised:
        crashtest(app, messages, **options)
    assert str(raised.value) == str(raised.value.report)
    return raised.value.report


def failed_at(report):
    return [(trial.boundary.moment, trial.verdict) for trial in report.failures]


def test_a_sound_app_is_really_killed_at_each_boundary_and_its_own_services_stay_unused(world):
    report = crashtest(apps.simple, ORDERS)

    assert [(trial.boundary.moment, trial.verdict) for trial in report.trials] == [
        ("before the claim", "same"),
        ("after the claim", "same"),
        ("before the commit", "same"),
        ("after the commit", "same"),
        ("after the ack", "same"),
    ]
    # A killed process runs no `finally`.
    assert apps.recorded("lives") == ["began", "ended"] * 2 + ["began", "began", "ended"] * 5
    assert [path.name for path in world.iterdir()] == ["lives"]


async def test_mail_sent_outside_a_step_fails_naming_the_boundary_also_in_an_async_test():
    apps.record("sent", "from before the test")

    report = failure("tests.testing.apps:mailer", observe=apps.sent_async)

    assert failed_at(report) == [("before the commit", "differs")]
    assert "Killed before the commit (mail, message 'm-1')" in str(report)
    assert '+ observed: {"to":"ada"} (2 of these, not 1)' in str(report)
    assert "ctx.step" in report.failures[0].remedy
    assert not report.fault


def test_a_random_idempotency_key_fails_naming_the_boundary():
    report = failure(apps.random_key, observe=apps.sent)

    assert failed_at(report) == [("after the call of step 'charge'", "differs")]
    assert "never a random one" in report.failures[0].remedy
    assert "Two undisturbed runs differ in observed.key." in report.fault


@pytest.mark.parametrize("store_url", ["postgres", "sqlite"], indirect=True)
def test_a_write_through_the_handlers_own_connection_fails_naming_the_boundary(store_url):
    scratch = None if store_url.startswith("sqlite:") else store_url

    report = failure(apps.own_connection, scratch=scratch)

    assert failed_at(report) == [("before the commit", "differs")]
    assert [(one.place, one.found) for one in report.failures[0].differences] == [
        ("tables.ledger", 2)
    ]
    assert "connection of your own" in report.failures[0].remedy


def test_a_step_that_cannot_be_settled_fails_with_its_dead_letter():
    report = failure(apps.undecided)

    assert [trial.boundary.kind for trial in report.failures] == ["step-intended", "step-acted"]
    assert '"reason":"step-unknown"' in str(report)
    assert "reconcile=" in report.failures[0].remedy


def test_a_boundary_that_is_not_reached_does_not_pass():
    assert failed_at(failure(apps.wandering)) == [("after a statement", "not reached")]


def test_an_app_that_differs_undisturbed_is_told_so_until_that_is_ignored():
    report = failure(apps.random_note)

    assert "Two undisturbed runs differ in tables.ledger.note." in report.fault
    assert report.failures == []
    assert crashtest(apps.random_note, ORDERS, ignore="ledger.note").ok


async def test_serial_ids_and_clocks_make_no_difference_on_copies_of_a_postgres_database(
    postgres_url,
):
    async def query(sql):
        connection = await asyncpg.connect(postgres_url)
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    async with Harness(apps.invoicing, store=postgres_url) as t:  # leaves a record and an outbox
        await t.execute(MIGRATION.format(serial="serial", now="now()"))
        await t.deliver(**ORDERS[0])
    databases = await query("select count(*) from pg_database")

    report = crashtest(apps.invoicing, ORDERS, scratch=postgres_url)

    assert [trial.boundary.kind for trial in report.trials] == [
        *("received", "claimed", "wrote", "handled", "settled", "acknowledged"),
        *("relay-taken", "relay-sent", "relay-removed"),
    ]
    assert await query("select count(*) from invoices") == 1
    assert await query("select count(*) from pg_database") == databases


async def test_a_sqlite_file_as_scratch_is_copied_without_its_records(world):
    url = "sqlite:///migrated.db"
    async with Harness(apps.invoicing, store=url) as t:
        await t.execute(MIGRATION.format(serial="integer", now="current_timestamp"))
        await t.deliver(**ORDERS[0])

    assert len(crashtest(apps.invoicing, ORDERS, scratch=url).trials) == 9
    with closing(sqlite3.connect(world / "migrated.db")) as original:
        assert original.execute("select count(*) from invoices").fetchall() == [(1,)]


@pytest.mark.parametrize(
    ("topic", "timeout", "fault"),
    [
        ("reject", 60, "'message-1' became a dead letter, rejected: no such customer"),
        ("hang", 3, "did not finish within 3 s: fail is still at message 'message-1' on 'hang'"),
        ("block", 2, "the process was blocked past the timeout"),
        ("exit", 60, "the process ended by itself, with status 7"),
    ],
)
def test_an_undisturbed_run_that_gets_nowhere_is_reported(topic, timeout, fault):
    report = failure(apps.hopeless, [{"topic": topic, "payload": {}}], timeout=timeout)

    assert fault in report.fault
    assert "no boundary was tested" in str(report)


def test_a_message_that_waits_for_ever_is_reported_rather_than_tried_hundreds_of_times():
    messages = [{"topic": topic, "payload": {}} for topic in ("fine", "wait")]

    assert "ran message 'message-2' over 100 times" in failure(apps.hopeless, messages).fault


async def test_a_script_can_test_its_own_app_with_handlers_from_another_module(world):
    (world / "core.py").write_text("import semel; app = semel.App('split')")
    (world / "script.py").write_text(SCRIPT)

    with Processes(world) as processes:
        script = processes.python("script.py")

        assert await script.exited(300) == 0, script.log
        assert "each of 8 boundaries" in script.output


def test_an_app_in_the_test_module_is_found_and_a_missing_table_suggests_scratch():
    report = failure(local)

    assert "no such table: missing" in report.fault
    assert "name a database to copy as scratch" in str(report)


async def test_a_database_in_use_is_refused_as_scratch(postgres_url):
    other = await asyncpg.connect(postgres_url)
    try:
        with pytest.raises(UsageError, match=r":\*\*\*@.* while others are connected"):
            crashtest(apps.simple, ORDERS, scratch=postgres_url)
    finally:
        await other.close()


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"app": App("unnamed")}, "top level of a file"),
        ({"app": "nowhere:app"}, "no module 'nowhere'"),
        ({"messages": [{"topic": "odrers", "payload": 1}]}, r"messages\[0\]: .* no handler"),
        ({"scratch": "redis://unused.invalid"}, "cannot use Redis"),
        ({"scratch": "sqlite:///absent.db"}, "Name a SQLite file"),
        ({"scratch": "mysql://unused.invalid"}, "not a scratch URL"),
        ({"observe": lambda: object()}, "the observer failed"),
    ],
)
def test_wrong_use_is_refused_in_one_line(arguments, text, world):
    with pytest.raises(SemelError, match=text):
        crashtest(**{"app": apps.simple, "messages": ORDERS} | arguments)
    assert list(world.iterdir()) == []


def test_app_with_only_a_schedule_is_killed_within_a_tick():
    moments = {trial.boundary.moment for trial in crashtest(apps.nightly, []).trials}
    assert {"after storing the tick", "before the commit", "after sending to day.closed"} <= moments
