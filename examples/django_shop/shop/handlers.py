"""semel finds this module in each installed app. Every handler runs in one Django transaction."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal

from django.core.mail import send_mail
from django.utils.timezone import localdate

from semel import SyncContext
from semel.django import app
from shop import services
from shop.models import Order, Product, StockReport

TIME_TO_PAY = timedelta(minutes=30)


@dataclass
class OrderRef:
    id: int


@dataclass
class Receipt:
    to: str
    amount: Decimal


@app.handler("orders.placed")
def reserve(order: OrderRef, ctx: SyncContext) -> None:
    if services.reserve_stock(order.id).status == Order.Status.RESERVED:
        ctx.publish("orders.overdue", order, id=f"overdue-{order.id}", delay=TIME_TO_PAY)


@app.handler("orders.overdue")
def expire(order: OrderRef, ctx: SyncContext) -> None:
    services.expire_if_unpaid(order.id)


@app.celery_task("shop.tasks.pay", queue="celery")
def pay(order_id: int, amount: Decimal, *, ctx: SyncContext) -> None:
    """This was a Celery task, and its callers still say `pay.delay(order_id, amount)`."""
    if services.record_payment(order_id, amount).status == Order.Status.PAID:
        ctx.cancel(f"overdue-{order_id}")


@app.handler("receipts.due")
def send_receipt(receipt: Receipt, ctx: SyncContext) -> None:
    """No transaction can take a mail back, so it is a step."""

    def mail(key: str) -> None:
        send_mail("Receipt", f"We have received {receipt.amount} EUR.", None, [receipt.to])

    ctx.step("mail", mail, on_unknown="repeat")


@app.schedule("0 3 * * *", tz="Europe/Berlin")
def report_stock(tick: datetime, ctx: SyncContext) -> None:
    StockReport.objects.bulk_create(
        StockReport(day=localdate(tick), product=product, stock=product.stock)
        for product in Product.objects.all()
    )
