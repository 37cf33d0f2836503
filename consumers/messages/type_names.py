"""A type annotation as plain data and back, so that a command can check what a worker would.

A name is only looked up among the modules that are loaded. Stored data never causes an import.
"""

import sys
import typing
from functools import reduce
from types import NoneType, UnionType
from typing import Any, Literal, get_args, get_origin

_CONSTANTS: dict[str, Any] = {"None": NoneType, "...": ...}
_FORMS = (Literal, typing.Union)


def name_of(annotation: Any) -> Any:
    """`module:name`, or a list of that and its arguments. Not every name leads back to its type."""
    for name, constant in _CONSTANTS.items():
        if annotation is constant:
            return name
    origin, arguments = get_origin(annotation), get_args(annotation)
    if not arguments:
        named = origin or annotation
        return f"{getattr(named, '__module__', '')}:{getattr(named, '__qualname__', '')}"
    if origin is Literal and all(type(one) in (str, bool) for one in arguments):
        return [name_of(origin), *([one] for one in arguments)]
    return [name_of(typing.Union if origin is UnionType else origin), *map(name_of, arguments)]


def type_named(name: Any, main: str) -> Any:
    """The type, or None if this process has none of that name. `main` stands in for `__main__`."""
    try:
        return _found(name, main)
    except (LookupError, AttributeError, TypeError):
        return None


def _found(name: Any, main: str) -> Any:
    match name:
        case [value]:
            return value
        case [origin, *arguments]:
            return _found(origin, main)[tuple(_found(one, main) for one in arguments)]
        case _ if name in _CONSTANTS:
            return _CONSTANTS[name]
    module, _, path = name.partition(":")
    found: Any = reduce(
        getattr, path.split("."), sys.modules[main if module == "__main__" else module]
    )
    if isinstance(found, type | typing.NewType) or any(found is form for form in _FORMS):
        return found
    raise LookupError(name)
