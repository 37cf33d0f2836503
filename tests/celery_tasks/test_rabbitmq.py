"""Celery's real client and worker, on RabbitMQ."""

import asyncio
import signal
import sqlite3
import threading
import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from celery import Celery
from kombu import Exchange, Queue

from semel import UsageError
from semel.operations.doctor import examine
from tests.waiting import eventually


@contextmanager
def sender(url, **settings):
    """On a new connection, over which Celery declares its exchange and its queue again."""
    with Celery(broker=url, set_as_current=False) as celery:
        celery.conf.update(broker_transport_options={"confirm_publish": True}, **settings)
        with celery.connection_for_write() as connection, connection.Producer() as producer:
            yield lambda *call, **options: celery.send_task(*call, producer=producer, **options)


SETTINGS = {
    "priorities": {"task_queue_max_priority": 10, "task_default_priority": 5},
    "quorum": {"task_default_queue_type": "quorum", "task_compression": "gzip"},
    "topic": {
        "task_queues": [Queue("celery", Exchange("tasks", "topic"), "shop.#")],
        "task_routes": {"pay": {"queue": "celery", "routing_key": "shop.eu.pay"}},
    },
}


@pytest.mark.parametrize("declared", SETTINGS)
async def test_queue_is_read_as_celery_declares_it(make_trial, rabbitmq_url, declared):
    trial = make_trial(rabbitmq_url)

    @trial.app.celery_task("pay")
    async def pay(amount: Decimal, *, ctx):
        trial.book(ctx, f"{amount} at {time.time() >= due}")

    def send(amount, **options):
        with sender(rabbitmq_url, **SETTINGS[declared]) as send_task:
            send_task("pay", [Decimal(amount)], **options)

    with pytest.raises(UsageError, match="have Celery declare it"):
        await trial.drain()
    due = 0
    await asyncio.to_thread(send, "1.10", expires=600)
    async with trial.running():
        await trial.settled(1)
        due = time.time() + 0.5
        await asyncio.to_thread(send, "2.20", countdown=0.5)
        await eventually(lambda: trial.tally()["done"] == 2)
    assert await trial.ledger() == ["1.10 at True", "2.20 at True"]
    assert not [finding for finding in await examine(trial.services) if "queue" in finding]


class Producer(threading.Thread):
    def __init__(self, url):
        super().__init__(daemon=True)
        self.url, self.sent, self.stop, self.has_finished = url, [], threading.Event(), False

    def run(self):
        while not self.stop.is_set():
            with sender(self.url) as send_task:
                for _ in range(20):
                    order_id = len(self.sent)
                    task, sign = ("shop.refund", -1) if order_id % 3 == 1 else ("shop.pay", 1)
                    amount, countdown = Decimal(f"{order_id}.10"), order_id % 5 == 4
                    send_task(task, [order_id], {"amount": amount}, countdown=int(countdown))
                    self.sent.append((order_id, str(sign * amount)))
                    self.stop.wait(0.02)
        self.has_finished = True


def let_celery_go_idle(rabbitmq, url):
    """As the manual says. A busy worker's warm shutdown can hand back a task that it has run."""
    columns = "name", "consumers", "messages_unacknowledged"
    with Celery(broker=url, set_as_current=False) as celery:
        assert celery.control.cancel_consumer("celery", reply=True, limit=1, timeout=60)
        inspect = celery.control.inspect(limit=1, timeout=60)
        while True:
            time.sleep(1)
            queues = rabbitmq.ctl("list_queues", "--vhost", url.rpartition("/")[2], *columns)
            [scheduled], [active] = inspect.scheduled().values(), inspect.active().values()
            soon = datetime.now(UTC) + timedelta(minutes=1)
            if (
                f"celery\t0\t{len(scheduled)}" in queues.splitlines()
                and all(datetime.fromisoformat(one["eta"]) > soon for one in scheduled)
                and not active
            ):
                return


async def test_move_from_a_celery_worker_loses_and_doubles_nothing(
    rabbitmq, rabbitmq_url, sqlite_url, processes
):
    urls = {"SEMEL_BROKER": rabbitmq_url, "SEMEL_STORE": sqlite_url, "C_FORCE_ROOT": 1}

    def query(sql, *args):
        with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"), timeout=60)) as db:
            return db.execute(sql, args).fetchall()

    async def until_20_more_by(worker):
        count = "select count(*) from ledger where worker = ?"
        [(before,)] = query(count, worker)
        await eventually(lambda: query(count, worker)[0][0] >= before + 20, 90)

    def semel():
        return processes.semel("run", "tests.celery_tasks.shop:app", "--lease=2", **urls)

    query("create table ledger (order_id integer, amount text, worker text)")
    with sender(rabbitmq_url) as send_task:
        send_task("shop.pay", [-1, Decimal(1)], countdown=3600, task_id="next-hour")
    producer = Producer(rabbitmq_url)
    producer.start()
    try:
        command = "celery", "-A", "tests.celery_tasks.shop:celery", "worker", "--concurrency=1"
        old = processes.python("-m", *command, "--without-mingle", "--without-gossip", **urls)
        await until_20_more_by("celery")
        await asyncio.to_thread(let_celery_go_idle, rabbitmq, rabbitmq_url)
        old.signal(signal.SIGTERM)
        assert await old.exited() == 0
        new = semel()
        await until_20_more_by("semel")
        new.kill()
        last = semel()
        await until_20_more_by("semel")
    finally:
        producer.stop.set()
        await asyncio.to_thread(producer.join)
    assert producer.has_finished
    unfinished = "select cast(message_id as text) from semel_records where state != 'done'"
    await eventually(lambda: len(query("select * from ledger")) >= len(producer.sent), 90)
    await eventually(lambda: query(unfinished) == [("next-hour",)], 90)
    last.signal(signal.SIGTERM)
    assert await last.exited() == 0
    assert query("select order_id, amount from ledger order by 1") == producer.sent
    assert query("select worker from ledger where order_id = 0") == [("semel",)]
