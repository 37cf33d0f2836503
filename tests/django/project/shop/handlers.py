"""A message's payload names one of these cases, and carries a tag for the rows that it writes."""

import functools
import io
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from decimal import Decimal
from pathlib import Path

from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery
from django.conf import settings
from django.db import IntegrityError, close_old_connections, connection, transaction
from django.db.models import F

from semel import Batch, Router, SyncBatchContext, SyncContext
from semel.django import allow_repeated_writes, app
from shop.models import Entry, Payment, Stock

INSERT = "insert into shop_entry (note, tag) values ($2, $1)"
POOL = ThreadPoolExecutor(1)


def write(tag, note="orm", using="default"):
    Entry.objects.using(using).create(tag=tag, note=note)


def sql(statement, *args):
    with connection.cursor() as cursor:
        cursor.execute(statement, args or None)
        return cursor.fetchone()[0] if cursor.description else None


def signal_file(name):
    return Path(settings.FOLDER, name)


def is_first_run(tag):
    is_first = not signal_file(tag).exists()
    signal_file(tag).touch()
    return is_first


def wait_for_test(tag):
    signal_file(tag).touch()
    while not signal_file(f"{tag}.go").exists():
        time.sleep(0.01)


@app.handler("run")
def run(payload, ctx: SyncContext):
    globals()[payload["case"]](payload["tag"], ctx)


@app.handler("hurry", timeout=1)
def hurry(payload, ctx: SyncContext):
    globals()[payload["case"]](payload["tag"], ctx)


@app.handler("paced", rate="10/s")
def paced(payload):
    write(payload["tag"], time.monotonic())


@app.on_dead
def note_death(dead_letter):
    if dead_letter.message_id == "hook":
        write("hook", sql("select pg_backend_pid()"))


@app.on_dead
async def note_death_async(dead_letter):
    if dead_letter.message_id == "cut":
        await sync_to_async(sql)("select pg_terminate_backend(pg_backend_pid())")
    elif dead_letter.message_id == "after the cut":
        await sync_to_async(write)("async hook")


@app.handler("await")
async def run_async(payload):
    await globals()[payload["case"]](payload["tag"])


router = Router()
app.include(router)


@router.handler("echo")
def echo(payload, ctx: SyncContext):
    write(payload["tag"], f"echo {payload['note']}")


@app.handler("batch", batch=Batch(size=20, wait=0.3), order_by="key")
def batch(payloads: list[dict], ctx: SyncBatchContext):
    Entry.objects.bulk_create(Entry(tag=one["tag"], note=one["note"]) for one in payloads)
    if any(one["note"] == "bad" for one in payloads):
        raise ValueError("a bad member")


def twice(function):
    @functools.wraps(function)
    def wrapper(payload):
        with suppress(ValueError):
            return function(payload)
        return function(payload)

    return wrapper


@app.handler("retried")
@twice
def retried(payload):
    write(payload["tag"])
    if is_first_run(payload["tag"]):
        raise ValueError


@app.schedule(every=0.2)
def tick(time):
    if not Entry.objects.filter(tag="tick").exists():
        write("tick")


if os.environ.get("CELERY"):

    @app.celery_task("shop.pay", queue="celery")
    @transaction.atomic
    def pay(tag: str, amount: Decimal):
        write(tag, repr(amount))
        if amount < 0:
            raise ValueError("a refund")


def plain(tag, ctx):
    write(tag)


def everything(tag, ctx):
    ctx.stage(INSERT, tag, "staged 100%")
    assert Entry.objects.filter(tag=tag).count() == 1
    Payment.objects.create(tag=tag)
    query = "select count(*) as seen, '$9%' from shop_entry where tag = $1"
    assert ctx.db.fetchrow(query, tag)["seen"] == 2
    assert ctx.db.execute(INSERT, tag, "db") == 1
    ctx.db.copy("shop_entry", [(tag, "copied")], columns=["tag", "note"])
    with transaction.atomic():
        list(Entry.objects.select_for_update().filter(tag=tag).iterator())
        async_to_sync(Entry.objects.acreate)(tag=tag, note="nested")
    ctx.publish("echo", {"tag": tag, "note": "ctx"})
    app.publish_sync("echo", {"tag": tag, "note": "app"})
    ctx.publish("echo", {"tag": tag, "note": "timer"}, id=f"timer-{tag}", delay=3600)
    ctx.stage(INSERT, tag, "last")


