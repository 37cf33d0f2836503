"""Looking at, editing and discarding dead letters, and `app.dead_letters` for Python."""

import builtins
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from datetime import UTC, datetime
from typing import IO, Any, Unpack

from msgspec import structs

from semel.api.dead_letter import DeadLetter, DeadLetterDetail, DeadLetterGroup, MessageStep, Tally
from semel.api.definition import Definition
from semel.api.handler import DEFAULT_TTL
from semel.dedupe.model import Record
from semel.errors import StaleVersion, UsageError
from semel.messages import codecs
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope, failures_in
from semel.operations import queue_import, replay, transfer
from semel.operations.bodies import Body
from semel.operations.groups import summary
from semel.operations.inspection import logged_steps
from semel.operations.selection import (
    PAGE,
    Filters,
    Progress,
    Selection,
    check_ids,
    count,
    only_dead_letter,
    pages,
    unwatched,
    version_of,
)
from semel.operations.status import registrations
from semel.operations.steps import (
    Applied,
    Keep,
    NeverApplied,
    Resolution,
    Verdict,
    resolve,
    unresolved,
)
from semel.runtime.aliases import delivered_content
from semel.runtime.services import Services


async def listing(services: Services, selection: Selection) -> AsyncIterator[DeadLetter]:
    async for page in pages(await services.migrated_store(), selection):
        for dead_letter in page:
            yield _as_dead_letter(dead_letter)


async def following(
    services: Services,
    selection: Selection,
    after: tuple[datetime, bytes] | None,
    size: int,
    skip: int = 0,
) -> list[DeadLetter]:
    """Matches `after` a dead letter's time and key, even if it has gone, less the first `skip`."""
    store = await services.migrated_store()
    where, last = selection.filter(await store.now()), None
    if after:
        died_at, key = after
        last = Record(key, "", None, None, 0, "dead", died_at)  # the store reads only those two
    while skip and (skipped := await store.dead_letters.page(where, last, min(skip, PAGE))):
        last, skip = skipped[-1], skip - len(skipped)
    return list(map(_as_dead_letter, await store.dead_letters.page(where, last, size)))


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
        version=version_of(dead_letter) or "",
    )


async def save_edit(services: Services, dead_letter: Record, envelope: Envelope) -> None:
    if dead_letter.content is None:  # no record remembers what its producer sent
        before = decode_envelope(dead_letter.envelope or b"")
        original = delivered_content(services.definition, dead_letter.handler, before)
        envelope = structs.replace(envelope, original=original)
    if not await services.store.dead_letters.edit(dead_letter, encode_envelope(envelope)):
        raise StaleVersion(dead_letter.message_id or dead_letter.key.hex())


async def discard(services: Services, selection: Selection, progress: Progress = unwatched) -> int:
    """A dead letter that owns its record leaves it done, so a later copy is a duplicate."""
    store = await services.migrated_store()
    await check_ids(store, selection)
    ttls = {name: handler.ttl for name, handler in (await registrations(services)).items()}
    discarded = 0
    async for page in pages(store, selection):
        by_ttl = defaultdict[float | None, list[Record]](list)
        for dead_letter in page:
            ttl = 0 if dead_letter.content is None else ttls.get(dead_letter.handler, DEFAULT_TTL)
            by_ttl[ttl].append(dead_letter)
        for ttl, dead_letters in by_ttl.items():
            discarded += await store.dead_letters.discard(dead_letters, ttl)
        progress(len(page))
    if selection.version and not discarded:
        raise StaleVersion(selection.ids[0])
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
    time or an age), `group` (from `summary`) and `limit`. A dead letter must match them all.

    A change with `if_version`, from `show` or `steps`, raises `StaleVersion` if the dead letter has
    changed since.
    """

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[Services]]) -> None:
        self._connect = connect

    async def summary(self, **filters: Unpack[Filters]) -> builtins.list[DeadLetterGroup]:
        """Counts by handler, reason and cause, the largest first."""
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
        if_version: str | None = None,
        **filters: Unpack[Filters],
    ) -> Tally:
        """Have workers run them again, each for its own handler only, with fresh attempts."""
        selection = _deliberate("replay", Selection(ids, version=if_version, **filters), all)
        async with self._connect() as services:
            return await replay.replay(
                services, selection, force=force, as_id=as_id, rate=rate, dry_run=dry_run
            )

    async def edit(self, id: str, payload: Any, *, if_version: str | None = None) -> None:
        """Replace the payload, in the message's own encoding. Bytes are taken as the body."""
        async with self._connect() as services:
            store = await services.migrated_store()
            dead_letter = await only_dead_letter(store, id, version=if_version)
            envelope = Body(services.definition, dead_letter).with_payload(payload)
            await save_edit(services, dead_letter, envelope)

    async def discard(
        self,
        *ids: str,
        all: bool = False,
        dry_run: bool = False,
        if_version: str | None = None,
        **filters: Unpack[Filters],
    ) -> int:
        """Delete their messages for good, and say how many."""
        selection = _deliberate("discard", Selection(ids, version=if_version, **filters), all)
        async with self._connect() as services:
            if dry_run:
                return await count(await services.migrated_store(), selection)
            return await discard(services, selection)

    async def steps(self, *, handler: str | None = None) -> builtins.list[MessageStep]:
        """The steps in doubt, those of the oldest dead letter first."""
        async with self._connect() as services:
            return [one async for one in unresolved(services, handler, exact=False)]

    async def resolve(
        self,
        id: str,
        step: str,
        *,
        result: Any = ...,
        not_applied: bool = False,
        keep: bool = False,
        handler: str | None = None,
        if_version: str | None = None,
    ) -> Resolution:
        """Say what became of an external call, in one of three ways, and replay its message."""
        if [result is not ..., not_applied, keep].count(True) != 1:
            raise UsageError("dead_letters.resolve: pass one of result=, not_applied= and keep=.")
        verdict: Verdict = Keep() if keep else NeverApplied()
        if result is not ...:
            try:
                verdict = Applied(codecs.to_json(result))
            except (TypeError, ValueError) as error:
                raise UsageError(
                    f"dead_letters.resolve: the result is not JSON ({error}). "
                    "Give plain values or a model."
                ) from None
        async with self._connect() as services:
            return await resolve(services, id, step, verdict, handler, if_version)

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
