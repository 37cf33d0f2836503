"""RabbitMQ: a topic is a routing key on one exchange, and a subscription is a quorum queue."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from semel.brokers.contract import (
    Backlog,
    Broker,
    BrokerOptions,
    Consumer,
    RawMessage,
    Refusal,
    Subscription,
)
from semel.brokers.open_consumers import OpenConsumers
from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.consumer import Importer, QueueConsumer
from semel.brokers.rabbitmq.faults import faults
from semel.brokers.rabbitmq.nodes import Nodes
from semel.brokers.rabbitmq.publisher import Publisher
from semel.brokers.rabbitmq.topology import Topology, queue_of


def create(url: str, options: BrokerOptions) -> Broker:
    return RabbitBroker(Topology(Nodes(url, options.lease), options.exchange))


class RabbitBroker:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._publisher = Publisher(topology)
        self._consumers = OpenConsumers()
        self._connection: AmqpConnection | None = None
        self._turn = asyncio.Lock()

    def forbid_creation(self) -> None:
        """A server needs no setting up, and connecting to it creates nothing."""

    async def declare(self, subscription: Subscription) -> None:
        async with self._connected() as connection:
            await self._topology.declare(connection, subscription)

    def consumer(self, subscription: Subscription, name: str, prefetch: int) -> Consumer:
        # The name plays no part: a queue puts what any reader left back at its front.
        consumer = QueueConsumer(self._topology, subscription, prefetch)
        return self._consumers.add(consumer)

    async def publish(self, raw_messages: Sequence[RawMessage]) -> list[Refusal | None]:
        return await self._publisher.publish(raw_messages)

    async def backlog(self, subscription: Subscription) -> Backlog | None:
        async with self._connected() as connection:
            return await self._topology.backlog(connection, subscription)

    async def remove(self, subscription: Subscription) -> None:
        if not subscription.foreign:
            async with self._connected() as connection:
                await connection.call(connection.channel.queue_delete(queue_of(subscription)))

    async def unbind(self, subscription: Subscription) -> None:
        if not subscription.foreign:
            async with self._connected() as connection:
                await self._topology.unbind(connection, subscription)

    async def warnings(self, subscription: Subscription) -> list[str]:
        if not subscription.foreign:
            return []
        async with self._connected() as connection:
            return await self._topology.warnings(connection, subscription)

    def history(self, topic: str, queue: str) -> None:
        return None

    def importer(self, queue: str) -> Consumer:
        return self._consumers.add(Importer(self._topology, queue))

    async def diagnose(self) -> list[str]:
        # AMQP shows the version, but no policy and no setting.
        async with self._connected() as connection:
            version = connection.server_version
        numbers = [int(part) for part in re.findall(r"\d+", version)]
        if numbers and numbers < [3, 10]:
            return [f"{self._topology.name} runs RabbitMQ {version}. Upgrade to 3.10 or later."]
        return await self._topology.nodes.diagnose()

    async def close(self) -> None:
        await asyncio.gather(self._consumers.close(), self._publisher.close(), self._disconnect())

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[AmqpConnection]:
        """For declaring and counting, by one caller at a time: a refusal closes the channel."""
        async with self._turn:
            with faults(self._topology.name):
                if not (self._connection and self._connection.is_reusable):
                    await self._disconnect()
                    self._connection = await self._topology.nodes.connect()
                try:
                    yield self._connection
                except asyncio.CancelledError:
                    # A refusal may be on its way, and would be taken for the next caller's.
                    if self._connection:
                        self._connection.abandon("the request was cancelled")
                    await self._disconnect()
                    raise

    async def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()
