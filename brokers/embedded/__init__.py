"""Queues in a SQLite file, for any number of processes on one machine."""

import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from sqlite3 import Connection
from uuid import uuid4

from msgspec import msgpack

from semel.brokers.contract import (
    Backlog,
    Broker,
    BrokerOptions,
    Consumer,
    RawMessage,
    Refusal,
    Subscription,
)
from semel.brokers.embedded.file import SQL, QueueFile
from semel.brokers.embedded.reader import Importer, Reader, SoleReader
from semel.brokers.leasing import LeasingConsumer
from semel.brokers.open_consumers import OpenConsumers
from semel.brokers.raw_messages import flaw, unrouted
from semel.brokers.topics import matches
from semel.drivers.sqlite import path_of

_DELETE_PAGE = 5000


def create(url: str, options: BrokerOptions) -> Broker:
    return EmbeddedBroker(QueueFile(path_of(url)), options.lease)


class EmbeddedBroker:
    def __init__(self, file: QueueFile, lease: float) -> None:
        self._file = file
        self._lease = lease
        self._consumers = OpenConsumers()

    def forbid_creation(self) -> None:
        self._file.forbid_creation()

    async def declare(self, subscription: Subscription) -> None:
        await self._file.declare(subscription)

    def consumer(self, subscription: Subscription, name: str, prefetch: int) -> Consumer:
        kind = SoleReader if subscription.ordered else Reader
        reader = kind(self._file, subscription, name, self._lease)
        return self._consumers.add(LeasingConsumer(reader, prefetch, self._lease))

    async def publish(self, raw_messages: Sequence[RawMessage]) -> list[Refusal | None]:
        return await self._file.write(partial(_enqueue, raw_messages))

    async def backlog(self, subscription: Subscription) -> Backlog | None:
        queue = {"queue": subscription.queue}
        rows = await self._file.read(lambda db: db.execute(SQL["backlog"], queue).fetchall())
        return Backlog(*rows[0]) if rows else None

    async def remove(self, subscription: Subscription) -> None:
        if not subscription.foreign:
            # In pages, so that a long queue does not keep other writers out.
            while await self._file.write(partial(_shrink, subscription)):
                pass

    async def unbind(self, subscription: Subscription) -> None:
        if not subscription.foreign:
            bindings = [(subscription.queue, topic) for topic in subscription.topics]
            await self._file.write(lambda db: db.executemany(SQL["unbind_one"], bindings).close())

    async def warnings(self, subscription: Subscription) -> list[str]:
        return []

    def history(self, topic: str, queue: str) -> None:
        return None

    def importer(self, queue: str) -> Consumer:
        subscription = Subscription(queue, (), foreign=True)
        reader = Importer(self._file, subscription, uuid4().hex, self._lease)
        return self._consumers.add(LeasingConsumer(reader, sys.maxsize, self._lease))

    async def diagnose(self) -> list[str]:
        # semel chooses every setting itself, so all that can be wrong is the file.
        await self._file.read(lambda db: None)
        return []

    async def close(self) -> None:
        await self._consumers.close()
        with suppress(Exception):
            await self._file.close()


def _enqueue(raw_messages: Sequence[RawMessage], db: Connection) -> list[Refusal | None]:
    bindings = db.execute(SQL["bindings"]).fetchall()
    routes = {
        topic: {queue for queue, pattern in bindings if matches(pattern, topic)}
        for topic in {raw.topic for raw in raw_messages}
    }
    answers = [
        flaw(each) or (None if routes[each.topic] else unrouted(each)) for each in raw_messages
    ]
    taken = [raw for raw, refusal in zip(raw_messages, answers, strict=True) if not refusal]
    copies = [(queue, raw) for raw in taken for queue in routes[raw.topic]]
    db.executemany(SQL["enqueue"], ((queue, msgpack.encode(raw)) for queue, raw in copies))
    for queue, count in Counter(queue for queue, _ in copies).items():
        db.execute(SQL["count_in"], {"queue": queue, "count": count})
    return answers


def _shrink(subscription: Subscription, db: Connection) -> bool:
    """Delete a page of messages and, with the last, the queue. True while more remain."""
    queue = {"queue": subscription.queue}
    db.execute(SQL["unbind"], queue)
    # The newest are the undelivered ones, which keeps `ready` right between pages.
    deleted = db.execute(SQL["delete_newest"], queue | {"count": _DELETE_PAGE}).rowcount
    db.execute(SQL["count_in"], queue | {"count": -deleted})
    if deleted < _DELETE_PAGE:
        db.execute(SQL["delete_queue"], queue)
    return deleted == _DELETE_PAGE
