"""Where an app's messages are, who is working on them, and how fast."""

import asyncio
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Literal, TypeVar

from semel.api.definition import Definition
from semel.api.policies import Batch, Flow, flow_of
from semel.brokers.contract import Backlog, Subscription
from semel.dedupe.model import (
    Bookmark,
    Counts,
    FlowControl,
    GoneWorker,
    Member,
    OutboxCounts,
    Record,
    Registration,
)
from semel.errors import SemelError, Unavailable, UsageError
from semel.monitoring.counters import Stats, stats_in
from semel.operations.claims import ClaimCounts, Heartbeats, silence_of
from semel.operations.rewind_progress import progress_in
from semel.runtime.heartbeat import interval_for
from semel.runtime.scheduler import position_in
from semel.runtime.services import Services

T = TypeVar("T")

PATIENCE = 10.0
BLOCKED_KEYS = 20
GONE_WORKERS = 20
_IN_TRANSIT = 0.5


@dataclass(frozen=True)
class StoppedBy:
    """Another handler on the same queue, for whose sake no worker reads that queue."""

    handler: str
    reason: Literal["paused", "breaker"]


@dataclass(frozen=True)
class HandlerStatus:
    name: str
    in_app: bool
    """False for a name that only the store knows: a former handler, or a queue."""
    topics: Sequence[str]
    queue: str | None
    backlog: int | None
    """What its queue has yet to deliver; None if there is no queue, or no word from the broker."""
    unacknowledged: int | None
    running: int
    """Its unfinished claims. `claims` tells them apart."""
    waiting: int
    dead: int
    workers: int
    """How many live ones run it."""
    behind: int
    """Those of the waiting that stand behind an earlier message of their key."""
    paused: bool
    rate: str | float | None
    breaker_open_until: datetime | None
    """Set while the breaker is open: when the next message may try."""
    failures_in_a_row: int
    batch: Batch | None
    orphaned: int | None
    """Claims that no worker has, if they outnumber what the broker could deliver again. None if
    there are some, and no word from the broker."""
    rewinding: str | None
    """While a rewind is unfinished, the time that it goes to."""
    claims: ClaimCounts = field(default_factory=ClaimCounts)
    stopped_by: Sequence[StoppedBy] = ()


@dataclass(frozen=True)
class Holder:
    """The message at the front of an ordering key."""

    id: str
    """The id that it has, or would have, as a dead letter."""
    message_id: str | None
    state: str
    error: str | None
    due_at: datetime | None


@dataclass(frozen=True)
class BlockedKeyStatus:
    handler: str
    key: str | None
    behind: int
    held_by: Holder


@dataclass(frozen=True)
class ScheduleStatus:
    handler: str
    schedule: str
    """As the store has it, or else as the app has it."""
    last_tick: datetime | None
    next_tick: datetime | None
    """In the past while no worker runs it. None unless the app and the store agree on it."""


@dataclass(frozen=True)
class WorkerStatus:
    id: str
    process: str
    host: str
    pid: int
    handlers: Sequence[str]
    heartbeat_age: float
    live: bool
    """False once it has been silent for its lease, though nobody has declared it dead."""
    score: Stats
    """How its messages have ended, as of that heartbeat."""
    state: Literal["live", "late", "overdue"] = "live"
    """Late after two missed heartbeats, and overdue once it is not `live`."""
    missed_heartbeats: int = 0
    held: Mapping[str, int] = field(default_factory=dict)
    """Its claims, by handler."""


@dataclass(frozen=True)
class Status:
    app: str
    time: datetime
    handlers: Sequence[HandlerStatus]
    held_keys: Sequence[BlockedKeyStatus]
    """Up to BLOCKED_KEYS of them, the longest first."""
    outbox: OutboxCounts
    workers: Sequence[WorkerStatus]
    broker_error: str | None
    """Why the backlogs are unknown, if they are."""
    schedules: Sequence[ScheduleStatus] = ()
    gone_workers: Sequence[GoneWorker] = ()
    """Up to GONE_WORKERS of those that died within the last hour, the latest first."""


