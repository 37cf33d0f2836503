"""The app within a project: settings, manage.py, views, and workers that are killed."""

import json
import signal
from decimal import Decimal

import pytest
from celery import Celery

from tests.django.conftest import MANAGE, project_on
from tests.waiting import eventually

SETTINGS = """
import json, sys
from django.conf import settings
from django.db import connections
from semel.django.settings import check_settings, configured
from django.db.backends.dummy import base

base.DatabaseWrapper.vendor = "mysql"
found = []
for given in json.loads(sys.argv[1]):
    settings.SEMEL = given
    configured.cache_clear()
    found.append([f"{error.id} {error.msg}" for error in check_settings()])
print(json.dumps(found))
"""
WRONG = [
    (None, "E001 SEMEL is not set"),
    ({}, "E002 SEMEL has no 'NAME'"),
    ({"NAME": "a b"}, "E004 SEMEL['NAME']: 'a b' cannot be a name"),
    ({"NAME": "a", "POOLSIZE": 1}, "E003 SEMEL has no setting 'POOLSIZE'. Choose from POOL_SIZE."),
    ({"NAME": "a", "POOL_SIZE": "5"}, "E004 SEMEL['POOL_SIZE']"),
    ({"NAME": "a", "TIMEOUT": -1}, "E004 SEMEL['TIMEOUT']"),
    ({"NAME": "a", "SCHEMA": 1}, "E004 SEMEL['SCHEMA']"),
    ({"NAME": "a", "MODULES": "tasks"}, "E004 SEMEL['MODULES']"),
    ({"NAME": "a", "BROKER": "kafka://u:secret@h"}, "E004 SEMEL['BROKER']: 'kafka://u:***@h'"),
    ({"NAME": "a", "STORE": "redis://127.0.0.1"}, "E004 SEMEL['STORE']: a Redis store"),
    ({"NAME": "a", "DATABASE": "main"}, "E004 SEMEL['DATABASE']: DATABASES has no alias 'main'"),
    ({"NAME": "a", "DATABASE": "odd"}, "E005 DATABASES['odd'] uses django.db.backends.dummy"),
    ({"NAME": "a", "DATABASE": "server"}, "E006 SEMEL has no 'BROKER'"),
]


def script(project, code, *arguments, **variables):
    """Run code in the project, without setting Django up."""
    variables = project.variables | {"DJANGO_SETTINGS_MODULE": "settings"} | variables
    return project.processes.python("-c", code, *arguments, cwd=MANAGE.parent, **variables)


async def test_each_wrong_setting_gets_one_error(project):
    more = "DATABASES |= {'odd': {}, 'server': {'ENGINE': 'django.db.backends.postgresql'}}"
    given = json.dumps([{"NAME": "a"}, *(setting for setting, _ in WRONG)])
    check = script(project, SETTINGS, given, OVERRIDE=more)
    assert await check.exited() == 0
    right, *wrong = json.loads(check.output)
    assert right == []
    for errors, (_, expected) in zip(wrong, WRONG, strict=True):
        assert len(errors) == 1 and errors[0].startswith(f"semel.{expected}"), errors


async def test_worker_refuses_wrong_settings_and_another_store(project):
    unchecked = project.manage("semel", "run", OVERRIDE="del SEMEL['NAME']")
    elsewhere = project.manage("semel", "run", "--store", f"sqlite:///{project.folder}/else.db")
    assert await unchecked.exited() == await elsewhere.exited() == 2
    assert "semel.E002" in unchecked.log and "Traceback" not in unchecked.log
    assert "is not the database of DATABASES['default']" in elsewhere.log


async def test_app_is_refused_where_django_is_not_set_up(project):
    worker = script(project, "from semel.cli import main; main()", "run", "semel.django:app")
    assert await worker.exited() == 2
    assert "Django is not set up" in worker.log and "Traceback" not in worker.log


UNINSTALLED = """
import django
django.setup()
from django.core.management import call_command
from semel.cli import main
import shop.handlers

call_command("migrate", run_syncdb=True, verbosity=0)
main(["run", "semel.django:app"])
"""


@pytest.mark.slow
async def test_writes_are_watched_even_if_installed_apps_lacks_semel(project):
    worker = script(project, UNINSTALLED, OVERRIDE="INSTALLED_APPS.remove('semel.django')")
    await worker.logged("app shop is running")
    assert "was refused" in (await project.run("write_async", "await"))[1]


