"""`semel.testing.Harness` for a Django test: with nothing to await, and on its connections."""

import asyncio
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping
from contextlib import ExitStack, asynccontextmanager, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from types import EllipsisType
from typing import Any, Protocol, Self, TypeVar

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.core import mail
from django.db import connections

from semel import testing
from semel.api import threads
from semel.api.dead_letter import DeadLetter
from semel.api.definition import Definition
from semel.api.events import MessageRef
from semel.brokers.topics import matches
from semel.dedupe.model import Outgoing
from semel.django.project import definition_in
from semel.django.settings import configured
from semel.django.testing.nesting import NestedProvider, SharedConnections
from semel.errors import Duration, UsageError
from semel.messages.envelope import decode_envelope
from semel.messages.message import Message
from semel.messages.outgoing import MessageId
from semel.testing import Result, Timer
from semel.testing.harness import message_of

T = TypeVar("T")


class _Run(Protocol):
    def __call__(self, work: Coroutine[Any, Any, T], /) -> T: ...


class Harness:
    """Runs the project's handlers in the test's own transaction, for the span of `with`.

    The worker runs only within a call of the harness. The options are those of
    `semel.testing.Harness`.
    """

    def __init__(
        self, *, state: Any = ..., timeout: Duration = 60, now: datetime | None = None
    ) -> None:
        self._app = configured().app
        self._inner = _AsyncHarness(self._app, state=state, timeout=timeout, now=now)
        self._loop: asyncio.Runner | None = None

    def __enter__(self) -> Self:
        if self._loop:
            raise UsageError("this Harness is already running. Make another.")
        _check_is_in_plain_test()
        self._unsent: list[Outgoing] = []
        """What the test's own code has published, until the next `deliver` or `drain`."""
        self._timers: set[str] = set()
        """The ids of the timers that have a stand-in."""
        outers = {connection.alias: connection for connection in connections.all()}
        definition_in(self._app).connection().cursor().close()  # the test must be allowed to
        with ExitStack() as stack:
            for connection in outers.values():
                connection.inc_thread_sharing()
                stack.callback(connection.dec_thread_sharing)
            loop = stack.enter_context(asyncio.Runner(loop_factory=asyncio.new_event_loop))
            running = self._inner.running(outers)
            loop.run(running.__aenter__())
            stack.callback(lambda: loop.run(running.__aexit__(None, None, None)))
            self._loop, self._stack = loop, stack.pop_all()
        return self

    def __exit__(self, kind: object, *exception: object) -> None:
        with self._stack:
            try:
                if self._timers and not (
                    kind or definition_in(self._app).connection().needs_rollback
                ):
                    self._take_outbox()
            finally:
                self._loop = None

    def deliver(
        self,
        topic: str,
        payload: Any,
        id: MessageId | EllipsisType | None = ...,
        headers: Mapping[str, Any] | None = None,
        *,
        content_type: str | None = None,
    ) -> Result:
        """Send a message, and return once it, and all that it sets off, has been handled."""
        with self._call(runs_handlers=True) as run:
            run(self._inner.rest())
            return run(self._inner.deliver(topic, payload, id, headers, content_type=content_type))

    def deliver_batch(
        self, topic: str, payloads: Iterable[Any], ids: Iterable[MessageId] | None = None
    ) -> list[Result]:
        """As `deliver`, for messages that arrive together, as a batch handler would gather them."""
        payloads, ids = list(payloads), None if ids is None else list(ids)  # they may be queries
        with self._call(runs_handlers=True) as run:
            run(self._inner.rest())
            return run(self._inner.deliver_batch(topic, payloads, ids))

    def drain(self) -> list[Result]:
        """Run what the test's own code has published, and all that is due. Returns the results."""
        earlier = len(self.results)
        with self._call(runs_handlers=True) as run:
            run(self._inner.drain())
        return self.results[earlier:]

    def advance(self, duration: Duration) -> None:
        """Let time pass for retries, timers, ticks, steps and TTLs. Nothing runs until `drain`."""
        with self._call() as run:
            run(self._inner.advance(duration))

    def published(self, topic: str = "#") -> list[Message]:
        """What handlers and the test's own code have published on a topic or a wildcard."""
        with self._call() as run:
            run(self._inner.collect())
        limits = definition_in(self._app).limits
        unsent = (decode_envelope(one.envelope).raw for one in self._unsent)
        return self._inner.published(topic) + [
            message_of(raw, limits) for raw in unsent if matches(topic, raw.topic)
        ]

    def scheduled(self, topic: str = "#") -> list[Timer]:
        """The pending timers on a topic, which may have wildcards, soonest first."""
        with self._call() as run:
            return run(self._inner.scheduled(topic))

    def dead_letters(self) -> list[DeadLetter]:
        """Oldest first."""
        with self._call() as run:
            return run(self._inner.dead_letters())

    @property
    def results(self) -> list[Result]:
        """Every result so far, in order: also of retries, and of messages that handlers sent."""
        return self._inner.results

    @property
    def now(self) -> datetime:
        """The time on its clock, which only `advance` moves."""
        return self._inner.now

    @contextmanager
    def _call(self, *, runs_handlers: bool = False) -> Iterator[_Run]:
        """Moves what the test's own code did to the outbox into the scratch store.

        Between calls, each pending timer has a stand-in in the test's outbox, with no envelope. So
        a view cancels it as in production, and a rollback undoes that.
        """
        if not self._loop:
            raise UsageError("this Harness is not running. Use it within `with`.")
        run, rows = self._loop.run, self._take_outbox()
        cancelled = self._timers - {one.message_id for one in rows if not one.envelope}
        added, self._timers = [one for one in rows if one.envelope and one.delay], set()
        self._unsent += [one for one in rows if not one.delay]
        if runs_handlers:
            added, self._unsent = self._unsent + added, []
        try:
            run(self._inner.change_outbox(cancelled, added))
            if runs_handlers:
                self._inner.shared.is_free.set()
            yield run
        finally:
            self._inner.shared.is_free.clear()
            self._add_stand_ins({timer.id for timer in run(self._inner.scheduled())})

    def _take_outbox(self) -> list[Outgoing]:
        definition = definition_in(self._app)
        connection = definition.connection()
        connection.validate_no_broken_transaction()
        connection.ensure_connection()
        with connection.wrap_database_errors:
            return definition.unconnected_guest().take_outbox(connection.connection)

    def _add_stand_ins(self, ids: set[str]) -> None:
        definition = definition_in(self._app)
        outbox, guest = definition.unconnected_store().outbox, definition.unconnected_guest()
        for id in ids:
            addition = outbox.addition(Outgoing("", id, b"", delay=1))
            guest.execute(definition.connection().connection, *addition)
        self._timers = ids


