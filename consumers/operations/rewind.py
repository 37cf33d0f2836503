"""Having a handler read its streams again, as to rebuild a projection.

The handler is paused and comes to rest. Its group moves back, which also stops any trimming of what
it will need. Then its records are forgotten, and it resumes. Each step is safe to repeat.
"""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec.structs import replace

from semel.api.handler import Handler, unread_name
from semel.brokers.contract import History
from semel.dedupe.model import (
    ABORTED,
    Bookmark,
    Claimant,
    ClaimRequest,
    Counts,
    Filter,
    FlowControl,
)
from semel.drivers.text import counted
from semel.errors import SemelError, UsageError
from semel.operations import handlers
from semel.operations.rewind_progress import RewindProgress, describe_unfinished, progress_in
from semel.operations.rewind_survey import Page, Survey
from semel.operations.selection import Moment, Phases, time_of_moment, unwatched_phases
from semel.operations.status import WorkerStatus, registrations, subscription_of, workers
from semel.runtime.deploys import Deploy
from semel.runtime.services import Services

BEGINNING = "beginning"

_POLL = 0.1
_TO_REST = 60.0
"""Seconds that workers get to come to rest, beyond the handler's timeout."""
_ANY_LEASE = 1e9
_GONE_WORKERS = 1000


@dataclass(frozen=True)
class Rewind:
    """What a rewind did, or would do."""

    handler: str
    to: str
    """The exact time, or "beginning"."""
    messages: int
    """Done messages that are forgotten, and take effect again."""
    unrecorded: int
    """Messages that take effect too, as their records have expired or they never had any."""
    steps: Mapping[str, int]
    """By the step's name, how many logged external calls are made again."""
    skipped: Mapping[str, int]
    """How many messages do not run again, by a sentence that says why."""
    consequences: Sequence[str]
    """All of that in sentences, for whoever has to agree to it."""
    warnings: Sequence[str]
    continued: bool
    """Whether an earlier try was cut short. The counts are then of what it left."""
    paused: bool
    """Whether the handler stays paused, since it was paused before."""


async def rewind(
    services: Services,
    name: str,
    to: Moment,
    *,
    dry_run: bool = False,
    confirm: Callable[[Rewind], None] | None = None,
    phases: Phases = unwatched_phases,
) -> Rewind:
    """`confirm` is shown what will happen, and may raise to prevent it."""
    rewinder = _Rewinder(services, services.definition.handler(name), phases)
    await rewinder.prepare(to)
    if dry_run or confirm:
        plan = await rewinder.plan()
        if dry_run or not confirm:
            return plan
        confirm(plan)
    return await rewinder.run()


