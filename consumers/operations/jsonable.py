"""Any payload, header or report as values that orjson can write. No I/O.

What JSON has no form for becomes an object of one member: `{"$base64": "/w=="}`, `{"$float":
"nan"}`. A real name that starts with `$` gets a second one only where it would pass for such a tag.
"""

import base64
import dataclasses
import math
import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

import msgspec
import orjson
from msgspec import Raw, Struct
from msgspec.structs import asdict

_TAG = re.compile(r"\$+(base64|float)")
_DEPTH = 100

decode_exactly = msgspec.json.Decoder(float_hook=Raw).decode
"""Keeps each decimal as its text: a float would turn 10.10 into 10.1, and round a long one."""


def jsonable(value: Any) -> Any:
    match value:
        case None | bool() | str() | datetime():
            return value
        case int():
            return value if -(2**63) <= value < 2**64 else orjson.Fragment(str(value))
        case float():
            return value if math.isfinite(value) else {"$float": str(value)}
        case Raw():
            return orjson.Fragment(bytes(value))
        case bytes():
            return {"$base64": base64.b64encode(value).decode()}
        case list() | tuple():
            return [jsonable(item) for item in value]
        case Mapping():
            return {_escaped(str(name)): jsonable(item) for name, item in value.items()}
        case Struct():
            return jsonable(asdict(value))
        case _ if dataclasses.is_dataclass(value):
            names = [field.name for field in dataclasses.fields(value)]
            return {name: jsonable(getattr(value, name)) for name in names}
    return repr(value)


def as_json(value: Any, option: int = 0) -> str:
    return orjson.dumps(jsonable(value), option=option).decode()


def restored(value: Any, depth: int = _DEPTH) -> Any:
    """The header value or bytes that `jsonable` was given. Raises ValueError."""
    if not depth:
        raise ValueError(f"a value is nested deeper than {_DEPTH} levels")
    match value:
        case {"$base64": str(text), **others} if not others:
            return base64.b64decode(text, validate=True)
        case {"$float": str(text), **others} if not others:
            return float(text)
        case dict():
            return {_unescaped(name): restored(item, depth - 1) for name, item in value.items()}
        case list():
            return [restored(item, depth - 1) for item in value]
    return value


def readable(data: bytes) -> str | bytes:
    """The text, if that is what the bytes are. Encoding it gives the same bytes again."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data


def _escaped(name: str) -> str:
    return f"${name}" if _TAG.fullmatch(name) else name


def _unescaped(name: str) -> str:
    return name[1:] if _TAG.fullmatch(name[1:]) else name
