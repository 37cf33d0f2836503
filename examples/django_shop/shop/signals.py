from django.db.models.signals import post_save
from django.dispatch import receiver

from semel.django import app
from shop.models import Payment


@receiver(post_save, sender=Payment)
def ask_for_receipt(instance: Payment, created: bool, **kwargs) -> None:
    """The message commits with the payment, whether a handler or a view has saved that."""
    if created:
        app.publish_sync("receipts.due", {"to": instance.order.email, "amount": instance.amount})
