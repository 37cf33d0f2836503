"""The exchange, the queues and the bindings between them."""

from collections.abc import Coroutine
from typing import Any, TypeVar

from pamqp import constants
from pamqp.commands import Queue
from pamqp.common import FieldTable
from yarl import URL

from semel.brokers.contract import Subscription
from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.faults import Closed, Kind
from semel.brokers.rabbitmq.losses import lossy_settings, unread_delay_queue
from semel.brokers.rabbitmq.probes import SINGLE, exchange_type, is_stream, queue_settings
from semel.brokers.topics import has_wildcard
from semel.drivers.urls import redacted
from semel.errors import UsageError

T = TypeVar("T")

# 4.x drops a message after 20 returns unless told otherwise, and 3.10 reads its "-1" as "at once".
_QUEUE_ARGUMENTS: FieldTable = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
# The client ignores any other in silence, also a misspelt one that was meant to secure it.
_URL_OPTIONS = (
    *("auth", "cadata", "cafile", "capath", "certfile", "happy_eyeballs_delay", "heartbeat"),
    *("interleave", "keyfile", "name", "no_verify_ssl", "timeout"),
)


class Topology:
    def __init__(self, url: str, exchange: str) -> None:
        self.name = f"broker {redacted(url)}"
        self.exchange = _checked("exchange", exchange, 127, "Pass another to App(exchange=).")
        try:
            self.url = URL(url)
        except ValueError:
            raise UsageError(f"{self.name}: the URL is malformed. Correct it.") from None
        if not self.url.host:
            raise UsageError(f"{self.name}: the URL has no host. Write amqp://user:password@host/.")
        for option in self.url.query:
            if option not in _URL_OPTIONS:
                raise UsageError(
                    f"{self.name}: the URL has the unknown option {option!r}. "
                    f"Remove it, or use one of {', '.join(_URL_OPTIONS)}."
                )
        self._declared: set[str] = set()

    async def declare_exchange(self, connection: AmqpConnection) -> None:
        look = connection.channel.exchange_declare(self.exchange, passive=True)
        if await _found(connection, look) is None:
            await connection.call(
                connection.channel.exchange_declare(
                    self.exchange, exchange_type="topic", durable=True
                )
            )

    async def declare(self, connection: AmqpConnection, subscription: Subscription) -> None:
        self._declared.add(subscription.queue)
        if subscription.foreign:
            await self._check_foreign(connection, subscription)
            return
        name = queue_of(subscription)
        for topic in subscription.topics:
            if len(topic.encode()) > 255:
                raise UsageError(f"topic {topic!r} is over RabbitMQ's 255 bytes. Shorten it.")
        await self.declare_exchange(connection)
        pattern = next(filter(has_wildcard, subscription.topics), None)
        if pattern and await exchange_type(connection, self.exchange) == "direct":
            raise UsageError(
                f"{self.name}: exchange {self.exchange!r} is a direct exchange, so nothing "
                f"matches {pattern!r}. Name each topic, or give App(exchange=) a topic exchange."
            )
        await self._declare_queue(connection, name, subscription.ordered)
        for topic in subscription.topics:
            await connection.call(connection.channel.queue_bind(name, self.exchange, topic))

    async def unbind(self, connection: AmqpConnection, subscription: Subscription) -> None:
        name = queue_of(subscription)
        for topic in subscription.topics:
            await connection.call(connection.channel.queue_unbind(name, self.exchange, topic))

    async def ready(self, connection: AmqpConnection, subscription: Subscription) -> int | None:
        """How many messages await delivery; None if there is no such queue."""
        reply = await _look(connection, queue_of(subscription))
        return None if reply is None else reply.message_count

    async def warnings(self, connection: AmqpConnection, subscription: Subscription) -> list[str]:
        try:
            await self._check_foreign(connection, subscription)
        except UsageError as refusal:  # `doctor` declares nothing, so it learns of this here
            return [str(refusal)]
        name = subscription.queue
        found = list(lossy_settings(name, await queue_settings(connection, name)))
        delayed = f"{name}.DQ"
        if len(delayed) <= 255 and delayed not in self._declared:
            try:
                reply = await _look(connection, delayed)
            except Closed as error:
                if error.kind is not Kind.CONFIGURATION:
                    raise
                return found  # The app does not need that queue, so may lack the right to see it.
            if reply is not None and not reply.consumer_count:
                found.append(unread_delay_queue(delayed, reply.message_count or 0))
        return found

    async def _declare_queue(self, connection: AmqpConnection, name: str, single: bool) -> None:
        arguments = _QUEUE_ARGUMENTS | ({SINGLE: True} if single else {})
        try:
            await connection.call(
                connection.channel.queue_declare(name, durable=True, arguments=arguments)
            )
        except Closed as error:
            if f"inequivalent arg '{SINGLE}'" not in error.reason:
                raise
            if single:
                raise self._unordered(name, "Let it drain, delete it, and start again.") from error
            # The queue has kept order before, and serves as well where none is asked for.
            await connection.reopen()
            await self._declare_queue(connection, name, single=True)

    async def _check_foreign(self, connection: AmqpConnection, subscription: Subscription) -> None:
        name = subscription.queue
        if await self.ready(connection, subscription) is None:
            raise UsageError(
                f"{self.name} has no queue {name!r}. Correct the name, or declare it first."
            )
        if await is_stream(connection, name):
            raise UsageError(
                f"{self.name}: queue {name!r} is a stream, where acknowledging neither removes a "
                "message nor keeps a reader's place. Bind a classic or quorum queue in its stead."
            )
        if subscription.ordered and not (await queue_settings(connection, name)).get(SINGLE, True):
            raise self._unordered(name, "Have its owner declare it with that, or drop order_by.")

    def _unordered(self, queue: str, remedy: str) -> UsageError:
        return UsageError(
            f"{self.name}: queue {queue!r} cannot keep order, since it was declared without "
            f"{SINGLE}. {remedy}"
        )


async def _found(connection: AmqpConnection, passive_declare: Coroutine[Any, Any, T]) -> T | None:
    try:
        return await connection.call(passive_declare)
    except Closed as error:
        # A queue whose node is down is NOT_FOUND too, in other words.
        if not error.reason.startswith("NOT_FOUND - no "):
            raise
    await connection.reopen()
    return None


async def _look(connection: AmqpConnection, queue: str) -> Queue.DeclareOk | None:
    return await _found(connection, connection.channel.queue_declare(queue, passive=True))


def queue_of(subscription: Subscription) -> str:
    return _checked(
        "queue", subscription.queue, 255, "Rename the app, or give the handler a name=."
    )


def _checked(kind: str, name: str, longest: int, remedy: str) -> str:
    if not 0 < len(name) <= longest or not constants.DOMAIN_REGEX[f"{kind}-name"].fullmatch(name):
        raise UsageError(
            f"{kind} {name!r}: a name on RabbitMQ takes 1 to {longest} ASCII letters, digits, "
            f"spaces or any of -_.:@#,/+. {remedy}"
        )
    return name
