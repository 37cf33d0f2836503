"""The consumers that a broker has handed out, so that closing the broker closes them too."""

import asyncio
from collections.abc import Sequence

from semel.brokers.contract import Consumer, Delivery


class OpenConsumers:
    def __init__(self) -> None:
        self._open: set[Consumer] = set()

    def add(self, consumer: Consumer) -> Consumer:
        return _Listed(consumer, self._open)

    async def close(self) -> None:
        await asyncio.gather(*[consumer.close() for consumer in self._open])


class _Listed:
    """A consumer that is listed from its first `receive` until it is closed."""

    def __init__(self, consumer: Consumer, listing: set[Consumer]) -> None:
        self._consumer = consumer
        self._listing = listing

    async def receive(self) -> list[Delivery]:
        self._listing.add(self)
        return await self._consumer.receive()

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await self._consumer.ack(deliveries)

    def resize(self, prefetch: int) -> None:
        self._consumer.resize(prefetch)

    async def close(self) -> None:
        self._listing.discard(self)
        await self._consumer.close()
