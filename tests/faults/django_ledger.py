"""The ledger through Django's ORM, and a service that was written before there was any semel."""

import os

from django.db import models, transaction


class Entry(models.Model):
    id = models.TextField(primary_key=True)  # only to Django: the table has no key
    attempt = models.IntegerField()
    pid = models.IntegerField()

    class Meta:
        app_label = "tests"
        db_table = "ledger"


def write(id, attempt):
    Entry.objects.create(id=id, attempt=attempt, pid=os.getpid())


@transaction.atomic
def write_atomically(id, attempt):
    write(id, attempt)
