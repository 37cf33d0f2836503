"""The shop's rules, as plain Django. They know nothing of messages."""

from decimal import Decimal

from django.db import transaction
from django.db.models import F

from shop.models import Order, Payment, Product


@transaction.atomic
def reserve_stock(order_id: int) -> Order:
    order = Order.objects.select_for_update().get(pk=order_id)
    product = Product.objects.select_for_update().get(pk=order.product_id)
    if product.stock < order.quantity:
        order.status = Order.Status.SOLD_OUT
    else:
        product.stock -= order.quantity
        product.save()
        order.status = Order.Status.RESERVED
    order.save()
    return order


@transaction.atomic
def record_payment(order_id: int, amount: Decimal) -> Order:
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.status == Order.Status.PLACED:
        raise RuntimeError(f"order {order_id} has no stock reserved yet")
    Payment.objects.create(order=order, amount=amount)
    paid = sum(payment.amount for payment in order.payments.all())
    if order.status == Order.Status.RESERVED and paid >= order.total:
        order.status = Order.Status.PAID
        order.save()
    return order


@transaction.atomic
def expire_if_unpaid(order_id: int) -> None:
    order = Order.objects.select_for_update().get(pk=order_id)
    if order.status == Order.Status.RESERVED:
        Product.objects.filter(pk=order.product_id).update(stock=F("stock") + order.quantity)
        order.status = Order.Status.EXPIRED
        order.save()
