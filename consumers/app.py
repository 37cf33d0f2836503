"""The app: where handlers are registered, and messages published from outside a handler."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Self, Unpack
from uuid import uuid4

from msgspec.structs import asdict

from semel.api.definition import Definition
from semel.api.events import handling
from semel.api.handler import DEFAULTS, Options, check_name, check_options, is_count
from semel.api.router import Place, Registration, Registry
from semel.dedupe.model import Cancel, Outgoing
from semel.errors import Duration, PublishError, UsageError, seconds
from semel.integrations import background
from semel.integrations.transactions import OutboxChange
from semel.messages.envelope import Envelope
from semel.messages.limits import Limits
from semel.messages.outgoing import (
    IfUnrouted,
    MessageId,
    OrderKey,
    checked_id,
    envelope_for,
    for_outbox,
)
from semel.messages.propagation import checked_names
from semel.monitoring.tracing import publishing
from semel.operations.dead_letters import DeadLetters
from semel.operations.erase import Erasure, erase
from semel.operations.rewind import Rewind, rewind
from semel.operations.selection import Moment
from semel.operations.steering import Messages
from semel.runtime.services import DEFAULT_LEASE, Services
from semel.runtime.worker import RunOptions, Worker

_LIMITS = Limits()


class App(Registry):
    """A set of handlers, with their broker and store. An app with no handlers is a producer.

    `broker` and `store` are URLs, and default to SEMEL_BROKER and SEMEL_STORE. If neither is set,
    both are SQLite files in `./.semel`. `propagate` names the headers that are copied from a
    message to everything that its handler publishes and logs. Any handler option given here is the
    default for all handlers.
    """

    def __init__(
        self,
        name: str,
        *,
        broker: str | None = None,
        store: str | None = None,
        exchange: str = "semel",
        trim: bool | Duration = False,
        schema: str = "semel",
        pool_size: int = 10,
        propagate: Iterable[str] = (),
        max_body: int = _LIMITS.max_body,
        max_nesting: int = _LIMITS.max_nesting,
        max_step_result: int = _LIMITS.max_step_result,
        **defaults: Unpack[Options],
    ) -> None:
        check_name(name, "Give the App one")
        check_options(defaults, others=App.__init__.__kwdefaults__ or ())
        if not re.fullmatch(r"[a-z_][a-z0-9_]{0,39}", schema):
            raise UsageError(f"schema={schema!r} is not valid. Use a-z, digits and _, up to 40.")
        limits = Limits(max_body, max_nesting, max_step_result)
        for option, value in {"pool_size": pool_size, **asdict(limits)}.items():
            if not is_count(value):
                raise UsageError(
                    f"{option}={value!r} is not valid. Give a whole number above zero."
                )
        self._definition = Definition(
            *(name, broker, store, exchange, _trimming_age(trim), schema, pool_size, limits),
            checked_names(propagate),
        )
        self._defaults = DEFAULTS | defaults
        self._open: dict[asyncio.AbstractEventLoop, Services] = {}
        self._entered: Counter[asyncio.AbstractEventLoop] = Counter()

    @property
    def name(self) -> str:
        """The app's name, which is part of its queue names and dedupe keys."""
        return self._definition.name

    @property
    def dead_letters(self) -> DeadLetters:
        """List, edit, replay and discard dead letters, as `semel dlq` does."""
        return DeadLetters(self._services)

    @property
    def messages(self) -> Messages:
        """List, inspect, retry and abort messages, as the commands of those names do."""
        return Messages(self._services)

    def _register(self, registration: Registration) -> None:
        registration(Place(self, self._definition, self._defaults))

    async def execute(self, sql: str, *args: Any) -> None:
        """Run a statement on the store, one worker at a time. Use it to create your tables."""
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
        """Send a message, and return its id once the broker has confirmed it.

        Give an `id` that names the event, since only then is sending it twice harmless. If you pass
        your own connection or session as `tx`, the message is written to the outbox in your
        transaction, and a worker sends it after you commit. `delay`, `at` and `order_key` need
        `tx`. Inside a handler, use `ctx.publish`.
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
        """The blocking form of `publish`. It is thread-safe, and keeps its connections open."""
        _refuse_in_handler("app.publish_sync", "ctx.publish")
        envelope = self._envelope(topic, payload, id, headers, content_type, if_unrouted)
        with publishing(self._definition, envelope.raw, direct=tx is None):
            if addition := self._addition(envelope, tx, delay, at, order_key):
                addition.run_blocking(tx)
            else:
                background.run(self._definition, partial(_send, envelope))
        return envelope.raw.message_id or ""

    async def cancel(self, id: MessageId, *, tx: Any = None) -> None:
        """Cancel the app's delayed messages with this id: in your transaction `tx`, or at once."""
        _refuse_in_handler("app.cancel", "ctx.cancel")
        if tx is not None:
            await self._outbox_change(Cancel(checked_id(id))).run(tx)
            return
        async with self._services() as services:
            await _cancel(checked_id(id), services)

    def cancel_sync(self, id: MessageId, *, tx: Any = None) -> None:
        """The blocking form of `cancel`."""
        _refuse_in_handler("app.cancel_sync", "ctx.cancel")
        if tx is not None:
            self._outbox_change(Cancel(checked_id(id))).run_blocking(tx)
        else:
            background.run(self._definition, partial(_cancel, checked_id(id)))

    async def rewind(self, handler: str, *, to: Moment, dry_run: bool = False) -> Rewind:
        """Have a handler process its streams again, from a time or from the "beginning"."""
        _refuse_in_handler("app.rewind", "it outside of handlers")
        async with self._services() as services:
            return await rewind(services, handler, to, dry_run=dry_run)

    async def erase(
        self, containing: str, *, discard: bool = False, dry_run: bool = False
    ) -> Erasure:
        """Remove from the store the data of every message that contains this text.

        A message that is not yet done is removed only if you pass `discard=True`.
        """
        _refuse_in_handler("app.erase", "it outside of handlers")
        async with self._services() as services:
            return await erase(services, containing, discard=discard, dry_run=dry_run)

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
        return self._outbox_change(outgoing)

    def _outbox_change(self, change: Outgoing | Cancel) -> OutboxChange:
        return OutboxChange(self._definition, change)

    @asynccontextmanager
    async def running(
        self, *, lease: Duration = DEFAULT_LEASE, grace: Duration = RunOptions.grace
    ) -> AsyncIterator[Self]:
        """Run a worker during an `async with` block, and stop it gracefully when the block ends."""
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


def share_services(app: App, services: Services) -> None:
    """For the test kit, within `redirected`: the app uses these connections, and closes none."""
    loop = asyncio.get_running_loop()
    app._open[loop], app._entered[loop] = services, 1


def _trimming_age(trim: bool | Duration) -> float | None:
    if trim in (False, None):
        return None
    return 0.0 if trim is True else seconds(trim, "trim", zero=True)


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
