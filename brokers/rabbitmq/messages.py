"""Raw messages as AMQP messages, and back."""

import math
from datetime import datetime
from decimal import Decimal
from typing import Any

from aio_pika import DeliveryMode
from pamqp import encode
from pamqp.commands import Basic
from pamqp.header import ContentHeader

from semel.brokers.contract import RawMessage
from semel.brokers.raw_messages import HEADER_DEPTH

_AS_HEADERS = (
    *("priority", "correlation_id", "reply_to", "expiration", "timestamp"),
    *("user_id", "app_id", "cluster_id"),
)
_FRAME_OVERHEAD = 8


class Unsendable(Exception):
    """The message would not arrive as it is. The text names the cause and the remedy."""


def raw_message_of(topic: str, given: Basic.Properties, body: bytes) -> RawMessage:
    headers = {name: value for name in _AS_HEADERS if (value := getattr(given, name))}
    if given.message_type:
        headers["type"] = given.message_type
    headers.update(given.headers or ())
    return RawMessage(
        topic,
        body,
        given.message_id or None,
        given.content_type or None,
        given.content_encoding or None,
        headers and _plain(headers, HEADER_DEPTH),
    )


def properties_of(raw: RawMessage, frame_max: int) -> Basic.Properties:
    _check_length("the topic", raw.topic)
    _check_length("the message id", raw.message_id)
    _check_length("the content type", raw.content_type)
    _check_length("the content encoding", raw.content_encoding)
    if reserved := raw.headers.keys() & {"CC", "BCC"}:
        raise Unsendable(f"RabbitMQ reads the header {min(reserved)!r} as more topics. Rename it.")
    properties = _Properties(
        content_type=raw.content_type,
        content_encoding=raw.content_encoding,
        headers=raw.headers or None,
        delivery_mode=DeliveryMode.PERSISTENT,
        message_id=raw.message_id or _NoId(),
    )
    room = frame_max - _FRAME_OVERHEAD
    # Encoding them here also raises for a header that is unsendable, before anything is sent.
    if raw.headers and (size := len(ContentHeader(properties=properties).marshal())) > room:
        raise Unsendable(
            f"the headers take {size} bytes, and RabbitMQ allows {room}. "
            "Move large values into the payload."
        )
    return properties


class _Properties(Basic.Properties):
    """pamqp's own tables would silently cut a long name, and round a float to 32 bits."""

    def encode_property(self, name: str, value: Any) -> bytes:
        return _table(value) if name == "headers" else super().encode_property(name, value)


class _NoId(str):
    """An empty id that is sent: aiormq would invent one, and needs one to match a return by."""

    def __bool__(self) -> bool:
        return True

    def __ne__(self, other: object) -> bool:
        return True


def _plain(value: Any, depth: int) -> Any:
    match value:
        case str() | int():
            return value
        case dict() if depth:
            return {name: _plain(item, depth - 1) for name, item in value.items()}
        case list() if depth:
            return [_plain(item, depth - 1) for item in value]
        case dict() | list() | Decimal():
            return str(value)
        case datetime():
            return value.isoformat()
        case bytearray():
            return bytes(value)
    return value


def _table(table: dict[str, Any], header: str = "") -> bytes:
    """`header` is the one that a nested table belongs to."""
    fields = []
    for name, value in table.items():
        _check_length("a header name", name, longest=128)
        fields.append(encode.short_string(name) + _field(value, header or name))
    return _sized(b"".join(fields))


def _field(value: Any, header: str) -> bytes:
    match value:
        case dict():
            return b"F" + _table(value, header)
        case list() | tuple():
            return b"A" + _sized(b"".join(_field(item, header) for item in value))
        case bytes():
            return b"x" + _sized(value)
        case float() if math.isfinite(value):
            return b"d" + encode.double(value)
        case float():
            raise Unsendable(
                f"header {header!r} holds {value}, and on RabbitMQ a float must be finite. "
                "Send it as text."
            )
    return encode.encode_table_value(value)


def _sized(data: bytes) -> bytes:
    return len(data).to_bytes(4) + data


def _check_length(subject: str, value: str | None, longest: int = 255) -> None:
    if value and (size := len(value.encode())) > longest:
        raise Unsendable(f"{subject} has {size} bytes, and the limit is {longest}. Shorten it.")
