"""Running an app within a test, one message at a time."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from operator import attrgetter
from tempfile import TemporaryDirectory
from types import EllipsisType
from typing import Any, Self
from uuid import uuid4

from semel.api.dead_letter import DeadLetter
from semel.api.definition import Definition
from semel.api.events import Kind, MessageRef
from semel.api.hooks import Hook, States
from semel.app import App, definition_of, redirected, share_services
from semel.brokers.contract import RawMessage
from semel.brokers.topics import matches
from semel.dedupe.contract import Transaction
from semel.dedupe.model import Row
from semel.errors import Duration, UsageError, seconds
from semel.messages import codecs
from semel.messages.envelope import decode_envelope, encode_envelope
from semel.messages.limits import Limits
from semel.messages.message import Message
from semel.messages.outcomes import Dead, Outcome, OutcomeName, Waiting
from semel.messages.outgoing import MessageId, instant
from semel.operations import outbox
from semel.testing.scratch_worker import (
    ScratchWorker,
    check_routed,
    in_environment,
    raw_message_for,
)

_WORST_FIRST: tuple[OutcomeName, ...] = ("dead", "waiting", "done", "duplicate", "skipped")


@dataclass(frozen=True)
class Result:
    """How one turn of a message ended."""

    outcome: OutcomeName
    handler: str
    topic: str
    message_id: str | None
    attempt: int
    """1 on the first run; 0 if the message was not claimed."""
    reason: str | None = None
    """Of a dead letter."""
    error: str | None = None
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    by_handler: Mapping[str, "Result"] = field(default_factory=dict, repr=False, compare=False)
    """From `deliver`: the result in each handler of the topic."""


@dataclass(frozen=True)
class Timer:
    """A message that was published with `delay=` or `at=`, and is neither sent nor cancelled."""

    id: str
    topic: str
    payload: Any
    headers: Mapping[str, Any]
    due_at: datetime
    """By the harness's clock."""


def result_of(ref: MessageRef, outcome: Outcome) -> Result:
    about = ref.handler, ref.topic, ref.message_id, ref.attempt
    result = partial(Result, outcome.name, *about)
    match outcome:
        case Dead(reason, error, cause):
            return result(reason, error, cause)
        case Waiting(error=error, cause=cause):
            return result(None, error, cause)
    return result()


def first_turn(delivered: Result, since: Sequence[Result]) -> Result:
    """An ordered message is acknowledged before it runs. If it has run since, that result."""
    if (delivered.outcome, delivered.attempt) != ("waiting", 0):
        return delivered
    about = attrgetter("handler", "topic", "message_id")
    return next((one for one in since if one.attempt and about(one) == about(delivered)), delivered)


def worst_of(results: Sequence[Result]) -> Result:
    """One result for several handlers, so that a failure in any of them fails an assertion."""
    worst = min(results, key=lambda one: (_WORST_FIRST.index(one.outcome), one.handler))
    return replace(worst, by_handler={one.handler: one for one in results})


def message_of(raw: RawMessage, limits: Limits) -> Message:
    decode = partial(codecs.parse, raw.body, codecs.syntax_of(raw.content_type), limits)
    id = raw.message_id or ""
    return Message(id, raw.topic, raw.body, raw.headers, raw.content_type, decode)


_settled: ContextVar[Result] = ContextVar("semel.testing.settled")
"""Within a delivery's task: how it ended."""


