"""Calling a handler, through the app's middleware. Only one that ran to its end may commit."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from semel.api import threads
from semel.api.context import BatchContext, Context, SyncBatchContext, SyncContext
from semel.api.handler import Handler
from semel.api.hooks import Hook
from semel.api.reruns import Reruns, reruns
from semel.api.unit_of_work import UnitOfWork
from semel.errors import UsageError


def call(
    handler: Handler, middleware: Sequence[Hook], work: UnitOfWork, argument: Any
) -> Awaitable[Any]:
    if not middleware:
        return _call_handler(handler, work, argument)
    rest = partial(call, handler, middleware[1:], work, argument)
    function, routers = middleware[0]
    context = (BatchContext if handler.batch else Context)(work, routers)
    return _Layer(work, rest).run(function, context)


async def _call_handler(handler: Handler, work: UnitOfWork, argument: Any) -> Any:
    signature = handler.signature
    kind: type[Context | SyncContext]
    if handler.batch:
        kind = BatchContext if signature.is_async else SyncBatchContext
    else:
        kind = Context if signature.is_async else SyncContext
    context = kind(work, handler.routers)
    keywords = {signature.context: context} if signature.context else {}
    if signature.session:
        keywords[signature.session.name] = signature.session.open(work)
    watching = signature.is_wrapped and reruns.set(
        Reruns(argument, work.count_effects, partial(_refuse_rerun, work))
    )
    try:
        if signature.is_async:
            result = await handler.function(argument, **keywords)
        else:
            result = await threads.call(handler.function, argument, **keywords)
    finally:
        if watching:
            reruns.reset(watching)
    if result is not None:
        _check_result(result)
    return result


def _refuse_rerun(work: UnitOfWork) -> None:
    """It does not raise, since the wrapper would only try again."""
    work.mark_failed(
        UsageError(
            "a wrapper ran the handler again, on top of the writes of its last try. "
            "Remove the decorator, and pass retry=."
        )
    )


def _check_result(result: object) -> None:
    """A result is ignored, unless it shows that the handler did not do what its author meant."""
    if isinstance(result, BaseException):
        raise UsageError(f"the handler returned {type(result).__name__}. Raise it instead.")
    if inspect.iscoroutine(result):
        result.close()
        raise UsageError(f"the handler returned {result.__qualname__}() unawaited. Add await.")
    if asyncio.isfuture(result) and not result.done():
        raise UsageError("the handler returned a task or gather() unfinished. Add await.")


class _Layer:
    """A middleware may skip the layers within or replace their error, but not hide or redo them."""

    def __init__(self, work: UnitOfWork, within: Callable[[], Awaitable[Any]]) -> None:
        self._work = work
        self._within = within
        self._may_enter = True
        self._unfinished = False
        self._raised: BaseException | None = None

    async def run(self, middleware: Callable[..., Any], context: Context) -> Any:
        result = await middleware(context, self._call_next)
        self._may_enter = False
        if self._raised:
            raise self._raised
        if self._unfinished:  # whatever becomes of it now, nobody is left to hear
            self._work.mark_failed(
                UsageError("a middleware returned before call_next had ended. Await it to its end.")
            )
        return result

    def _call_next(self, ctx: Context | None = None) -> Awaitable[Any]:
        self._unfinished = True
        return self._work.guards.expect("call_next", self._enter())

    async def _enter(self) -> Any:
        self._work.check_open()
        if not self._may_enter:
            raise self._work.mark_failed(
                UsageError(
                    "a middleware ran the handler twice, or after it had returned. "
                    "Await call_next once, and leave retries to semel."
                )
            )
        self._may_enter = False
        try:
            return await self._within()
        except BaseException as error:
            self._raised = error
            raise
        finally:
            self._unfinished = False
