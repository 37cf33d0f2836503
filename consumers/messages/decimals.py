"""Getting a payload's numbers into the `Decimal`s of an annotation with every digit. No I/O.

msgspec and pydantic make a Decimal of a float's shortest form, and pydantic reads even JSON through
a float. So each is handed a Decimal where its JSON Schema asks for one.
"""

import operator
import re
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property
from typing import Any, TypeAlias

import msgspec

from semel.messages import numerals

Schema: TypeAlias = dict[str, Any]

_NUMBER = re.compile(rb"(?<![\w.])\d+(?:\.\d+)?(?:[eE][+-]?\d{1,4})?(?![\w.])")
_ODD_NUMBER = re.compile(rb"[:,\[\s]-?(?:[\d.]{16}|\d+\.\d*0\b|[\d.]+[eE])|\A[-\d]")
_NO_COINCIDENCE = 15
"""A number that matches another in so many digits was made from it."""


def survives_floats(document: bytes) -> bool:
    """A cheap test that spares most JSON all of this: its numbers are short, and end in no 0."""
    return not _ODD_NUMBER.search(document)


class Roundings:
    """What a float makes of the numbers in a body, for code that has gone through one.

    That is `Decimal(m.payload["x"])` or a `json.loads` in `decode=`, or a pydantic validator.
    """

    def __init__(self, body: bytes) -> None:
        self._body = body
        self.untyped: list[float] = []
        """The payload's rounded floats that the annotation takes as they are."""

    @cached_property
    def _origins(self) -> dict[Decimal, set[Decimal]]:
        """By each wrong value, the numbers that it may have been made from."""
        texts = {text.decode() for text in _NUMBER.findall(self._body)}
        origins = defaultdict(set)
        for text in texts:
            if not text.isdigit():
                origins[Decimal(number := float(text))].add(Decimal(text))
                if numerals.exceeds_a_float(text):
                    origins[Decimal(repr(number))].add(Decimal(text))
        right = set(map(Decimal, texts))
        return {wrong: sources for wrong, sources in origins.items() if wrong not in right}

    def undone(self, value: Decimal) -> Decimal:
        """The number as written, if there is no doubt that `value` is its rounding."""
        if value.is_finite() and len(value.as_tuple().digits) >= _NO_COINCIDENCE:
            sources = self._origins.get(value.copy_abs(), ())
            if len(sources) == 1:
                return next(iter(sources)).copy_sign(value)
        return value

    def check(self, result: Any) -> None:
        """Raise ValueError if a Decimal in the result has lost digits of the body's."""
        held = {one.copy_abs() for one in numerals.leaves(result, Decimal) if one.is_finite()}
        for value in held:
            for source in self._origins.get(value, set()) - held:
                if numerals.exceeds_a_float(str(source)):
                    raise ValueError(
                        f"{source} became a Decimal by way of a float, which rounded it; leave "
                        "that conversion to a field of type Decimal, not to decode= or a validator"
                    )

    def restore_digits(self, result: Any) -> None:
        """pydantic parses floats of its own, which would be published without their digits."""
        digits: dict[float, str] = {}
        for number in self.untyped:
            text = numerals.written(number)
            if Decimal(digits.setdefault(number, text)) != Decimal(text):
                raise ValueError(f"{text} and {digits[number]} are one float; make them Decimals")
        for number in numerals.leaves(result, float) if digits else ():
            if number in digits:
                numerals.remember(number, digits[number])


class Places:
    """Where an annotation has Decimals, by one JSON Schema for each way to name its fields."""

    def __init__(self, *schemas: Schema) -> None:
        self._roots = list(schemas)
        self._definitions = [schema.get("$defs", {}) for schema in schemas]

    def filled(self, payload: Any, roundings: Roundings) -> Any:
        """The payload with exact Decimals in those places; itself, if nothing had to change."""
        return self._filled(payload, self._roots, roundings)

    def _filled(self, value: Any, schemas: list[Schema], roundings: Roundings) -> Any:
        kind = type(value)
        if kind is Decimal:
            return roundings.undone(value)
        if kind not in (float, dict, list, tuple):
            return value
        choices = list(self._choices(schemas, value))
        if kind is float:
            if numerals.is_rounded(value) and not any(map(_names_a_type, choices)):
                roundings.untyped.append(value)
            is_decimal = any(one.get("format") == "decimal" for one in choices)
            if not is_decimal or any(one.get("type") == "number" for one in choices):
                return value
            return roundings.undone(numerals.as_decimal(value))
        items = value if kind is dict else dict(enumerate(value))
        filled = {
            key: self._filled(item, _members(choices, key), roundings)
            for key, item in items.items()
        }
        if all(map(operator.is_, filled.values(), items.values())):
            return value
        return filled if kind is dict else kind(filled.values())

    def _choices(self, schemas: list[Schema], value: Any) -> Iterator[Schema]:
        """With references followed and unions opened, less the members that a tag rules out."""
        for schema in schemas:
            if name := schema.get("$ref", "").rpartition("/")[2]:
                yield from self._choices([d[name] for d in self._definitions if name in d], value)
            elif union := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
                yield from self._choices(union, value)
            elif not (type(value) is dict and _has_other_tag(schema, value)):
                yield schema


def places_in(annotation: Any) -> Places:
    try:
        return Places(msgspec.json.schema(annotation, schema_hook=lambda _: {"type": "object"}))
    except TypeError:  # a type that only msgpack has; `Roundings.check` still stands guard
        return Places()


def places_in_pydantic(adapter: Any) -> Places:
    from pydantic.json_schema import GenerateJsonSchema

    class Generator(GenerateJsonSchema):
        """Says what the validator takes, whatever the model would have its documentation say."""

        def generate_inner(self, schema: Any) -> Any:
            hidden = "metadata", "json_schema_input_schema"
            bare: Any = {name: item for name, item in schema.items() if name not in hidden}
            return super().generate_inner(bare)

        def decimal_schema(self, schema: Any) -> Schema:
            return {"format": "decimal"}

        def default_schema(self, schema: Any) -> Any:
            return self.generate_inner(schema["schema"])

        def function_plain_schema(self, schema: Any) -> Any:
            replaced = schema.get("serialization", {}).get("schema")
            return self.generate_inner(replaced) if replaced else {}

        def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
            return {"type": "object"}

    # A field may be given by its alias, or by its name.
    return Places(
        *(adapter.json_schema(by_alias=by, schema_generator=Generator) for by in (True, False))
    )


def _members(schemas: list[Schema], key: Any) -> list[Schema]:
    found = []
    for schema in schemas:
        named = schema.get("properties") or dict(enumerate(schema.get("prefixItems", ())))
        found.append(named.get(key) or schema.get("additionalProperties") or schema.get("items"))
    return [member for member in found if isinstance(member, dict)]


def _names_a_type(schema: Schema) -> bool:
    return schema.get("type") in ("number", "integer") or "format" in schema


def _has_other_tag(schema: Schema, value: dict[Any, Any]) -> bool:
    for name, member in schema.get("properties", {}).items():
        tags = [member["const"]] if "const" in member else member.get("enum")
        if tags and type(value.get(name)) in (str, int) and value[name] not in tags:
            return True
    return False
