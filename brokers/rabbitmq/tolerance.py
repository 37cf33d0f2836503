"""Keeps one odd message from closing the connection, again at each redelivery.

pamqp, which decodes for aio-pika, raises on properties that RabbitMQ passes on. Its decoders are
shared by the whole process, so these wrappers change no result: they act only where it would raise.
"""

from datetime import UTC, datetime
from typing import Any

from pamqp import decode

from semel.brokers.raw_messages import text


def install() -> None:
    decode.METHODS.update(shortstr=_short_string, timestamp=_timestamp, table=_table)
    decode.TABLE_MAPPING.update({b"S": _long_string, b"T": _timestamp})


class _Escaping(bytes):
    """Bytes whose slices decode with `\\xNN` escapes. pamqp has no other hook for header names."""

    def __getitem__(self, part: Any) -> Any:
        return _Escaping(super().__getitem__(part))

    def decode(self, encoding: str = "", errors: str = "") -> str:
        return text(bytes(self))


def _short_string(data: bytes) -> tuple[int, str]:
    try:
        return decode.short_str(data)
    except UnicodeDecodeError:
        return decode.short_str(_Escaping(data))


def _long_string(data: bytes) -> tuple[int, str | bytes]:
    """A value needs no escapes: pamqp leaves it as bytes."""
    return decode.long_str(bytes(data))


def _timestamp(data: bytes) -> tuple[int, datetime]:
    try:
        return decode.timestamp(data)
    except (ValueError, OverflowError, OSError):
        size, count = decode.long_long_int(data)
    seconds: float = count % 2**64
    while seconds >= 2**32:  # Past the year 2106: the producer counts in µs or ns.
        seconds /= 1000
    return size, datetime.fromtimestamp(seconds, UTC)


def _table(data: bytes) -> tuple[int, Any]:
    """A table that is malformed, or nested beyond Python's stack, is kept whole."""
    try:
        try:
            return decode.field_table(data)
        except UnicodeDecodeError:
            return decode.field_table(_Escaping(data))
    except (ValueError, RecursionError):
        size, raw = decode.byte_array(data)
        return size, {"headers": raw}