async def status(services: Services) -> Status:
    report = await _look(services)
    if not any(one.orphaned for one in report.handlers):
        return report
    # Just after a crash, a message can be on its way from the broker to its new worker.
    await asyncio.sleep(_IN_TRANSIT)
    suspects, report = {one.name for one in report.handlers if one.orphaned}, await _look(services)
    rows = [
        one if one.name in suspects or not one.orphaned else replace(one, orphaned=0)
        for one in report.handlers
    ]
    return replace(report, handlers=rows)


async def _look(services: Services) -> Status:
    store = await services.migrated_store()
    known = await registrations(services)
    try:
        backlogs, broker_error = await _backlogs(services, known), None
    except SemelError as error:
        backlogs, broker_error = {}, str(error)
    counts = await store.handlers.counts()
    claims, members = await store.unfinished.claims(), await store.workers.members()
    controls, now = await store.flow_control.read()
    bookmarks, _ = await store.schedules.read()
    worker_rows = _worker_rows(members, claims, now)
    claim_counts = Heartbeats(members, now).counts(claims)

    def row(name: str) -> HandlerStatus:
        one, backlog, count = known.get(name), backlogs.get(name), counts.get(name, Counts())
        handler, control = services.definition.handlers.get(name), controls.get(name, FlowControl())
        return HandlerStatus(
            name=name,
            in_app=handler is not None,
            topics=one.topics if one else (),
            queue=one.queue if one else None,
            backlog=backlog.ready if backlog else None,
            unacknowledged=backlog.unacknowledged if backlog else None,
            running=count.running,
            waiting=count.waiting,
            dead=count.dead,
            workers=sum(worker.live and name in worker.handlers for worker in worker_rows),
            behind=count.behind,
            paused=control.paused,
            rate=handler.rate if handler else None,
            breaker_open_until=control.open_until if handler and handler.breaker else None,
            rewinding=rewind.to if (rewind := progress_in(bookmarks.get(name))) else None,
            failures_in_a_row=control.failures,
            batch=handler.batch if handler else None,
            orphaned=_orphaned(count.orphaned, backlog, broker_error) if one else 0,
            claims=claim_counts.get(name, ClaimCounts()),
            stopped_by=_stopped_by(services.definition, name, controls, now),
        )

    left = (
        name
        for name, one in counts.items()
        if one.running or one.waiting or one.dead or one.aborting
    )
    others = sorted(name for name in left if name not in known)
    rows = [row(name) for name in (*known, *others)]
    outbox = await store.outbox.counts()
    blocked = [
        BlockedKeyStatus(
            one.first.handler, one.first.ordering_key, one.behind, holder_of(one.first)
        )
        for one in await store.ordering.blocked(BLOCKED_KEYS)
    ]
    more = _schedules(services, bookmarks), await store.workers.gone(GONE_WORKERS)
    return Status(
        services.definition.name, now, rows, blocked, outbox, worker_rows, broker_error, *more
    )


def _stopped_by(
    app: Definition, name: str, controls: Mapping[str, FlowControl], now: datetime
) -> list[StoppedBy]:
    queue = app.handlers[name].queue if name in app.handlers else None
    return [
        StoppedBy(other.name, "paused" if control.paused else "breaker")
        for other in app.handlers.values()
        if other.queue == queue and other.name != name and (control := controls.get(other.name))
        if flow_of(control, other.breaker, now) is not Flow.FULL
    ]


