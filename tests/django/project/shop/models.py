from django.db import models
from django.dispatch import receiver


class Entry(models.Model):
    """It has no unique key, so a doubled write shows."""

    tag = models.TextField()
    note = models.TextField()


class Stock(models.Model):
    left = models.IntegerField()


class Payment(models.Model):
    tag = models.TextField()
    stock = models.ForeignKey(Stock, models.CASCADE, null=True)


@receiver(models.signals.post_save, sender=Payment)
def book(instance, **details):
    Entry.objects.create(tag=instance.tag, note="signal")
