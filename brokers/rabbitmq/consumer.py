"""Consumers, each on a connection of its own."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from semel.brokers.contract import Delivery, RawMessage, Subscription
from semel.brokers.rabbitmq.connection import CLOSE_TIMEOUT, ignore
from semel.brokers.rabbitmq.faults import Closed, faults
from semel.brokers.rabbitmq.inbox import Inbox
from semel.brokers.rabbitmq.messages import raw_message_of
from semel.brokers.rabbitmq.topology import Topology, queue_of

_LARGEST_PREFETCH = 65535
# A quorum queue puts returned messages behind those returned earlier, so a reader that took only
# some of its predecessor's would shuffle them. Prefetch differs between workers, between deploys
# and under flow control, so every reader of an ordered queue fetches this many instead.
_ORDERED_WINDOW = 256
_QUIET = 0.5
_WORTH_A_DIP = 200
"""A prefetch that grows by this many, or doubles, repays the moment of taking less."""
_IMPORT_PAGE = 100
_CANCELLED = "the consumer was cancelled: its queue was deleted, or a delivery timed out"


class _QueueReader:
    """What both kinds of consumer do: connect, hand out deliveries and acknowledge them."""

    def __init__(self, topology: Topology, subscription: Subscription, heartbeat: int = 0) -> None:
        self._topology = topology
        self._subscription = subscription
        self._heartbeat = heartbeat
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

    def resize(self, prefetch: int) -> None:
        """Only a reader that RabbitMQ pushes to has a prefetch."""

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
        inbox = Inbox()
        connection = await self._topology.nodes.connect(receiver=inbox, heartbeat=self._heartbeat)
        inbox.connection = connection
        try:
            await self._topology.declare(connection, self._subscription)
            connection.ended.add_done_callback(inbox.wake)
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
    def __init__(self, topology: Topology, subscription: Subscription, prefetch: int) -> None:
        super().__init__(topology, subscription)
        self._prefetch = self._most = min(prefetch, _LARGEST_PREFETCH)
        """The server never counts more unacknowledged than `_most`, the largest prefetch so far."""
        self._granted = 0
        """The prefetch that the server has; 0 while there is no consumer."""
        self._granted_after = 0
        """The last delivery tag before it got that one."""
        self._serial = 0
        self._regranting: asyncio.Task[None] | None = None

    def resize(self, prefetch: int) -> None:
        self._prefetch = min(prefetch, _LARGEST_PREFETCH)
        self._most = max(self._most, self._prefetch)
        if self._inbox:
            self._inbox.wake()
        self._follow_prefetch()

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        self._follow_prefetch()  # the server has sent all that it may just before these
        await super().ack(deliveries)
        if not self._granted:
            self._follow_prefetch()

    async def close(self) -> None:
        try:
            if (inbox := self._inbox) and inbox.has_acknowledged and not inbox.connection.fault:
                with suppress(Closed):
                    await inbox.connection.call(self._let_queue_catch_up(inbox), CLOSE_TIMEOUT)
        finally:
            await super().close()

    async def _start(self, inbox: Inbox) -> None:
        connection = inbox.connection
        connection.channel.on_consumer_cancel_callbacks.add(
            lambda _: connection.fail(Closed(_CANCELLED))
        )
        is_ordered = self._subscription.ordered
        await self._consume(inbox, _ORDERED_WINDOW if is_ordered else self._prefetch)

    async def _consume(self, inbox: Inbox, prefetch: int) -> None:
        channel = inbox.connection.channel
        self._granted, self._granted_after = prefetch, inbox.last_tag
        await channel.basic_qos(prefetch_count=prefetch)
        self._serial += 1
        await channel.basic_consume(self._subscription.queue, ignore, consumer_tag=self._tag)

    @property
    def _tag(self) -> str:
        return f"semel-{self._serial}"

    def _follow_prefetch(self) -> None:
        is_busy = self._regranting and not self._regranting.done()
        if (inbox := self._inbox) and not is_busy and self._next_grant(inbox) is not None:
            self._regranting = inbox.connection.spawn(self._regrant(inbox))

    def _next_grant(self, inbox: Inbox) -> int | None:
        """The prefetch that the server should get now, if it needs another.

        A quorum queue redelivers what a cancel overtakes. So a consumer is replaced only while
        nothing is on its way to it: it has got all that it may, or nothing has come for a while.
        """
        granted, wanted = self._granted, self._prefetch
        is_near = granted / 2 <= wanted <= granted * 1.25
        if is_near or self._subscription.ordered or inbox.connection.fault:
            return None
        if inbox.is_full:
            return None  # no reply is read until something has been acknowledged
        is_quiet = time.monotonic() > inbox.last_arrival + _QUIET
        if not is_quiet and inbox.held(after=self._granted_after) < granted:
            return None
        return _grant(granted, wanted, inbox.held(), self._most, self._subscription.foreign)

    async def _regrant(self, inbox: Inbox) -> None:
        """A running consumer's prefetch is fixed, so another replaces it. Its deliveries stay."""
        async with inbox.acknowledging:  # each acknowledgement would set a delivery on its way
            if (prefetch := self._next_grant(inbox)) is not None:
                with suppress(Closed):  # `receive` reports it
                    await inbox.connection.call(self._replace(inbox, prefetch))

    async def _replace(self, inbox: Inbox, prefetch: int) -> None:
        replaced = self._granted and self._tag
        self._granted = 0
        if prefetch:
            await self._consume(inbox, prefetch)  # first: a queue may go with its last consumer
        if replaced:
            await inbox.connection.channel.basic_cancel(replaced)

    async def _take(self, inbox: Inbox) -> list[Delivery]:
        while not inbox.has_some(self._prefetch):
            await inbox.news()
        return inbox.take(self._prefetch)

    async def _let_queue_catch_up(self, inbox: Inbox) -> None:
        """A channel holds back a burst of acknowledgements, and drops them if it closes first.

        Cancelling a consumer waits for the queue. Cancelling the active one of an ordered queue
        would let later messages overtake its own, so there a standby is made to be cancelled.
        """
        if self._regranting:
            await self._regranting
        channel, tag = inbox.connection.channel, self._tag
        if self._subscription.ordered:
            tag = "standby"
            await channel.basic_consume(self._subscription.queue, ignore, consumer_tag=tag)
        await channel.basic_cancel(tag)