TESTS = """
import django, sys, threading
django.setup()
from django.core.management import call_command
from django.db import connection, transaction
from django.test import TestCase, TransactionTestCase
from semel import UsageError
from semel.django import app

def outbox():
    table = "semel_outbox" if connection.vendor == "sqlite" else "semel.outbox"
    with connection.cursor() as cursor:
        cursor.execute(f"select message_id from {table} order by id")
        return [bytes(id).decode() for (id,) in cursor.fetchall()]

class InTransaction(TestCase):
    def test_outbox_follows_atomic(self):
        for id in ("undone", "kept"):
            with transaction.atomic():
                app.publish_sync("echo", {}, id=id)
                transaction.set_rollback(id == "undone")
        app.publish_sync("echo", {}, id="timer", delay=60)
        app.cancel_sync("timer")
        self.assertEqual(outbox(), ["kept"])

    async def test_async_view_joins_the_transaction(self):
        from asgiref.sync import sync_to_async
        await app.publish("echo", {}, id="async")
        self.assertEqual(await sync_to_async(outbox)(), ["async"])

class Flushed(TransactionTestCase):
    databases = {"default", "other"}

    def test_one(self):
        self.assertEqual(outbox(), [])
        app.publish_sync("echo", {}, id="direct")
        app.publish_sync("echo", {}, id="ordered", order_key=1)
        self.assertEqual(outbox(), ["ordered"])
        with transaction.atomic("other"), self.assertRaisesRegex(UsageError, "on_commit"):
            app.publish_sync("echo", {})

    test_two = test_one

    def test_without_autocommit_the_first_statement_may_be_a_publish(self):
        def view():
            connection.settings_dict = connection.settings_dict | {"AUTOCOMMIT": False}
            app.publish_sync("echo", {}, id="first")
            seen.extend(outbox())
            transaction.rollback()
            connection.close()

        seen, thread = [], threading.Thread(target=view)
        thread.start()
        thread.join()
        if connection.vendor != "sqlite":  # there Django leaves AUTOCOMMIT off no transaction
            self.assertEqual((seen, outbox()), (["first"], []))

call_command("test", "__main__", interactive=False)
"""


@pytest.mark.parametrize("project", ["sqlite", "psycopg"], indirect=True)
async def test_test_database_has_an_outbox_that_follows_atomic_and_flush(project):
    tests = script(project, TESTS)
    assert await tests.exited() == 0
    assert "Ran 5 tests" in tests.log


PLAIN = """
import asyncio, django
django.setup()
from django.core.management import call_command
from semel import App
from semel.testing import Harness
from shop.models import Entry

call_command("migrate", run_syncdb=True, verbosity=0)
app = App("plain")

@app.handler("read")
def reader(payload):
    Entry.objects.count()

@app.handler("write")
def writer(payload):
    Entry.objects.create(tag="plain")

async def main():
    async with Harness(app) as harness:
        for topic in ("read", "write", "write"):
            assert (await harness.deliver(topic, {})).outcome == "done"

asyncio.run(main())
"""


async def test_plain_app_is_warned_once_that_its_orm_write_can_repeat(project):
    plain = script(project, PLAIN, OVERRIDE="INSTALLED_APPS.remove('semel.django')")
    assert await plain.exited() == 0
    [warning] = plain.log.splitlines()
    assert warning.startswith("handler 'writer' writes to database 'default'")
    assert "from semel.django import app" in warning


@pytest.mark.parametrize(
    "kind",
    ["psycopg", *(pytest.param(one, marks=pytest.mark.slow) for one in ("psycopg2", "pgbouncer"))],
)
async def test_stopped_worker_loses_its_transaction_and_commits_nothing(kind, request, tmp_path):
    with project_on(kind, request, tmp_path) as shop:
        stalled = await shop.start("--lease", "1", "--only", "run")
        tag = await shop.send("hang_once")
        await shop.reached(tag)
        open = "select pid from pg_locks where relation = 'shop_entry'::regclass"
        [(backend,)] = shop.query(open)
        stalled.signal(signal.SIGSTOP)
        await shop.start("--lease", "1", "--only", "run")
        assert await shop.outcome(tag) == "done"
        await eventually(lambda: (backend,) not in shop.query(open))
        shop.release(tag)
        stalled.signal(signal.SIGCONT)
        stalled.signal(signal.SIGTERM)
        assert await stalled.exited() == 0
        assert shop.notes(tag) == ["orm"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sqlite", "psycopg", "psycopg2", "pool", "pgbouncer"])
async def test_killed_workers_sell_each_order_once(kind, request, tmp_path, rabbitmq_url):
    def sold():
        return shop.query("select count(*) from shop_payment")[0][0]

    with project_on(kind, request, tmp_path, rabbitmq_url) as shop:
        arguments = "--processes", "2", "--lease", "2"
        await shop.start(*arguments)
        shop.query('insert into shop_stock (id, "left") values (1, 600), (2, 0)')
        for _ in range(2):
            before = sold()
            async with shop.producer:
                for _ in range(300):
                    await shop.send("sell")
            await eventually(lambda before=before: sold() > before + 20, 90)
            shop.worker.kill()
            await shop.start(*arguments)
        await eventually(lambda: sold() >= 600, 120)
        assert shop.query('select "left" from shop_stock order by id') == [(0,), (600,)]
        assert shop.query("select count(distinct tag), count(*) from shop_payment") == [(600, 600)]
        status = shop.manage("semel", "dlq", "list", "--json")
        assert await status.exited() == 0 and json.loads(status.output) == []


@pytest.mark.slow
async def test_celery_task_writes_through_the_orm_once(request, tmp_path, rabbitmq_url):
    with project_on("psycopg", request, tmp_path, rabbitmq_url) as shop:
        with Celery(broker=rabbitmq_url) as celery:
            for id, amount in ("paid", "1.10"), ("paid", "1.10"), ("refund", "-1"):
                celery.send_task("shop.pay", ["task", Decimal(amount)], task_id=id)
        await shop.start(CELERY=1)
        assert await shop.outcome("paid") == "done"
        assert "a refund" in await shop.outcome("refund")
        assert shop.notes("task") == ["Decimal('1.10')"]
