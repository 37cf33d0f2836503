"""JSON fractions as they were written, though a payload holds them as floats. No I/O.

A payload's floats are real ones, since orjson and msgspec refuse to write a subclass. So the digits
are kept beside them, by identity: they follow a float into any container, but not into a sum.
"""

import math
import sys
from collections.abc import Iterable, Iterator
from decimal import Decimal
from typing import Any, TypeVar

T = TypeVar("T")

_LEAST_SWEEP = 1024
_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})

_written: dict[int, tuple[float, str]] = {}
"""By `id`, the floats whose `repr` is not their text. Holding one keeps its id its own."""
_sweep_at = _LEAST_SWEEP


def read(text: str) -> float:
    """A JSON parser's hook for fractions, and for NaN and Infinity."""
    number = float(text)
    if repr(number) != text:
        if math.isinf(number) and text[-1].isdigit():
            raise ValueError("a number is out of range")
        remember(number, text)
    return number


def remember(number: float, text: str) -> None:
    if len(_written) >= _sweep_at:
        _sweep()
    _written[id(number)] = number, text


def written(number: float) -> str:
    """The float as its producer wrote it, or else in its shortest form."""
    entry = _written.get(id(number))
    return entry[1] if entry else float.__repr__(number)


def as_decimal(number: float) -> Decimal:
    return Decimal(written(number))


def is_rounded(number: float) -> bool:
    """Whether it was written with digits that a float does not hold."""
    return id(number) in _written and exceeds_a_float(written(number))


def exceeds_a_float(text: str) -> bool:
    """C's `%.17g` writes 0.1 as 0.10000000000000001. That is a float in full, and loses nothing."""
    exact, number = Decimal(text), float(text)
    forms = Decimal(repr(number)), Decimal(f"{number:.17g}"), Decimal(number)
    return exact.is_finite() and exact not in forms


def within(value: Any) -> list[float]:
    """The floats in a value that were written otherwise than `repr` writes them."""
    return [one for one in leaves(value, float) if id(one) in _written] if _written else []


def check_unrounded(value: Any) -> None:
    """Raise ValueError if taking the value's numbers as floats would lose digits."""
    for number in filter(is_rounded, within(value)):
        raise ValueError(f"{written(number)[:60]} has more digits than a float holds")


def leaves(value: Any, kind: type[T]) -> Iterator[T]:
    """All values of one kind, in containers and models at any depth."""
    rest, seen = [value], set()
    while rest:
        if isinstance(item := rest.pop(), kind):
            yield item
        elif type(item) not in _SCALARS and id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, dict):
                rest += item.values()
            elif isinstance(item, list | tuple | set | frozenset):
                rest += item
            else:
                rest += (getattr(item, name, None) for name in _fields_of(type(item)))


def _fields_of(model: type) -> Iterable[str]:
    for listing in ("__struct_fields__", "__dataclass_fields__", "model_fields", "__match_args__"):
        if names := getattr(model, listing, None):
            return list(names)
    return ()


def _sweep() -> None:
    """A float takes no weak reference, so its count of references shows when it is garbage."""
    global _sweep_at
    probe = float(_sweep_at), ""
    unused = sys.getrefcount(probe[0])
    for key, entry in _written.copy().items():  # a copy, as other threads may be parsing
        if sys.getrefcount(entry[0]) <= unused:
            _written.pop(key, None)
    _sweep_at = max(_LEAST_SWEEP, 2 * len(_written))
