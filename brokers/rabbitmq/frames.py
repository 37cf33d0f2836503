"""Taking deliveries off the socket in bulk, before aiormq reads it.

aiormq spends about 100 µs on a delivery: a lock, a queue and an object for each of its three
frames, and a task. It also drops one that arrives after its consumer was cancelled. So a
consumer's connection gets a transport that parses deliveries itself, and passes all else on.
"""

import asyncio
import struct
from collections.abc import Awaitable
from functools import lru_cache
from typing import Protocol

from pamqp.commands import Basic
from pamqp.header import ContentHeader

from semel.brokers.contract import RawMessage
from semel.brokers.rabbitmq.messages import raw_message_of
from semel.brokers.raw_messages import text

_METHOD, _HEADER, _BODY, _ = _KINDS = 1, 2, 3, 8
_DELIVER = struct.pack(">I", Basic.Deliver.index)
_HEARTBEAT = b"\x08\x00\x00\x00\x00\x00\x00\xce"
CHUNK = 2**20
_frame_start = struct.Struct(">BxxI").unpack_from
_tag_and_flag = struct.Struct(">Q?").unpack_from
_size_and_flags = struct.Struct(">4xQH").unpack_from

_PROPERTIES_AT = 14
_MESSAGE_ID = 0x0080
# The properties that stand before the message id: each one's flag, and the bytes of its length.
_BEFORE_ID = [(0x8000 >> place, width) for place, width in enumerate((1, 1, 4, 0, 0, 1, 1, 1))]


class Receiver(Protocol):
    def put(self, tag: int, redelivered: bool, raw: RawMessage) -> None: ...

    def has_room(self) -> Awaitable[bool]:
        """Wait a moment for room, if there is none. Meanwhile the server's deliveries wait."""


class FrameFilter:
    """The part of a `StreamReader` that aiormq uses. It reads as the stream without deliveries."""

    def __init__(self, reader: asyncio.StreamReader, receiver: Receiver) -> None:
        self._reader = reader
        self._receiver = receiver
        self._unparsed = b""
        self._passed = bytearray()
        self._delivery: tuple[int, bool, str] | None = None
        """The tag, the redelivered flag and the routing key of the one whose content is next."""
        self._header = b""
        self._missing = 0
        self._body: list[bytes] = []
        self._has_delivered = False

    def at_eof(self) -> bool:
        return not self._passed and self._reader.at_eof()

    async def readexactly(self, size: int) -> bytes:
        while len(self._passed) < size:
            if await self._receiver.has_room():
                if not (chunk := await self._reader.read(CHUNK)):
                    raise asyncio.IncompleteReadError(bytes(self._passed), size)
                self._split(self._unparsed + chunk)
            if (self._has_delivered or self._delivery) and not self._passed:
                # A busy server sends no heartbeats, and aiormq would take it for a silent one.
                self._passed += _HEARTBEAT
        taken = bytes(self._passed[:size])
        del self._passed[:size]
        return taken

    def _split(self, data: bytes) -> None:
        at = 0
        while at + 7 <= len(data):
            kind, size = _frame_start(data, at)
            if kind not in _KINDS:  # not AMQP at all, which aiormq knows how to say
                self._passed += data[at:]
                at = len(data)
                break
            start, end = at + 7, at + 7 + size
            if end >= len(data):
                break
            if kind == _METHOD and data.startswith(_DELIVER, start):
                self._delivery = _deliver_method(data, start + len(_DELIVER))
            elif self._delivery and kind in (_HEADER, _BODY):
                self._take_content(self._delivery, kind, data[start:end])
            else:
                self._passed += data[at : end + 1]
            at = end + 1
        self._unparsed = data[at:]

    def _take_content(self, delivery: tuple[int, bool, str], kind: int, payload: bytes) -> None:
        if kind == _HEADER:
            self._header, self._missing = payload, _size_and_flags(payload)[0]
        else:
            self._body.append(payload)
            self._missing -= len(payload)
        if not self._missing:
            tag, redelivered, topic = delivery
            message = _message(topic, self._header, b"".join(self._body))
            self._receiver.put(tag, redelivered, message)
            self._delivery, self._body, self._has_delivered = None, [], True


def _deliver_method(data: bytes, at: int) -> tuple[int, bool, str]:
    at += 1 + data[at]  # the consumer's tag
    tag, redelivered = _tag_and_flag(data, at)
    at += 10 + data[at + 9]  # those two, and the exchange
    return tag, redelivered, text(data[at + 1 : at + 1 + data[at]])


def _message(topic: str, header: bytes, body: bytes) -> RawMessage:
    """A producer's messages mostly differ only in their ids, so the rest is parsed once."""
    flags, at, message_id = _size_and_flags(header)[1], _PROPERTIES_AT, None
    if flags & _MESSAGE_ID:
        for flag, width in _BEFORE_ID:
            if flags & flag:
                at += width + int.from_bytes(header[at : at + width]) if width else 1
        end = at + 1 + header[at]
        message_id = text(header[at + 1 : end]) or None
        header = header[:at] + b"\0" + header[end:]
    usual = _without_id(header[_PROPERTIES_AT - 2 :])
    return RawMessage(
        topic, body, message_id, usual.content_type, usual.content_encoding, {**usual.headers}
    )


@lru_cache(maxsize=64)
def _without_id(flags_and_properties: bytes) -> RawMessage:
    header = ContentHeader()
    header.unmarshal(bytes(_PROPERTIES_AT - 2) + flags_and_properties)
    return raw_message_of("", header.properties, b"")
