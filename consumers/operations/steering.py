"""Retrying and aborting unfinished messages, and `app.messages` for Python."""

import asyncio
import builtins
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Literal, TypeAlias, TypedDict, Unpack

from semel.api.dead_letter import Tally
from semel.dedupe.model import ABORTED, DISCARDED, ERASED, Record
from semel.errors import Duration, SemelError, UsageError, seconds
from semel.messages.producers import id_text
from semel.operations import inspection
from semel.operations.inspection import MessageStatus, keyed_records
from semel.operations.listing import (
    UnfinishedMessage,
    UnfinishedState,
    by_handler,
    is_match,
    listing,
)
from semel.operations.selection import PAGE, Moment, Progress, Selection, unwatched
from semel.operations.status import check_handler
from semel.runtime.aborts import finish_aborts
from semel.runtime.services import Services

PATIENCE = 10.0
"""Seconds for which an abort waits for a worker to give its message up."""
_POLL = 0.1

_NOT_RETRIED = {
    "running": "it is running. See `semel inspect --stack`.",
    "aborting": "it has been aborted. Replay it once it is a dead letter.",
    "done": "it is done.",
    "dead": "it is a dead letter. Use `semel dlq replay`.",
    "behind": "it waits behind an earlier message of its key. See `semel inspect`.",
    "unmatched": "it does not match the filters.",
}


async def retry(
    services: Services,
    selection: Selection,
    *,
    dry_run: bool = False,
    progress: Progress = unwatched,
) -> Tally:
    """Counts those that it has made due. One that is due already is neither counted nor skipped."""
    await check_handler(services, selection.handler)
    store, skipped, count = await services.migrated_store(), Counter[str](), 0
    now, room = await store.now(), selection.limit
    batch: list[Record] = []

    async def hurry() -> None:
        nonlocal count
        later = sum(one.due_at is not None and one.due_at > now for one in batch)
        count += later if dry_run else await store.unfinished.hurry(batch)
        progress(len(batch))
        batch.clear()

    async for record in _to_retry(services, selection, skipped):
        batch.append(record)
        if room and not (room := room - 1):
            break
        if len(batch) == PAGE:
            await hurry()
    await hurry()
    return Tally(count, dict(skipped))


async def _to_retry(
    services: Services, selection: Selection, skipped: Counter[str]
) -> AsyncIterator[Record]:
    store = services.store
    now = await store.now()
    where = selection.filter(now)  # so a message that fails again meanwhile is not met twice
    if not selection.ids:
        for each in await by_handler(store, where):
            async for record in store.unfinished.waiting(each, PAGE, due_after=now):
                if record.error is not None:  # or it has not run yet, and waits for its eta
                    yield record
    for record in await _named(services, selection):
        if record.state != "waiting":
            skipped[_NOT_RETRIED["aborting" if record.owner == ABORTED else record.state]] += 1
        elif not record.due_at:
            skipped[_NOT_RETRIED["behind"]] += 1
        elif not is_match(record, where):
            skipped[_NOT_RETRIED["unmatched"]] += 1
        else:
            yield record


async def _named(services: Services, selection: Selection) -> list[Record]:
    """For each id its unfinished records, or else its others. A mistyped id raises."""
    named: dict[bytes, Record] = {}
    for id in selection.ids:
        found = await keyed_records(services, id, [selection.topic] if selection.topic else [])
        if not (found := [one for one in found if selection.handler in (None, one.handler)]):
            raise await _not_found(services, id)
        unfinished = [one for one in found if one.state in ("running", "waiting")]
        named |= {one.key: one for one in unfinished or found}
    return list(named.values())


async def _not_found(services: Services, id: str) -> SemelError:
    if await services.store.outbox.find(id_text(id) or ""):
        return SemelError(f"{id!r} is still in the outbox. See `semel outbox list` and `discard`.")
    blind = ", ".join(inspection.unsearchable(services))
    remedy = (
        f"See `semel list`, or pass --topic to look in {blind}" if blind else "See `semel list`"
    )
    return SemelError(f"no handler that was asked has a record of {id!r}. {remedy}.")


AbortOutcome: TypeAlias = Literal["aborted", "aborting", "behind", "done", "dead", "unread"]


@dataclass(frozen=True, slots=True)
class AbortResult:
    id: str
    """That of its dead letter."""
    message_id: str | None
    handler: str
    was: str
    """Its state before."""
    outcome: AbortOutcome
    """After the first three it cannot commit: it is a dead letter, or becomes one when its worker
    gives it up, or when those ahead of it in its key have left. The others say why it was left."""
    steps_in_doubt: Sequence[str]
    blocks_key: str | None
    """The ordering key whose later messages wait for it."""

    @property
    def is_stopped(self) -> bool:
        return self.outcome in ("aborted", "aborting", "behind")