class _Rewinder:
    _progress: RewindProgress
    _earlier: RewindProgress | None

    def __init__(self, services: Services, handler: Handler, phases: Phases) -> None:
        self._services = services
        self._phases = phases
        self._handler = handler
        self._name = handler.name
        self._histories = _histories_of(services, handler)
        self._version = 0
        self._continues = False

    async def prepare(self, to: Moment) -> None:
        """Refuse what cannot be done, and take up an unfinished rewind if there is one."""
        store = await self._services.migrated_store()
        await self._check_setup()
        await self._workers()
        since = await self._time_of(to)
        given = to if isinstance(to, str) else _spelled(since)
        bookmark = (await store.schedules.read())[0].get(self._name, Bookmark())
        earlier, self._version = progress_in(bookmark), bookmark.version
        if earlier and earlier.cutoff:
            if given != earlier.to and since != earlier.since:
                raise SemelError(describe_unfinished(self._name, earlier.to))
            self._progress, self._continues = earlier, True
        else:
            self._progress = RewindProgress(given, since, await self._resumes(earlier))
        self._earlier = earlier

    async def plan(self) -> Rewind:
        survey = self._survey()
        async for _ in self._pages(survey, "Reading the streams"):
            pass
        survey.to_withdraw()  # which refuses a blocked key
        return await self._report(survey)

    async def run(self) -> Rewind:
        # Asked again, since the handler may have been paused while the question stood.
        await self._save(replace(self._progress, resumes=await self._resumes(self._earlier)))
        try:
            await handlers.pause(self._services, self._name)
            with self._phases("Waiting for the workers"):
                await self._until_at_rest()
            await self._fence_dead_workers()
            before = await self._protect_duplicates()
        except BaseException:
            if not self._continues:
                with suppress(SemelError):
                    await self._end()
            raise
        if not self._continues:
            await self._save(replace(self._progress, cutoff=await self._services.store.now()))
        await self._move_back()
        await self._forget()
        await self._move_back()  # again, in case a worker that had been given up has read since
        await self._end()
        return await self._report(before)

    # The steps, in order

    async def _until_at_rest(self) -> None:
        version = (await self._control()).version
        give_up = time.monotonic() + self._handler.timeout + _TO_REST
        while busy := await self._busy_workers(version) or await self._readers_of_unread():
            if not (await self._control()).paused:
                raise SemelError(f"someone has resumed handler {self._name!r}. Rewind it again.")
            if time.monotonic() > give_up:
                raise SemelError(
                    f"handler {self._name!r} does not come to rest in pid {busy[0].pid} on "
                    f"{busy[0].host}. Stop that worker, and rewind again."
                )
            await asyncio.sleep(_POLL)

    async def _fence_dead_workers(self) -> None:
        """One that is only frozen could commit when it wakes, into tables that are then cleared.

        So their claims are taken over. This claimant is no worker, which leaves them free again.
        """
        store = self._services.store
        requests = [
            ClaimRequest(one.key, one.handler, one.message_id or "", one.content, b"")
            for one in await store.unfinished.running(Filter(self._name))
            if one.content and one.owner != ABORTED
        ]
        if requests:
            claimant = Claimant(f"rewind-{secrets.token_hex(8)}", secrets.randbits(52))
            await store.records.claim(claimant, requests)

    async def _protect_duplicates(self) -> Survey:
        """Now, since the group's place is what shows that an expired message was handled."""
        survey = self._survey()
        async for page in self._pages(survey, "Checking the messages"):
            await self._services.store.contents.keep(page.keep, self._handler.ttl)
        survey.to_withdraw()
        return survey

    async def _move_back(self) -> None:
        await self._save(self._progress)
        for history in self._histories.values():
            await history.rewind(self._progress.since)

    async def _forget(self) -> None:
        survey, contents = self._survey(), self._services.store.contents
        async for page in self._pages(survey, "Forgetting the messages"):
            await contents.forget(page.forget)
        for key, waiting in survey.to_withdraw().items():
            if not await contents.withdraw(waiting):
                raise SemelError(
                    f"key {key!r} of handler {self._name!r} has a waiting message "
                    "that the stream lacks. Abort and discard that one, then rewind again."
                )

    async def _end(self) -> None:
        """In this order: a crash between the two leaves a paused handler, and no false progress."""
        await self._save(None)
        if self._progress.resumes:
            await handlers.resume(self._services, self._name)

    # What they need

    async def _save(self, progress: RewindProgress | None) -> None:
        """It also proves that nobody has taken over."""
        bookmark = Bookmark(
            self._version + 1, msgspec.msgpack.encode(progress) if progress else b""
        )
        if not await self._services.store.schedules.swap(self._name, bookmark, None):
            raise SemelError(
                f"someone else has rewound or resumed handler {self._name!r} meanwhile. "
                "See `semel status`."
            )
        self._version, self._progress = bookmark.version, progress or self._progress

    def _survey(self) -> Survey:
        times = self._progress.since, self._progress.cutoff
        return Survey(self._services, self._handler, self._histories, *times)

    async def _pages(self, survey: Survey, phase: str) -> AsyncIterator[Page]:
        with self._phases(phase) as progress:
            async for page in survey.pages(progress):
                yield page

    async def _report(self, survey: Survey) -> Rewind:
        return Rewind(
            *(self._name, _spelled(self._progress.since), survey.done, survey.unrecorded),
            *(dict(survey.steps), dict(survey.skipped)),
            consequences=list(_consequences(survey, self._continues)),
            warnings=[*survey.warnings(), *await self._warn_of_silent_workers()],
            continued=self._continues,
            paused=not self._progress.resumes,
        )

    async def _warn_of_silent_workers(self) -> list[str]:
        """Storing an ordered message needs no claim, so no fence stops a worker that wakes."""
        if not self._handler.order_by:
            return []
        gone = await self._services.store.workers.gone(_GONE_WORKERS)
        listed = await self._workers()
        silent = {(one.pid, one.host) for one in gone if self._name in one.handlers}
        silent |= {(one.pid, one.host) for one in listed if not one.live}
        silent -= {(one.pid, one.host) for one in listed if one.live}
        return [
            f"the worker with pid {pid} on {host} has gone silent. If it is only frozen, kill it: "
            "on waking, it could put a message ahead of the earlier ones of its key."
            for pid, host in sorted(silent)
        ]

    async def _control(self) -> FlowControl:
        controls, _ = await self._services.store.flow_control.read()
        return controls.get(self._name, FlowControl())

    async def _resumes(self, earlier: RewindProgress | None) -> bool:
        return earlier.resumes if earlier else not (await self._control()).paused

    async def _time_of(self, to: Moment) -> datetime | None:
        if to == BEGINNING:
            return None
        now = (await next(iter(self._histories.values())).extent()).now
        if (since := time_of_moment(to, now)) > now:
            raise UsageError(f"{_spelled(since)} is in the future. Give a time that has passed.")
        return since

    async def _check_setup(self) -> None:
        services, handler = self._services, self._handler
        known, remembered = await registrations(services), await services.store.handlers.known()
        if handler.foreign or sum(one.queue == handler.queue for one in known.values()) > 1:
            raise UsageError(
                f"handler {self._name!r} reads the shared group {handler.queue!r}, whose other "
                "readers would get its messages again too. Rebuild with a new handler that has "
                "no queue=."
            )
        for refusal in Deploy(services.definition.handlers, remembered).refusals():
            raise UsageError(refusal)  # this code would look for its records under other keys
        has_group = await services.broker.backlog(subscription_of(known[self._name]))
        if not (has_group and any(one.name == self._name for one in remembered)):
            raise UsageError(
                f"handler {self._name!r} has never run on this broker and store. Check their URLs."
            )

    async def _workers(self) -> list[WorkerStatus]:
        """Those that run the handler, and have not been declared dead."""
        listed = [one for one in await workers(self._services) if self._name in one.handlers]
        for worker in listed:
            if worker.live and worker.score.is_from_0_1:
                raise SemelError(
                    f"handler {self._name!r} runs on semel 0.1.0 in pid {worker.pid} on "
                    f"{worker.host}, which cannot tell when it has come to rest. "
                    "Upgrade or stop that worker."
                )
        return listed

    async def _busy_workers(self, version: int) -> list[WorkerStatus]:
        """Each must say that it has seen this pause and holds no message, or be declared dead."""
        await self._services.store.workers.reap(_ANY_LEASE)
        listed = await self._workers()
        return [one for one in listed if (one.score.paused or {}).get(self._name, 0) < version]

    async def _readers_of_unread(self) -> list[WorkerStatus]:
        """Redelivered messages join their ordering keys by way of the store, even in a pause."""
        counts = await self._services.store.handlers.counts() if self._handler.order_by else {}
        unread = counts.get(unread_name(self._handler.queue), Counts())
        if not (left := unread.running + unread.waiting):
            return []
        if listed := await self._workers():
            return listed
        raise SemelError(
            f"handler {self._name!r} has {counted(left, 'redelivered message')} that no worker "
            "has put in order yet. Start a worker, and rewind again."
        )