class Harness:
    """Runs the app's real worker on a scratch broker and store, for the span of `async with`.

    `state` replaces what the lifespans yield; they still run. `store` is a URL to use, as
    it is, instead of a new SQLite file. No call waits for longer than `timeout`.
    `now` is where its clock starts, for schedules and for `at=`.
    """

    def __init__(
        self,
        app: App,
        *,
        state: Any = ...,
        store: str | None = None,
        timeout: Duration = 60,
        now: datetime | None = None,
    ) -> None:
        if not isinstance(app, App):
            raise UsageError(f"Harness got a {type(app).__name__}. Pass the semel App.")
        self._app = app
        self._state = state
        self._store = store
        self._timeout = seconds(timeout, "timeout")
        self._start = None if now is None else instant(now, "now")
        self._opened: ScratchWorker | None = None
        self.results: list[Result] = []
        """Every result so far, in order: also of retries, and of messages that handlers sent."""

    async def __aenter__(self) -> Self:
        if self._opened:
            raise UsageError("this Harness is already running. Make another.")
        self.results = []
        self._published: list[Message] = []
        self._delivered: Counter[bytes] = Counter()
        """The test's own messages, encoded, that have yet to be told from the app's."""
        self._under_way: dict[object, tuple[bytes, dict[str, Result]]] = {}
        """Each message that is being delivered, encoded, and its results so far by handler."""
        self._collecting = asyncio.Lock()
        async with AsyncExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory(prefix="semel-harness-"))
            urls = f"sqlite:///{folder}/broker.db", self._store or f"sqlite:///{folder}/store.db"
            stack.enter_context(in_environment(*urls))
            stack.enter_context(redirected(self._app, *urls))
            scratch_worker = ScratchWorker(
                _with_state(self._definition(), self._state), self._timeout, start=self._start
            )
            share_services(self._app, scratch_worker.services)  # so its clock hears `app.messages`
            scratch_worker.events.listen(self._on_settled, "settled")
            scratch_worker.events.listen(self._on_enqueued, "enqueued")
            scratch_worker.events.listen(self._on_acknowledged, "acknowledged")
            await stack.enter_async_context(scratch_worker.running())
            self._opened, self._stack = scratch_worker, stack.pop_all()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._opened = None
        await self._stack.aclose()

    def _definition(self) -> Definition:
        definition = definition_of(self._app)
        if definition.provider and not self._store:
            raise UsageError(
                f"app {definition.name!r} is a Django project's. Use semel.django.testing.Harness."
            )
        return definition

    async def deliver(
        self,
        topic: str,
        payload: Any,
        id: MessageId | EllipsisType | None = ...,
        headers: Mapping[str, Any] | None = None,
        *,
        content_type: str | None = None,
    ) -> Result:
        """Send a message, and return once it, and all that it sets off, has been handled.

        It gets a new id unless given one; with `id=None` it has none. Bytes are sent as they are.
        If several handlers take it, the result is the worst, and `by_handler` has them all.
        """
        raw = raw_message_for(
            topic, payload, str(uuid4()) if id is ... else id, headers, content_type
        )
        [result] = await self._deliver(topic, [raw], self._scratch_worker.send)
        return result

    async def deliver_batch(
        self, topic: str, payloads: Iterable[Any], ids: Iterable[MessageId] | None = None
    ) -> list[Result]:
        """As `deliver`, for messages that arrive together, as a batch handler would gather them."""
        payloads = list(payloads)
        ids = [str(uuid4()) for _ in payloads] if ids is None else list(ids)
        if len(ids) != len(payloads):
            raise UsageError(
                f"deliver_batch got {len(payloads)} payloads and {len(ids)} ids. Give one for each."
            )
        raws = [
            raw_message_for(topic, *pair, None, None) for pair in zip(payloads, ids, strict=True)
        ]
        return await self._deliver(topic, raws, self._scratch_worker.send_together)

    async def _deliver(
        self, topic: str, raws: list[RawMessage], send: Callable[..., Awaitable[None]]
    ) -> list[Result]:
        check_routed(definition_of(self._app), topic)
        calls: dict[object, tuple[bytes, dict[str, Result]]]
        calls = {object(): (encode_envelope(raw), {}) for raw in raws}
        earlier = len(self.results)
        self._delivered.update(encoded for encoded, _ in calls.values())
        self._under_way |= calls
        try:
            await send(*raws)
            await self._rest()
        finally:
            for call in calls:
                del self._under_way[call]
        since = self.results[earlier:]
        return [
            worst_of([first_turn(one, since) for one in results.values()])
            for _, results in calls.values()
        ]

    @property
    def now(self) -> datetime:
        """The time on its clock, which only `advance` moves."""
        return self._scratch_worker.clock.now

    async def advance(self, duration: Duration) -> None:
        """Let time pass for retries, timers, ticks, steps and TTLs. Nothing runs until `drain`."""
        await self._scratch_worker.clock.advance(seconds(duration, "advance", zero=True))

    async def drain(self) -> list[Result]:
        """Run all that is due by now, and return its results. It waits for nothing that is not."""
        earlier = len(self.results)
        with self._scratch_worker.clock.releasing():
            await self._rest()
        return self.results[earlier:]

    def published(self, topic: str = "#") -> list[Message]:
        """What the app has sent so far on a topic, which may have wildcards."""
        return [message for message in self._published if matches(topic, message.topic)]

    async def scheduled(self, topic: str = "#") -> list[Timer]:
        """The pending timers on a topic, which may have wildcards, soonest first."""
        worker, timers = self._scratch_worker, []
        ids = {one.message_id: 0 async for one in outbox.listing(worker.services) if one.timer_at}
        for id in ids:
            for queued in await worker.services.store.outbox.find(id):
                if queued.timer_at and matches(topic, queued.topic):
                    raw = decode_envelope(queued.envelope or b"").raw
                    message = message_of(raw, definition_of(self._app).limits)
                    facts = id, raw.topic, message.payload, message.headers
                    timers.append(Timer(*facts, worker.clock.due_time(queued)))
        return sorted(timers, key=attrgetter("due_at"))

    async def dead_letters(self) -> list[DeadLetter]:
        """Oldest first."""
        worker = self._scratch_worker
        found = await worker.dead_letters()
        return [replace(one, died_at=worker.clock.time_of(one.died_at)) for one in found]

    async def fetch(self, sql: str, *args: Any) -> list[Any]:
        """Query the store. Each row is a tuple that can also be read by column name."""
        async with self._transaction() as transaction:
            rows = await transaction.fetch(sql, args)
        return [Row.named(row, list(row.keys())) if hasattr(row, "keys") else row for row in rows]

    async def fetchval(self, sql: str, *args: Any) -> Any:
        """The first value of the first row, or None."""
        async with self._transaction() as transaction:
            return await transaction.fetchval(sql, args)

    async def execute(self, sql: str, *args: Any) -> None:
        """Write to the store, to prepare a test."""
        await self._scratch_worker.services.store.effects.execute(sql, args)

    @property
    def _scratch_worker(self) -> ScratchWorker:
        if not self._opened:
            raise UsageError("this Harness is not running. Use it within `async with`.")
        return self._opened

    @asynccontextmanager
    async def _transaction(self) -> AsyncIterator[Transaction]:
        transaction = await self._scratch_worker.services.store.effects.begin()
        try:
            yield transaction
        finally:
            await transaction.rollback()

    async def _rest(self) -> None:
        await self._scratch_worker.rest()
        await self._collect()

    async def _collect(self) -> None:
        async with self._collecting:
            for raw in await self._scratch_worker.published():
                if self._delivered[encoded := encode_envelope(raw)]:
                    self._delivered[encoded] -= 1
                else:
                    self._published.append(message_of(raw, definition_of(self._app).limits))

    def _on_settled(self, kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
        self.results.append(result := result_of(ref, outcome))
        _settled.set(result)

    def _on_enqueued(self, kind: Kind, ref: MessageRef, detail: object) -> None:
        _settled.set(Result("waiting", ref.handler, ref.topic, ref.message_id, 0))

    def _on_acknowledged(self, kind: Kind, ref: MessageRef, raw: RawMessage) -> None:
        acknowledged = encode_envelope(raw)
        for encoded, results in self._under_way.values():
            if ref.handler not in results and encoded == acknowledged:
                results[ref.handler] = _settled.get()
                return


def _with_state(app: Definition, state: Any) -> Definition:
    @asynccontextmanager
    async def lifespan() -> AsyncIterator[Any]:
        async with AsyncExitStack() as stack:
            await States().enter(app.lifespans, stack)
            yield state

    return app if state is ... else replace(app, lifespans=[Hook(lifespan)])
