"""One channel's deliveries, from arrival to acknowledgement. A tag means nothing on any other."""

import asyncio
import sys
import time
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress

from semel.brokers.contract import MOST_BYTES_HELD, Delivery, RawMessage
from semel.brokers.rabbitmq.connection import AmqpConnection


class Inbox:
    connection: AmqpConnection

    def __init__(self) -> None:
        self.has_acknowledged = False
        self.last_tag = 0
        self.last_arrival = time.monotonic()
        self._arrived: list[Delivery] = []
        self._unacknowledged: dict[int, int] = {}
        """The tags handed out, lowest first, with the size of each body."""
        self._bytes = 0
        self._news, self._settled = asyncio.Event(), asyncio.Event()
        self.acknowledging = asyncio.Lock()

    @property
    def is_full(self) -> bool:
        return self._bytes > MOST_BYTES_HELD

    def held(self, after: int = 0) -> int:
        """How many deliveries with a tag above `after` the server still counts."""
        tags = [*self._unacknowledged, *(each.receipt[1] for each in self._arrived)]
        return len(tags) - bisect(tags, after)

    def put(self, tag: int, redelivered: bool, raw: RawMessage) -> None:
        self._arrived.append(Delivery(raw, (self, tag), redelivered))
        self.last_tag, self.last_arrival = tag, time.monotonic()
        self._bytes += len(raw.body)
        self._news.set()

    async def has_room(self) -> bool:
        if self.is_full:
            self._settled.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(0.5):
                    await self._settled.wait()
        # Whoever holds up acknowledgements waits for a reply, which stands behind the deliveries.
        return not self.is_full or self.acknowledging.locked()

    def has_some(self, limit: int) -> bool:
        """Whether `take` has something to give, or to raise."""
        return bool(self.connection.fault or (self._arrived and len(self._unacknowledged) < limit))

    async def news(self) -> None:
        self._news.clear()
        await self._news.wait()

    def wake(self, *_: object) -> None:
        self._news.set()

    def take(self, limit: int = sys.maxsize) -> list[Delivery]:
        """What has arrived, as far as that leaves no more than `limit` unacknowledged."""
        if self.connection.fault:
            raise self.connection.fault  # The queue has taken back what is here.
        room = limit - len(self._unacknowledged)
        deliveries = self._arrived[:room]
        del self._arrived[:room]
        self._unacknowledged.update({one.receipt[1]: len(one.raw.body) for one in deliveries})
        return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        tags = {tag for inbox, tag in (each.receipt for each in deliveries) if inbox is self}
        if tags and not self.connection.fault:
            self.has_acknowledged = True
            await self.connection.call(self._settle(tags))

    async def _settle(self, tags: set[int]) -> None:
        # Naming a tag that is settled closes the channel, so no call may overtake another.
        async with self.acknowledging:
            tags = {tag for tag in tags if tag in self._unacknowledged}
            self._bytes -= sum(map(self._unacknowledged.pop, tags))
            self._settled.set()
            self._news.set()
            # `multiple` settles every lower tag too, so it stops short of the oldest unfinished.
            oldest = next(iter(self._unacknowledged), sys.maxsize)
            if prefix := max((tag for tag in tags if tag < oldest), default=0):
                await self.connection.channel.basic_ack(prefix, multiple=True, wait=False)
            for tag in tags:
                if tag > oldest:
                    await self.connection.channel.basic_ack(tag, wait=False)
