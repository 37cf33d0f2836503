"""A real Django project, run through its manage.py and watched from outside."""

import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from uuid import uuid4

import psycopg
import pytest

from semel import App
from tests.processes import Processes
from tests.waiting import eventually

MANAGE = Path(__file__).parent / "project/manage.py"


class Project:
    def __init__(self, folder, url, driver="", broker=None):
        self.folder, self.url = folder, url
        self.is_sqlite = url.startswith("sqlite")
        self.processes = Processes(folder)
        broker = broker or f"sqlite:///{folder}/broker.db"
        self.variables = {"FOLDER": folder, "DATABASE": url, "DRIVER": driver, "BROKER": broker}
        self.producer = App("shop", broker=broker, store=url)

    def manage(self, *arguments, **variables):
        return self.processes.python(MANAGE, *arguments, **self.variables | variables)

    async def start(self, *arguments, **variables):
        self.worker = self.manage("semel", "run", *arguments, MIGRATE_FIRST=1, **variables)
        await self.worker.logged("app shop is running")
        return self.worker

    def query(self, sql, *args):
        """With `?` for parameters, and `semel_` before semel's tables."""
        if self.is_sqlite:
            with (
                closing(sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=60)) as db,
                db,
            ):
                return db.execute(sql, args).fetchall()
        with psycopg.connect(self.url, prepare_threshold=None) as db:
            cursor = db.execute(sql.replace("?", "%s").replace("semel_", "semel."), args)
            return cursor.fetchall() if cursor.description else []

    def notes(self, tag):
        rows = self.query("select note from shop_entry where tag = ? order by id", tag)
        return [note for (note,) in rows]

    async def send(self, case, topic="run", tag=None):
        """Returns the tag, which is also the message's id unless it was given."""
        id = uuid4().hex
        await self.producer.publish(topic, {"case": case, "tag": tag or id}, id=id)
        return id

    async def outcome(self, id):
        """Wait for the message's end, and return "done" or the dead letter's error."""
        sql = (
            "select coalesce(error, state) from semel_records "
            "where message_id = ? and state in ('done', 'dead')"
        )
        [(outcome,)] = await eventually(lambda: self.query(sql, id.encode()), 90)
        return outcome

    async def run(self, case, topic="run"):
        tag = await self.send(case, topic)
        return tag, await self.outcome(tag)

    async def settled(self, tag, count):
        """The tag's notes, once there are so many and nothing is on its way."""
        due = "select 1 from semel_outbox where timer_at is null"
        await eventually(lambda: len(self.notes(tag)) >= count and not self.query(due), 90)
        return self.notes(tag)

    async def reached(self, name):
        await eventually((self.folder / name).exists, 90)

    def release(self, tag):
        (self.folder / f"{tag}.go").touch()


@contextmanager
def project_on(kind, request, folder, broker=None):
    """`kind` is sqlite, psycopg, psycopg2, pool, binding or pgbouncer."""
    name = "pgbouncer" if kind == "pgbouncer" else "postgres"
    server = kind != "sqlite" and request.getfixturevalue(name)
    url = server.fresh_url() if server else f"sqlite:///{folder}/shop.db"
    project = Project(folder, url, kind, broker)
    with project.processes:
        yield project
        print(project.processes.report())
    if server:
        server.drop(url)


@pytest.fixture
def project(request, tmp_path):
    """With no worker. On SQLite, unless the test is parametrized."""
    with project_on(getattr(request, "param", "sqlite"), request, tmp_path) as project:
        yield project
