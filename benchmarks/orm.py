"""The work in Django's ORM. Importing this module sets Django up."""

import os

import django
from django.conf import settings
from django.db import models

from benchmarks.work import BROKER, DATABASE
from tests.django_setup import database_at

settings.configure(
    DATABASES={"default": database_at(DATABASE) | {"CONN_MAX_AGE": None}},
    INSTALLED_APPS=["semel.django"] if os.environ["BENCH_STYLE"] == "orm in semel" else [],
    SEMEL={"NAME": "bench", "BROKER": BROKER},
)
django.setup()


class Entry(models.Model):
    id = models.TextField(primary_key=True)
    cents = models.IntegerField()

    class Meta:
        app_label = "bench"
        db_table = "ledger"


class Balance(models.Model):
    id = models.IntegerField(primary_key=True)
    cents = models.BigIntegerField()

    class Meta:
        app_label = "bench"
        db_table = "balances"


def book(payment):
    Entry.objects.create(id=payment["id"], cents=payment["cents"])
    Balance.objects.filter(id=payment["balance"]).update(cents=models.F("cents") + payment["cents"])
