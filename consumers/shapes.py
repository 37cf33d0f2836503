"""Checking a payload against a type annotation, by msgspec or, for its own models, by pydantic."""

import sys
from codecs import BOM_UTF8
from functools import lru_cache
from typing import Any, get_args

import msgspec
from msgspec.inspect import CustomType, type_info

from semel.codecs import Syntax
from semel.errors import UsageError


class Shape:
    """A type to convert to. Conversions raise ValueError, with a text that names the field."""

    def __init__(self, annotation: Any) -> None:
        self.name = getattr(annotation, "__name__", None) or str(annotation)
        self._annotation = annotation
        self._pydantic: Any = None
        try:
            if _mentions_pydantic(annotation):
                self._pydantic = sys.modules["pydantic"].TypeAdapter(annotation)
            else:
                self._json = msgspec.json.Decoder(annotation)
                self._msgpack = msgspec.msgpack.Decoder(annotation)
        except (TypeError, NameError) as error:
            raise self._unusable(str(error)) from None

    def check_buildable(self) -> None:
        """Refuse a plain class, which only a `decode` function can make from a body."""
        if not self._pydantic and isinstance(type_info(self._annotation), CustomType):
            raise self._unusable("it is a plain class, and there is no decode=")

    def _unusable(self, why: str) -> UsageError:
        return UsageError(
            f"{self.name} cannot describe a payload ({why}). Use a dataclass, a TypedDict, "
            "a msgspec or pydantic model, dict, str or bytes, defined at module level."
        )

    def convert(self, payload: Any, body: bytes, syntax: Syntax | None) -> Any:
        """The payload as this type. `syntax` is None if the payload is not the whole body.

        The body is read again where it can be, so that a Decimal never passes through a float.
        """
        if self._pydantic:
            return self._by_pydantic(payload, body, syntax)
        try:
            if syntax == "json":
                return self._json.decode(body.removeprefix(BOM_UTF8))
            if syntax == "msgpack":
                return self._msgpack.decode(body)
            return msgspec.convert(
                payload,
                self._annotation,
                strict=syntax != "fields",
                str_keys=True,
                from_attributes=True,
            )
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    def _by_pydantic(self, payload: Any, body: bytes, syntax: Syntax | None) -> Any:
        try:
            if syntax == "json":
                return self._pydantic.validate_json(body.removeprefix(BOM_UTF8))
            return self._pydantic.validate_python(payload)
        except sys.modules["pydantic"].ValidationError as error:
            faults = (
                f"{fault['msg']} - at `{'.'.join(['$', *map(str, fault['loc'])])}`"
                for fault in error.errors()
            )
            raise ValueError("; ".join(faults)) from None


shape_of = lru_cache(maxsize=256)(Shape)


def _mentions_pydantic(annotation: Any) -> bool:
    return hasattr(annotation, "__pydantic_validator__") or any(
        map(_mentions_pydantic, get_args(annotation))
    )
