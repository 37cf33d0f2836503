"""The app: where handlers are registered, and messages published from outside a handler."""

import asyncio
import inspect
import re
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from datetime import datetime, tzinfo
from functools import partial
from typing import Any, Self, TypeVar, Unpack
from uuid import uuid4

from semel.api.dead_letter import DeadLetter
from semel.api.definition import Definition
from semel.api.events import handling
from semel.api.handler import DEFAULTS, Options, build_handler, check_name, check_options, is_count
from semel.api.scheduled_handler import ScheduleOptions, build_scheduled_handler
from semel.api.schedules import CatchUp, schedule_of
from semel.dedupe.model import Cancel
from semel.errors import Duration, PublishError, UsageError, seconds
from semel.integrations import background
from semel.integrations.transactions import OutboxChange
from semel.messages.envelope import Envelope
from semel.messages.limits import Limits
from semel.messages.outgoing import (
    IfUnrouted,
    MessageId,
    OrderKey,
    check_topic,
    checked_id,
    envelope_for,
    for_outbox,
)
from semel.monitoring.tracing import publishing
from semel.operations.dead_letters import DeadLetters
from semel.runtime.services import DEFAULT_LEASE, Services
from semel.runtime.worker import RunOptions, Worker

F = TypeVar("F", bound=Callable[..., Any])
Lifespan = TypeVar("Lifespan", bound=Callable[["App"], AsyncIterator[Any]])
Middleware = TypeVar("Middleware", bound=Callable[..., Awaitable[Any]])
OnDead = TypeVar("OnDead", bound=Callable[[DeadLetter], Any])

_LIMITS = Limits()


