"""The app under test as a Django project's. It can be imported only in a process of its own."""

import json
import os
import time
from functools import partial
from pathlib import Path

from semel import Retry, SyncContext
from tests.django_setup import set_up_django
from tests.faults.app import Order, is_released
from tests.faults.journal import Journal

app = set_up_django("shop", retry=Retry(attempts=3, first=0.05), **json.loads(os.environ["SHOP"]))
journal = Journal(Path.cwd())

from tests.faults import django_ledger  # noqa: E402


@app.handler("orders.staged")
def staged(order: Order, ctx: SyncContext):
    journal.note("began", order.id)
    django_ledger.write(order.id, ctx.attempt)
    behave(order, ctx, ctx.publish)


@app.handler("orders.direct")
def direct(order: Order, ctx: SyncContext):
    journal.note("began", order.id)
    django_ledger.write_atomically(order.id, ctx.attempt)
    behave(order, ctx, app.publish_sync)


def behave(order, ctx, publish):
    if ctx.attempt <= order.fails:
        raise RuntimeError(f"attempt {ctx.attempt} fails")
    if order.held:
        journal.note("held", order.id)
        while not is_released(order, Path.cwd()):
            time.sleep(0.01)
    if order.charges:
        charge = partial(journal.note, "charged", order.id)
        ctx.step("charge", charge, idempotent=order.idempotent)
    if order.follow_up:
        publish("orders.staged", Order(order.follow_up))
