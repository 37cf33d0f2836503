"""Dead letters in groups, by what caused them."""

import logging
from collections.abc import AsyncIterator

from msgspec.structs import replace

from semel.api.dead_letter import DeadLetterGroup
from semel.dedupe.contract import Store
from semel.dedupe.model import Filter, Group, Record
from semel.errors import SemelError
from semel.messages.causes import Cause, cause_of
from semel.operations.selection import Selection, scan, whole
from semel.runtime.services import Services

log = logging.getLogger("semel")


async def summary(services: Services, selection: Selection) -> list[DeadLetterGroup]:
    """The largest groups first. The selection's ids play no part, and its limit is on groups."""
    store = await services.migrated_store()
    where = selection.filter(await store.now())
    groups = await store.dead_letters.summary(where)
    if not all(group.cause for group in groups):
        groups = await _counted_here(store, where)
    groups.sort(key=lambda group: (-group.count, group.first, group.cause))
    return [
        DeadLetterGroup(
            *(one.handler, one.reason, one.error, one.count, one.first, one.last),
            *Cause.parse(one.cause or ""),
        )
        for one in groups[: selection.limit]
    ]


async def _counted_here(store: Store, where: Filter) -> list[Group]:
    groups: dict[str | None, Group] = {}
    async for one in _with_causes(store, where):
        assert one.changed_at
        facts = one.handler, one.reason or "", one.cause, one.error or ""
        group = Group(*facts, 1, one.changed_at, one.changed_at)
        groups[one.cause] = groups[one.cause].joined(group) if one.cause in groups else group
    return list(groups.values())


async def _with_causes(store: Store, where: Filter) -> AsyncIterator[Record]:
    """Every match. Those with no cause, as from 0.1.0, are given theirs, and the store keeps it."""
    is_writable = True
    async for page in scan(store, where, limit=None):
        found = [
            _with_cause(one)
            async for chunk in whole(store, [one for one in page if not one.cause])
            for one in chunk
        ]
        try:
            if is_writable:
                await store.dead_letters.set_causes(found)
        except SemelError as error:  # one who may only read is still owed the summary
            log.warning("older dead letters cannot be filtered by their group yet: %s", error)
            is_writable = False
        for one in (*page, *found):
            if one.cause:
                yield one


def _with_cause(whole: Record) -> Record:
    cause = cause_of(whole.handler, whole.reason, whole.error, whole.history)
    return replace(whole, cause=cause, envelope=None, history=None, steps=())