def _schedules(services: Services, bookmarks: Mapping[str, Bookmark]) -> list[ScheduleStatus]:
    own = {name: one.schedule for name, one in services.definition.handlers.items() if one.schedule}

    def row(name: str) -> ScheduleStatus:
        schedule, position = own.get(name), position_in(bookmarks.get(name))
        if not position:
            return ScheduleStatus(name, str(schedule), None, None)
        is_current = schedule and str(schedule) == position.schedule
        next_tick = schedule.next_after(position.through) if schedule and is_current else None
        return ScheduleStatus(name, position.schedule, position.last_tick, next_tick)

    stored = sorted(name for name, one in bookmarks.items() if position_in(one))
    return [row(name) for name in own | dict.fromkeys(stored)]


def _orphaned(claims: int, backlog: Backlog | None, broker_error: str | None) -> int | None:
    if claims and (broker_error or (backlog and backlog.ready is None)):
        return None
    to_come = backlog.total if backlog else 0
    return claims if claims > to_come else 0


def holder_of(first: Record) -> Holder:
    due_at = first.due_at if first.state == "waiting" else None
    return Holder(first.key.hex(), first.message_id, first.state, first.error, due_at)


async def registrations(services: Services) -> dict[str, Registration]:
    """The app's handlers, then those that only the store remembers."""
    known = {
        one.name: Registration(one.name, one.topics, one.queue, one.foreign, one.ttl)
        for one in services.definition.handlers.values()
    }
    for remembered in await services.store.handlers.known():
        known.setdefault(remembered.name, remembered)
    return known


async def check_handler(services: Services, name: str | None) -> None:
    """Refuse a mistyped filter, which would match nothing and so pass for good news."""
    if name is None or name in services.definition.handlers:
        return
    store = await services.migrated_store()
    names = {*await registrations(services), *await store.handlers.counts()}
    if name not in names:
        choices = ", ".join(sorted(names)) or "none"
        raise UsageError(
            f"neither the app nor its store has a handler {name!r}. Choose from {choices}."
        )


async def workers(services: Services) -> list[WorkerStatus]:
    """Without their claims."""
    return _worker_rows(await services.store.workers.members(), {}, await services.store.now())


def subscription_of(handler: Registration) -> Subscription:
    return Subscription(handler.queue, handler.topics, handler.foreign)


async def promptly(role: str, request: Awaitable[T], patience: float = PATIENCE) -> T:
    """A report must not hang on a server that takes connections and then says nothing."""
    try:
        # Not `wait_for`, which on Python 3.11 can swallow the cancellation that ends a watch.
        async with asyncio.timeout(patience):
            return await request
    except TimeoutError:
        raise Unavailable(f"the {role} gave no answer in {patience:g} s. Check on it.") from None


async def _backlogs(
    services: Services, known: dict[str, Registration]
) -> dict[str, Backlog | None]:
    scheduled = [name for name, one in services.definition.handlers.items() if one.schedule]
    return {
        name: await promptly("broker", services.broker.backlog(subscription_of(handler)))
        for name, handler in known.items()
        if name not in scheduled
    }


def _worker_rows(
    members: Sequence[Member], claims: Mapping[tuple[str, str], int], now: datetime
) -> list[WorkerStatus]:
    def row(member: Member) -> WorkerStatus:
        age = silence_of(member, now)
        # A heartbeat counts as missed once it is late by half an interval.
        missed = max(int(age / interval_for(member.lease) - 0.5), 0)
        return WorkerStatus(
            *(member.id, member.process, member.host, member.pid, member.handlers, age),
            live=age <= member.lease,
            score=stats_in(member.score),
            state="overdue" if age > member.lease else "late" if missed >= 2 else "live",
            missed_heartbeats=missed,
            held={handler: n for (handler, owner), n in claims.items() if owner == member.id},
        )

    return [row(member) for member in sorted(members, key=lambda one: (one.host, one.pid))]


def blocked_loops(workers: Iterable[WorkerStatus]) -> list[str]:
    return [
        f"worker {one.id} (pid {one.pid} on {one.host}): {one.score.blocked}"
        for one in workers
        if one.live and one.score.blocked
    ]