class App:
    """A set of handlers, with their broker and store. With no handlers, it is a producer.

    The URLs default to SEMEL_BROKER and SEMEL_STORE; with neither, both are embedded in `./.semel`.
    Other keywords are defaults for every handler's options.
    """

    def __init__(
        self,
        name: str,
        *,
        broker: str | None = None,
        store: str | None = None,
        exchange: str = "semel",
        trim: bool = False,
        schema: str = "semel",
        pool_size: int = 10,
        max_body: int = _LIMITS.max_body,
        max_nesting: int = _LIMITS.max_nesting,
        max_step_result: int = _LIMITS.max_step_result,
        **defaults: Unpack[Options],
    ) -> None:
        check_name(name, "Give the App one")
        check_options(defaults, others=App.__init__.__kwdefaults__ or ())
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", schema):
            raise UsageError(f"schema={schema!r} is not valid. Use a-z, digits and _, up to 40.")
        if not all(map(is_count, (pool_size, max_body, max_nesting, max_step_result))):
            raise UsageError("pool_size and the max_ options must be whole numbers above zero.")
        limits = Limits(max_body, max_nesting, max_step_result)
        self._definition = Definition(
            name, broker, store, exchange, trim, schema, pool_size, limits
        )
        self._defaults = DEFAULTS | defaults
        self._open: dict[asyncio.AbstractEventLoop, Services] = {}
        self._entered: Counter[asyncio.AbstractEventLoop] = Counter()

    @property
    def name(self) -> str:
        return self._definition.name

    @property
    def dead_letters(self) -> DeadLetters:
        """What `semel dlq` does, in Python."""
        return DeadLetters(self._services)

    def handler(
        self, topic: str, *more_topics: str, name: str | None = None, **options: Unpack[Options]
    ) -> Callable[[F], F]:
        """Have the decorated function take effect once for each message on these topics."""
        if callable(topic):
            raise UsageError('@app.handler needs a topic. Write @app.handler("orders.paid").')
        topics = (topic, *more_topics)
        scope = sys._getframe(1).f_locals

        def register(function: F) -> F:
            known_as = name or getattr(function, "__name__", None) or repr(function)
            try:
                check_options(options)
                for each in topics:
                    check_topic(each)
                chosen = self._defaults | options
                if chosen["batch"]:  # batches that run at once would lock each other's rows
                    chosen["concurrency"] = options.get("concurrency", 1)
                handler = build_handler(self.name, known_as, topics, function, chosen, scope)
                self._definition.add(handler)
            except UsageError as error:
                raise UsageError(f"handler {known_as!r}: {error}") from None
            return function

        return register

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
        """Have the decorated function take effect once for each tick, on any number of workers."""
        if callable(cron):
            raise UsageError('@app.schedule needs a time. Write @app.schedule("0 3 * * *").')
        scope = sys._getframe(1).f_locals

        def register(function: F) -> F:
            known_as = name or getattr(function, "__name__", None) or repr(function)
            try:
                schedule = schedule_of(cron, every, tz, catch_up)
                handler = build_scheduled_handler(
                    self.name, known_as, function, schedule, overlap, self._defaults, options, scope
                )
                self._definition.add(handler)
            except UsageError as error:
                raise UsageError(f"schedule {known_as!r}: {error}") from None
            return function

        return register

    def lifespan(self, function: Lifespan) -> Lifespan:
        """Run an async generator of the app around each worker. It yields `ctx.state`."""
        _check_hook("lifespan", function, inspect.isasyncgenfunction, "(app): ... yield", 1)
        if self._definition.lifespan:
            raise UsageError(f"app {self.name!r} already has a lifespan. Merge the two.")
        self._definition.lifespan = partial(asynccontextmanager(function), self)
        return function

    def middleware(self, function: Middleware) -> Middleware:
        """Wrap every run of a handler. The first one registered is the outermost."""
        _check_hook("middleware", function, inspect.iscoroutinefunction, "(ctx, call_next)", 2)
        self._definition.middleware.append(function)
        return function

    def on_dead(self, function: OnDead) -> OnDead:
        """Tell a function of each new dead letter. A crash just then can skip the call."""
        _check_hook("on_dead", function, callable, "(dead_letter)", 1)
        self._definition.on_dead.append(function)
        return function

    async def execute(self, sql: str, *args: Any) -> None:
        """Run a statement on the store, one worker at a time. For creating tables."""
        _refuse_in_handler("app.execute", "ctx.stage or ctx.db")
        async with self._services() as services:
            await services.store.effects.execute(sql, args)

    async def publish(
        self,
        topic: str,
        payload: Any,
        id: MessageId | None = None,
        headers: Mapping[str, Any] | None = None,
        delay: Duration | None = None,
        if_unrouted: IfUnrouted = "keep",
        *,
        content_type: str | None = None,
        tx: Any = None,
        at: datetime | None = None,
        order_key: OrderKey | None = None,
    ) -> str:
        """Send a message, and return its id once the broker has it.

        Give an `id` that names the event: only then is sending it twice harmless. With `tx`, your
        own connection or session, the message goes to the outbox within your transaction.
        """
        _refuse_in_handler("app.publish", "ctx.publish")
        envelope = self._envelope(topic, payload, id, headers, content_type, if_unrouted)
        with publishing(self._definition, envelope.raw, direct=tx is None):
            if addition := self._addition(envelope, tx, delay, at, order_key):
                await addition.run(tx)
            else:
                async with self._services() as services:
                    await _send(envelope, services)
        return envelope.raw.message_id or ""

    def publish_sync(
        self,
        topic: str,
        payload: Any,
        id: MessageId | None = None,
        headers: Mapping[str, Any] | None = None,
        delay: Duration | None = None,
        if_unrouted: IfUnrouted = "keep",
        *,
        content_type: str | None = None,
        tx: Any = None,
        at: datetime | None = None,
        order_key: OrderKey | None = None,
    ) -> str:
        """`publish`, for code that cannot await. All threads share its connections."""
        _refuse_in_handler("app.publish_sync", "ctx.publish")
        envelope = self._envelope(topic, payload, id, headers, content_type, if_unrouted)
        with publishing(self._definition, envelope.raw, direct=tx is None):
            if addition := self._addition(envelope, tx, delay, at, order_key):
                addition.run_blocking(tx)
            else:
                background.run(self._definition, partial(_send, envelope))
        return envelope.raw.message_id or ""

    async def cancel(self, id: MessageId, *, tx: Any = None) -> None:
        """Remove this app's timers with this id: within your transaction `tx`, or else at once."""
        _refuse_in_handler("app.cancel", "ctx.cancel")
        if tx is not None:
            await OutboxChange(self._definition, Cancel(checked_id(id))).run(tx)
            return
        async with self._services() as services:
            await _cancel(checked_id(id), services)

    def cancel_sync(self, id: MessageId, *, tx: Any = None) -> None:
        """`cancel`, for code that cannot await."""
        _refuse_in_handler("app.cancel_sync", "ctx.cancel")
        if tx is not None:
            OutboxChange(self._definition, Cancel(checked_id(id))).run_blocking(tx)
        else:
            background.run(self._definition, partial(_cancel, checked_id(id)))

    def _envelope(
        self,
        topic: str,
        payload: Any,
        id: MessageId | None,
        headers: Mapping[str, Any] | None,
        content_type: str | None,
        if_unrouted: IfUnrouted,
    ) -> Envelope:
        id, limits = str(uuid4()) if id is None else id, self._definition.limits
        return envelope_for(topic, payload, id, headers, content_type, if_unrouted, limits)

    def _addition(
        self,
        envelope: Envelope,
        tx: Any,
        delay: Duration | None,
        at: datetime | None,
        order_key: OrderKey | None,
    ) -> OutboxChange | None:
        if tx is None and not delay and at is None and order_key is None:
            return None
        outgoing = for_outbox(envelope, delay, at, order_key)
        if tx is None:
            kind = "a delayed" if order_key is None else "an ordered"
            raise UsageError(f"app.publish: {kind} message waits in the outbox. Pass tx= too.")
        return OutboxChange(self._definition, outgoing)

    @asynccontextmanager
    async def running(
        self, *, lease: Duration = DEFAULT_LEASE, grace: Duration = RunOptions.grace
    ) -> AsyncIterator[Self]:
        """Run a worker beside the body of the `async with`, and stop it gracefully after."""
        options = RunOptions(
            lease=seconds(lease, "lease"), grace=seconds(grace, "grace", zero=True)
        )
        async with self, Worker(self._definition, options).running():
            yield self

    async def __aenter__(self) -> Self:
        """Keep connections open until the block ends. Without it, each call makes its own."""
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            self._open[loop] = Services(self._definition)
        self._entered[loop] += 1
        return self

    async def __aexit__(self, *exception: object) -> None:
        loop = asyncio.get_running_loop()
        self._entered[loop] -= 1
        if not self._entered[loop]:
            del self._entered[loop]
            await self._open.pop(loop).close()

    @asynccontextmanager
    async def _services(self) -> AsyncIterator[Services]:
        async with self:
            yield self._open[asyncio.get_running_loop()]


def definition_of(app: App) -> Definition:
    """For semel's own commands and test kit."""
    return app._definition


@contextmanager
def redirected(app: App, broker: str, store: str) -> Iterator[None]:
    """For the test kit: the app uses these URLs meanwhile, even if it has connections open."""
    own = app._definition, app._open, app._entered
    app._definition = replace(app._definition, broker=broker, store=store)
    app._open, app._entered = {}, Counter()
    try:
        yield
    finally:
        app._definition, app._open, app._entered = own


async def _send(envelope: Envelope, services: Services) -> None:
    refusal = await services.publisher.submit(envelope.raw, len(envelope.raw.body))
    if refusal and not (refusal.unrouted and envelope.drop_if_unrouted):
        raise PublishError(refusal.error)


async def _cancel(message_id: str, services: Services) -> None:
    store = await services.migrated_store()
    await store.outbox.cancel(message_id)


def _refuse_in_handler(call: str, instead: str) -> None:
    if ref := handling.get():
        raise UsageError(
            f"handler {ref.handler!r}: {call} would happen outside the message's transaction, "
            f"and again on every retry. Use {instead}."
        )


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
