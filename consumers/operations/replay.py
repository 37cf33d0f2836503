"""Giving dead letters back to the workers."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from msgspec.structs import replace

from semel.api.dead_letter import Tally
from semel.api.policies import interval_of
from semel.dedupe.model import ClaimRefusal, ClaimRequest, Filter, Move, Note, Record, refusal
from semel.errors import NonRetryable, StaleVersion, UsageError
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope
from semel.messages.producers import id_text
from semel.operations.queue_import import names_for, refiled
from semel.operations.selection import (
    PAGE,
    Progress,
    Selection,
    check_ids,
    count,
    pages,
    still_dead,
    unwatched,
    whole,
)
from semel.operations.status import workers
from semel.runtime.aliases import (
    Alias,
    aliases_in,
    as_replayed,
    delivered_content,
    new_id_of,
    note_key,
)
from semel.runtime.services import Services

CONFLICT = "it would conflict again. Replay it with --as-id, edit it, or discard it."
PARTIAL = "some of its writes were applied, and would be again. Undo those, then pass --force."
EXPIRED = "its producer did not want it to run this late. Discard it, or pass --force."
UNROUTED = "no handler takes its topic. Add one, or discard it."
TAKEN = "the new id is taken by another message. Give --as-id one that `semel inspect` cannot find."
HANDLED = "its handler has had this message under its own id. Discard this copy."
UNWANTED = "when= does not want it, so it would not run. Correct that, or discard it."
CHANGED = "someone edited, replayed or discarded it meanwhile. See `semel inspect`."
_NEED_FORCE = {"partial": PARTIAL, "expired": EXPIRED}


async def replay(
    services: Services,
    selection: Selection,
    *,
    force: bool = False,
    as_id: str | None = None,
    rate: float | str | None = None,
    dry_run: bool = False,
    progress: Progress = unwatched,
) -> Tally:
    """Each dead letter changes state in one step, so a replay may be repeated, raced or killed."""
    pace = _Pace(rate)
    store = await services.migrated_store()
    await check_ids(store, selection)
    runnable = {name for queue in services.definition.all_queues() for name in queue.names_in_store}
    listed = await workers(services)
    runnable |= {name for worker in listed for name in worker.handlers}
    run = _Replay(services, runnable, {one.id for one in listed if one.live}, force, dry_run)
    if as_id is not None:
        if not (new_id := id_text(as_id) or "").strip():
            raise UsageError("--as-id is empty. Give the id that the message should have had.")
        await run.under_id(await _only_unkeyed(services, selection), new_id)
    else:
        async for page in pages(store, selection):
            for start in range(0, len(page), pace.batch):
                dead_letters = page[start : start + pace.batch]
                await pace.keep(0 if dry_run else run.count)
                await run.batch(dead_letters)
                progress(len(dead_letters))
    if selection.version and not run.count and run.skipped.keys() <= {CHANGED}:
        raise StaleVersion(selection.ids[0])
    return Tally(run.count, dict(run.skipped))


class _Replay:
    """Sorts dead letters into those to release and those to skip, and counts both."""

    def __init__(
        self, services: Services, runnable: set[str], live: set[str], force: bool, dry_run: bool
    ) -> None:
        self._app = services.definition
        self._store = services.store
        self._runnable = runnable
        self._live = live
        self._force = force
        self._dry_run = dry_run
        self.count = 0
        self.skipped = Counter[str]()

    async def batch(self, dead_letters: Sequence[Record]) -> None:
        ready, unidentified, strays = [], [], []
        for dead_letter in dead_letters:
            obstacle = self._obstacle(dead_letter)
            has_been_replayed = dead_letter.content is None and dead_letter.attempts
            if not obstacle and (dead_letter.reason in ("conflict", "no-id") or has_been_replayed):
                unidentified.append(dead_letter)
            elif not obstacle:
                ready.append(dead_letter)
            elif dead_letter.reason == "no-handler" and dead_letter.content is None:
                strays.append(dead_letter)
            else:
                self.skipped[obstacle] += 1
        await self._release([one for one in ready if one.reason != "expired"])
        async for chunk in whole(self._store, [one for one in ready if one.reason == "expired"]):
            await self._release(chunk if self._dry_run else await self._without_expiry(chunk))
        async for chunk in whole(self._store, unidentified):
            await self._identify(chunk)
        async for chunk in whole(self._store, strays):
            for stray in chunk:
                await self._rehome(stray)

    def _obstacle(self, dead_letter: Record) -> str | None:
        if dead_letter.handler not in self._runnable:  # it would wait for ever, and out of sight
            return f"the app has no handler {dead_letter.handler!r}. Bring it back, or discard it."
        return None if self._force else _NEED_FORCE.get(dead_letter.reason or "")

    async def _without_expiry(self, dead_letters: Sequence[Record]) -> list[Record]:
        """Without its header, no later attempt of the task finds it expired again."""
        edited = []
        for dead_letter in dead_letters:
            envelope = decode_envelope(dead_letter.envelope or b"")
            envelope.raw.headers.pop("expires", None)
            if await self._store.dead_letters.edit(dead_letter, data := encode_envelope(envelope)):
                edited.append(replace(dead_letter, envelope=data))
        return edited

    async def _release(self, dead_letters: Sequence[Record]) -> None:
        if dead_letters:
            replayed = (
                len(dead_letters)
                if self._dry_run
                else await self._store.dead_letters.replay(dead_letters)
            )
            self.count += replayed

    async def _identify(self, dead_letters: Sequence[Record]) -> None:
        """Release those that today's handlers would neither find in conflict nor book twice."""
        ready, requests = [], []
        for dead_letter in dead_letters:
            envelope = decode_envelope(dead_letter.envelope or b"")
            if envelope.assigned_id:  # version 0.1.0 stored the id without taking it
                await self.under_id(dead_letter, envelope.assigned_id)
            elif request := self._claim_request(dead_letter, envelope):
                old_id = _old_id(dead_letter, envelope, request)
                requests.append((dead_letter, envelope, request, old_id))
            else:
                ready.append(dead_letter)
        keys = [request.key for _, _, request, _ in requests]
        keys += [note_key(self._app.name, one.handler, old_id) for *_, one, old_id in requests]
        records = {one.key: one for one in await self._store.records.find(sorted(set(keys)))}
        for dead_letter, envelope, request, old_id in requests:
            record = records.get(request.key)
            note = records.get(note_key(self._app.name, request.handler, old_id))
            if note and (new_id := new_id_of(envelope.original or request.content or b"", [note])):
                self.skipped[_copy_of(new_id)] += 1
            elif record and self._conflicts(request, record):
                self.skipped[CONFLICT] += 1
            elif envelope.original and not record and request.message_id != old_id:
                # Its edit has given it another id.
                self._count(await self._reassign(dead_letter, envelope, request, request))
            else:
                ready.append(dead_letter)
        await self._release(ready)

    def _claim_request(self, dead_letter: Record, envelope: Envelope) -> ClaimRequest | None:
        """How a worker would identify the message, if it would."""
        with suppress(NonRetryable):
            return self._read(dead_letter, envelope)
        return None

    def _read(self, dead_letter: Record, envelope: Envelope) -> ClaimRequest | None:
        decoded = as_replayed(self._app, dead_letter.handler, envelope)
        return (
            replace(decoded.identify(), envelope=encode_envelope(envelope))
            if decoded.is_wanted()
            else None
        )

    def _conflicts(self, request: ClaimRequest, record: Record) -> bool:
        # Only a claim takes a record over, and an ordered message is stored without one.
        abandoned = record.owner not in self._live and not request.ordering_key
        answer = refusal(request, record.state, record.content, abandoned, bool(record.size))
        return answer is ClaimRefusal.CONFLICT

    async def under_id(self, dead_letter: Record, id: str) -> None:
        self._count(self._obstacle(dead_letter) or await self._under_id(dead_letter, id))

    async def _under_id(self, dead_letter: Record, id: str) -> str | None:
        """Says why not, as do the next two."""
        envelope = replace(decode_envelope(dead_letter.envelope or b""), assigned_id=None)
        try:
            request = self._read(dead_letter, replace(envelope, assigned_id=id))
        except NonRetryable as non_retryable:
            return f"it cannot be read: {non_retryable}"
        if not request:
            return UNWANTED
        own = self._claim_request(dead_letter, envelope)
        for record in await self._store.records.find([own.key] if own else []):
            if record.key == request.key and self._conflicts(request, record):
                return CONFLICT
            if record.content == (envelope.original or request.content):
                return HANDLED
        # These have no record, but one of them may be why the id seems free.
        namesakes = await self._store.dead_letters.page(
            Filter(request.handler, message_id=id), None, 2
        )
        if id != dead_letter.message_id and namesakes:
            return TAKEN
        return await self._reassign(dead_letter, envelope, request, own)

    async def _reassign(
        self,
        dead_letter: Record,
        envelope: Envelope,
        request: ClaimRequest,
        own: ClaimRequest | None,
    ) -> str | None:
        """Take the new id, and note it for the old one, in the step that ends the dead letter."""
        old_id = _old_id(dead_letter, envelope, own)
        is_rival = dead_letter.reason == "conflict" and own and own.message_id == old_id
        content = delivered_content(self._app, dead_letter.handler, envelope)
        alias = Alias(request.message_id, sorted({content, request.content or b""} - {b""}))
        key = note_key(self._app.name, request.handler, old_id)
        ttl = self._app.handlers[request.handler].ttl
        while True:
            notes = await self._store.records.find([key])
            if new_id := new_id_of(content, notes):
                return _copy_of(new_id)
            if self._dry_run:
                return TAKEN if await self._store.records.find([request.key]) else None
            before = notes[0].history if notes else None
            after = encode_envelope([*aliases_in(notes), alias])
            note = Note(key, request.handler, old_id, before, after, own if is_rival else None)
            answer = await self._store.dead_letters.move(dead_letter, [request], ttl, note)
            if answer is not Move.STALE:
                return TAKEN if answer is Move.TAKEN else None
            # If it is unchanged, only the note was in the way.
            if await still_dead(self._store, dead_letter) != dead_letter:
                return CHANGED

    async def _rehome(self, stray: Record) -> None:
        """No worker reads the queue that it is filed under, so it goes by its topic."""
        names = names_for(self._app.all_queues(), decode_envelope(stray.envelope or b"").raw)
        if not names or self._dry_run:
            self._count(None if names else UNROUTED)
            return
        copies = [refiled(self._app, stray, name) for name in names]
        held = await self._store.records.find([copy.key for copy in copies])
        new = [_unread(copy) for copy in copies if all(copy.key != one.key for one in held)]
        answer = await self._store.dead_letters.move(stray, new, 0, None)
        if answer is Move.DONE:
            await self._store.dead_letters.replay([one for one in held if one.state == "dead"])
        self._count(None if answer is Move.DONE else CHANGED)

    def _count(self, why_not: str | None) -> None:
        if why_not:
            self.skipped[why_not] += 1
        else:
            self.count += 1


