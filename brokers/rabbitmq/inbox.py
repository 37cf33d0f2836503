"""One channel's deliveries, from arrival to acknowledgement. A tag means nothing on any other."""

import asyncio
import sys
from collections.abc import Sequence

from aiormq.abc import DeliveredMessage

from semel.brokers.contract import Delivery
from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.messages import parcel_of


class Inbox:
    def __init__(self, connection: AmqpConnection) -> None:
        self.connection = connection
        self.has_acknowledged = False
        self._arrived: list[DeliveredMessage] = []
        self._unacknowledged: dict[int, None] = {}
        """The tags handed out, lowest first."""
        self._news = asyncio.Event()
        self._acknowledging = asyncio.Lock()
        connection.ended.add_done_callback(lambda _: self._news.set())

    async def put(self, message: DeliveredMessage) -> None:
        """aiormq runs this as a task for each message. It never waits, and so keeps their order."""
        self._arrived.append(message)
        self._news.set()

    async def wait(self, limit: int) -> None:
        """Until `take` has something to give, or to raise."""
        while not self.connection.fault:
            if self._arrived and len(self._unacknowledged) < limit:
                return
            self._news.clear()
            await self._news.wait()

    def take(self, limit: int = sys.maxsize) -> list[Delivery]:
        """What has arrived, as far as that leaves no more than `limit` unacknowledged."""
        if self.connection.fault:
            raise self.connection.fault  # The queue has taken back what is here.
        room = limit - len(self._unacknowledged)
        deliveries = [
            Delivery(parcel_of(each), (self, each.delivery_tag), bool(each.redelivered))
            for each in self._arrived[:room]
        ]
        del self._arrived[:room]
        self._unacknowledged.update((each.receipt[1], None) for each in deliveries)
        return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        tags = {tag for inbox, tag in (each.receipt for each in deliveries) if inbox is self}
        if tags and not self.connection.fault:
            self.has_acknowledged = True
            await self.connection.call(self._settle(tags))

    async def _settle(self, tags: set[int]) -> None:
        # Naming a tag that is settled closes the channel, so no call may overtake another.
        async with self._acknowledging:
            tags = {tag for tag in tags if tag in self._unacknowledged}
            for tag in tags:
                del self._unacknowledged[tag]
            self._news.set()
            # `multiple` settles every lower tag too, so it stops short of the oldest unfinished.
            oldest = next(iter(self._unacknowledged), sys.maxsize)
            if prefix := max((tag for tag in tags if tag < oldest), default=0):
                await self.connection.channel.basic_ack(prefix, multiple=True, wait=False)
            for tag in tags:
                if tag > oldest:
                    await self.connection.channel.basic_ack(tag, wait=False)
