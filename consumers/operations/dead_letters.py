"""Looking at, editing and discarding dead letters, and `app.dead_letters` for Python."""

import builtins
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from datetime import UTC, datetime
from typing import IO, Any, Unpack

from msgspec import structs

from semel.api.dead_letter import DeadLetter, DeadLetterDetail, DeadLetterGroup, Tally
from semel.api.definition import Definition
from semel.api.handler import DEFAULTS
from semel.dedupe.model import Record
from semel.errors import SemelError, UsageError, seconds
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope, failures_in
from semel.operations import queue_import, replay, transfer
from semel.operations.bodies import Body
from semel.operations.inspection import logged_steps
from semel.operations.selection import (
    Filters,
    Progress,
    Selection,
    check_ids,
    count,
    only_dead_letter,
    pages,
    unwatched,
)
from semel.operations.status import registrations
from semel.runtime.aliases import delivered_content
from semel.runtime.services import Services


async def summary(services: Services, selection: Selection) -> list[DeadLetterGroup]:
    """The largest groups first. The selection's ids play no part, and its limit is on groups."""
    store = await services.migrated_store()
    groups = await store.dead_letters.summary(selection.filter(await store.now()))
    return [DeadLetterGroup(*structs.astuple(group)) for group in groups[: selection.limit]]


async def listing(services: Services, selection: Selection) -> AsyncIterator[DeadLetter]:
    async for page in pages(await services.migrated_store(), selection):
        for dead_letter in page:
            yield _as_dead_letter(dead_letter)


async def following(
    services: Services, selection: Selection, after: tuple[datetime, bytes] | None, size: int
) -> list[DeadLetter]:
    """The next matches, `after` the time and key of a dead letter, which may have gone."""
    store = await services.migrated_store()
    last = None
    if after:
        died_at, key = after
        last = Record(key, "", None, None, 0, "dead", died_at)  # the store reads only those two
    found = await store.dead_letters.page(selection.filter(await store.now()), last, size)
    return list(map(_as_dead_letter, found))


def detail(app: Definition, dead_letter: Record, *, exact: bool = False) -> DeadLetterDetail:
    """`exact` is as for `Body.payload`."""
    body = Body(app, dead_letter)
    raw = body.envelope.raw
    return DeadLetterDetail(
        **asdict(_as_dead_letter(dead_letter)),
        body=raw.body,
        payload=body.payload(exact=exact),
        content_type=raw.content_type,
        content_encoding=raw.content_encoding,
        headers=raw.headers,
        history=failures_in(dead_letter.history),
        steps=logged_steps(dead_letter, exact=exact),
    )


async def save_edit(services: Services, dead_letter: Record, envelope: Envelope) -> None:
    if dead_letter.content is None:  # no record remembers what its producer sent
        before = decode_envelope(dead_letter.envelope or b"")
        original = delivered_content(services.definition, dead_letter.handler, before)
        envelope = structs.replace(envelope, original=original)
    if not await services.store.dead_letters.edit(dead_letter, encode_envelope(envelope)):
        raise SemelError(
            f"the edit was not saved: {dead_letter.key.hex()} was edited, replayed or discarded "
            "meanwhile. See `semel inspect`."
        )


async def discard(services: Services, selection: Selection, progress: Progress = unwatched) -> int:
    """A dead letter that owns its record leaves it done, so a later copy is a duplicate."""
    store = await services.migrated_store()
    await check_ids(store, selection)
    ttls = {name: handler.ttl for name, handler in (await registrations(services)).items()}
    usual = seconds(DEFAULTS["ttl"] or 0, "ttl")
    discarded = 0
    async for page in pages(store, selection):
        by_ttl = defaultdict[float | None, list[Record]](list)
        for dead_letter in page:
            is_unkeyed = dead_letter.content is None
            by_ttl[0 if is_unkeyed else ttls.get(dead_letter.handler, usual)].append(dead_letter)
        for ttl, dead_letters in by_ttl.items():
            discarded += await store.dead_letters.discard(dead_letters, ttl)
        progress(len(page))
    return discarded


def _as_dead_letter(record: Record) -> DeadLetter:
    return DeadLetter(
        id=record.key.hex(),
        message_id=record.message_id,
        handler=record.handler,
        topic=record.topic or "",
        reason=record.reason or "",
        error=record.error or "",
        attempts=record.attempts,
        died_at=record.changed_at or datetime.now(UTC),
    )


class DeadLetters:
    """An id is that of a dead letter or of a message.

    The filters are `handler`, `topic`, `reason`, `error` (any part of it), `since` and `until` (a
    time or an age), and `limit`. A dead letter must match all that are given.
    """

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[Services]]) -> None:
        self._connect = connect

    async def summary(self, **filters: Unpack[Filters]) -> builtins.list[DeadLetterGroup]:
        """Counts by handler, reason and error, the largest first."""
        async with self._connect() as services:
            return await summary(services, Selection(**filters))

    async def list(self, *ids: str, **filters: Unpack[Filters]) -> builtins.list[DeadLetter]:
        """Every match, oldest first."""
        async with self._connect() as services:
            return [one async for one in listing(services, Selection(ids, **filters))]

    async def show(self, id: str) -> DeadLetterDetail:
        """One dead letter with its message, its failures and its steps."""
        async with self._connect() as services:
            dead_letter = await only_dead_letter(await services.migrated_store(), id)
            return detail(services.definition, dead_letter)

    async def replay(
        self,
        *ids: str,
        all: bool = False,
        force: bool = False,
        as_id: str | None = None,
        rate: float | str | None = None,
        dry_run: bool = False,
        **filters: Unpack[Filters],
    ) -> Tally:
        """Have workers run them again, each for its own handler only, with fresh attempts."""
        selection = _deliberate("replay", Selection(ids, **filters), all)
        async with self._connect() as services:
            return await replay.replay(
                services, selection, force=force, as_id=as_id, rate=rate, dry_run=dry_run
            )

    async def edit(self, id: str, payload: Any) -> None:
        """Replace the payload, in the message's own encoding. Bytes are taken as the body."""
        async with self._connect() as services:
            dead_letter = await only_dead_letter(await services.migrated_store(), id)
            envelope = Body(services.definition, dead_letter).with_payload(payload)
            await save_edit(services, dead_letter, envelope)

    async def discard(
        self, *ids: str, all: bool = False, dry_run: bool = False, **filters: Unpack[Filters]
    ) -> int:
        """Delete their messages for good, and say how many."""
        selection = _deliberate("discard", Selection(ids, **filters), all)
        async with self._connect() as services:
            if dry_run:
                return await count(await services.migrated_store(), selection)
            return await discard(services, selection)

    async def export(self, file: IO[bytes], *ids: str, **filters: Unpack[Filters]) -> int:
        """Write them to a binary file as JSON Lines, and say how many."""
        async with self._connect() as services:
            return await transfer.export(services, Selection(ids, **filters), file)

    async def import_file(self, file: Iterable[bytes]) -> Tally:
        """Add the dead letters of an export, from a binary file. None replaces a record in use."""
        async with self._connect() as services:
            return await transfer.import_lines(services, file)

    async def import_queue(
        self, name: str, *, handler: str | None = None, topic: str | None = None
    ) -> Tally:
        """Move the messages of a broker's dead-letter queue or stream into the store."""
        async with self._connect() as services:
            return await queue_import.take_over(services, name, handler=handler, topic=topic)


def _deliberate(verb: str, selection: Selection, all: bool) -> Selection:
    if selection.is_everything and not all:
        raise UsageError(f"dead_letters.{verb}: nothing is chosen. Pass ids, a filter or all=True.")
    return selection
