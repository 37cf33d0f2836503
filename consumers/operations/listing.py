"""Listing the messages that are neither done nor dead, in bounded memory."""

import heapq
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal, TypeAlias, get_args

from msgspec.structs import replace

from semel.api.definition import Definition
from semel.brokers.topics import has_wildcard, matches
from semel.dedupe.contract import Store
from semel.dedupe.model import ABORTED, Filter, Queued, Record
from semel.drivers.text import one_line
from semel.errors import UsageError
from semel.messages.envelope import decode_envelope
from semel.messages.producers import id_text
from semel.operations.claims import ClaimState, Heartbeats, heartbeats
from semel.operations.inspection import OUTBOX, keyed_records
from semel.operations.selection import PAGE, Selection
from semel.operations.status import check_handler
from semel.runtime.services import Services

UnfinishedState: TypeAlias = Literal["running", "waiting", "scheduled"]
STATES: tuple[UnfinishedState, ...] = get_args(UnfinishedState)


@dataclass(frozen=True, slots=True)
class UnfinishedMessage:
    id: str
    """The id that it would have as a dead letter. For a timer, its number in the outbox."""
    message_id: str | None
    handler: str
    """`(outbox)` for a timer."""
    topic: str | None
    """None if only its worker knows which of the handler's topics it came on."""
    state: UnfinishedState
    attempts: int
    since: datetime | None
    due_at: datetime | None
    """None while it is running, or waits behind an earlier message of its key."""
    error: str | None = None
    """That of its last attempt."""
    order_key: str | None = None
    claim: ClaimState | None = None
    worker: str | None = None
    deadline: datetime | None = None


async def listing(
    services: Services, selection: Selection, state: str | None = None
) -> AsyncIterator[UnfinishedMessage]:
    """The running, oldest first; the waiting, soonest first; those behind them; the timers."""
    if state not in (None, *STATES):
        raise UsageError(f"{state!r} is not a state to list. Choose from {', '.join(STATES)}.")
    await check_handler(services, selection.handler)
    room = selection.limit
    async for message in _messages(services, selection, [state] if state else STATES):
        yield message
        if room and not (room := room - 1):
            return


async def _messages(
    services: Services, selection: Selection, states: Sequence[str]
) -> AsyncIterator[UnfinishedMessage]:
    store = await services.migrated_store()
    where, size = selection.filter(await store.now()), min(selection.limit or PAGE, PAGE)
    beats = None
    async for record in _records(services, selection.ids, where, states, size):
        beats = beats or await heartbeats(store)
        if message := await _as_message(services, record, where.topic, beats):
            yield message
    if "scheduled" in states and not where.error:
        async for timer in _timers(store, selection.ids, size):
            if _is_wanted(services.definition, timer, where):
                names = str(timer.id), timer.message_id, OUTBOX, timer.topic
                yield UnfinishedMessage(*names, "scheduled", 0, timer.created_at, timer.timer_at)


async def _records(
    services: Services, ids: Sequence[str], where: Filter, states: Sequence[str], size: int
) -> AsyncIterator[Record]:
    store, topics = services.store, [where.topic] if where.topic else []
    if ids:
        named = {one.key: one for id in ids for one in await keyed_records(services, id, topics)}
        for record in named.values():
            if record.state in states and is_match(record, where):
                yield record
        return
    for record in await store.unfinished.running(where) if "running" in states else ():
        yield record
    if "waiting" in states:
        each = await by_handler(store, where)
        async for record in _by_due_time([store.unfinished.waiting(one, size) for one in each]):
            yield record
        for one in each:
            async for record in store.unfinished.behind(one, size):
                yield record


async def by_handler(store: Store, where: Filter) -> list[Filter]:
    """The filter for each handler that it selects, and that has waiting records."""
    names = await store.unfinished.handlers()
    return [replace(where, handler=name) for name in names if where.handler in (None, name)]


def is_match(record: Record, where: Filter) -> bool:
    """The store's own test, for a record that was found by its key."""
    return (
        where.handler in (None, record.handler)
        and (None in (where.topic, record.topic) or where.topic == record.topic)
        and (where.error or "") in (record.error or "")
        and _is_within(record.changed_at, where)
    )


def _is_within(time: datetime | None, where: Filter) -> bool:
    return not time or (where.since or time) <= time <= (where.until or time)


async def _by_due_time(streams: list[AsyncIterator[Record]]) -> AsyncIterator[Record]:
    heads: list[tuple[datetime | None, int, Record]] = []

    async def refill(place: int) -> None:
        if record := await anext(streams[place], None):
            heapq.heappush(heads, (record.due_at, place, record))

    for place in range(len(streams)):
        await refill(place)
    while heads:
        _, place, record = heapq.heappop(heads)
        yield record
        await refill(place)


async def _as_message(
    services: Services, record: Record, topic: str | None, beats: Heartbeats
) -> UnfinishedMessage | None:
    """None if it turns out not to be on `topic`."""
    handler = services.definition.handlers.get(record.handler)
    patterns = handler.topics if handler else ("#",)
    if topic and not record.topic and not any(matches(one, topic) for one in patterns):
        return None
    its_topic = record.topic or await _topic_of(services.store, record, patterns)
    if topic and its_topic and topic != its_topic:
        return None
    run, is_running = beats.run_of(record), record.state == "running"
    return UnfinishedMessage(
        id=record.key.hex(),
        message_id=record.message_id,
        handler=record.handler,
        topic=its_topic,
        state="running" if is_running else "waiting",
        attempts=record.attempts,
        since=record.changed_at,
        due_at=None if is_running else record.due_at,
        error=record.error,
        order_key=record.ordering_key,
        claim=beats.state_of(record),
        worker=None if record.owner == ABORTED else record.owner,
        deadline=run.deadline if run else None,
    )


async def _topic_of(store: Store, record: Record, patterns: Sequence[str]) -> str | None:
    """A record that has never been rescheduled has its topic only in the envelope, if anywhere."""
    if len(patterns) == 1 and not has_wildcard(patterns[0]):
        return patterns[0]
    found = await store.records.find([record.key]) if record.size else []
    envelope = found[0].envelope if found else None
    return one_line(decode_envelope(envelope).raw.topic) if envelope else None


async def _timers(store: Store, ids: Sequence[str], size: int) -> AsyncIterator[Queued]:
    if not ids:
        async for timer in store.outbox.timers(size):
            yield timer
    for id in dict.fromkeys(ids):
        for queued in await store.outbox.find(id_text(id) or ""):
            if queued.timer_at and queued.timer_at > await store.now():
                yield queued


def _is_wanted(app: Definition, timer: Queued, where: Filter) -> bool:
    """A timer is a handler's if that handler will get it."""
    handler = app.handlers.get(where.handler or "")
    is_its = handler and any(matches(pattern, timer.topic) for pattern in handler.topics)
    return (
        bool(is_its or not where.handler)
        and where.topic in (None, timer.topic)
        and _is_within(timer.created_at, where)
    )
