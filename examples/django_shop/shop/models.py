from django.db import models


class Product(models.Model):
    sku = models.CharField(primary_key=True, max_length=40)
    price = models.DecimalField(max_digits=10, decimal_places=2)
    stock = models.PositiveIntegerField()


class Order(models.Model):
    class Status(models.TextChoices):
        PLACED = "placed"
        RESERVED = "reserved"
        SOLD_OUT = "sold out"
        PAID = "paid"
        EXPIRED = "expired"

    email = models.EmailField()
    product = models.ForeignKey(Product, models.PROTECT)
    quantity = models.PositiveIntegerField()
    status = models.CharField(max_length=10, choices=Status, default=Status.PLACED)

    @property
    def total(self):
        return self.product.price * self.quantity


class Payment(models.Model):
    """An order may be paid in parts, so no unique key could keep a payment from being doubled."""

    order = models.ForeignKey(Order, models.PROTECT, related_name="payments")
    amount = models.DecimalField(max_digits=10, decimal_places=2)
    received_at = models.DateTimeField(auto_now_add=True)


class StockReport(models.Model):
    day = models.DateField()
    product = models.ForeignKey(Product, models.PROTECT)
    stock = models.PositiveIntegerField()