def _old_id(dead_letter: Record, envelope: Envelope, own: ClaimRequest | None) -> str:
    """The id under which a copy from its producer would come."""
    id = own.message_id if own and not envelope.original else dead_letter.message_id
    return id or dead_letter.key.hex()


def _copy_of(new_id: str) -> str:
    return f"this message has already been replayed as {new_id!r}. Discard any copy that is left."


def _unread(dead_letter: Record) -> ClaimRequest:
    id = cast(str, dead_letter.message_id)  # a store takes None too
    return ClaimRequest(dead_letter.key, dead_letter.handler, id, None, dead_letter.envelope or b"")


async def _only_unkeyed(services: Services, selection: Selection) -> Record:
    """A message id may also name the dead letter that owns the record. Filters must match one."""
    store = services.store
    if selection.ids or await count(store, selection) == 1:
        unkeyed = [one async for page in pages(store, selection) for one in page if not one.content]
        async for found in whole(store, unkeyed if len(unkeyed) == 1 else []):
            for dead_letter in found:
                return dead_letter
    raise UsageError(
        "--as-id is for one dead letter that owns no record, such as a conflict or a no-id. "
        "Name one by its id in `semel dlq list`; `semel inspect` shows if it has been replayed."
    )


class _Pace:
    """Spreads dead letters over time, in batches of a tenth of a second."""

    def __init__(self, rate: float | str | None) -> None:
        self._per_second = float("inf") if rate is None else 1 / interval_of(rate)
        self._start = time.monotonic()
        self.batch = max(1, int(min(PAGE, self._per_second / 10)))

    async def keep(self, done: int) -> None:
        ahead = self._start + done / self._per_second - time.monotonic()
        if ahead > 0:
            await asyncio.sleep(ahead)
        else:  # time that was lost is not made up for with a burst
            self._start -= ahead
