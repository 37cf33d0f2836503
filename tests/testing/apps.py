"""Apps for the crash test to judge. Their outside world is the folder that WORLD names."""

import asyncio
import json
import os
import sqlite3
import time
import uuid
from contextlib import closing
from datetime import UTC, datetime
from importlib import import_module
from pathlib import Path

from semel import App, Reject, RetryLater


def record(name, entry):
    with (Path(os.environ["WORLD"]) / name).open("a") as file:
        print(json.dumps(entry), file=file)


def recorded(name):
    path = Path(os.environ["WORLD"]) / name
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def sent():
    entries = recorded("sent")
    (Path(os.environ["WORLD"]) / "sent").unlink(missing_ok=True)
    return entries


async def sent_async():
    return sent()


def with_ledger(name, **options):
    app = App(name, **options)

    @app.lifespan
    async def lifespan(app):
        await app.execute("create table if not exists ledger (cents integer, note text)")
        record("lives", "began")
        try:
            yield
        finally:
            record("lives", "ended")

    return app


# With URLs of its own, in the working directory, which must stay unused.
simple = with_ledger("simple", broker="sqlite:///own-broker.db", store="sqlite:///own-store.db")


@simple.handler("orders")
async def book(order: dict, ctx):
    ctx.stage("insert into ledger (cents) values ($1)", order["cents"])


mailer = with_ledger("mailer")


@mailer.handler("orders")
async def mail(order: dict):
    record("sent", {"to": "ada"})


random_key = with_ledger("random-key")


@random_key.handler("orders")
async def charge(order: dict, ctx):
    def call(key):
        record("sent", {"key": str(uuid.uuid4()), "cents": order["cents"]})

    await ctx.step("charge", call, idempotent=True)


undecided = with_ledger("undecided")


@undecided.handler("orders")
async def ship(order: dict, ctx):
    await ctx.step("ship", lambda key: None)


own_connection = with_ledger("own-connection")


@own_connection.handler("orders")
async def write(order: dict):
    url, insert = os.environ["SEMEL_STORE"], "insert into ledger (cents) values (250)"
    if url.startswith("sqlite:"):
        with closing(sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30)) as own, own:
            own.execute(insert)
    else:
        own = await import_module("asyncpg").connect(url)
        await own.execute(insert)
        await own.close()


random_note = with_ledger("random-note")


@random_note.handler("orders")
async def annotate(order: dict, ctx):
    ctx.stage("insert into ledger values ($1, $2)", order["cents"], uuid.uuid4().hex)


invoicing = App("invoicing")  # its tables come from migrations


@invoicing.handler("orders")
async def invoice(order: dict, ctx):
    insert = "insert into invoices (cents) values ($1) returning id"
    number = await ctx.db.fetchval(insert, order["cents"])
    ctx.stage("insert into lines (parent, added) values ($1, current_timestamp)", number)
    ctx.publish("invoiced", {"invoice_id": number, "at": datetime.now(UTC)}, delay=3600)


wandering = with_ledger("wandering")


@wandering.handler("orders")
async def wander(order: dict, ctx):
    if len(recorded("lives")) < 4:  # only in the two undisturbed runs
        await ctx.db.execute("select 1")


hopeless = App("hopeless")


@hopeless.handler("*")
async def fail(order: dict, ctx):
    match ctx.message.topic:
        case "reject":
            raise Reject("no such customer")
        case "hang":
            record("lives", "hangs")
            await asyncio.Event().wait()
        case "block":
            time.sleep(3600)
        case "exit":
            os._exit(7)
        case "wait":
            raise RetryLater(600)


nightly = App("nightly")


@nightly.schedule("0 3 * * *")
async def close_day(tick, ctx):
    ctx.publish("day.closed", tick, at=tick)
