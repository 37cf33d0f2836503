"""One run of a crash test, in a process of its own."""

import asyncio
import faulthandler
import logging
import os
import signal
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import msgspec

from semel.api.dead_letter import DeadLetter
from semel.api.events import Kind, MessageRef
from semel.app import App, definition_of, redirected
from semel.brokers.contract import RawMessage
from semel.drivers.text import describe
from semel.errors import NonRetryable, SemelError, UsageError
from semel.messages.envelope import encode_envelope
from semel.messages.limits import Limits
from semel.messages.outcomes import Done
from semel.monitoring.logs import configure_logging
from semel.monitoring.tracing import trace_headers
from semel.operations.jsonable import readable
from semel.runtime.services import Services
from semel.testing.crashes.boundaries import Boundary, Trail
from semel.testing.crashes.connections import Connection, ConnectionWatch
from semel.testing.crashes.inputs import Imported, Script, load_source
from semel.testing.crashes.scratch import Project, Urls, database_at
from semel.testing.crashes.tables import Table
from semel.testing.harness import message_of
from semel.testing.scratch_worker import TO_START, ScratchWorker, check_routed, in_environment

_FIRST, _SUCCESSOR = "crashtest-first", "crashtest-successor"
_BEFORE_A_TICK = timedelta(days=1)
"""A time within the test's own would be taken for a reading of the clock, and not compared."""
_BEFORE_GIVING_UP = 3.0
"""Seconds past the timeout, in which an event loop that still turns can say what is stuck."""


@dataclass(frozen=True)
class Job:
    """What one process is to do."""

    source: Imported | str
    project: Project | None
    urls: Urls
    raw_messages: Script
    timeout: float
    prepare: bool = False
    """Only check app and messages, and ready the store that all other runs get a copy of."""
    survey: bool = False
    """Also note the tables as the app starts with them, and the handlers' own connections."""
    kill_at: Boundary | None = None
    resume_after: int | None = None
    """For a successor: how many messages the killed process had sent."""
    began: datetime = field(default_factory=lambda: datetime.now(UTC))
    """The same for all runs of a test, so that they get the same ticks."""


@dataclass
class Ending:
    """What came of it."""

    fault: str | None = None
    is_wrong_use: bool = False
    killed_after: int | None = None
    """If it was killed where it should be: how many messages it had sent."""
    crossed: list[Boundary] = field(default_factory=list)
    commits: int = 0
    tables: list[Table] = field(default_factory=list)
    published: dict[str, list[Any]] = field(default_factory=dict)
    dead_letters: list[DeadLetter] = field(default_factory=list)
    observed: Any = None
    tables_at_start: list[Table] = field(default_factory=list)
    connections: list[Connection] = field(default_factory=list)
    log: list[str] = field(default_factory=list)


def perform(job: Job, leave: Callable[[Ending], None]) -> None:
    """`leave` is given the ending, as the last thing that the process does."""
    configure_logging("text", "WARNING")
    _watch(max(job.timeout, TO_START))
    try:
        broker, store, _ = job.urls
        with in_environment(broker, store):
            watch = ConnectionWatch(store) if job.survey else None
            if job.project:
                job.project.enter(job.urls)
            app = load_source(job.source)
            with redirected(app, broker, store):
                if job.prepare and job.project:
                    faulthandler.cancel_dump_traceback_later()  # migrations take what they take
                    job.project.prepare()
                work = _prepare(app, job) if job.prepare else _Run(app, job, leave).to_end(watch)
                # Not `asyncio.run`, which would wait for a handler that hangs. Nor uvloop, if the
                # app has chosen it, whose writes the watch would not see.
                leave(asyncio.SelectorEventLoop().run_until_complete(work))
    except BaseException as error:
        if not isinstance(error, SemelError):
            logging.getLogger("semel").exception("the run failed")
        leave(Ending(fault=describe(error), is_wrong_use=isinstance(error, UsageError)))


def _watch(timeout: float) -> None:
    """End the process, with its stacks in the log, unless this is called again in time."""
    faulthandler.dump_traceback_later(timeout + _BEFORE_GIVING_UP, exit=True, file=2)


