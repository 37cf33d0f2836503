"""Selectors: how `id=`, `content=` and `order_by=` pick a value from a message."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from semel.errors import UsageError
from semel.messages.message import Message

Pick: TypeAlias = Callable[[Message], Any]
Selector: TypeAlias = str | tuple[str, ...] | Pick


class Missing(LookupError):
    """A path leads nowhere in this payload."""


def picker(selector: Selector | None, subject: str) -> Pick | None:
    if selector is None or callable(selector):
        return selector
    if _is_path(selector):
        return lambda message: follow(message.payload, str(selector))
    if isinstance(selector, tuple) and selector and all(map(_is_path, selector)):
        return lambda message: tuple(follow(message.payload, path) for path in selector)
    raise UsageError(
        f"{subject}={selector!r} is not a selector. "
        'Give a path such as "order.id", a tuple of paths, or a function of the Message.'
    )


def follow(value: Any, path: str) -> Any:
    """The value at a dotted path of keys, list positions and fields of a model."""
    try:
        for part in path.split("."):
            if isinstance(value, Mapping):
                value = value[part]
            elif isinstance(value, list | tuple):
                value = value[int(part)]
            elif isinstance(value, str | bytes | int | float | None):
                raise LookupError
            else:
                value = getattr(value, part)
    except (LookupError, ValueError, AttributeError):
        raise Missing(f"the payload has no {path!r}") from None
    return value


def _is_path(selector: object) -> bool:
    return isinstance(selector, str) and all(selector.split("."))
