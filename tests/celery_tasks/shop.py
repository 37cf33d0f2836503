"""One shop, before and after its move: `celery` and `app` book the same tasks in one ledger."""

import os
import sqlite3
from contextlib import closing
from decimal import Decimal

from celery import Celery

from semel import App, SyncContext

celery = Celery(broker=os.environ["SEMEL_BROKER"])
app = App("shop")


def book(*row):
    path = os.environ["SEMEL_STORE"].removeprefix("sqlite:///")
    with closing(sqlite3.connect(path, timeout=60)) as db, db:
        db.execute("insert into ledger values (?, ?, 'celery')", row)


@celery.task(name="shop.pay", bind=True, max_retries=None)
def pay_before(self, order_id, amount):
    if order_id == 0:  # so that semel takes over one of Celery's retries
        raise self.retry(countdown=1)
    book(order_id, str(amount))


@celery.task(name="shop.refund", rate_limit="10/s")  # `inspect` does not list those that wait
def refund_before(order_id, amount):
    book(order_id, str(-amount))


@app.celery_task("shop.pay")
def pay(order_id: int, amount: Decimal, *, ctx: SyncContext) -> None:
    ctx.db.execute("insert into ledger values ($1, $2, 'semel')", order_id, str(amount))


@app.celery_task("shop.refund")
def refund(order_id: int, amount: Decimal, *, ctx: SyncContext) -> None:
    ctx.stage("insert into ledger values ($1, $2, 'semel')", order_id, str(-amount))
