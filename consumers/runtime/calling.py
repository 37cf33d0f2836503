"""Calling a handler, through the app's middleware. Only one that ran to its end may commit."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

from semel.context import Context, SyncContext
from semel.errors import UsageError
from semel.handler import Handler
from semel.runtime import threads
from semel.runtime.work import Work

Middleware: TypeAlias = Callable[..., Awaitable[Any]]


def call(
    handler: Handler, middleware: Sequence[Middleware], work: Work, argument: Any
) -> Awaitable[Any]:
    if middleware:
        return _Chain(handler, work, argument).run(middleware)
    return _call_handler(handler, work, argument)


async def _call_handler(handler: Handler, work: Work, argument: Any) -> Any:
    signature = handler.signature
    context = Context(work) if signature.is_async else SyncContext(work)
    keywords = {signature.context: context} if signature.context else {}
    if signature.session:
        keywords[signature.session.name] = signature.session.open(work)
    if signature.is_async:
        result = await handler.function(argument, **keywords)
    else:
        result = await threads.call(handler.function, argument, **keywords)
    if result is not None:
        _check_result(result)
    return result


def _check_result(result: object) -> None:
    """A result is ignored, unless it shows that the handler did not do what its author meant."""
    if isinstance(result, BaseException):
        raise UsageError(f"the handler returned {type(result).__name__}. Raise it instead.")
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError(f"the handler returned {result.__qualname__}() unawaited. Add await.")


class _Chain:
    """Middleware may skip the handler, or raise something else. It cannot hide or redo a run."""

    def __init__(self, handler: Handler, work: Work, argument: Any) -> None:
        self._handler = handler
        self._work = work
        self._argument = argument
        self._began = False
        self._raised: BaseException | None = None

    async def run(self, layers: Sequence[Middleware]) -> None:
        await self._enter(layers)
        if self._raised:
            raise self._raised

    async def _enter(self, layers: Sequence[Middleware]) -> Any:
        if not layers:
            return await self._run_handler()

        def call_next(*_: object) -> Awaitable[Any]:
            return self._work.expect("call_next", self._enter(layers[1:]))

        return await layers[0](Context(self._work), call_next)

    async def _run_handler(self) -> Any:
        self._work.check_open()
        if self._began:
            raise self._work.doom(
                UsageError(
                    "a middleware ran the handler twice, which would double its writes. "
                    "Call call_next once, and leave retries to semel."
                )
            )
        self._began = True
        try:
            return await _call_handler(self._handler, self._work, self._argument)
        except BaseException as error:
            self._raised = error
            raise