class Importer(_QueueReader):
    """Asks for one message at a time, since only that tells when a queue is empty."""

    def __init__(self, topology: Topology, queue: str) -> None:
        # It only ever waits for replies, which have a deadline, and nobody waits for its messages.
        super().__init__(topology, Subscription(queue, (), foreign=True), heartbeat=60)
        self._queue = queue_of(self._subscription)

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        await super().ack(deliveries)
        if (inbox := self._inbox) and not inbox.connection.fault:
            with faults(self._topology.name):
                # An acknowledgement has no reply, but this one comes from the queue, after it.
                await inbox.connection.call(self._get(inbox, 1))

    async def _take(self, inbox: Inbox) -> list[Delivery]:
        await inbox.connection.call(self._get(inbox, _IMPORT_PAGE))
        return [replace(each, raw=_as_first_sent(each.raw)) for each in inbox.take()]

    async def _get(self, inbox: Inbox, count: int) -> None:
        for _ in range(count):
            if inbox.is_full:
                return
            message = await inbox.connection.channel.basic_get(self._queue)
            if message.delivery_tag is None:
                return
            raw = raw_message_of(message.routing_key or "", message.header.properties, message.body)
            inbox.put(message.delivery_tag, bool(message.redelivered), raw)


def _grant(granted: int, wanted: int, held: int, most: int, is_foreign: bool) -> int | None:
    """The prefetch of the next consumer, whose deliveries come on top of those `held`.

    None keeps the present consumer, and 0 cancels it with no successor.
    """
    room = most - held
    if held < wanted:
        if room >= 0.85 * wanted:
            return min(wanted, room)
        if granted < wanted < granted + min(granted, _WORTH_A_DIP):
            return None
    # Take only a few, until enough of what is held has been acknowledged.
    few = min(room, max(1, wanted // 8) if held < wanted else 1)
    if not few and is_foreign:
        return None  # it may be deleted with its last consumer
    return few if few < granted or few > granted == 0 else None


def _as_first_sent(raw: RawMessage) -> RawMessage:
    """`x-death` lists the latest death first, but a repeated death moves to the front."""
    deaths = raw.headers.get("x-death")
    first_queue = raw.headers.get("x-first-death-queue")
    topic = raw.topic
    for death in deaths if isinstance(deaths, list) else ():
        match death:
            case {"routing-keys": [str(key), *_]}:
                topic = key
                if death.get("queue") == first_queue:
                    break
    return replace(raw, topic=topic)
