"""The exchange, the queues and the bindings between them."""

from collections.abc import Awaitable, Iterator, Mapping
from typing import Any, TypeVar

from pamqp import constants
from pamqp.commands import Queue
from pamqp.common import FieldTable

from semel.brokers.contract import Backlog, Subscription
from semel.brokers.rabbitmq.connection import AmqpConnection
from semel.brokers.rabbitmq.faults import Closed, Kind
from semel.brokers.rabbitmq.nodes import Nodes
from semel.brokers.rabbitmq.probes import SINGLE, exchange_type, queue_settings, queue_type
from semel.brokers.topics import has_wildcard
from semel.drivers.text import counted
from semel.errors import UsageError

T = TypeVar("T")

# 4.x drops a message after 20 returns unless told otherwise, and 3.10 reads its "-1" as "at once".
_QUEUE_ARGUMENTS: FieldTable = {"x-queue-type": "quorum", "x-delivery-limit": 2**31 - 1}
_ACCESS_REFUSED = 403
"""On RabbitMQ 4.2.6 and 4.3.0, even a passive declare needs the `configure` permission."""
_DEAD_LETTERING = "or with x-dead-letter-exchange"


class Topology:
    def __init__(self, nodes: Nodes, exchange: str) -> None:
        self.nodes = nodes
        self.name = nodes.name
        self.exchange = _checked("exchange", exchange, 127, "Pass another to App(exchange=).")
        self._declared: set[str] = set()

    async def declare_exchange(self, connection: AmqpConnection) -> None:
        look = connection.call(connection.channel.exchange_declare(self.exchange, passive=True))
        try:
            is_missing = await _found(connection, look) is None
        except Closed as error:
            if error.code != _ACCESS_REFUSED:
                raise
            await connection.reopen()  # Publishing or binding will show whether it is there.
            return
        if is_missing:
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

    async def backlog(
        self, connection: AmqpConnection, subscription: Subscription
    ) -> Backlog | None:
        try:
            reply = await _look(connection, queue_of(subscription))
        except Closed as error:
            if error.code != _ACCESS_REFUSED or not subscription.foreign:
                raise
            return Backlog(None, None)
        return None if reply is None else Backlog(reply.message_count, None)

    async def warnings(self, connection: AmqpConnection, subscription: Subscription) -> list[str]:
        try:
            kind = await self._check_foreign(connection, subscription)
        except UsageError as refusal:  # `doctor` declares nothing, so it learns of this here
            return [str(refusal)]
        name = subscription.queue
        settings = await queue_settings(connection, name)
        found = list(_lossy_settings(name, settings))
        if self.nodes.is_cluster:
            found += _too_few_copies(name, kind, settings)
        delayed = f"{name}.DQ"
        if len(delayed) <= 255 and delayed not in self._declared:
            try:
                reply = await _look(connection, delayed)
            except Closed as error:
                if error.kind is not Kind.CONFIGURATION:
                    raise
                return found  # The app does not need that queue, so may lack the right to see it.
            if reply is not None and not reply.consumer_count:
                found.append(_unread_delay_queue(delayed, reply.message_count or 0))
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

    async def _check_foreign(self, connection: AmqpConnection, subscription: Subscription) -> str:
        """Returns the queue's type."""
        name = queue_of(subscription)
        kind = await _found(connection, queue_type(connection, name))
        if kind is None:
            # Declared here with other arguments than theirs, it would make Celery's producers fail.
            how = (
                "have Celery declare it: send it a task"
                if subscription.celery
                else "declare it first"
            )
            raise UsageError(f"{self.name} has no queue {name!r}. Correct the name, or {how}.")
        if kind == "stream":
            raise UsageError(
                f"{self.name}: queue {name!r} is a stream, where acknowledging neither removes a "
                "message nor keeps a reader's place. Bind a classic or quorum queue instead."
            )
        if subscription.ordered and not (await queue_settings(connection, name)).get(SINGLE, True):
            raise self._unordered(name, "Have its owner declare it with that, or drop order_by.")
        return kind

    def _unordered(self, queue: str, remedy: str) -> UsageError:
        return UsageError(
            f"{self.name}: queue {queue!r} cannot keep order, since it was declared without "
            f"{SINGLE}. {remedy}"
        )


async def _found(connection: AmqpConnection, request: Awaitable[T]) -> T | None:
    try:
        return await request
    except Closed as error:
        # A queue whose node is down is NOT_FOUND too, in other words.
        if not error.reason.startswith("NOT_FOUND - no "):
            raise
    await connection.reopen()
    return None


async def _look(connection: AmqpConnection, queue: str) -> Queue.DeclareOk | None:
    declare = connection.channel.queue_declare(queue, passive=True)
    return await _found(connection, connection.call(declare))


def _lossy_settings(queue: str, settings: Mapping[str, Any]) -> Iterator[str]:
    def warning(loss: str, remedy: str) -> str:
        return f"queue {queue!r} {loss}. Have its owner declare it {remedy}."

    if settings.get("durable") is False:
        yield warning("is not durable, so a restart of RabbitMQ deletes its messages", "durable")
    if settings.get("auto_delete"):
        yield warning(
            "is auto-delete, so its messages are deleted when the last worker stops or pauses",
            "without auto-delete",
        )
    if expires := settings.get("x-expires"):
        yield warning(
            f"is deleted with its messages after {expires} ms with no worker", "without x-expires"
        )
    if settings.get("x-dead-letter-exchange") is not None:
        return  # What it drops goes where its owner wants it.
    if (ttl := settings.get("x-message-ttl")) is not None:
        yield warning(
            f"drops messages that have waited {ttl} ms", f"without x-message-ttl, {_DEAD_LETTERING}"
        )
    for limit in ("x-max-length", "x-max-length-bytes"):
        if limit in settings and settings.get("x-overflow", "drop-head") == "drop-head":
            yield warning(
                f"drops its oldest messages beyond {limit}={settings[limit]}",
                f"with x-overflow=reject-publish, {_DEAD_LETTERING}",
            )


def _too_few_copies(queue: str, kind: str, settings: Mapping[str, Any]) -> Iterator[str]:
    if kind == "classic":
        yield (
            f"queue {queue!r} is a classic queue, which lives on one node of the cluster: it "
            "stops while that node is down, and its messages are lost with that node's disk. "
            "Have its owner declare it with x-queue-type=quorum."
        )
    elif (members := settings.get("x-quorum-initial-group-size")) in (1, 2):
        yield (
            f"queue {queue!r} was declared with {counted(members, 'member')}, and a quorum queue "
            "needs three to survive the loss of a node. Unless it has grown since, add members "
            "with `rabbitmq-queues add_member`."
        )


def _unread_delay_queue(queue: str, messages: int) -> str:
    return (
        f"queue {queue!r} holds {counted(messages, 'message')} and has no consumer. Dramatiq keeps "
        "delayed messages and retries there, and only its own workers move them on. "
        f'Run a handler with queue="{queue}", as docs/reference/moving.md shows.'
    )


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
