"""Redis Streams: a topic is a stream, and a subscription is a group on each of its streams."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from redis.exceptions import RedisError

from semel.brokers.contract import (
    Backlog,
    Broker,
    BrokerOptions,
    Consumer,
    History,
    RawMessage,
    Refusal,
    Subscription,
)
from semel.brokers.leasing import LeasingConsumer
from semel.brokers.open_consumers import OpenConsumers
from semel.brokers.raw_messages import flaw, text
from semel.brokers.redis_streams.entries import pack
from semel.brokers.redis_streams.history import StreamHistory
from semel.brokers.redis_streams.reader import GroupReader, Importer, SoleReader
from semel.brokers.redis_streams.streams import Streams
from semel.brokers.topics import has_wildcard
from semel.drivers.redis_errors import code_of, words_of
from semel.drivers.redis_replication import failover_risks
from semel.errors import UnknownError, UsageError


def create(url: str, options: BrokerOptions) -> Broker:
    return RedisBroker(Streams(url, options.lease), options)


class RedisBroker:
    def __init__(self, streams: Streams, options: BrokerOptions) -> None:
        self._streams = streams
        self._options = options
        self._consumers = OpenConsumers()

    def forbid_creation(self) -> None:
        """A server needs no setting up, and connecting to it creates nothing."""

    async def declare(self, subscription: Subscription) -> None:
        if subscription.celery:
            raise UsageError(_no_celery(subscription))
        await self._streams.declare(subscription)

    def consumer(self, subscription: Subscription, name: str, prefetch: int) -> Consumer:
        kind = SoleReader if subscription.ordered else GroupReader
        reader = kind(self._streams, subscription, name, self._options)
        return self._consumers.add(LeasingConsumer(reader, prefetch, self._options.lease))

    async def publish(self, raw_messages: Sequence[RawMessage]) -> list[Refusal | None]:
        server = self._streams.server
        answers = [flaw(raw) or _wildcard(raw) for raw in raw_messages]
        sound = [index for index, refusal in enumerate(answers) if not refusal]
        entries = [raw_messages[index] for index in sound]
        commands = [("XADD", raw.topic, "*", *pack(raw)) for raw in entries]
        with server.faults():
            replies = await server.write_each(commands) if commands else []
        for index, reply in zip(sound, replies, strict=True):
            if isinstance(reply, RedisError):
                answers[index] = self._refusal(raw_messages[index].topic, reply)
        return answers

    async def backlog(self, subscription: Subscription) -> Backlog | None:
        return await self._streams.backlog(subscription)

    async def remove(self, subscription: Subscription) -> None:
        if not subscription.foreign:
            await self._streams.remove(subscription)

    async def unbind(self, subscription: Subscription) -> None:
        await self.remove(subscription)

    async def warnings(self, subscription: Subscription) -> list[str]:
        if subscription.celery:
            return [_no_celery(subscription)]
        losses = [await self._streams.loss(one, subscription.queue) for one in subscription.topics]
        return [loss for loss in losses if loss]

    def history(self, topic: str, queue: str) -> History:
        return StreamHistory(self._streams, topic, queue)

    def importer(self, queue: str) -> Consumer:
        reader = Importer(self._streams, queue)
        return self._consumers.add(LeasingConsumer(reader, sys.maxsize, self._options.lease))

    async def diagnose(self) -> list[str]:
        server, findings = self._streams.server, []
        with server.faults():
            for name, client in (await server.primaries()).items():
                # INFO, since hosted servers forbid CONFIG.
                lines = text(await client.execute_command(b"INFO")).splitlines()  # type: ignore[no-untyped-call]
                info = dict(line.split(":", 1) for line in lines if ":" in line)
                findings += [f"{name} {risk}" for risk in _risks(info)]
                lost = failover_risks(info, server.url, "published messages")
                findings += [f"{name}: {risk}" for risk in lost]
        return findings

    async def close(self) -> None:
        await self._consumers.close()
        await self._streams.server.close()

    def _refusal(self, topic: str, error: RedisError) -> Refusal:
        """The answer to an error that concerns one stream. An outage is raised."""
        if code_of(error) == "WRONGTYPE":
            return Refusal(self._streams.not_a_stream(topic))
        if code_of(error) != "NOPERM":
            # An unknown error is a refusal too, since Redis has said which entry it is about.
            with suppress(UnknownError), self._streams.server.faults():
                raise error
        return Refusal(
            f"{self._streams.name} refused an entry on {topic!r} ({words_of(error)}). "
            "Check the stream and the user's ACL."
        )


def _no_celery(subscription: Subscription) -> str:
    return (
        f"queue {subscription.queue!r} has a celery_task, and on Redis, Celery writes to lists, "
        "where semel reads only streams. Point Celery and semel at RabbitMQ, or have the producers "
        "publish to an @app.handler."
    )


def _risks(info: dict[str, str]) -> Iterator[str]:
    if (policy := info.get("maxmemory_policy", "")).startswith("allkeys"):
        yield f"may evict whole streams (maxmemory-policy {policy}). Set it to noeviction."
    if info.get("aof_enabled") == "0":
        yield (
            "keeps no append-only file, so a crash loses the messages since its last snapshot. "
            "Set appendonly yes."
        )


def _wildcard(raw: RawMessage) -> Refusal | None:
    """Nothing can subscribe to such a topic, and semel's own keys are named like one."""
    if has_wildcard(raw.topic):
        return Refusal(
            f"topic {raw.topic!r} has a wildcard, and Redis Streams has none. "
            "Publish to a stream by its name."
        )
    return None
