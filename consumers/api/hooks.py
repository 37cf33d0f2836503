"""Lifespans, middleware and `on_dead`: which handlers each applies to, and in what order."""

from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from functools import partial
from types import TracebackType
from typing import Any, NamedTuple, TypeAlias

from semel.errors import UsageError

Routers: TypeAlias = tuple[object, ...]
"""Those that lead from the app to where something was registered. Empty for the app itself."""


class Hook(NamedTuple):
    function: Callable[..., Any]
    routers: Routers = ()

    @property
    def written(self) -> Any:
        """The user's own function, or its wrapper of the same name."""
        return getattr(self.function, "func", self.function)


def around(routers: Routers, hooks: Iterable[Hook]) -> list[Hook]:
    """The hooks that apply to a handler within these routers, outermost first."""
    applying = (hook for hook in hooks if hook.routers == routers[: len(hook.routers)])
    return sorted(applying, key=lambda hook: len(hook.routers))


class States:
    """What the lifespans have yielded."""

    def __init__(self) -> None:
        self._own: dict[Routers, Any] = {}
        self._seen: dict[Routers, Any] = {}

    async def enter(self, lifespans: Iterable[Hook], stack: AsyncExitStack) -> None:
        for lifespan in lifespans:
            manager = lifespan.function()
            state = await manager.__aenter__()
            stack.push_async_exit(partial(_leave, manager))
            if state is not None:
                self._add(lifespan, state)

    def _add(self, lifespan: Hook, state: Any) -> None:
        earlier = self._own.setdefault(lifespan.routers, state)
        if earlier is state:
            return
        if not (type(earlier) is type(state) is dict and earlier.keys().isdisjoint(state)):
            raise UsageError(
                f"lifespan {getattr(lifespan.written, '__name__', '')!r} yields a state that would "
                "hide an earlier lifespan's. Yield nothing, or dicts with different keys, or move "
                "it to a Router with the handlers that need it."
            )
        self._own[lifespan.routers] = earlier | state

    def within(self, routers: Routers) -> Any:
        """`ctx.state`: the innermost one. A dict also has the keys of those around it."""
        if routers not in self._seen:
            outer: Any = self.within(routers[:-1]) if routers else None
            own = self._own.get(routers, outer)
            is_merged = own is not outer and type(outer) is type(own) is dict
            self._seen.setdefault(routers, outer | own if is_merged else own)
        return self._seen[routers]


async def _leave(
    manager: AbstractAsyncContextManager[Any],
    kind: type[BaseException] | None,
    error: BaseException | None,
    trace: TracebackType | None,
) -> bool | None:
    """The failure of the worker or of another lifespan must not skip the code after `yield`."""
    if isinstance(error, Exception):
        return await manager.__aexit__(None, None, None)
    return await manager.__aexit__(kind, error, trace)
