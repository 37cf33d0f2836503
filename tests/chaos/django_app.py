"""The app of the chaos run as a Django project's: `def` handlers that write through the ORM.

It can be imported only in a worker's process.
"""

import os
import time
from contextlib import suppress
from datetime import datetime
from functools import partial

from django.db import models, transaction

from semel import Batch, Reject, SyncBatchContext, SyncContext
from tests.chaos.app import TICK, TICKS, Order, options_of, release
from tests.chaos.receiver import charge
from tests.django_setup import set_up_django
from tests.faults.ledger import Ledger
from tests.faults.sequences import Sequences

store = os.environ["SEMEL_STORE"]
app = set_up_django("chaos", os.environ["SEMEL_BROKER"], store, **options_of(release()))
ledger, sequences = Ledger(store), Sequences(store)

from tests.faults.django_ledger import write, write_atomically  # noqa: E402


class Sequence(models.Model):
    key = models.TextField(primary_key=True)
    numbers = models.TextField()

    class Meta:
        app_label = "tests"
        db_table = "sequences"


@transaction.atomic
def append(key, number):
    sequence, _ = Sequence.objects.select_for_update().get_or_create(key=key)
    sequence.numbers += f"{number} "
    sequence.save()


@app.handler("orders.staged")
def staged(order: Order, ctx: SyncContext):
    if order.number % 4:
        write(order.id, ctx.attempt)
    else:
        ledger.stage(ctx, order.id)
    work_on(order)
    finish(order, ctx)


@app.handler("orders.live")
def live(order: Order, ctx: SyncContext):
    with suppress(LookupError), transaction.atomic():  # none of this may remain
        write(order.id, ctx.attempt)
        app.publish_sync("receipts", order)
        raise LookupError
    write_atomically(order.id, ctx.attempt)
    work_on(order)
    finish(order, ctx)


@app.handler("orders.ordered", order_by="account", on_dead="skip")
def ordered(order: Order, ctx: SyncContext):
    append(order.account, order.number)
    app.publish_sync("orders.chained", order, order_key=order.account)
    staged(order, ctx)


@app.handler("orders.chained", order_by="account")
def chained(order: Order, ctx: SyncContext):
    append(f"{order.account}/chained", order.number)
    write(order.chained_id, ctx.attempt)


@app.schedule(every=TICK, catch_up="all", overlap=False)
def clock(tick: datetime, ctx: SyncContext):
    sequences.append(ctx, TICKS, round(tick.timestamp() / TICK))


@app.handler("orders.batch", batch=Batch(40, 0.05))
def batch(orders: list[Order], ctx: SyncBatchContext):
    work_on(max(orders, key=lambda order: order.takes))
    for order, message in zip(orders, ctx.messages, strict=True):
        write(order.id, ctx.attempt)
        if order.rejected and order.number % 2:
            ctx.reject(message, "as ordered")
        else:
            finish(order, ctx)


@app.handler("orders.ordered-batch", batch=Batch(40, 0.05), order_by="account", on_dead="skip")
def ordered_batch(orders: list[Order], ctx: SyncBatchContext):
    for order in orders:
        sequences.append(ctx, order.account, order.number)
    batch(orders, ctx)


@app.handler("receipts", f"receipts.{release()}")
def receipt(order: Order, ctx: SyncContext):
    write_atomically(order.receipt_id, ctx.attempt)
    app.cancel_sync(f"{order.id}/reminder")


def work_on(order):
    """Briefly on SQLite, where an open transaction holds up all workers."""
    time.sleep(order.takes / (10 if store.startswith("sqlite:") else 1))


def finish(order, ctx):
    if order.wants_receipt:
        app.publish_sync("receipts", order, delay=order.number % 2 / 10)
        if os.environ["REMINDERS"]:
            ctx.publish("receipts", order, id=f"{order.id}/reminder", delay=86400)
    if order.rejected:
        raise Reject("as ordered")
    if order.charges:
        ctx.step("charge", partial(charge, int(os.environ["RECEIVER"]), order.id), idempotent=True)
    if ctx.attempt <= order.fails:
        raise RuntimeError("as ordered")
