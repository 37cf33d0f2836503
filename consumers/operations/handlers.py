"""Pausing and resuming a handler on all workers, and forgetting a handler or its old topics."""

import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from itertools import count, groupby
from operator import itemgetter

from msgspec.structs import replace

from semel.api.handler import unread_name
from semel.brokers.contract import Subscription
from semel.dedupe.contract import Store
from semel.dedupe.model import ABORTED, Bookmark, Claim, Claimant, Counts, FlowControl, Reschedule
from semel.drivers.text import counted, one_line
from semel.errors import SemelError, UsageError
from semel.messages.envelope import decode_envelope
from semel.operations.rewind_progress import describe_unfinished, progress_in
from semel.operations.status import check_handler, registrations, subscription_of, workers
from semel.runtime.aborts import finish_aborts
from semel.runtime.deploys import Binding, Deploy, details_of, with_details
from semel.runtime.flow_control import change_flow_control
from semel.runtime.services import Services

_RETIRED = "its handler was retired while this was unfinished. Export or discard it."
_FOR_EVER = 101 * 365 * 86400.0
"""Beyond any delay that a handler can ask for."""
_AT_ONCE = 32
_ALL = 2**31 - 1


async def pause(services: Services, handler: str) -> bool:
    """Returns False if it was paused already."""
    return await _change(services, handler, lambda control: replace(control, paused=True))


def sharing_queue(services: Services, handler: str) -> list[str]:
    """The app's other handlers that read its queue."""
    handlers = services.definition.handlers
    queue = handlers[handler].queue if handler in handlers else None
    return [name for name, one in handlers.items() if one.queue == queue and name != handler]


async def resume(services: Services, handler: str) -> bool:
    """End a pause, and close the breaker. Returns False if neither was holding the handler."""

    def released(control: FlowControl) -> FlowControl:
        is_holding = control.paused or control.open_until
        return (
            replace(control, paused=False, failures=0, open_until=None) if is_holding else control
        )

    await _call_off_rewind(await services.migrated_store(), handler)
    return await _change(services, handler, released)


async def _call_off_rewind(store: Store, handler: str) -> None:
    """One that has begun to forget must end first, or only some messages would run again."""
    while progress := progress_in(bookmark := (await store.schedules.read())[0].get(handler)):
        if progress.cutoff:
            raise SemelError(describe_unfinished(handler, progress.to))
        assert bookmark
        await store.schedules.swap(handler, Bookmark(bookmark.version + 1), None)


async def _change(
    services: Services, handler: str, changed: Callable[[FlowControl], FlowControl]
) -> bool:
    store = await services.migrated_store()
    if handler not in await registrations(services):
        services.definition.handler(handler)  # raises, with the choices
    *_, differs = await change_flow_control(
        store.flow_control,
        handler,
        lambda control, _: (changed(control), changed(control) != control),
    )
    return differs


@dataclass(frozen=True)
class Retirement:
    queue: str
    queue_removed: bool
    """False for a queue that someone else declared, or that another handler reads."""
    dropped: int
    """The backlog that went with the queue."""
    dead: int
    """The dead letters that the handler leaves."""
    was_schedule: bool = False


@dataclass(frozen=True)
class Orphan:
    message_id: str | None
    claimed_at: datetime | None
    aborted: bool
    """If so, dismissing it also lets its message run, should that come again."""


async def orphans(services: Services, name: str, *, dismiss: bool = False) -> list[Orphan]:
    await check_handler(services, name)
    store = await services.migrated_store()
    found = await store.orphans.of(name)
    if dismiss:
        await store.orphans.dismiss(found)
    return [Orphan(one.message_id, one.changed_at, one.owner == ABORTED) for one in found]


async def retire(services: Services, name: str, *, force: bool = False) -> Retirement:
    """Its done records stay until they expire."""
    store = await services.migrated_store()
    others = await registrations(services)
    if name in services.definition.handlers:
        raise UsageError(f"handler {name!r} is still in the app. Remove it from the code first.")
    if not (handler := others.pop(name, None)):
        gone = ", ".join(one for one in others if one not in services.definition.handlers)
        raise UsageError(
            f"the store knows no handler {name!r}. Those that have gone: {gone or 'none'}."
        )
    its_workers = [worker for worker in await workers(services) if name in worker.handlers]
    if live := next((worker for worker in its_workers if worker.live), None):
        raise SemelError(
            f"handler {name!r} still runs in pid {live.pid} on {live.host}. Stop that worker first."
        )
    is_own = not handler.foreign and all(one.queue != handler.queue for one in others.values())
    names = [name, handler.queue, unread_name(handler.queue)] if is_own else [name]
    subscription = subscription_of(handler)
    backlog = await services.broker.backlog(subscription) if is_own else None
    in_queue = backlog.total if backlog else 0
    if not force:
        in_queue += await _left_in(services, details_of(handler).stale)
        _refuse_leftovers(name, in_queue, await _counts(store, names))
    for worker in its_workers:  # silent for their lease: this frees what they were running
        await store.workers.deregister(worker.process)
    await _make_dead(services, names)
    await store.orphans.dismiss(await store.orphans.of(name))  # nothing will deliver those
    await _unbind(services, details_of(handler).stale)
    if is_own:
        await services.broker.remove(subscription)
    bookmarks, _ = await store.schedules.read()
    await store.handlers.forget(name)  # last, so that a retirement cut short can be repeated
    dead = (await _counts(store, names)).dead
    return Retirement(handler.queue, is_own, in_queue, dead, was_schedule=name in bookmarks)


