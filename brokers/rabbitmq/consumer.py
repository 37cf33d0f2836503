"""Consumers, each on a connection of its own."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from semel.brokers.contract import Delivery, Parcel, Subscription
from semel.brokers.rabbitmq.connection import CLOSE_TIMEOUT, AmqpConnection
from semel.brokers.rabbitmq.faults import Closed, faults
from semel.brokers.rabbitmq.inbox import Inbox
from semel.brokers.rabbitmq.topology import Topology, queue_of

_LARGEST_PREFETCH = 65535
# A quorum queue puts returned messages behind those returned earlier, so a reader that took only
# some of its predecessor's would shuffle them. Prefetch differs between workers, between deploys
# and under a brake, so every reader of an ordered queue fetches this many instead.
_ORDERED_WINDOW = 256
_SALVAGE_PAGE = 100
_TAG = "semel"
_CANCELLED = "the consumer was cancelled: its queue was deleted, or a delivery timed out"


class _QueueReader:
    """What both kinds of consumer do: connect, hand out deliveries and acknowledge them."""

    def __init__(self, topology: Topology, subscription: Subscription, heartbeat: int) -> None:
        self._topology = topology
        self._subscription = subscription
        self._url = topology.url.update_query(heartbeat=heartbeat)
        self._inbox: Inbox | None = None
        self._opening: asyncio.Task[None] | None = None

    async def receive(self) -> list[Delivery]:
        with faults(self._topology.name):
            inbox = await self._opened()
            try:
                return await self._take(inbox)
            except Closed:
                await self._disconnect()
                raise

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        if self._inbox:
            with suppress(Closed):  # The queue takes them back, and `receive` reports the outage.
                await self._inbox.ack(deliveries)

    async def close(self) -> None:
        if opening := self._opening:
            self._opening = None
            opening.cancel()
            await asyncio.gather(opening, return_exceptions=True)
        await self._disconnect()

    async def _start(self, inbox: Inbox) -> None:
        """Prepare a new channel."""

    async def _take(self, inbox: Inbox) -> list[Delivery]:
        raise NotImplementedError

    async def _opened(self) -> Inbox:
        if self._opening or not self._inbox:
            # Opening outlives a cancelled wait, and the next call picks up its result.
            opening = self._opening = self._opening or asyncio.create_task(self._open())
            await asyncio.wait([opening])
            self._opening = None
            with suppress(asyncio.CancelledError):
                opening.result()
        if not self._inbox:
            raise Closed("the consumer was closed")
        return self._inbox

    async def _open(self) -> None:
        connection = await AmqpConnection.open(self._url)
        try:
            await self._topology.declare(connection, self._subscription)
            inbox = Inbox(connection)
            await connection.call(self._start(inbox))
        except BaseException:
            await connection.close()
            raise
        self._inbox = inbox

    async def _disconnect(self) -> None:
        inbox, self._inbox = self._inbox, None
        if inbox:
            await inbox.connection.close()


class QueueConsumer(_QueueReader):
    def __init__(
        self, topology: Topology, subscription: Subscription, prefetch: int, lease: float
    ) -> None:
        # RabbitMQ gives up on a silent connection after two to three heartbeat periods.
        super().__init__(topology, subscription, heartbeat=max(1, round(lease / 2.5)))
        self._prefetch = min(prefetch, _LARGEST_PREFETCH)

    async def close(self) -> None:
        try:
            if (inbox := self._inbox) and inbox.has_acknowledged and not inbox.connection.fault:
                with suppress(Closed):
                    await inbox.connection.call(self._let_queue_catch_up(inbox), CLOSE_TIMEOUT)
        finally:
            await super().close()

    async def _start(self, inbox: Inbox) -> None:
        connection = inbox.connection
        window = _ORDERED_WINDOW if self._subscription.ordered else self._prefetch
        await connection.channel.basic_qos(prefetch_count=window)
        connection.channel.on_consumer_cancel_callbacks.add(
            lambda _: connection.fail(Closed(_CANCELLED))
        )
        await connection.channel.basic_consume(
            self._subscription.queue, inbox.put, consumer_tag=_TAG
        )

    async def _take(self, inbox: Inbox) -> list[Delivery]:
        await inbox.wait(self._prefetch)
        return inbox.take(self._prefetch)

    async def _let_queue_catch_up(self, inbox: Inbox) -> None:
        """A channel holds back a burst of acknowledgements, and drops them if it closes first.

        Cancelling a consumer waits for the queue. Cancelling the active one of an ordered queue
        would let later messages overtake its own, so there a standby is made to be cancelled.
        """
        channel, tag = inbox.connection.channel, _TAG
        if self._subscription.ordered:
            tag = "standby"
            await channel.basic_consume(self._subscription.queue, inbox.put, consumer_tag=tag)
        await channel.basic_cancel(tag)


class Salvager(_QueueReader):
    """Asks for one message at a time, since only that tells when a queue is empty."""

    def __init__(self, topology: Topology, queue: str) -> None:
        super().__init__(topology, Subscription(queue, (), foreign=True), heartbeat=60)
        self._queue = queue_of(self._subscription)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await super().ack(deliveries)
        if (inbox := self._inbox) and not inbox.connection.fault:
            with faults(self._topology.name):
                # An acknowledgement has no reply, but this one comes from the queue, after it.
                await inbox.connection.call(self._get(inbox, 1))

    async def _take(self, inbox: Inbox) -> list[Delivery]:
        await inbox.connection.call(self._get(inbox, _SALVAGE_PAGE))
        return [replace(each, parcel=_as_first_sent(each.parcel)) for each in inbox.take()]

    async def _get(self, inbox: Inbox, count: int) -> None:
        for _ in range(count):
            message = await inbox.connection.channel.basic_get(self._queue)
            if message.delivery_tag is None:
                return
            await inbox.put(message)


def _as_first_sent(parcel: Parcel) -> Parcel:
    """`x-death` lists the latest death first, but a repeated death moves to the front."""
    deaths = parcel.headers.get("x-death")
    first_queue = parcel.headers.get("x-first-death-queue")
    topic = parcel.topic
    for death in deaths if isinstance(deaths, list) else ():
        match death:
            case {"routing-keys": [str(key), *_]}:
                topic = key
                if death.get("queue") == first_queue:
                    break
    return replace(parcel, topic=topic)