class _AsyncHarness(testing.Harness):
    @asynccontextmanager
    async def running(self, outers: Mapping[str, Any]) -> AsyncIterator[None]:
        """`outers` are the test's connections. Every thread that runs the app's code gets them."""
        self.shared = SharedConnections(outers)
        threads.around.set(self.shared.call_in_turn)
        async with ThreadSensitiveContext():
            await sync_to_async(self.shared.adopt)()
            async with self:
                yield

    def _definition(self) -> Definition:
        def provider(app: Any, store: Any) -> Any:
            return nullcontext(NestedProvider(app, store, self.shared))

        return replace(definition_in(self._app), provider=provider)

    async def change_outbox(self, cancelled: Iterable[str], added: list[Outgoing]) -> None:
        worker = self._scratch_worker
        store = worker.services.store
        for id in cancelled:
            await store.outbox.cancel(id)
        worker.clock.note_delays("handled", MessageRef("", "", None), list(added))
        for outgoing in added:
            await store.effects.execute(*store.outbox.addition(outgoing))

    async def rest(self) -> None:
        await self._rest()

    async def collect(self) -> None:
        await self._collect()


def _check_is_in_plain_test() -> None:
    if not hasattr(mail, "outbox"):  # which every test runner for Django sets up
        raise UsageError(
            "Harness takes the messages out of the database's outbox, and this is no test run. "
            "Use it under `manage.py test` or pytest-django."
        )
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise UsageError("Harness blocks, and this test is async. Make the test a plain `def`.")
