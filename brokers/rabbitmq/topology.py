"""The exchange, the queues and the bindings between them."""

import re
from collections.abc import Coroutine
from typing import Any, TypeVar

from pamqp import constants
from pamqp.common import FieldTable
from yarl import URL

from semel.brokers.contract import Subscription
from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.faults import Closed
from semel.errors import UsageError
from semel.urls import redacted

T = TypeVar("T")

# 4.x drops a message after 20 returns unless told otherwise, and 3.10 reads its "-1" as "at once".
_QUEUE_ARGUMENTS: FieldTable = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_SINGLE = "x-single-active-consumer"
_MISMATCH = re.compile(
    r"inequivalent arg '(?P<name>[\w-]+)' .* but current is "
    r"(?:none|(?:the value )?'(?P<value>.*?)'(?: of type '(?P<type>\w+)')?)$"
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

    async def declare_exchange(self, connection: AmqpConnection) -> None:
        look = connection.channel.exchange_declare(self.exchange, passive=True)
        if await _found(connection, look) is None:
            await connection.call(
                connection.channel.exchange_declare(
                    self.exchange, exchange_type="topic", durable=True
                )
            )

    async def declare(self, connection: AmqpConnection, subscription: Subscription) -> None:
        if subscription.foreign:
            await self._check_foreign(connection, subscription)
            return
        name = queue_of(subscription)
        for topic in subscription.topics:
            if len(topic.encode()) > 255:
                raise UsageError(f"topic {topic!r} is over RabbitMQ's 255 bytes. Shorten it.")
        await self.declare_exchange(connection)
        await self._declare_queue(connection, name, subscription.ordered)
        for topic in subscription.topics:
            await connection.call(connection.channel.queue_bind(name, self.exchange, topic))

    async def unbind(self, connection: AmqpConnection, subscription: Subscription) -> None:
        name = queue_of(subscription)
        for topic in subscription.topics:
            await connection.call(connection.channel.queue_unbind(name, self.exchange, topic))

    async def ready(self, connection: AmqpConnection, subscription: Subscription) -> int | None:
        """How many messages await delivery; None if there is no such queue."""
        look = connection.channel.queue_declare(queue_of(subscription), passive=True)
        reply = await _found(connection, look)
        return None if reply is None else reply.message_count

    async def _declare_queue(self, connection: AmqpConnection, name: str, single: bool) -> None:
        arguments = _QUEUE_ARGUMENTS | ({_SINGLE: True} if single else {})
        try:
            await connection.call(
                connection.channel.queue_declare(name, durable=True, arguments=arguments)
            )
        except Closed as error:
            if f"inequivalent arg '{_SINGLE}'" not in error.reason:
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
        if subscription.ordered and await _has_single_consumer(connection, name) is False:
            raise self._unordered(name, "Have its owner declare it with that, or drop order_by.")

    def _unordered(self, queue: str, remedy: str) -> UsageError:
        return UsageError(
            f"{self.name}: queue {queue!r} cannot keep order, since it was declared without "
            f"{_SINGLE}. {remedy}"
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


async def _has_single_consumer(connection: AmqpConnection, queue: str) -> bool | None:
    """None if RabbitMQ does not tell. Only its refusal of a declare shows a queue's settings.

    Each refusal names one setting that differs, which the next declare then copies. None can
    succeed, or create a queue, since the argument in question is given a value of the wrong type.
    """
    flags: dict[str, Any] = {"durable": True, "auto_delete": False}
    arguments: FieldTable = {_SINGLE: "?"}
    copied = set()
    while mismatch := _MISMATCH.search(await _refusal(connection, queue, flags, arguments)):
        name, value, kind = mismatch.groups()
        if name == _SINGLE:
            return value == "true"
        if value is None or name in copied:
            break
        copied.add(name)
        if name in flags:
            flags[name] = value == "true"
        else:
            arguments[name] = int(value) if kind != "longstr" and value.isdecimal() else value
    return None


async def _refusal(
    connection: AmqpConnection, queue: str, flags: dict[str, Any], arguments: FieldTable
) -> str:
    try:
        await connection.call(connection.channel.queue_declare(queue, arguments=arguments, **flags))
    except Closed as error:
        if error.code not in ("PRECONDITION_FAILED", "ACCESS_REFUSED"):
            raise
        await connection.reopen()
        return error.reason
    return ""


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
