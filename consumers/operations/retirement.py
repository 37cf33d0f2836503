"""Forgetting a handler that has left the app."""

import secrets
from dataclasses import dataclass
from itertools import count

from semel.brokers.contract import Backlog
from semel.dedupe.contract import Store
from semel.dedupe.model import Claim, Counts, Park, Ticket
from semel.envelope import unseal
from semel.errors import SemelError, UsageError
from semel.operations.status import registrations, subscription_of, workers
from semel.runtime.services import Services
from semel.text import counted, one_line

_RETIRED = "its handler was retired while this was unfinished. Export or discard it."
_FOR_EVER = 101 * 365 * 86400.0
"""Beyond any delay that a handler can ask for."""
_AT_ONCE = 32
_ALL = 2**31 - 1


@dataclass(frozen=True)
class Retirement:
    queue: str
    queue_removed: bool
    """False for a queue that someone else declared, or that another handler reads."""
    dropped: int
    """The backlog that went with the queue."""
    dead: int
    """The dead letters that the handler leaves."""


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
    team = [worker for worker in await workers(services) if name in worker.handlers]
    if live := next((worker for worker in team if worker.live), None):
        raise SemelError(
            f"handler {name!r} still runs in pid {live.pid} on {live.host}. Stop that worker first."
        )
    is_own = not handler.foreign and all(one.queue != handler.queue for one in others.values())
    names = [name, handler.queue] if is_own else [name]
    subscription = subscription_of(handler)
    backlog = (is_own and await services.broker.backlog(subscription)) or Backlog(0, 0)
    in_queue = backlog.ready + (backlog.unacknowledged or 0)
    if not force:
        _refuse_leftovers(name, in_queue, await _counts(store, names))
    for worker in team:  # silent for their lease: burying them frees what they were running
        await store.workers.bury(worker.process)
    await _make_dead(store, names)
    if is_own:
        await services.broker.remove(subscription)
    await store.handlers.forget(name)  # last, so that a retirement cut short can be repeated
    return Retirement(handler.queue, is_own, in_queue, (await _counts(store, names)).dead)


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
        running=sum(one.running for one in counts),
        waiting=sum(one.waiting for one in counts),
        dead=sum(one.dead for one in counts),
    )


async def _make_dead(store: Store, names: list[str]) -> None:
    """Claims as a worker would, but with no heartbeat: if killed, its claims are free at once."""
    asker, tokens = f"retire-{secrets.token_hex(8)}", count(secrets.randbits(52))
    room = dict.fromkeys(names, _AT_ONCE)
    holds = [hold for hold in await store.lanes.holds(_ALL) if hold.head.handler in names]
    await store.letters.replay([hold.head for hold in holds])  # to get at those behind them
    while claims := await store.records.take(Ticket(asker, next(tokens)), room, _FOR_EVER):
        await store.records.park([_as_dead(claim) for claim in claims])


def _as_dead(claim: Claim) -> Park:
    envelope = claim.envelope or b""
    topic = one_line(unseal(envelope).parcel.topic)
    facts = claim, topic, envelope, claim.attempts, 0, claim.history
    return Park(*facts, _RETIRED, "no-handler", leaves_lane=claim.lane is not None)