def _histories_of(services: Services, handler: Handler) -> dict[str, History]:
    if handler.schedule:
        raise UsageError(f"{handler.name!r} is a schedule, and has no stream to read again.")
    histories = {}
    for topic in handler.topics:
        if not (history := services.broker.history(topic, handler.queue)):
            raise UsageError(
                f"handler {handler.name!r} cannot be rewound: RabbitMQ and the embedded queue "
                "delete a message once it is acknowledged. Only Redis Streams keeps them."
            )
        histories[topic] = history
    return histories


def _consequences(survey: Survey, continues: bool) -> Iterator[str]:
    if continues:
        yield "An earlier try was cut short. What it has forgotten runs again too."
    yield f"The handler runs again for {counted(survey.done, 'done message')}."
    if survey.unrecorded:
        yield (
            f"It also runs for {counted(survey.unrecorded, 'message')} of which it has no record. "
            "Their external calls cannot be counted, and are made again too."
        )
    yield "It reads each as the stream has it, without any edit that was made to a dead letter."
    yield "It repeats their writes. semel clears none of your tables."
    yield "It publishes again whatever it publishes for them. Default ids stay the same."
    for step, count in survey.steps.items():
        yield f"Step {step!r} makes {counted(count, 'external call')} again, under the same keys."
    for why, count in survey.skipped.items():
        yield f"Skipped {count:,}: {why}"


def _spelled(since: datetime | None) -> str:
    return since.isoformat() if since else BEGINNING
