"""Bytes to payloads and back. No I/O."""

import json
import math
import re
import zlib
from codecs import BOM_UTF8
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, Literal, TypeAlias

import msgpack
import msgspec
import orjson

from semel.brokers.contract import RawMessage
from semel.drivers.text import describe
from semel.errors import NonRetryable, UsageError
from semel.messages import numerals
from semel.messages.limits import Limits

Syntax: TypeAlias = Literal["json", "msgpack", "fields", "text", "bytes"]
Wanted: TypeAlias = Literal["bytes", "text", "data", "any"]
"""What a handler's annotation asks for."""

JSON = "application/json"
_GZIP_MEMBERS = 100
"""Each member costs a copy of the rest, so a body of many empty ones would take minutes."""
_MSGPACK = {"application/msgpack", "application/x-msgpack", "application/vnd.msgpack"}
_VAGUE: dict[str, Syntax] = {"": "json", "text/plain": "text", "application/octet-stream": "bytes"}
# Not orjson, which reads integers beyond 64 bits as floats, and so would merge two ids.
_decode_json = msgspec.json.Decoder(float_hook=numerals.read).decode
_split_json = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode
_spelled_scalar = json.JSONEncoder(ensure_ascii=False).encode


@lru_cache(maxsize=256)
def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


@lru_cache(maxsize=256)
def syntax_of(content_type: str | None, wanted: Wanted = "any") -> Syntax:
    """The one parser for a body. There is no second guess."""
    kind = media_type(content_type)
    if wanted == "bytes":
        return "bytes"
    if kind in (JSON, "text/json") or kind.endswith("+json"):
        return "json"
    if kind in _MSGPACK or kind.endswith("+msgpack"):
        return "msgpack"
    if kind in _VAGUE:
        return _VAGUE[kind] if wanted == "any" else "text" if wanted == "text" else "json"
    return "text" if kind.startswith("text/") else "bytes"


def is_compressed(raw: RawMessage) -> bool:
    if raw.headers.get("compression") == "application/x-gzip":
        return True
    encoding = raw.content_encoding
    return bool(encoding and re.match(r"\s*(gzip|deflate)\b", encoding, re.IGNORECASE))


def inflate(raw: RawMessage, limits: Limits) -> bytes:
    """The message's body, decompressed if it says so. A bomb is never unpacked past the limit."""
    limits.check_body(raw.body)
    if not is_compressed(raw):
        return raw.body
    body, rest = bytearray(), raw.body
    try:
        for _ in range(_GZIP_MEMBERS):
            member = zlib.decompressobj(wbits=32 + zlib.MAX_WBITS)
            body += member.decompress(rest, limits.max_body + 1 - len(body))
            limits.check_body(body, "decompressed body")
            if not member.eof:
                raise zlib.error("it ends early")
            if not (rest := member.unused_data):
                return bytes(body)
        raise zlib.error(f"it has over {_GZIP_MEMBERS} members")
    except zlib.error as error:
        raise NonRetryable(
            "undecodable",
            f"the body is marked as compressed, but is not gzip or zlib ({error}). "
            "Correct the producer's content encoding.",
        ) from None


def parse(body: bytes, syntax: Syntax, limits: Limits) -> Any:
    try:
        payload = _PARSERS[syntax](body)
    except (RecursionError, msgpack.StackError):
        raise limits.too_deep() from None
    except (ValueError, TypeError, msgspec.DecodeError, msgpack.UnpackException) as error:
        name = {"json": "JSON", "msgpack": "msgpack"}.get(syntax, "UTF-8 text")
        raise NonRetryable(
            "undecodable",
            f"the body is not {name} ({describe(error)}). "
            "Correct the producer or its content type, or pass decode=.",
        ) from None
    if may_be_too_deep(body, syntax, limits):
        limits.check_nesting(payload)
    return payload


def from_json(body: bytes) -> Any:
    """Raises ValueError or msgspec.DecodeError for what is not JSON."""
    try:
        return _decode_json(body.removeprefix(BOM_UTF8))
    except msgspec.DecodeError as error:
        # msgspec refuses two things that producers write by default: the lone surrogate escape
        # that is left of a cut emoji, and Python's NaN and Infinity.
        try:
            return json.loads(
                text_of(body), parse_float=numerals.read, parse_constant=numerals.read
            )
        except json.JSONDecodeError:
            raise error from None


