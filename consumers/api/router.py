"""Registering handlers and hooks: on an app, or on a router that an app includes."""

import inspect
import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from datetime import tzinfo
from functools import partial
from typing import Any, TypeAlias, TypeVar, Unpack

from semel.api.celery_task import TaskOptions, build_task_handler
from semel.api.dead_letter import DeadLetter
from semel.api.definition import Definition
from semel.api.handler import Handler, Options, build_handler, check_options
from semel.api.hooks import Hook, Routers
from semel.api.scheduled_handler import ScheduleOptions, build_scheduled_handler
from semel.api.schedules import CatchUp, schedule_of
from semel.errors import Duration, UsageError
from semel.messages.outgoing import check_topic

F = TypeVar("F", bound=Callable[..., Any])
Lifespan = TypeVar("Lifespan", bound=Callable[[Any], AsyncIterator[Any]])
Middleware = TypeVar("Middleware", bound=Callable[..., Awaitable[Any]])
OnDead = TypeVar("OnDead", bound=Callable[[DeadLetter], Any])


@dataclass(frozen=True)
class Place:
    """Where in an app something is registered."""

    app: object
    definition: Definition
    defaults: Options
    """Every option: the app's, overridden by those of each router on the way."""
    routers: Routers = ()


Registration: TypeAlias = Callable[[Place], None]
Build: TypeAlias = Callable[[str, str, Callable[..., Any], Options, Mapping[str, Any]], Handler]
"""Takes the app's name, the handler's name, its function, the defaults and the caller's names."""


