"""Threads for plain `def` handlers and steps."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from semel.api.events import MessageRef, handling
from semel.errors import UsageError

T = TypeVar("T")

# Threads start on demand and `concurrency` bounds the demand. A small pool would deadlock once
# every thread is a handler that waits for its step.
_threads = ThreadPoolExecutor(max_workers=4096, thread_name_prefix="semel-handler")

around: contextvars.ContextVar[Callable[[Callable[[], Any]], Any] | None]
around = contextvars.ContextVar("semel.around", default=None)
"""Set by a provider. It is given each plain handler and step, to call it within its thread."""

serving: dict[int, MessageRef | None] = {}
"""By the id of each busy thread, the run that it works for."""


async def call(function: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
    """Call a user's function, plain or async, without letting it block the event loop."""
    with _NoExit():
        if inspect.iscoroutinefunction(function):
            return await function(*args, **keywords)
        result = await _in_thread(partial(function, *args, **keywords), around.get())
        return await result if inspect.isawaitable(result) else result


async def call_to_end(function: Callable[..., Any], *args: Any) -> Any:
    """As `call`. But cancelling cannot stop a thread, so this still returns what that returns."""
    if inspect.iscoroutinefunction(function):
        return await call(function, *args)
    thread, cancelled = _in_thread(partial(function, *args), around.get()), False
    while not thread.done():
        try:
            await asyncio.wait([thread])
        except asyncio.CancelledError:
            cancelled = True
    with _NoExit():
        if not inspect.isawaitable(result := thread.result()):
            return result
        if cancelled:
            asyncio.ensure_future(result).cancel()
            raise asyncio.CancelledError
        return await result


async def call_bare(function: Callable[..., T], *args: Any) -> T:
    """Call a blocking function of semel's own."""
    with _NoExit():
        result: T = await _in_thread(partial(function, *args), None)
    return result


class Bridge:
    """The way back, from a handler's thread to the event loop on which this was made."""

    def __init__(self, owner: str) -> None:
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self._loop_thread = threading.get_ident()

    def wait(self, call: Coroutine[Any, Any, T]) -> T:
        if threading.get_ident() == self._loop_thread:
            call.close()
            raise UsageError(
                f"{self._owner} was used in an async function, where it would block the worker "
                "for ever. Make that function a plain `def`."
            )
        return asyncio.run_coroutine_threadsafe(call, self._loop).result()


def _in_thread(
    function: Callable[[], Any], caller: Callable[..., Any] | None
) -> asyncio.Future[Any]:
    def guarded() -> Any:
        serving[thread := threading.get_ident()] = handling.get()
        try:
            return caller(function) if caller else function()
        except StopIteration as error:  # a future cannot carry it, and would never finish
            raise RuntimeError("the function raised StopIteration") from error
        finally:
            del serving[thread]

    return asyncio.wrap_future(_threads.submit(contextvars.copy_context().run, guarded))


class _NoExit:
    """Not by `contextmanager`, which sets an attribute of the error: a user's may be frozen."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, SystemExit):  # out of a task, it would end the event loop
            raise RuntimeError("the function raised SystemExit") from error