async def unbind(services: Services, name: str, *, force: bool = False) -> list[Binding]:
    """Remove the bindings and queues that the handler no longer reads, and say which."""
    store, app = await services.migrated_store(), services.definition
    known = {one.name: one for one in await store.handlers.known()}
    stale = Deploy(app.handlers, known.values()).stale_bindings(app.handler(name).name)
    if not stale:
        return []
    if not force and (left := await _left_in(services, stale)):
        raise SemelError(
            f"handler {name!r} left {counted(left, 'message')} on topics that it no longer reads. "
            "Have the earlier code handle them, or pass --force, which drops them."
        )
    await _unbind(services, stale)
    old = known[name]
    topics = tuple(topic for topic in old.topics if (old.queue, topic) not in stale)
    details = replace(details_of(old), stale=[])
    await store.handlers.remember([with_details(replace(old, topics=topics), details)])
    return stale


def _subscriptions(services: Services, stale: list[Binding]) -> Iterator[tuple[Subscription, bool]]:
    """The bindings by queue, and whether the app still reads that queue."""
    in_use = {queue.name for queue in services.definition.queues()}
    for queue, bindings in groupby(stale, itemgetter(0)):
        yield Subscription(queue, tuple(topic for _, topic in bindings)), queue in in_use


async def _left_in(services: Services, stale: list[Binding]) -> int:
    """How many messages would go with these bindings."""
    left, broker = 0, services.broker
    for subscription, in_use in _subscriptions(services, stale):
        # A queue that exists apart from its topics keeps what it has.
        if not (in_use and await broker.backlog(replace(subscription, topics=()))):
            backlog = await broker.backlog(subscription)
            left += backlog.total if backlog else 0
    return left


async def _unbind(services: Services, stale: list[Binding]) -> None:
    for subscription, in_use in _subscriptions(services, stale):
        await (services.broker.unbind if in_use else services.broker.remove)(subscription)


def _refuse_leftovers(name: str, in_queue: int, counts: Counts) -> None:
    left = {
        "queued message": in_queue,
        "unfinished record": counts.running + counts.waiting,
        "dead letter": counts.dead,
    }
    if listed := ", ".join(counted(number, noun) for noun, number in left.items() if number):
        only_dead = counts.dead == sum(left.values())
        remedy = "Replay or discard its dead letters" if only_dead else "Let it finish"
        raise SemelError(
            f"handler {name!r} still has {listed}. {remedy}, or pass --force, which "
            "drops what is queued and keeps the rest as dead letters."
        )


async def _counts(store: Store, names: list[str]) -> Counts:
    counts = [one for name, one in (await store.handlers.counts()).items() if name in names]
    return Counts(
        running=sum(one.running + one.aborting for one in counts),
        waiting=sum(one.waiting for one in counts),
        dead=sum(one.dead for one in counts),
    )


async def _make_dead(services: Services, names: list[str]) -> None:
    """Claims as a worker would, but with no heartbeat: if killed, its claims are free at once."""
    name, tokens = f"retire-{secrets.token_hex(8)}", count(secrets.randbits(52))
    store, room = services.store, dict.fromkeys(names, _AT_ONCE)
    while True:
        firsts = [one.first for one in await store.ordering.blocked(_ALL)]
        # Replayed to get at those behind them.
        await store.dead_letters.replay([one for one in firsts if one.handler in names])
        while claims := await store.records.take(
            Claimant(name, next(tokens)), room, ahead=_FOR_EVER
        ):
            await store.records.reschedule([_as_dead(claim) for claim in claims])
        if not await finish_aborts(store, services.definition):  # which may block keys anew
            return


def _as_dead(claim: Claim) -> Reschedule:
    envelope = claim.envelope or b""
    topic = one_line(decode_envelope(envelope).raw.topic)
    facts = claim, topic, envelope, claim.attempts, 0, claim.history
    return Reschedule(
        *facts, _RETIRED, "no-handler", leaves_ordering_key=claim.ordering_key is not None
    )