class Registry(ABC):
    """The decorators that `App` and `Router` share."""

    @abstractmethod
    def _register(self, registration: Registration) -> None:
        """An app applies it at once. A router keeps it for every app that includes the router."""

    def handler(
        self, topic: str, *more_topics: str, name: str | None = None, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """Register a function that takes effect once for each message on these topics."""
        if callable(topic):
            raise UsageError('@app.handler needs a topic. Write @app.handler("orders.paid").')
        topics = (topic, *more_topics)

        def build(
            app: str, name: str, function: Any, defaults: Options, scope: Mapping[str, Any]
        ) -> Handler:
            check_options(options)
            for each in topics:
                check_topic(each)
            chosen = defaults | options
            if chosen["batch"]:  # batches that run at once would lock each other's rows
                chosen["concurrency"] = options.get("concurrency", 1)
            return build_handler(app, name, topics, function, chosen, scope)

        return self._decorator("handler", name, build)

    def schedule(
        self,
        cron: str | None = None,
        *,
        every: Duration | None = None,
        tz: str | tzinfo = "UTC",
        catch_up: CatchUp = "latest",
        overlap: bool = True,
        name: str | None = None,
        **options: Unpack[ScheduleOptions],
    ) -> Callable[[F], F]:
        """Register a function that takes effect once for each tick of a schedule.

        Give a cron expression or `every`. Each tick runs once, however many workers there are.
        """
        if callable(cron):
            raise UsageError('@app.schedule needs a time. Write @app.schedule("0 3 * * *").')

        def build(
            app: str, name: str, function: Any, defaults: Options, scope: Mapping[str, Any]
        ) -> Handler:
            schedule = schedule_of(cron, every, tz, catch_up)
            return build_scheduled_handler(
                app, name, function, schedule, overlap, defaults, options, scope
            )

        return self._decorator("schedule", name, build)

    def celery_task(
        self, task: str, *, name: str | None = None, **options: Unpack[TaskOptions]
    ) -> Callable[[F], F]:
        """Register a function that takes effect once for each call of this Celery task.

        Its queue is "celery", unless it, its router or its app names another.
        """
        if callable(task):
            raise UsageError(
                '@app.celery_task needs the task\'s name. Write @app.celery_task("shop.tasks.pay").'
            )

        def build(
            app: str, name: str, function: Any, defaults: Options, scope: Mapping[str, Any]
        ) -> Handler:
            return build_task_handler(app, name, function, task, defaults, options, scope)

        return self._decorator("celery_task", name, build)

    def _decorator(self, kind: str, name: str | None, build: Build) -> Callable[[F], F]:
        """Call it straight from the public method: annotations may name its caller's locals."""
        scope = sys._getframe(2).f_locals

        def add(function: F, place: Place) -> None:
            known_as = name or getattr(function, "__name__", None) or repr(function)
            try:
                handler = build(place.definition.name, known_as, function, place.defaults, scope)
                place.definition.add(replace(handler, routers=place.routers))
            except UsageError as error:
                # For a router's handler, the traceback leads only to `include`.
                module = f" in {function.__module__}" if place.routers else ""
                raise UsageError(f"{kind} {known_as!r}{module}: {error}") from None

        def register(function: F) -> F:
            self._register(partial(add, function))
            return function

        return register

    def lifespan(self, function: Lifespan) -> Lifespan:
        """Register an async generator that runs around each worker.

        It is given the app. What it yields becomes `ctx.state`.
        """
        _check_hook("lifespan", function, inspect.isasyncgenfunction, "(app): ... yield", 1)

        def add(place: Place) -> None:
            opener = partial(asynccontextmanager(function), place.app)
            place.definition.lifespans.append(Hook(opener, place.routers))

        self._register(add)
        return function

    def middleware(self, function: Middleware) -> Middleware:
        """Register an `async def f(ctx, call_next)` that wraps every run of a handler.

        The first middleware registered is the outermost.
        """
        _check_hook("middleware", function, inspect.iscoroutinefunction, "(ctx, call_next)", 2)
        self._register(lambda at: at.definition.middleware.append(Hook(function, at.routers)))
        return function

    def on_dead(self, function: OnDead) -> OnDead:
        """Register a function that is called with each new dead letter.

        The dead letter is stored first, so a crash at that moment can skip the call.
        """
        _check_hook("on_dead", function, callable, "(dead_letter)", 1)
        self._register(lambda at: at.definition.on_dead.append(Hook(function, at.routers)))
        return function

    def include(self, router: "Router") -> None:
        """Add a router's handlers and hooks, also those registered later. Their names stay."""
        if not isinstance(router, Router):
            raise UsageError(f"include got a {type(router).__name__}. Pass a semel Router.")
        if self._is_within(router):
            raise UsageError("include: a router cannot include itself, even by way of others.")
        module = sys._getframe(1).f_globals.get("__name__", "")

        def note(place: Place) -> None:
            if first := place.definition.included.get(router._token):
                raise UsageError(
                    f"include: app {place.definition.name!r} already has this router, "
                    f"from {first}. Include it once."
                )
            place.definition.included[router._token] = module

        for registration in (note, *router._registrations):
            self._register(registration)
        router._includers.append(self)

    def _is_within(self, router: "Router") -> bool:
        return False


class Router(Registry):
    """A group of handlers, such as those of one module, for an app to `include`.

    Any handler option given here is the default for the router's handlers. Its middleware,
    `on_dead` hooks and lifespan state apply only to them.
    """

    def __init__(self, **defaults: Unpack[Options]) -> None:
        check_options(defaults)
        self._defaults = defaults
        self._token = object()
        """Stands for it in a definition, which must not lead back to the app."""
        self._registrations: list[Registration] = []
        self._includers: list[Registry] = []

    def _register(self, registration: Registration) -> None:
        def within(outer: Place) -> None:
            defaults = outer.defaults | self._defaults
            registration(replace(outer, defaults=defaults, routers=(*outer.routers, self._token)))

        for includer in self._includers:
            includer._register(within)
        self._registrations.append(within)

    def _is_within(self, router: "Router") -> bool:
        return self is router or any(each._is_within(router) for each in self._includers)


def _check_hook(
    hook: str, function: Callable[..., Any], is_kind: Callable[[Any], bool], form: str, arity: int
) -> None:
    try:
        inspect.signature(function).bind(*[None] * arity)
        fits = is_kind(function)
    except TypeError:
        fits = False
    if not fits:
        raise UsageError(f"@app.{hook} got the wrong kind of function. Write `async def f{form}`.")
