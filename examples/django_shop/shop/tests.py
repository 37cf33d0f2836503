from datetime import timedelta
from decimal import Decimal
from pathlib import Path

import pytest

from semel.django import app
from semel.django.testing import Harness, crashtest
from shop.models import Order, Payment, Product, StockReport


@pytest.fixture
def mugs(db):
    return Product.objects.create(sku="mug", price=Decimal("12.50"), stock=5)


@pytest.fixture
def t(db):
    with Harness() as harness:
        yield harness


def place(client, quantity):
    form = {"email": "ada@example.com", "product": "mug", "quantity": quantity}
    return Order.objects.get(pk=client.post("/orders/", form).json()["id"])


def test_orders_reserve_stock_while_there_is_any(client, mugs, t):
    place(client, 3), place(client, 3)
    t.drain()

    assert sorted(order.status for order in Order.objects.all()) == ["reserved", "sold out"]
    assert Product.objects.get().stock == 2


def test_payment_that_is_sent_twice_is_booked_once(client, mugs, t, mailoutbox):
    order = place(client, 2)
    call = [[order.pk, "25.00"], {}]  # as from pay.delay(order.pk, "25.00")

    assert t.deliver("shop.tasks.pay", call, id="task-1").outcome == "done"
    assert t.deliver("shop.tasks.pay", call, id="task-1").outcome == "duplicate"

    assert Payment.objects.get().amount == Decimal("25.00")
    assert [mail.body for mail in mailoutbox] == ["We have received 25.00 EUR."]
    assert Order.objects.get().status == "paid"
    assert t.scheduled() == []


def test_unpaid_order_gives_its_stock_back(client, mugs, t):
    place(client, 2)
    t.drain()
    t.advance(timedelta(minutes=30))
    t.drain()

    assert Order.objects.get().status == "expired"
    assert Product.objects.get().stock == 5


def test_stock_is_reported_each_night(mugs, t):
    t.advance(timedelta(hours=25))
    t.drain()

    assert StockReport.objects.get().stock == 5


def test_shop_ends_the_same_wherever_it_is_killed():
    # A crash can repeat a receipt's mail, which the shop accepts. Its tables must not differ.
    messages = Path(__file__).parent.parent / "messages.jsonl"
    crashtest(app, messages, fixtures="one_order", ignore="mail.outbox")
