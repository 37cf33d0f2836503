"""Stream entries as messages, in semel's layout or another producer's. No entry is unreadable."""

import struct
from collections.abc import Callable, Sequence
from typing import Any

import msgpack
import msgspec
import orjson
from msgspec.structs import replace

from semel.brokers.contract import RawMessage
from semel.brokers.raw_messages import is_plain, text

Fields = dict[bytes, bytes]

_USUAL_FIELDS = [b"message_id", b"content_type", b"body"]
_OWN_FIELDS = {*_USUAL_FIELDS, b"headers"}
_WATERMILL_ID = b"_watermill_message_uuid"
_FASTSTREAM_MARK = b"\x89BIN\r\n\x1a\n\x00\x01"
_ORIGIN_FIELDS = (b"topic", b"stream")


def pack(raw: RawMessage) -> list[bytes | str]:
    """The names and values of the message's entry."""
    fields: list[bytes | str] = [b"message_id", raw.message_id or b""]
    fields += b"content_type", raw.content_type or b"", b"body", raw.body
    headers = raw.headers
    if raw.content_encoding:
        headers = headers | {"content_encoding": raw.content_encoding}
    return [*fields, b"headers", _pack_headers(headers)] if headers else fields


def unpack(stream: str, entry_id: bytes, entry: Sequence[bytes]) -> RawMessage:
    position = f"{stream}/{entry_id.decode()}"
    if entry[::2] == _USUAL_FIELDS:  # as `pack` writes most entries
        message_id, content_type = text(entry[1]) or None, text(entry[3]) or None
        return RawMessage(stream, entry[5], message_id, content_type, position=position)
    pairs = _pairs(entry)
    return _laid_out(stream, position, pairs) or _flat(stream, position, pairs)


def unpack_dead(stream: str, entry_id: bytes, entry: Sequence[bytes]) -> RawMessage:
    """As `unpack`, for a copy that may name its first stream in a field or a header."""
    position = f"{stream}/{entry_id.decode()}"
    pairs = _pairs(entry)
    origin = _as_headers({name: value for name, value in pairs if name in _ORIGIN_FIELDS})
    raw = _laid_out(stream, position, [pair for pair in pairs if pair[0] not in _ORIGIN_FIELDS])
    raw = raw or _flat(stream, position, pairs)
    headers = raw.headers | origin
    topic = _text_in(headers, "topic") or _text_in(headers, "stream") or stream
    return replace(raw, topic=topic, headers=headers)


def _pairs(entry: Sequence[bytes]) -> list[tuple[bytes, bytes]]:
    return list(zip(entry[::2], entry[1::2], strict=True))


def _laid_out(stream: str, position: str, pairs: list[tuple[bytes, bytes]]) -> RawMessage | None:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        return None  # A name repeats, and only a flat body keeps both values.
    if b"message_id" in fields and b"body" in fields and fields.keys() <= _OWN_FIELDS:
        return _own(stream, position, fields)
    if _WATERMILL_ID in fields and b"payload" in fields:
        return _watermill(stream, position, fields)
    if fields.get(b"__data__", b"").startswith(_FASTSTREAM_MARK):
        return _faststream(stream, position, fields)
    return None


def _own(stream: str, position: str, fields: Fields) -> RawMessage:
    headers = _unpack_headers("headers", fields.get(b"headers"))
    if encoding := _text_in(headers, "content_encoding"):
        del headers["content_encoding"]
    message_id = text(fields[b"message_id"]) or None
    content_type = text(fields.get(b"content_type", b"")) or None
    return RawMessage(
        stream, fields[b"body"], message_id, content_type, encoding, headers, position
    )


def _watermill(stream: str, position: str, fields: Fields) -> RawMessage:
    body = fields.pop(b"payload")
    headers = _unpack_headers("metadata", fields.pop(b"metadata", None)) | _as_headers(fields)
    message_id = text(fields.get(b"message_id", b"")) or None
    return RawMessage(stream, body, message_id, headers=headers, position=position)


def _faststream(stream: str, position: str, fields: Fields) -> RawMessage | None:
    frame = fields.pop(b"__data__")
    try:
        headers_at, body_at = struct.unpack_from(">II", frame, len(_FASTSTREAM_MARK))
    except struct.error:
        return None
    if headers_at != len(_FASTSTREAM_MARK) + 8 or body_at > len(frame):
        return None
    block = frame[headers_at:body_at]
    # FastStream counts the length of a `str` in characters, and that of `bytes` in bytes.
    for cut in (_first_bytes, _first_characters):
        if (strings := _frame_strings(block, cut)) is not None:
            headers = _as_headers(dict(_pairs(strings)) | fields)
            message_id = _text_in(headers, "message_id")
            content_type = _text_in(headers, "content-type")
            return RawMessage(
                stream, frame[body_at:], message_id, content_type, None, headers, position
            )
    return None


def _frame_strings(block: bytes, cut: Callable[[bytes, int, int], bytes]) -> list[bytes] | None:
    """The names and values in a frame's header block, if they fill it exactly."""
    strings, offset = [], 2
    for _ in range(2 * int.from_bytes(block[:2])):
        length = int.from_bytes(block[offset : offset + 2])
        strings.append(cut(block, offset + 2, length))
        offset += 2 + max(length, len(strings[-1]))
        if offset > len(block):
            return None
    return strings if offset == len(block) else None


def _first_bytes(block: bytes, offset: int, count: int) -> bytes:
    return block[offset : offset + count]


def _first_characters(block: bytes, offset: int, count: int) -> bytes:
    enough = block[offset : offset + 4 * count].decode("utf-8", "surrogateescape")
    return enough[:count].encode("utf-8", "surrogateescape")


def _flat(stream: str, position: str, pairs: list[tuple[bytes, bytes]]) -> RawMessage:
    fields = dict(pairs)
    return RawMessage(
        stream,
        msgpack.Packer().pack_map_pairs(pairs),
        text(fields.get(b"message_id", b"")) or None,
        headers=_as_headers({name: value for name, value in pairs if name == _WATERMILL_ID}),
        position=position,
        flat=True,
    )


def _pack_headers(headers: dict[str, Any]) -> bytes:
    """JSON, which any client reads, unless that would change a value such as bytes or NaN."""
    as_json = orjson.dumps(headers, default=lambda _: None)
    return as_json if orjson.loads(as_json) == headers else msgspec.msgpack.encode(headers)


def _unpack_headers(field: str, raw: bytes | None) -> dict[str, Any]:
    """A field that holds no map of plain values is kept whole, as a header of its own name."""
    if not raw:
        return {}
    decode = msgspec.json.decode if raw.startswith(b"{") else msgspec.msgpack.decode
    try:
        headers = decode(raw)
    except (msgspec.DecodeError, ValueError, TypeError, OverflowError, RecursionError):
        return {field: raw}
    return headers if isinstance(headers, dict) and is_plain(headers) else {field: raw}


def _as_headers(fields: Fields) -> dict[str, Any]:
    return {text(name): text(value) for name, value in fields.items()}


def _text_in(headers: dict[str, Any], name: str) -> str | None:
    value = headers.get(name)
    return value if value and isinstance(value, str) else None
