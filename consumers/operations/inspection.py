"""What happened to one message in every handler, and what its step log says."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec.structs import replace

from semel.api.dead_letter import LoggedStep
from semel.brokers.topics import has_wildcard
from semel.dedupe.model import ABORTED, UNSTORABLE, Queued, Record, State, Step
from semel.errors import Mismatch
from semel.messages.envelope import ChangedStep, Failure, failures_in
from semel.messages.identity import record_key
from semel.messages.producers import id_text
from semel.operations.claims import ClaimState, Heartbeats, RunStatus, heartbeats
from semel.operations.jsonable import decode_exactly
from semel.operations.selection import Selection, by_dead_letter_id, pages, version_of, whole
from semel.operations.status import Holder, holder_of, registrations
from semel.runtime.aliases import aliases_in, note_key
from semel.runtime.heartbeat import LONGEST_INTERVAL
from semel.runtime.services import Services

OUTBOX = "(outbox)"
"""Stands for the handler of a message that has yet to reach the broker."""

_SENTENCES_OF_0_1: dict[Mismatch, str] = {
    "input": "step {!r} was logged with another input",
    "result": "step {!r} has a logged result that does not fit",
}
"""Version 0.1.0 stored a changed step only as an error that starts with one of these."""


@dataclass(frozen=True)
class MessageStatus:
    """One handler's record of a message, a dead letter beside it, or its row in the outbox."""

    id: str
    """The id that it has, or would have, as a dead letter."""
    handler: str
    message_id: str | None
    topic: str | None
    state: State
    since: datetime | None
    reason: str | None
    error: str | None
    attempts: int
    """Those that have ended, since it arrived or was last replayed."""
    worker: str | None
    due_at: datetime | None
    expires_at: datetime | None
    history: Sequence[Failure]
    steps: Sequence[LoggedStep]
    claim: ClaimState | None
    run: RunStatus | None
    """Set while it is in the handler."""
    order_key: str | None
    held_by: Holder | None
    """Set while it waits behind an earlier message of its key."""
    replayed_as: Sequence[str]
    """The new ids that operators have given to messages that came with this one."""
    version: str | None = None
    """Of a dead letter."""


async def inspect(
    services: Services,
    id: str,
    topics: Sequence[str] = (),
    *,
    stack: bool = False,
    exact: bool = True,
) -> list[MessageStatus]:
    """`topics` are where to look for handlers that have both `id=` and a wildcard."""
    records, beats = await _with_heartbeats(services, id, topics)
    app, names = services.definition.name, await registrations(services)
    old_id = next((one.message_id or one.key.hex() for one in records), id_text(id) or "")
    notes = await services.store.records.find([note_key(app, name, old_id) for name in names])
    # A message that had no usable id leaves no record under it, so its note stands in.
    recorded = {record.handler for record in records}
    records += [replace(note, history=None) for note in notes if note.handler not in recorded]
    unsent = list(map(_unsent_status, await services.store.outbox.find(id_text(id) or "")))
    return [
        _message_status(one, await _holder(services, one), notes, beats, stack, exact)
        for one in records
    ] + unsent


async def _with_heartbeats(
    services: Services, id: str, topics: Sequence[str]
) -> tuple[list[Record], Heartbeats]:
    """For a message that has only just been claimed, it waits for its worker's next one."""
    records, store = await records_of(services, id, topics), services.store
    beats, give_up = await heartbeats(store), time.monotonic() + 1.5 * LONGEST_INTERVAL
    while any(map(beats.is_unheard_of, records)) and time.monotonic() < give_up:
        await asyncio.sleep(0.1)
        records = await store.records.find([one.key for one in records])
        beats = await heartbeats(store)
    return records, beats


async def records_of(services: Services, id: str, topics: Sequence[str] = ()) -> list[Record]:
    """By the id of a message or of a dead letter."""
    store = await services.migrated_store()
    if named := await by_dead_letter_id(store, id):
        return named
    records = await keyed_records(services, id, topics)
    keys = {one.key for one in records}
    async for page in pages(store, Selection([id])):
        async for dead_letters in whole(store, [one for one in page if one.key not in keys]):
            records += dead_letters
    return sorted(records, key=lambda one: (one.handler, one.content is None, one.changed_at))


