"""Confirmed publishing, on a connection of its own: an alarm stalls all else on that connection."""

import asyncio
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile

from aiormq.exceptions import DeliveryError, PublishError

from semel.brokers.contract import RawMessage, Refusal
from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.faults import Closed, Kind, closed_by, faults
from semel.brokers.rabbitmq.messages import Unsendable, properties_of
from semel.brokers.rabbitmq.topology import Topology
from semel.brokers.raw_messages import flaw, unrouted
from semel.errors import Unavailable

_ALARM_POLL = 0.25
_RUN_MESSAGES = 1000
_RUN_BYTES = 2**20
_MOST_TOPICS = 100
"""Beyond this many, topics hold ids, and a round trip for each would never end."""
_ELECTION_TRIES = 8
"""With their pauses, about 5 s. Counted, since one nack for a silent leader can take longer."""
_CALM = 120.0
"""Longer than the relay waits between tries, so that a full queue holds up the rest only once."""
_NACKED = Refusal(
    "RabbitMQ did not take the message: a queue is full or has lost its quorum. "
    "Check the queues bound to this topic."
)


@dataclass(slots=True)
class _Outgoing:
    raw: RawMessage
    refusal: Refusal | None = None
    answered: bool = False

    def answer(self, refusal: Refusal | None) -> None:
        self.refusal, self.answered = refusal, True


