"""Keys, hashes and derived ids. Stores and external services keep them, so none may ever change.

A content hash may gain a new version. But `by_content` ids and default idempotency keys are made
from one, and those must stay on the version that they have now.
"""

import hashlib
import math
import secrets
import sys
from collections.abc import Iterable
from typing import Any
from uuid import UUID

import msgpack
import msgspec
from msgspec.msgpack import Ext

from semel.brokers.contract import RawMessage
from semel.drivers.text import printable
from semel.errors import NonRetryable
from semel.messages import numerals
from semel.messages.message import Message

_HASH_VERSION, _SELECTION_VERSION = b"\x01", b"\x02"
_BIG_INTEGER, _MAP, _FOREIGN_EXT, _TIMESTAMP = range(4)
_AS_IS = frozenset({str, bool, bytes, type(None)})
_TEXT = frozenset({str})
_COUNTERS = frozenset({"x-delivery-count", "x-acquired-count"})
_encode = msgspec.msgpack.Encoder().encode


def by_content(message: Message) -> str:
    """Pass it as `id=` to treat messages with the same topic and payload as duplicates."""
    check_identifying(message.payload)
    return content_hash(message.topic, message.payload).hex()


def check_identifying(content: Any) -> None:
    """A hash takes a fraction as a float, so as an id it would merge two amounts that differ."""
    try:
        numerals.check_unrounded(content)
    except ValueError as error:
        raise NonRetryable(
            "no-id",
            f"{error}, so id=by_content cannot tell this message from others. "
            "Send such numbers as strings, or give id= a path.",
        ) from None


def record_key(app: str, handler: str, message_id: str, scope: str = "") -> bytes:
    """The dedupe key. `scope` is the topic for an id that a selector chose, else empty."""
    return _digest("record", app, handler, message_id, scope)


def unkeyed_key(app: str, handler: str, copy_id: str | None, topic: str, body: bytes) -> bytes:
    """The key of an unkeyed dead letter. Copies that nothing identifies are never merged."""
    return _digest("loose", app, handler, copy_id or secrets.token_hex(16), topic, body)


def unrouted_key(app: str, queue: str, copy_id: str | None, raw: RawMessage) -> bytes:
    """The key of a dead letter that is no one handler's.

    Messages for two handlers may differ only in a header, such as the name of a Celery task.
    """
    key = unkeyed_key(app, queue, copy_id, raw.topic, raw.body)
    headers = _lasting_headers(raw)
    return _digest("unrouted", key, _canonical(headers)) if headers else key


def unread_key(app: str, queue: str, copy_id: str | None, raw: RawMessage) -> bytes:
    """The key of a message that is stored unread. Only its redeliveries share it."""
    same = raw.topic, raw.body, raw.content_type, raw.content_encoding, _lasting_headers(raw)
    return _digest("unread", app, queue, copy_id or secrets.token_hex(16), *same)


def _lasting_headers(raw: RawMessage) -> dict[str, Any]:
    return {name: value for name, value in raw.headers.items() if name not in _COUNTERS}


def ordering_key_of(order_key: str) -> str:
    """The ordering key, if an operator could read it; else its start and its digest."""
    if len(order_key) <= 120 and order_key.isprintable():
        return order_key
    return f"{printable(order_key[:80])[:80]}...{_digest('lane', order_key).hex()}"


def content_hash(topic: str, content: Any) -> bytes:
    return _HASH_VERSION + _digest("content", topic, _canonical(content))


def selection_hash(topic: str, selection: Any) -> bytes:
    """For `content=`. It has its own version, as it says nothing about a whole payload's hash."""
    return _SELECTION_VERSION + _digest("content", topic, _canonical(selection))


def input_hash(value: Any) -> bytes:
    digest = _HASH_VERSION + _digest("input", _canonical(value))
    numerals.check_unrounded(value)  # or two amounts would share one idempotency key
    return digest


def batch_key(records: Iterable[bytes]) -> bytes:
    """Stands for a batch's members in the ids that it derives, whatever their order."""
    return _digest("batch", sorted(records))


def outgoing_id(record: bytes, topic: str, ordinal: int) -> str:
    return _as_uuid(_digest("outgoing", record, topic, ordinal))


def idempotency_key(record: bytes, step: str, input: bytes) -> str:
    return _as_uuid(_digest("key", record, step, input))


def _digest(*parts: Any) -> bytes:
    return hashlib.blake2b(_pack(parts), digest_size=16).digest()


def _pack(value: Any) -> bytes:
    try:
        return _encode(value)
    except UnicodeEncodeError:  # a lone surrogate, whose bytes are those of no other text
        return msgpack.packb(
            value,
            unicode_errors="surrogatepass",
            default=lambda ext: msgpack.ExtType(ext.code, ext.data),
        )


def _as_uuid(digest: bytes) -> str:
    return str(UUID(bytes=digest, version=4))  # some external services take no other version


def _canonical(value: Any) -> Any:
    """One form for equal values: keys in order, and 1.0 as 1, however they were encoded."""
    kind = type(value)
    if kind in _AS_IS:
        return value
    if kind is int:
        return value if -(2**63) <= value < 2**64 else Ext(_BIG_INTEGER, b"%x" % value)
    if kind is float:
        if value.is_integer():
            return _canonical(int(value))
        return math.nan if math.isnan(value) else value
    if kind is dict:
        if _TEXT.issuperset(map(type, value)):
            pairs = sorted(value.items())
            return {key: item if type(item) is str else _canonical(item) for key, item in pairs}
        return Ext(_MAP, b"".join(sorted(_pack(_canonical(pair)) for pair in value.items())))
    if kind is list or kind is tuple:
        return [_canonical(item) for item in value]
    if kind is msgpack.ExtType:
        return Ext(_FOREIGN_EXT, _pack((value.code, value.data)))
    if kind is msgpack.Timestamp:
        return Ext(_TIMESTAMP, _pack((value.seconds, value.nanoseconds)))
    # A set whose members have no order raises, as each process would list them differently.
    plain = msgspec.to_builtins(value, builtin_types=[bytes], enc_hook=_open, order="deterministic")
    return _canonical(plain)


def _open(value: Any) -> Any:
    """pydantic's models and types. Not by its JSON mode, which leaves a set unsorted."""
    if hasattr(value, "model_dump"):
        return value.model_dump(by_alias=True)
    if pydantic := sys.modules.get("pydantic_core"):
        return pydantic.to_jsonable_python(value)
    raise TypeError(f"{type(value).__name__} is not a type that semel can hash")