async def _prepare(app: App, job: Job) -> Ending:
    definition = definition_of(app)
    if definition.provider and not job.project:
        raise UsageError(
            f"app {app.name!r} is a Django project's. Run `manage.py semel crashtest`."
        )
    if not any(handler.schedule for handler in definition.handlers.values()):
        job.raw_messages.check_not_empty()
    for place, raw in job.raw_messages.items():
        try:
            check_routed(definition, raw.topic)
        except UsageError as error:
            raise UsageError(f"{place}: {error}") from None
    async with Services(definition) as services:
        await services.store.migrate()
    await database_at(job.urls.store).forget_semel(definition.schema)
    return Ending()


class _Run:
    def __init__(self, app: App, job: Job, leave: Callable[[Ending], None]) -> None:
        self._app = app
        self._job = job
        self._leave = leave
        self._trail = Trail()
        self._ending = Ending(crossed=self._trail.crossed)
        self._sent = job.resume_after or 0
        process = _FIRST if job.resume_after is None else _SUCCESSOR
        self._scratch_worker = ScratchWorker(
            definition_of(app), job.timeout, process, start=job.began, ticking=False
        )
        self._scratch_worker.events.listen(self._at_boundary)

    async def to_end(self, watch: ConnectionWatch | None) -> Ending:
        scratch_worker, job, ending = self._scratch_worker, self._job, self._ending
        if job.resume_after is not None:
            await scratch_worker.services.store.workers.deregister(_FIRST)
        _watch(max(job.timeout, TO_START))
        if watch:
            watch.follow(scratch_worker.events)
        async with self._app, scratch_worker.running():
            if watch:
                ending.tables_at_start = await self._tables()
            # One at a time, or an app whose result depends on their order would never repeat it.
            for send, before_timers in self._inputs()[self._sent :]:
                await self._finish(timers=not before_timers)
                self._sent += 1
                await send()
            await self._finish(timers=True)
            _watch(max(job.timeout, TO_START))
            ending.dead_letters = await scratch_worker.dead_letters()
            ending.published = self._by_topic(await scratch_worker.published())
        ending.tables = await self._tables()
        ending.connections = sorted(watch.used) if watch else []
        return ending

    def _inputs(self) -> Sequence[tuple[Callable[[], Awaitable[None]], bool]]:
        """The messages, then one tick of each schedule; and whether each comes before timers."""
        worker, script = self._scratch_worker, self._job.raw_messages
        after = self._job.began + _BEFORE_A_TICK
        return [
            (partial(worker.send, raw), place in script.before_timers)
            for place, raw in script.items()
        ] + [
            (partial(worker.tick, name, handler.schedule.next_after(after)), False)
            for name, handler in definition_of(self._app).handlers.items()
            if handler.schedule
        ]

    async def _tables(self) -> list[Table]:
        project, urls, schema = self._job.project, self._job.urls, definition_of(self._app).schema
        tables = await database_at(urls.store).tables(schema)
        for name, url in urls.others.items():
            tables += [one.within(name) for one in await database_at(url).tables(schema)]
        return project.compared(tables, urls) if project else tables

    async def _finish(self, *, timers: bool) -> None:
        _watch(self._job.timeout)
        await self._scratch_worker.finish(timers=timers)

    def _at_boundary(self, kind: Kind, ref: MessageRef, detail: Any) -> None:
        if isinstance(detail, Done):
            self._ending.commits += 1
        if self._trail.cross(kind, ref, detail) == self._job.kill_at:
            self._leave(Ending(killed_after=self._sent))
            os.kill(os.getpid(), signal.SIGKILL)

    def _by_topic(self, published: list[RawMessage]) -> dict[str, list[Any]]:
        """The app's own messages, each once: a relay may send one twice."""
        given = {encode_envelope(_untraced(raw)) for raw in self._job.raw_messages.values()}
        distinct = {encode_envelope(raw): raw for raw in map(_untraced, published)}
        by_topic: dict[str, list[Any]] = {}
        for encoded, raw in distinct.items():
            if encoded not in given:
                by_topic.setdefault(raw.topic, []).append(_published(raw))
        return by_topic


def _untraced(raw: RawMessage) -> RawMessage:
    names = trace_headers()
    return msgspec.structs.replace(
        raw, headers={k: v for k, v in raw.headers.items() if k not in names}
    )


def _published(raw: RawMessage) -> dict[str, Any]:
    payload = readable(raw.body)
    with suppress(NonRetryable):
        payload = message_of(raw, Limits()).payload
    headers = {"headers": raw.headers} if raw.headers else {}
    return {"id": raw.message_id, "payload": payload, **headers}
