"""Celery on Django's ORM, with an inbox written by hand in the cheapest way.

No settings module is named, so Celery adds none of its hooks for Django to each task.
"""

from django.db import connection, transaction

from benchmarks import orm
from benchmarks.contenders.with_celery import app, send
from benchmarks.work import REMEMBER

_REMEMBER = REMEMBER.replace("$1", "%s")


@app.task(name="book in Django")
def book(payment):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute(_REMEMBER, [payment["id"]])
        if cursor.fetchone():
            orm.book(payment)


if __name__ == "__main__":
    send(book)