def everything_then_fail(tag, ctx):
    everything(tag, ctx)
    transaction.on_commit(lambda: write(tag, "callback"))
    raise ValueError("too late")


def cancel(tag, ctx):
    app.cancel_sync(f"timer-{tag}")


def undo_a_part(tag, ctx):
    ctx.stage(INSERT, tag, "before")
    with suppress(KeyError), transaction.atomic():
        ctx.stage(INSERT, tag, "sent, undone")
        write(tag, "undone")
        with transaction.atomic():
            app.publish_sync("echo", {"tag": tag, "note": "undone"})
        ctx.stage(INSERT, tag, "unsent, undone")
        transaction.on_commit(lambda: write(tag, "undone callback"))
        raise KeyError
    ctx.publish("echo", {"tag": tag, "note": "kept"})


def callbacks(tag, ctx):
    def after():
        assert not connection.in_atomic_block
        write(tag, "callback")
        app.publish_sync("echo", {"tag": tag, "note": "callback"})

    transaction.on_commit(lambda: 1 / 0)
    transaction.on_commit(after)
    write(tag)


def slow_callback(tag, ctx):
    write(tag)
    transaction.on_commit(lambda: wait_for_test(tag))


def set_rollback(tag, ctx):
    write(tag)
    transaction.set_rollback(True)


def swallow_error(tag, ctx):
    write(tag)
    with suppress(IntegrityError):
        write(tag, None)


def break_foreign_key(tag, ctx):
    Payment.objects.create(tag=tag, stock_id=10**6)


def stage_nonsense(tag, ctx):
    ctx.stage("insert into nowhere values ($1)", 1)
    with suppress(Exception), transaction.atomic():
        pass
    write(tag)


def commit_by_sql(tag, ctx):
    write(tag)
    with suppress(Exception), connection.cursor() as cursor:
        cursor.execute("commit")


def commit_by_driver(tag, ctx):
    write(tag)
    connection.connection.commit()


def roll_back_by_driver(tag, ctx):
    write(tag)
    connection.connection.rollback()


def close_connection(tag, ctx):
    write(tag)
    close_old_connections()


def leave_atomic_open(tag, ctx):
    write(tag)
    transaction.atomic().__enter__()


def write_to_other(tag, ctx):
    write(tag)
    with suppress(Exception):
        write(tag, using="other")


def write_in_thread(tag, ctx):
    write(tag)
    thread = threading.Thread(target=write, args=[tag])
    thread.start()
    thread.join()


def write_in_pool(tag, ctx):
    POOL.submit(time.sleep, 0).result()
    POOL.submit(write, tag).exception()


def write_in_step(tag, ctx):
    ctx.step("call", lambda key: write(tag))


def read_in_step(tag, ctx):
    write(tag)
    write(tag, ctx.step("call", lambda key: "step saw " + Entry.objects.get(tag=tag).note))


@allow_repeated_writes("other")
def allowed(tag, ctx):
    write(tag, using="other")
    write(tag, f"other has {Entry.objects.using('other').filter(tag=tag).count()}")


def read_other(tag, ctx):
    with transaction.atomic("other"):
        write(tag, f"other has {Entry.objects.using('other').filter(tag=tag).count()}")


async def write_async(tag):
    with suppress(Exception):
        await Entry.objects.acreate(tag=tag, note="async")


async def read_async(tag):
    await app.publish("echo", {"tag": tag, "note": await Entry.objects.filter(tag=tag).acount()})


@allow_repeated_writes("default")
async def allowed_async(tag):
    await Entry.objects.acreate(tag=tag, note="async")


async def write_after_a_read(tag):
    await sync_to_async(sql)(
        f"select '--'; insert into shop_entry (tag, note) values ('{tag}', '')"
    )