async def abort(
    services: Services, selection: Selection, *, dry_run: bool = False, wait: float = PATIENCE
) -> list[AbortResult]:
    """Each step is durable by itself, and the workers finish an abort that was cut short."""
    await check_handler(services, selection.handler)
    store, chosen = await services.migrated_store(), await _named(services, selection)
    if dry_run:
        return [_result(services, one, one, _foreseen(one)) for one in chosen]
    for record in filter(_may_be_aborted, chosen):
        await store.unfinished.revoke(record)
    give_up = time.monotonic() + wait
    while True:
        while await finish_aborts(store, services.definition):
            pass  # one may have let the next of its key move up
        found = {one.key: one for one in await store.records.find([one.key for one in chosen])}
        results = [
            _result(services, one, found.get(one.key), _outcome(found.get(one.key)))
            for one in chosen
        ]
        if time.monotonic() >= give_up or all(one.outcome != "aborting" for one in results):
            return results
        await asyncio.sleep(_POLL)


def _may_be_aborted(record: Record) -> bool:
    if record.content is None:
        return record.state == "waiting" and record.ordering_key is None
    return record.state in ("running", "waiting")


def _foreseen(record: Record) -> AbortOutcome:
    if not _may_be_aborted(record):
        return _outcome(record)
    return "behind" if record.state == "waiting" and not record.due_at else "aborted"


def _outcome(record: Record | None) -> AbortOutcome:
    if not record or record.state == "done":
        return "dead" if record and record.reason in (DISCARDED, ERASED) else "done"
    if record.state == "dead":
        return "aborted" if record.reason == "aborted" else "dead"
    if record.owner == ABORTED:
        return "aborting" if record.ordering_key is None else "behind"
    if record.content is None:
        return "unread"
    raise SemelError(f"{record.message_id!r} was replayed while it was being aborted. Try again.")


def _result(
    services: Services, before: Record, after: Record | None, outcome: AbortOutcome
) -> AbortResult:
    handler = services.definition.handlers.get(before.handler)
    left = after if outcome not in ("done", "unread") else None
    return AbortResult(
        id=before.key.hex(),
        message_id=before.message_id,
        handler=before.handler,
        was=before.state,
        outcome=outcome,
        steps_in_doubt=[step.name for step in left.steps if step.result is None] if left else [],
        blocks_key=left.ordering_key
        if left and not (handler and handler.on_dead == "skip")
        else None,
    )


class MessageFilters(TypedDict, total=False):
    handler: str | None
    topic: str | None
    error: str | None
    """Any part of the last error."""
    since: Moment | None
    until: Moment | None
    limit: int | None


class Messages:
    """The messages that are neither done nor dead. An id is a message's, or one from `list`.

    The filters are `handler`, `topic`, `error` (any part of it), `since` and `until` (a time or an
    age), and `limit`. A message must match all that are given.
    """

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[Services]]) -> None:
        self._connect = connect

    async def list(
        self, *ids: str, state: UnfinishedState | None = None, **filters: Unpack[MessageFilters]
    ) -> builtins.list[UnfinishedMessage]:
        """The running messages, then the waiting ones, then the timers."""
        async with self._connect() as services:
            return [one async for one in listing(services, _selection(ids, filters), state)]

    async def inspect(
        self, id: str, *, topic: str | None = None, stack: bool = False
    ) -> builtins.list[MessageStatus]:
        """What has happened to a message, in every handler and in the outbox."""
        async with self._connect() as services:
            topics = [topic] if topic else []
            return await inspection.inspect(services, id, topics, stack=stack, exact=False)

    async def retry(
        self, *ids: str, all: bool = False, dry_run: bool = False, **filters: Unpack[MessageFilters]
    ) -> Tally:
        """Make waiting messages due now. They keep their count of attempts."""
        selection = _selection(ids, filters)
        if selection.is_everything and not all:
            raise UsageError("messages.retry: nothing is chosen. Pass ids, a filter or all=True.")
        async with self._connect() as services:
            return await retry(services, selection, dry_run=dry_run)

    async def abort(
        self,
        *ids: str,
        handler: str | None = None,
        topic: str | None = None,
        dry_run: bool = False,
        wait: Duration = PATIENCE,
    ) -> builtins.list[AbortResult]:
        """Make them `aborted` dead letters. A running one is interrupted, and commits nothing."""
        if not ids:
            raise UsageError("messages.abort: nothing is chosen. Pass ids.")
        selection, patience = Selection(ids, handler, topic), seconds(wait, "wait", zero=True)
        async with self._connect() as services:
            return await abort(services, selection, dry_run=dry_run, wait=patience)


def _selection(ids: Sequence[str], filters: MessageFilters) -> Selection:
    """`Selection` also takes what only dead letters have, and the store would pass over that."""
    if unknown := filters.keys() - MessageFilters.__annotations__.keys():
        choices = ", ".join(MessageFilters.__annotations__)
        raise UsageError(f"messages have no filter {min(unknown)!r}. Choose from {choices}.")
    return Selection(ids, **filters)
