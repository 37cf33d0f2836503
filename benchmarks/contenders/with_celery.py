"""Celery with late acknowledgements and no result backend, one database connection to a process."""

from functools import cache

import psycopg
from celery import Celery

from benchmarks.work import BROKER, DATABASE, book_once, incoming

app = Celery("bench", broker=BROKER)
app.conf.update(
    task_acks_late=True,
    task_reject_on_worker_lost=True,
    task_ignore_result=True,
    worker_prefetch_multiplier=16,
    worker_enable_remote_control=False,
)


@cache
def connection():
    return psycopg.connect(DATABASE, autocommit=True)


@app.task(name="book")
def book(payment):
    book_once(connection(), payment)


def send(task):
    with app.producer_or_acquire() as producer:
        for payment in incoming():
            task.apply_async([payment], producer=producer)


if __name__ == "__main__":
    send(book)