class Publisher:
    """Calls that arrive while others await their confirms are sent together, next."""

    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self._connection: AmqpConnection | None = None
        self._in_flight: asyncio.Task[None] | None = None
        self._waiting: list[tuple[list[_Outgoing], asyncio.Future[None]]] = []
        self._sending: asyncio.Task[None] | None = None
        self._was_nacked = False
        self._known_topics: set[str] = set()
        """Those that the present channel has had an answer for."""
        self._doubts, self._last_doubt = 0, -math.inf

    async def publish(self, raw_messages: Sequence[RawMessage]) -> list[Refusal | None]:
        batch = [_Outgoing(raw) for raw in raw_messages]
        for each in batch:
            if refusal := flaw(each.raw):
                each.answer(refusal)
        sent = asyncio.get_running_loop().create_future()
        self._waiting.append((batch, sent))
        if not self._sending or self._sending.done():
            self._sending = asyncio.create_task(self._send_waiting())
        with faults(self._topology.name):
            await sent
        return [each.refusal for each in batch]

    async def close(self) -> None:
        if self._sending:
            self._sending.cancel()
            await asyncio.wait([self._sending])
        self._end_calls(len(self._waiting), Closed("the connection was closed"))
        await self._disconnect()

    async def _send_waiting(self) -> None:
        while calls := len(self._waiting):
            wanted = [each for batch, sent in self._waiting if not sent.done() for each in batch]
            try:
                if not (self._connection and self._connection.is_reusable):
                    self._known_topics.clear()
                for run in _runs(wanted, self._goes_alone):
                    await self._send_or_single_out(run)
                    if len(run) == 1 and self._goes_alone(run[0].raw):
                        self._known_topics.add(run[0].raw.topic)
            except Exception as error:
                self._doubts = 0  # an election may follow
                self._end_calls(calls, error)
            else:
                self._end_calls(calls, None)

    def _goes_alone(self, raw: RawMessage) -> bool:
        """A queue with no leader may nack a channel's first message for it, and take the next.

        That one would then have overtaken the first. The queues are not known here, but topics are.
        """
        return raw.topic not in self._known_topics and len(self._known_topics) < _MOST_TOPICS

    def _end_calls(self, calls: int, error: Exception | None) -> None:
        """Let the oldest calls return. The error goes to those that still lack an answer."""
        for batch, sent in self._waiting[:calls]:
            if sent.done():
                continue
            if error and not all(each.answered for each in batch):
                sent.set_exception(error)
            else:
                sent.set_result(None)
        del self._waiting[:calls]

    async def _send_or_single_out(self, run: list[_Outgoing]) -> None:
        """RabbitMQ rejects a message by closing the channel, and does not say which it was."""
        if not await self._send(run) and run[-1].answered:
            return
        for each in run:
            pause = 0.0
            while not each.answered:
                rejection = await self._send([each])
                if rejection and not (rejection.kind is Kind.UNKNOWN and self._may_be_election()):
                    remedy = "Change the message, or the server's limit or permission."
                    each.answer(Refusal(f"RabbitMQ rejected the message ({rejection}). {remedy}"))
                elif not each.answered:
                    await asyncio.sleep(pause := min(2 * pause + 0.1, 1))
                elif pause and not each.refusal:
                    self._doubts = 0  # that election is over

    def _may_be_election(self) -> bool:
        """Whether to send a message again, after a nack or a crash of the channel.

        A queue between two leaders causes both. So do a full queue and some bad messages, and
        only time tells them apart.
        """
        now = time.monotonic()
        self._doubts = 1 if now > self._last_doubt + _CALM else self._doubts + 1
        self._last_doubt = now
        return self._doubts <= _ELECTION_TRIES

    async def _send(self, run: list[_Outgoing]) -> Closed | None:
        """Send and await the confirms. Returns the rejection, if one of the run met with one."""
        connection = await self._connected()
        # A run that an alarm held up may have the same ids.
        await self._await_confirms(connection)
        if self._was_nacked:
            # A channel that first met a queue while its leader was dead keeps asking that node.
            self._was_nacked = False
            await connection.reopen()
        self._in_flight = connection.spawn(self._publish_run(connection, run))
        try:
            await self._await_confirms(connection)
        except Closed as error:
            # An unknown error is a message's if it strikes that message alone.
            if error.kind in (Kind.MESSAGE, Kind.UNKNOWN):
                return error
            raise
        return None

    async def _publish_run(self, connection: AmqpConnection, run: list[_Outgoing]) -> None:
        # The tasks start in this order, and queue in it for the channel's lock.
        sends = [self._publish(connection, each) for each in run]
        for error in await asyncio.gather(*sends, return_exceptions=True):
            if error:
                connection.fail(closed_by(error))
        # Only the last ones can be sent again: any other would come after one that followed it.
        if run[-1].refusal is _NACKED and self._may_be_election():
            for each in takewhile(lambda each: each.refusal is _NACKED, reversed(run)):
                each.refusal, each.answered = None, False

    async def _publish(self, connection: AmqpConnection, outgoing: _Outgoing) -> None:
        raw = outgoing.raw
        try:
            await connection.channel.basic_publish(
                raw.body,
                exchange=self._topology.exchange,
                routing_key=raw.topic,
                properties=properties_of(raw, connection.frame_max),
                mandatory=True,
                wait=False,
            )
        except Unsendable as error:
            outgoing.answer(Refusal(str(error)))
        except PublishError:
            outgoing.answer(unrouted(raw))
        except DeliveryError:
            self._was_nacked = True
            self._known_topics.clear()
            outgoing.answer(_NACKED)
        else:
            outgoing.answer(None)

    async def _await_confirms(self, connection: AmqpConnection) -> None:
        """Wait until nothing is in flight."""
        deadline = time.monotonic() + connection.reply_timeout
        while not connection.fault:
            # The connection stays: each new one would leave more copies waiting in the server.
            if await connection.is_blocked():
                raise Unavailable(
                    f"{self._topology.name} takes no messages (it is low on disk or memory). "
                    "Free disk space or memory on the server."
                )
            if not self._in_flight or self._in_flight.done():
                return
            if time.monotonic() > deadline:
                connection.abandon(f"no answer in {connection.reply_timeout:g} s")
            await connection.watch(self._in_flight, _ALARM_POLL)
        raise connection.fault

    async def _connected(self) -> AmqpConnection:
        if self._connection and self._connection.is_reusable:
            return self._connection
        await self._disconnect()
        connection = await self._topology.nodes.connect(confirms=True)
        try:
            await self._topology.declare_exchange(connection)
        except BaseException:
            await connection.close()
            raise
        self._connection = connection
        return connection

    async def _disconnect(self) -> None:
        connection, self._connection, self._in_flight = self._connection, None, None
        if connection:
            await connection.close()


def _runs(
    batch: list[_Outgoing], goes_alone: Callable[[RawMessage], bool]
) -> Iterator[list[_Outgoing]]:
    """What to have in flight at once.

    No id twice, since aiormq tells by its id which message was returned. A large body goes alone,
    so that its rejection repeats no other.
    """
    run: dict[str, _Outgoing] = {}
    size = 0
    for each in batch:
        if each.answered:
            continue
        message_id, body = each.raw.message_id or "", each.raw.body
        is_full = len(run) == _RUN_MESSAGES or size + len(body) > _RUN_BYTES
        if run and (is_full or message_id in run or goes_alone(each.raw)):
            yield list(run.values())
            run, size = {}, 0
        if goes_alone(each.raw):
            yield [each]
        else:
            run[message_id] = each
            size += len(body)
    if run:
        yield list(run.values())
