from uuid import uuid4

from django.db import models


class Entry(models.Model):
    text = models.TextField()
    parent = models.ForeignKey("self", models.CASCADE, null=True)


class Invoice(models.Model):
    id = models.UUIDField(primary_key=True, default=uuid4)
    entry = models.ForeignKey(Entry, models.CASCADE)
    created_at = models.DateTimeField(auto_now_add=True)
