"""`manage.py demo`: place an order, send its payment twice, and show the books."""

import json

from django.core.management import BaseCommand, call_command
from django.test import Client
from shop.models import Order, Product


class Command(BaseCommand):
    help = __doc__

    def handle(self, **options):
        call_command("migrate", verbosity=0)
        Product.objects.get_or_create(sku="mug", defaults={"price": "12.50", "stock": 100})

        form = {"email": "ada@example.com", "product": "mug", "quantity": 2}
        placed = Client(SERVER_NAME="localhost").post("/orders/", form).json()
        call_command("semel", "run", "--drain", "--due-only")

        call = json.dumps([[placed["id"], placed["total"]], {}])
        for _ in range(2):
            call_command("semel", "publish", "shop.tasks.pay", call, "--id", f"pay-{placed['id']}")
        call_command("semel", "run", "--drain", "--due-only")

        order = Order.objects.get(pk=placed["id"])
        amounts = ", ".join(str(payment.amount) for payment in order.payments.all())
        self.stdout.write(f"Order {order.pk} is {order.status}. Its payments: {amounts}.")
        self.stdout.write(f"Mugs in stock: {order.product.stock}.")