async def write_by_function(tag):
    await sync_to_async(sql)("select book(%s)", tag)


async def write_by_function_in_atomic(tag):
    await sync_to_async(transaction.atomic(sql))("select * from book (%s)", tag)


async def write_by_callproc(tag):
    await sync_to_async(lambda: connection.cursor().callproc("book", [tag]))()


def copy_in(tag):
    statement, row = "copy shop_entry (tag, note) from stdin", f"{tag}\tcopied\n"
    with connection.cursor() as cursor:
        if hasattr(cursor, "copy_expert"):
            cursor.copy_expert(statement, io.StringIO(row))
        else:
            with cursor.copy(statement) as copy:
                copy.write(row)


async def write_by_copy(tag):
    await sync_to_async(copy_in)(tag)


def write_by_function_in_step(tag, ctx):
    ctx.step("call", lambda key: sql("select book(%s)", tag))


def call_functions(tag, ctx):
    """Reading ones anywhere, and writing ones in the transaction."""
    read = functools.partial(sql, "select lower('READ')")
    write(
        tag, ctx.step("call", lambda key: read()) + POOL.submit(transaction.atomic(read)).result()
    )
    connection.cursor().callproc("book", [tag])
    copy_in(tag)
    write(tag, float(ctx.db.fetchval("select $1 / 4", Decimal(10))))


async def publish_in_own_atomic(tag):
    def service():
        with suppress(Exception), transaction.atomic():
            app.publish_sync("echo", {"tag": tag, "note": "undone"})
            raise KeyError

    await sync_to_async(service)()


def send_task(tag, ctx):
    with Celery(broker="memory://") as celery:
        ctx.step("call", lambda key: celery.send_task("shop.in_step").id)
        celery.send_task("shop.mail")
        celery.send_task("shop.mail")


def set_tenant(tag, ctx):
    sql("set app.tenant = 'acme'")
    write(tag, sql("select pg_backend_pid()"))


def set_tenant_on_commit(tag, ctx):
    transaction.on_commit(lambda: set_tenant(tag, ctx))


def fail_with_lock(tag, ctx):
    connection.cursor().callproc("pg_advisory_lock", [7])
    raise ValueError


def lock_around_atomic(tag, ctx):
    sql("select pg_advisory_lock(%s)", 8)
    with transaction.atomic():
        write(tag)
    assert sql("SELECT pg_advisory_unlock(%s) and book(%s) = 1", 8, tag)
    wait_for_test(tag)


def hang(tag, ctx):
    write(tag)
    wait_for_test(tag)
    try:
        write(tag, "late")
    finally:
        signal_file(f"{tag}.ended").touch()


def note_isolation(tag, ctx):
    write(tag, sql("show transaction_isolation"))


def hang_once(tag, ctx):
    write(tag)
    if is_first_run(tag):
        wait_for_test(tag)


def hang_in_query(tag, ctx):
    write(tag)
    endless = "with recursive n(i) as (select 1 union all select i from n) select count(*) from n"
    with connection.cursor() as cursor:
        cursor.execute("select pg_sleep(600)" if connection.vendor == "postgresql" else endless)


def lose_connection(tag, ctx):
    write(tag)
    if is_first_run(tag):
        with suppress(Exception), transaction.atomic(), connection.cursor() as cursor:
            cursor.execute("select pg_terminate_backend(pg_backend_pid())")


def deadlock(tag, ctx):
    write(tag)
    if is_first_run(tag):
        with connection.cursor() as cursor:
            cursor.execute("do $$ begin raise deadlock_detected; end $$")


def note_backend(tag, ctx):
    time.sleep(0.02)
    write(tag, ctx.db.fetchval("select pg_backend_pid()"))


def sell(tag, ctx):
    stock = Stock.objects.select_for_update().get(pk=1)
    stock.left -= 1
    stock.save()
    Payment.objects.create(tag=tag, stock=stock)
    Stock.objects.filter(pk=2).update(left=F("left") + 1)