async def keyed_records(services: Services, id: str, topics: Sequence[str]) -> list[Record]:
    """As `records_of`, without the search for unkeyed dead letters that have this message id."""
    store = await services.migrated_store()
    if named := await by_dead_letter_id(store, id):
        return named
    # Every scope is tried for every handler: the store does not say which of them had `id=`.
    keys = {
        record_key(services.definition.name, name, id_text(id) or "", id_text(scope) or "")
        for name, handler in (await registrations(services)).items()
        for scope in ("", *handler.topics, *topics)
    }
    return sorted(await store.records.find(sorted(keys)), key=lambda one: one.handler)


def unsearchable(services: Services) -> list[str]:
    """The handlers whose records can be found only by naming the topic."""
    return [
        name
        for name, handler in services.definition.handlers.items()
        if handler.id and any(map(has_wildcard, handler.topics))
    ]


async def _holder(services: Services, record: Record) -> Holder | None:
    first = (
        await services.store.ordering.first(record.handler, record.ordering_key)
        if record.ordering_key
        else None
    )
    return holder_of(first) if first and first.key != record.key else None


def _message_status(
    record: Record,
    holder: Holder | None,
    notes: Sequence[Record],
    beats: Heartbeats,
    stack: bool,
    exact: bool,
) -> MessageStatus:
    aliases = aliases_in([note for note in notes if note.handler == record.handler])
    return MessageStatus(
        id=record.key.hex(),
        handler=record.handler,
        message_id=record.message_id,
        topic=record.topic,
        state=record.state,
        since=record.changed_at,
        reason=record.reason,
        error=None if record.state == "done" else record.error,
        attempts=record.attempts,
        worker=None if record.owner == ABORTED else record.owner,
        due_at=record.due_at if record.state == "waiting" else None,
        expires_at=record.expires_at,
        history=failures_in(record.history),
        steps=logged_steps(record, exact=exact),
        claim=beats.state_of(record),
        run=beats.run_of(record, stack=stack),
        order_key=record.ordering_key,
        held_by=holder,
        replayed_as=[alias.message_id for alias in aliases],
        version=version_of(record),
    )


def _unsent_status(queued: Queued) -> MessageStatus:
    reasons = {"refused": queued.refusals, "behind": not queued.due_at, "timer": queued.timer_at}
    return MessageStatus(
        id=str(queued.id),
        handler=OUTBOX,
        message_id=queued.message_id,
        topic=queued.topic,
        state="waiting",
        since=queued.created_at,
        reason=next((reason for reason, holds in reasons.items() if holds), None),
        error=queued.error,
        attempts=queued.refusals,
        worker=None,
        due_at=queued.due_at,
        expires_at=None,
        history=[],
        steps=[],
        claim=None,
        run=None,
        order_key=queued.order_key,
        held_by=None,
        replayed_as=[],
    )


def logged_steps(record: Record, *, exact: bool = True) -> list[LoggedStep]:
    """`exact` is for printing: a result's decimals are then `msgspec.Raw`, not floats."""
    return [logged_step(record, step, exact=exact) for step in record.steps]


def logged_step(record: Record, step: Step, *, exact: bool = True) -> LoggedStep:
    name, key, began_at = step.name, step.key, step.began_at
    if step.result is not None and step.result.startswith(UNSTORABLE):
        return LoggedStep(name, "unstorable", key, began_at, None)
    decode = decode_exactly if exact else msgspec.json.decode
    result = None if step.result is None else decode(step.result)
    if mismatch := mismatch_of(record, step):
        return LoggedStep(name, "changed", key, began_at, result, mismatch=mismatch)
    if step.result is not None:
        return LoggedStep(name, "done", key, began_at, result)
    is_live = record.state in ("running", "waiting")
    return LoggedStep(name, "begun" if is_live else "unknown", key, began_at, None)


def mismatch_of(dead_letter: Record, step: Step) -> Mismatch | None:
    """What of this step made the message a dead letter, unless an operator has settled it since."""
    changed = _changed_step(dead_letter) if dead_letter.reason == "step-changed" else None
    if not changed or changed.name != step.name:
        return None
    if changed.mismatch == "input":
        return None if step.input is None else "input"
    ended, died = step.ended_at, dead_letter.changed_at
    return None if step.input is None and ended and died and ended > died else "result"


def _changed_step(dead_letter: Record) -> ChangedStep | None:
    failures = failures_in(dead_letter.history)
    if failures and failures[-1].changed_step:
        return failures[-1].changed_step
    for step in dead_letter.steps:
        for mismatch, sentence in _SENTENCES_OF_0_1.items():
            if (dead_letter.error or "").startswith(sentence.format(step.name)):
                return ChangedStep(step.name, mismatch)
    return None