def members(document: bytes) -> Any:
    """A JSON object or array as a dict or list, with each member left as JSON."""
    write: Callable[[Any], bytes]
    try:
        whole, write = _split_json(document.removeprefix(BOM_UTF8)), bytes
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        whole, write = from_json(document), _respelled
    if isinstance(whole, dict):
        return {name: write(item) for name, item in whole.items()}
    return list(map(write, whole))


def text_of(body: bytes) -> str:
    return body.decode("utf-8-sig")


def may_be_too_deep(body: bytes, syntax: Syntax, limits: Limits) -> bool:
    """A cheap bound that spares most payloads the walk: each level takes a byte to open."""
    if syntax == "json":
        return body.count(b"[") + body.count(b"{") > limits.max_nesting
    return syntax == "msgpack" and len(body) > limits.max_nesting


def _fields(body: bytes) -> dict[str, str]:
    return {text_of(name): text_of(value) for name, value in msgpack.unpackb(body).items()}


_PARSERS: dict[Syntax, Any] = {
    "json": from_json,
    # JavaScript's encoders write a lone surrogate as if it were a character.
    "msgpack": partial(msgpack.unpackb, strict_map_key=False, unicode_errors="surrogatepass"),
    "fields": _fields,
    "text": text_of,
    "bytes": bytes,
}


def encode(payload: Any, content_type: str | None) -> tuple[bytes, str]:
    """A payload as a body, and its content type. Bytes are always sent as they are."""
    if isinstance(payload, bytes | bytearray | memoryview):
        return bytes(payload), content_type or "application/octet-stream"
    content_type = content_type or ("text/plain" if isinstance(payload, str) else JSON)
    syntax = syntax_of(content_type)
    try:
        if syntax == "json":
            return as_written(payload), content_type
        if syntax == "msgpack":
            numerals.check_unrounded(payload := plain(payload, keep=(bytes,)))
            return msgpack.packb(payload), content_type
        if isinstance(payload, str):
            return payload.encode(), content_type
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise UsageError(
            f"the payload cannot be written as {content_type} ({error}). "
            "Use plain values, a dataclass, a msgspec or pydantic model, or bytes."
        ) from None
    raise UsageError(f"semel cannot write {content_type!r}. Encode the payload, and pass bytes.")


def to_json(value: Any) -> bytes:
    """JSON that any parser reads. Raises TypeError or ValueError for what that cannot hold."""
    document = as_written(value)
    try:
        msgspec.json.decode(document, type=msgspec.Raw)
    except msgspec.DecodeError:
        raise ValueError("it holds a NaN, an infinity or a lone surrogate") from None
    return document


def as_written(value: Any) -> bytes:
    """JSON in which whatever `from_json` has read stands as its producer wrote it."""
    value = plain(value)
    if not numerals.within(value):
        try:
            document = orjson.dumps(value, option=orjson.OPT_NON_STR_KEYS)
        except TypeError:  # an integer beyond 64 bits, or a lone surrogate
            pass
        else:
            if not (b"null" in document and _has_nan(value)):
                return document
    return _respelled(value)


def _respelled(value: Any) -> bytes:
    return _spelled(value).encode(errors="backslashreplace")  # which is JSON's escape too


def _spelled(value: Any) -> str:
    if isinstance(value, dict):
        names, items = map(_spelled_name, value), map(_spelled, value.values())
        return "{" + ",".join(map("{}:{}".format, names, items)) + "}"
    if isinstance(value, list | tuple):
        return "[" + ",".join(map(_spelled, value)) + "]"
    if not isinstance(value, float):
        return _spelled_scalar(value)
    if (text := numerals.written(value)) in ("nan", "inf", "-inf"):
        raise ValueError("JSON has no NaN or infinity")
    return text


def _spelled_name(name: Any) -> str:
    if isinstance(name, tuple):
        raise TypeError("a key is a tuple")
    return _spelled_scalar(name if isinstance(name, str) else _spelled(name))


def plain(value: Any, keep: tuple[type, ...] = ()) -> Any:
    """Models, dates, decimals and sets as plain values, the same way in every process."""
    try:
        return msgspec.to_builtins(value, builtin_types=keep, enc_hook=_dump, order="deterministic")
    except TypeError:  # keys of mixed types cannot be put in order
        return msgspec.to_builtins(value, builtin_types=keep, enc_hook=_dump)


def _dump(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"{type(value).__name__} is not a type that semel can write")


def _has_nan(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_nan, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_has_nan, value))
    return isinstance(value, float) and not math.isfinite(value)
