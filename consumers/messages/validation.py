"""Checking a payload against a type annotation, by msgspec or, for its own models, by pydantic."""

import json
import sys
from codecs import BOM_UTF8
from functools import cached_property, lru_cache
from typing import Any, get_args

import msgspec
from msgspec.inspect import CustomType, type_info

from semel.drivers.text import describe
from semel.errors import UsageError
from semel.messages import codecs, numerals
from semel.messages.codecs import Syntax
from semel.messages.decimals import (
    Places,
    Roundings,
    places_in,
    places_in_pydantic,
    survives_floats,
)

INVALID_REMEDY = "Correct the annotation, or edit the dead letter; then replay."


class Validator:
    """A type to convert to. Conversions raise ValueError, with a text that names the field."""

    def __init__(self, annotation: Any, as_sent: tuple[type, ...] = ()) -> None:
        """`as_sent` are the types that a payload holds as such, and never as strings."""
        self._as_sent = as_sent
        self.name = getattr(annotation, "__name__", None) or str(annotation)
        self._annotation = annotation
        self._pydantic: Any = None
        try:
            if _mentions_pydantic(annotation):
                self._pydantic = sys.modules["pydantic"].TypeAdapter(annotation)
            else:
                self._json = msgspec.json.Decoder(annotation, float_hook=numerals.read)
                self._msgpack = msgspec.msgpack.Decoder(annotation)
        except (TypeError, NameError) as error:
            raise self._unusable(str(error)) from None

    def check_buildable(self) -> None:
        """Refuse a plain class, which only a `decode` function can make from a body."""
        if not self._pydantic and isinstance(type_info(self._annotation), CustomType):
            raise self._unusable("it is a plain class, and there is no decode=")

    def json_schema(self, ref: str) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its schema, and those of the types that it names. `ref` has `{}` for such a name."""
        if self._pydantic:
            inputs = [(None, "validation", self._pydantic)]
            own, named = self._pydantic.json_schemas(inputs, ref_template=ref.format("{model}"))
            return own[None, "validation"], named.get("$defs", {})
        [own], named = msgspec.json.schema_components(
            [self._annotation], schema_hook=lambda _: {}, ref_template=ref.format("{name}")
        )
        return own, named

    def _unusable(self, why: str) -> UsageError:
        return UsageError(
            f"{self.name} cannot describe a payload ({why}). Use a dataclass, a TypedDict, "
            "a msgspec or pydantic model, dict, str or bytes, defined at module level."
        )

    def convert(self, payload: Any, body: bytes, syntax: Syntax | None) -> Any:
        """The payload as this type. `syntax` is None if the payload is not the whole body."""
        if not self._pydantic and syntax in ("json", "msgpack"):
            # The fastest way, and one in which a Decimal never passes through a float.
            try:
                if syntax == "json":
                    return self._json.decode(body.removeprefix(BOM_UTF8))
                return self._msgpack.decode(body)
            except msgspec.ValidationError as error:
                raise ValueError(str(error)) from None
            except (msgspec.DecodeError, UnicodeError):
                pass  # A NaN or a lone surrogate, which only the payload's own parser reads.
        if self._pydantic and syntax == "json" and survives_floats(body):
            return self._validate(payload, body, syntax)
        roundings = Roundings(body)
        exact = self._places.filled(payload, roundings)
        try:
            result = self._validate(exact, body if exact is payload else None, syntax)
        except Exception as error:
            # A pydantic validator may count on a float, and may have one if that loses nothing.
            if exact is payload:
                raise
            if any(map(numerals.is_rounded, numerals.within(payload))):
                raise (
                    error
                    if isinstance(error, ValueError)
                    else ValueError(
                        f"a validator raised {describe(error)} for a number that no float holds"
                    )
                ) from None
            result = self._validate(payload, body, syntax)
        roundings.check(result)
        if self._pydantic and syntax == "json":
            roundings.restore_digits(result)
        return result

    @cached_property
    def _places(self) -> Places:
        return places_in_pydantic(self._pydantic) if self._pydantic else places_in(self._annotation)

    def _validate(self, payload: Any, body: bytes | None, syntax: Syntax | None) -> Any:
        """`body` is None if it no longer says what the payload does."""
        if self._pydantic:
            return self._by_pydantic(payload, body, syntax)
        try:
            return msgspec.convert(
                payload,
                self._annotation,
                strict=syntax != "fields",
                str_keys=True,
                from_attributes=True,
                builtin_types=self._as_sent,
            )
        except msgspec.DecodeError as error:
            raise ValueError(str(error)) from None

    def _by_pydantic(self, payload: Any, body: bytes | None, syntax: Syntax | None) -> Any:
        try:
            if syntax == "json":
                return self._in_json_mode(payload, body or codecs.as_written(payload))
            return self._pydantic.validate_python(payload)
        except sys.modules["pydantic"].ValidationError as error:
            faults = (
                f"{fault['msg']} - at `{'.'.join(['$', *map(str, fault['loc'])])}`"
                for fault in error.errors()
            )
            raise ValueError("; ".join(faults)) from None

    def _in_json_mode(self, payload: Any, body: bytes) -> Any:
        """Only in this mode does a strict model take a date or a Decimal from a string."""
        try:
            return self._pydantic.validate_json(body.removeprefix(BOM_UTF8))
        except sys.modules["pydantic"].ValidationError as error:
            if [(one["type"], one["loc"]) for one in error.errors()] != [("json_invalid", ())]:
                raise
        # pydantic's parser refuses a lone surrogate. So it judges a copy that has "?" in that
        # place, by the model's own strictness, and then builds the model from the true text.
        stand_in = json.dumps(payload, ensure_ascii=False, default=str).encode(errors="replace")
        self._pydantic.validate_json(stand_in)
        return self._pydantic.validate_python(payload, strict=False)


validator_of = lru_cache(maxsize=256)(Validator)


def _mentions_pydantic(annotation: Any) -> bool:
    return hasattr(annotation, "__pydantic_validator__") or any(
        map(_mentions_pydantic, get_args(annotation))
    )
