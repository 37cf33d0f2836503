"""Looking at dead letters, and editing or discarding them."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import asdict
from datetime import UTC, datetime

from msgspec import structs

from semel.api.dead_letter import DeadLetter, DeadLetterDetail, DeadLetterGroup
from semel.api.definition import Definition
from semel.api.handler import DEFAULTS
from semel.dedupe.model import Record
from semel.errors import SemelError, seconds
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope, failures_in
from semel.operations.bodies import Body
from semel.operations.selection import (
    Progress,
    Selection,
    check_ids,
    pages,
    unwatched,
)
from semel.operations.status import registrations
from semel.operations.step_log import logged_steps
from semel.runtime.aliases import delivered_content
from semel.runtime.services import Services


async def summary(services: Services, selection: Selection) -> list[DeadLetterGroup]:
    """The largest groups first. The selection's ids play no part, and its limit is on groups."""
    store = await services.migrated_store()
    groups = await store.dead_letters.summary(selection.filter(await store.now()))
    return [DeadLetterGroup(*structs.astuple(group)) for group in groups[: selection.limit]]


async def listing(services: Services, selection: Selection) -> AsyncIterator[DeadLetter]:
    async for page in pages(await services.migrated_store(), selection):
        for letter in page:
            yield _as_letter(letter)


async def following(
    services: Services, selection: Selection, after: tuple[datetime, bytes] | None, size: int
) -> list[DeadLetter]:
    """The next matches of the filters, `after` a letter's time and key. That one may have gone."""
    store = await services.migrated_store()
    last = None
    if after:
        died_at, key = after
        last = Record(key, "", None, None, 0, "dead", died_at)  # the store reads only those two
    found = await store.dead_letters.page(selection.filter(await store.now()), last, size)
    return list(map(_as_letter, found))


def detail(app: Definition, letter: Record, *, exact: bool = False) -> DeadLetterDetail:
    """`exact` is as for `Body.payload`."""
    body = Body(app, letter)
    raw = body.envelope.raw
    return DeadLetterDetail(
        **asdict(_as_letter(letter)),
        body=raw.body,
        payload=body.payload(exact=exact),
        content_type=raw.content_type,
        content_encoding=raw.content_encoding,
        headers=raw.headers,
        history=failures_in(letter.history),
        steps=logged_steps(letter, exact=exact),
    )


async def save_edit(services: Services, letter: Record, envelope: Envelope) -> None:
    if letter.content is None:  # no record remembers what its producer sent
        before = decode_envelope(letter.envelope or b"")
        original = delivered_content(services.definition, letter.handler, before)
        envelope = structs.replace(envelope, original=original)
    if not await services.store.dead_letters.edit(letter, encode_envelope(envelope)):
        raise SemelError(
            f"the edit was not saved: {letter.key.hex()} was edited, replayed or discarded "
            "meanwhile. See `semel inspect`."
        )


async def discard(services: Services, selection: Selection, progress: Progress = unwatched) -> int:
    """A letter that owns its record leaves it done, so that a later copy is still a duplicate."""
    store = await services.migrated_store()
    await check_ids(store, selection)
    ttls = {name: handler.ttl for name, handler in (await registrations(services)).items()}
    usual = seconds(DEFAULTS["ttl"] or 0, "ttl")
    discarded = 0
    async for page in pages(store, selection):
        by_ttl = defaultdict[float | None, list[Record]](list)
        for letter in page:
            is_loose = letter.content is None
            by_ttl[0 if is_loose else ttls.get(letter.handler, usual)].append(letter)
        for ttl, letters in by_ttl.items():
            discarded += await store.dead_letters.discard(letters, ttl)
        progress(len(page))
    return discarded


def _as_letter(record: Record) -> DeadLetter:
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
