"""Noticing a decorator that retries a handler, on top of the writes of its failed try."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, wraps
from operator import is_
from typing import Any, NamedTuple


def same(these: list[object], those: list[object]) -> bool:
    return len(these) == len(those) and all(map(is_, these, those))


class _Call(NamedTuple):
    arguments: list[object]
    effects: int
    """How many the attempt had made before it."""
    raised: bool


class Reruns:
    """Notices when a wrapper calls what it wraps again, on top of the last call's effects."""

    def __init__(self, payload: Any, effects: Callable[[], int], refuse: Callable[[], Any]) -> None:
        self._payload, self._effects, self._refuse = payload, effects, refuse
        self._last: dict[object, _Call] = {}

    def enter(self, function: object, arguments: list[object]) -> None:
        last, effects = self._last.get(function), self._effects()
        if last and last.effects != effects and same(last.arguments, arguments):
            # A wrapper may well call it for each item of a batch, and two items may be equal.
            has_payload = any(one is self._payload for one in arguments)
            if last.raised or has_payload:
                self._refuse()
        self._last[function] = _Call(arguments, effects, raised=True)

    def returned(self, function: object) -> None:
        self._last[function] = self._last[function]._replace(raised=False)


reruns: ContextVar[Reruns | None] = ContextVar("semel.reruns", default=None)


def watch_wrapped(wrapper: Any, depth: int = 8) -> bool:
    """Have each function that this one wraps report its calls. Says whether there is any.

    A retry decorator leaves no mark, and its tries all happen within one call of the handler. So
    the only place to see them is the wrapper's own reference to the function, which is replaced.
    """
    found = False
    for inner, replace in _references(wrapper) if depth else ():
        found = True
        if getattr(inner, "_semel_watcher", None) is not inner:
            watch_wrapped(inner, depth - 1)
            if inspect.isfunction(inner):
                replace(_watched(inner))
    return found


def _references(wrapper: Any) -> Iterator[tuple[Any, Callable[[Any], None]]]:
    wrapped = getattr(wrapper, "__wrapped__", None)

    def is_wrapped(value: Any) -> bool:
        if wrapped is not None:
            return wrapped is value or wrapped is getattr(value, "__wrapped__", None)
        if not inspect.isfunction(value) or value is wrapper:
            return False
        # Without `functools.wraps`, it is any function of the closure that could be a handler.
        return not {"ctx", "context", "session"}.isdisjoint(inspect.signature(value).parameters)

    for cell in getattr(wrapper, "__closure__", None) or ():
        with suppress(ValueError):  # from a variable that is not yet assigned
            if is_wrapped(cell.cell_contents):
                yield cell.cell_contents, partial(setattr, cell, "cell_contents")
    if not inspect.isroutine(wrapper):  # a decorator that is a class
        for name, value in list(getattr(wrapper, "__dict__", {}).items()):
            if name != "__wrapped__" and is_wrapped(value):
                yield value, partial(vars(wrapper).__setitem__, name)


def _watched(function: Callable[..., Any]) -> Callable[..., Any]:
    def plain(*args: Any, **keywords: Any) -> Any:
        if watch := reruns.get():
            watch.enter(function, [*args, *keywords.values()])
        result = function(*args, **keywords)
        if watch:
            watch.returned(function)
        return result

    async def awaited(*args: Any, **keywords: Any) -> Any:
        if watch := reruns.get():
            watch.enter(function, [*args, *keywords.values()])
        result = await function(*args, **keywords)
        if watch:
            watch.returned(function)
        return result

    watcher: Any = wraps(function)(awaited if inspect.iscoroutinefunction(function) else plain)
    watcher._semel_watcher = watcher
    return watcher  # type: ignore[no-any-return]
