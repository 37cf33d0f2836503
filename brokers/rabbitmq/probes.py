"""What AMQP tells of a queue or an exchange. It tells only by refusing a request that differs."""

import re
from collections.abc import Coroutine
from typing import Any

from semel.brokers.rabbitmq.connection import AmqpConnection, ignore
from semel.brokers.rabbitmq.faults import Closed

SINGLE = "x-single-active-consumer"

_TYPE = re.compile(r"of queue type rabbit_(\w+)_queue")
_MISMATCH = re.compile(
    r"inequivalent arg '(?P<name>[\w-]+)' .* but current is "
    r"(?:none|(?:the value )?'(?P<value>.*?)'(?: of type '(?P<type>\w+)')?)$"
)


async def queue_type(connection: AmqpConnection, queue: str) -> str:
    """One of classic, quorum and stream, or empty if the server does not say.

    This takes no message, and needs only the right to read. The channel must have no prefetch:
    a stream refuses a consumer that has none, and every other queue refuses an offset.
    """
    consume = connection.channel.basic_consume(queue, ignore, arguments={"x-stream-offset": "next"})
    if refusal := await _refusal(connection, consume):
        if named := _TYPE.search(refusal):
            return named[1]
        return "stream" if "prefetch count is not set" in refusal else ""
    await connection.reopen()  # A server that ignores the offset takes back what it has delivered.
    return ""


async def exchange_type(connection: AmqpConnection, exchange: str) -> str | None:
    """That of an existing exchange, or None if it is a topic exchange or the user may not ask."""
    declare = connection.channel.exchange_declare(exchange, exchange_type="topic", durable=True)
    mismatch = _MISMATCH.search(await _refusal(connection, declare))
    return mismatch["value"] if mismatch and mismatch["name"] == "type" else None


async def queue_settings(connection: AmqpConnection, queue: str) -> dict[str, Any]:
    """The arguments, and the flags that are unusual. Empty if the user may not configure it.

    Each refusal names one setting that differs, which the next declare then copies. None can
    create a queue, since `x-max-age` is of the wrong type; an existing one does not compare it.
    """
    found: dict[str, Any] = {}
    while True:
        settings: dict[str, Any] = {"x-max-age": 0, SINGLE: "?"} | found
        declare = connection.channel.queue_declare(
            queue,
            durable=bool(settings.pop("durable", True)),
            auto_delete=bool(settings.pop("auto_delete", False)),
            arguments={name: value for name, value in settings.items() if value is not None},
        )
        mismatch = _MISMATCH.search(await _refusal(connection, declare))
        if not mismatch or mismatch["name"] in found:
            return found
        name, value, kind = mismatch.groups()
        if value is None or kind == "longstr":
            found[name] = value
        elif value.isdecimal():
            found[name] = int(value)
        else:
            found[name] = {"true": True, "false": False}.get(value, value)


async def _refusal(connection: AmqpConnection, request: Coroutine[Any, Any, Any]) -> str:
    try:
        await connection.call(request)
    except Closed as error:
        if error.code not in (403, 406):
            raise
        await connection.reopen()
        return error.reason
    return ""
