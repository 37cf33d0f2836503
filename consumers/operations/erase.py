"""Removing a person's data from all that the store holds of an app's messages.

The search runs in this process, so no server ever sees or logs the text.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec.structs import replace

from semel.api.definition import Definition
from semel.api.handler import DEFAULT_TTL
from semel.brokers.contract import History
from semel.dedupe.model import ERASED, MOVED, Queued, Record
from semel.drivers.text import counted
from semel.errors import NonRetryable, SemelError
from semel.messages import celery, codecs
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope
from semel.messages.producers import CLOUD_EVENT, unwrap_cloud_event
from semel.messages.search import Search
from semel.operations.inspection import OUTBOX
from semel.operations.selection import PAGE, Phases, Progress, by_size, unwatched_phases
from semel.operations.status import promptly, registrations, subscription_of
from semel.runtime.aliases import aliases_in, as_replayed
from semel.runtime.services import Services

_UNSENT_AT_ONCE = 100


@dataclass(frozen=True)
class Unerased:
    """A message that holds the text, and may still run or be sent."""

    id: str
    """The id that it has, or would have, as a dead letter; in the outbox, its number."""
    handler: str
    state: str
    message_id: str | None
    """None if that would repeat the text."""
    due_at: datetime | None = None
    """Of a timer, whose state is `scheduled`."""
    steps: Sequence[str] = ()
    """The names of the external calls that it has made or begun."""


@dataclass(frozen=True)
class Erasure:
    """What an erasure did, or would do."""

    erased: int
    """Done records that have lost their errors, their steps, and any id or topic with the text."""
    discarded: int
    """Messages that were discarded whole."""
    left: Sequence[Unerased]
    in_streams: Sequence[str]
    """The entries of the handlers' Redis streams that hold the text, as `<stream>/<entry id>`."""
    elsewhere: Sequence[str]
    """Where else the text may remain, each as a sentence."""
    discards: Sequence[Unerased] = ()
    """The discarded messages as they were, those with steps first."""


async def erase(
    services: Services,
    text: str,
    *,
    discard: bool = False,
    dry_run: bool = False,
    confirm: Callable[[Erasure], None] | None = None,
    phases: Phases = unwatched_phases,
) -> Erasure:
    """Each message changes in steps that leave it findable, so this may be killed and repeated.

    `confirm` is shown what the store holds, and may raise to prevent the erasure.
    """
    finder = _Finder(services.definition, Search(text))
    store = await services.migrated_store()
    if confirm and not dry_run:
        preview = _Eraser(services, finder, discard, dry_run=True)
        with phases("Searching the store") as progress:
            await preview.erase_records(progress)
            await preview.erase_unsent()
        confirm(preview.report())
    # Messages go round meanwhile: from the outbox to the broker, to a record, and to the outbox.
    # Searching in that order, and then on to the broker again, lets none slip behind the search.
    eraser, broker = _Eraser(services, finder, discard, dry_run), _BrokerSearch(services, finder)
    with phases("Searching the store and the broker") as progress:
        await eraser.erase_unsent()
        await broker.search(progress)
        await eraser.erase_records(progress)
        await eraser.erase_unsent()
        await broker.search(progress)
    elsewhere = []
    if not dry_run:
        with phases("Removing what is left of old data") as progress:
            while purged := await store.records.purge(PAGE):  # expired, but still there
                progress(purged)
            elsewhere.append(await store.contents.compact())
    return eraser.report(list(broker.found), [*elsewhere, *broker.remarks()])


class _Finder:
    """Tells whether something holds the text. No I/O."""

    def __init__(self, app: Definition, search: Search) -> None:
        self._app = app
        self.is_in = search.is_in

    def in_record(self, record: Record) -> bool:
        steps = [(step.name, step.result) for step in record.steps]
        names = record.message_id, record.topic, record.ordering_key
        if self.is_in(names, record.error, record.history, steps):
            return True
        # decode= may be what crashed its workers, and has yet to see a message that is unread.
        is_unread = record.content is None and record.state != "dead"
        may_decode = not (is_unread or record.reason == "crashed")
        return self.in_envelope(record.envelope, record.handler if may_decode else None)

    def in_envelope(self, packed: bytes | None, handler: str | None = None) -> bool:
        try:
            return bool(packed) and self.in_message(decode_envelope(packed or b""), handler)
        except msgspec.DecodeError:  # someone else has written it
            return self.is_in(packed)

    def in_message(self, envelope: Envelope, handler: str | None) -> bool:
        raw = envelope.raw
        as_sent = raw.message_id, envelope.assigned_id, raw.topic, raw.headers, raw.body
        return self.is_in(as_sent) or any(map(self.is_in, self._payloads(envelope, handler)))

    def _payloads(self, envelope: Envelope, filed_under: str | None) -> Iterator[object]:
        """The readings that show more than the bytes do: numbers, base64, and `decode=`."""
        raw, limits = envelope.raw, self._app.limits
        with suppress(NonRetryable):
            body = codecs.inflate(raw, limits)
            if codecs.media_type(raw.content_type) == CLOUD_EVENT:
                yield (body := unwrap_cloud_event(raw, body, limits).body)
            if codecs.syntax_of(raw.content_type) == "json" and b'"__type__"' in body:
                yield celery.restored(codecs.parse(body, "json", limits))
            yield codecs.parse(body, "msgpack", limits)
        with suppress(NonRetryable):
            if (
                filed_under
                and (read := as_replayed(self._app, filed_under, envelope)).handler.decode
            ):
                yield read.message.payload

    def unless_it_matches(self, text: str | None) -> str | None:
        return None if self.is_in(text) else text

    def unfinished(self, record: Record) -> Unerased:
        id = self.unless_it_matches(record.message_id)
        steps = tuple(self.unless_it_matches(step.name) or "-" for step in record.steps)
        return Unerased(record.key.hex(), record.handler, record.state, id, steps=steps)

    def unsent(self, queued: Queued) -> Unerased:
        id = self.unless_it_matches(queued.message_id)
        due_at = None if queued.refusals else queued.timer_at
        return Unerased(str(queued.id), OUTBOX, "scheduled" if due_at else "unsent", id, due_at)

    def redacted(self, record: Record) -> Record:
        id, topic = map(self.unless_it_matches, (record.message_id, record.topic))
        return replace(record, message_id=id, topic=topic, history=self._aliases(record))

    def _aliases(self, record: Record) -> bytes | None:
        """A note of new ids stays, since it is what makes a later copy a duplicate."""
        with suppress(msgspec.ValidationError):  # a history of failures
            if record.reason == MOVED and (aliases := aliases_in([record])):
                return encode_envelope(
                    [
                        replace(one, message_id=self.unless_it_matches(one.message_id) or "-")
                        for one in aliases
                    ]
                )
        return None


class _Eraser:
    """Erases from the store, and keeps count."""

    def __init__(self, services: Services, finder: _Finder, discard: bool, dry_run: bool) -> None:
        self._services, self._store = services, services.store
        self._finder = finder
        self._discards, self._dry_run = discard, dry_run
        self._met: set[bytes | int] = set()
        """The matches so far: keys of records, and numbers in the outbox."""
        self._erased = self._discarded = self._interrupted = 0
        self._left: list[Unerased] = []
        self._gone: list[Unerased] = []

    async def erase_records(self, progress: Progress) -> None:
        async for records in self._records():
            new = [one for one in records if one.key not in self._met]
            await self._erase([one for one in new if self._finder.in_record(one)])
            progress(len(records))

    async def erase_unsent(self) -> None:
        finder, after = self._finder, 0
        while page := await self._store.outbox.page(after, _UNSENT_AT_ONCE):
            new = [one for one in page if one.id not in self._met]
            envelopes = await self._store.contents.unsent([one.id for one in new])
            matches = {
                one.id: finder.unsent(one)
                for one in new
                if finder.is_in(one.message_id, one.topic, one.order_key, one.error)
                or finder.in_envelope(envelopes.get(one.id))
            }
            self._met.update(matches)
            (self._gone if self._discards else self._left).extend(matches.values())
            if self._discards and self._dry_run:
                self._discarded += len(matches)
            elif self._discards:
                self._discarded += await self._store.outbox.remove(list(matches))
            if len(page) < _UNSENT_AT_ONCE:
                return
            after = page[-1].id

    def report(self, in_streams: Sequence[str] = (), elsewhere: Sequence[str] = ()) -> Erasure:
        if self._interrupted:
            elsewhere = [
                f"{counted(self._interrupted, 'message')} had been claimed. An external call that "
                "was under way may yet log its result, so erase again once it has ended.",
                *elsewhere,
            ]
        gone = sorted(self._gone, key=lambda one: not one.steps)
        return Erasure(self._erased, self._discarded, self._left, in_streams, elsewhere, gone)

    async def _records(self) -> AsyncIterator[list[Record]]:
        """All of them, whole, a few megabytes at a time."""
        cursor = None
        while cursor != b"":
            sizes, cursor = await self._store.contents.sizes(cursor or b"")
            for keys in by_size(sizes, sizes.__getitem__):
                yield await self._store.records.find(keys)

    async def _erase(self, matches: list[Record]) -> None:
        self._met.update(one.key for one in matches)
        unfinished = [one for one in matches if one.state != "done"]
        self._erased += len(matches) - len(unfinished)
        committed: set[bytes] = set()
        if self._discards and unfinished and not self._dry_run:
            overtaken = len(unfinished) - await self._discard(unfinished)  # by their commits
            self._erased, self._discarded = self._erased + overtaken, self._discarded - overtaken
            matches = await self._store.records.find([one.key for one in matches])
            committed = {one.key for one in matches if one.reason != ERASED}
        self._discarded += len(unfinished) * self._discards
        listed = [self._finder.unfinished(one) for one in unfinished if one.key not in committed]
        (self._gone if self._discards else self._left).extend(listed)
        if self._dry_run or not matches:
            return
        done = [self._finder.redacted(one) for one in matches if one.state == "done"]
        if await self._store.contents.redact(done) < len(done):  # as when one has just expired
            now = await self._store.records.find([one.key for one in done])
            self._left += map(self._finder.unfinished, filter(self._finder.in_record, now))

    async def _discard(self, records: list[Record]) -> int:
        """Unlike `dlq discard`, this keeps an unkeyed dead letter's key: no copy must return."""
        known, by_key = await registrations(self._services), defaultdict(list)
        for record in records:
            by_key[record.handler, record.ordering_key].append(record)
            self._interrupted += record.state == "running"
        discarded = 0
        for (name, _), of_key in by_key.items():
            ttl = known[name].ttl if name in known else DEFAULT_TTL
            discarded += await self._store.contents.discard(of_key, ttl)
        return discarded


class _BrokerSearch:
    """Reads the handlers' streams, and counts what is in the queues that cannot be read."""

    def __init__(self, services: Services, finder: _Finder) -> None:
        self._services = services
        self._finder = finder
        self.found: dict[str, bool] = {}
        """The matching entries, and whether each had been acknowledged when it was first seen."""
        self._searched_until: dict[tuple[str, str], datetime] = {}
        self._backlogs: dict[str, int] = {}
        """The most that each queue has held."""
        self._error: SemelError | None = None

    async def search(self, progress: Progress) -> None:
        """Each call goes on from the last."""
        app, broker = self._services.definition, self._services.broker
        known = await registrations(self._services)
        try:
            for name, handler in known.items():
                if self._error or (name in app.handlers and app.handlers[name].schedule):
                    continue
                for topic in handler.topics:
                    if history := broker.history(topic, handler.queue):
                        await self._search_stream(name, topic, history, progress)
                        continue
                    backlog = await promptly("broker", broker.backlog(subscription_of(handler)))
                    before = self._backlogs.get(handler.queue, 0)
                    self._backlogs[handler.queue] = max(before, backlog.total if backlog else 0)
                    break
        except SemelError as error:
            self._error = error

    def remarks(self) -> Iterator[str]:
        if unhandled := sum(not is_acknowledged for is_acknowledged in self.found.values()):
            yield (
                f"The streams had the text in {counted(unhandled, 'message')} that had yet to be "
                "handled. Erase again once that backlog has been handled."
            )
        if self._error:
            yield f"The broker could not be searched: {self._error}"
        elif self._backlogs:
            yield "The broker cannot be searched, and its files may keep what it has delivered."
            if queued := sum(self._backlogs.values()):
                yield (
                    f"This app's queues held at least {counted(queued, 'message')} meanwhile. "
                    "Erase again once that backlog has been handled."
                )
        else:
            yield "The broker's other streams were not searched, nor were its files."

    async def _search_stream(
        self, handler: str, topic: str, history: History, progress: Progress
    ) -> None:
        since = self._searched_until.get((handler, topic))
        self._searched_until[handler, topic] = (await history.extent()).now
        async for entries in history.entries(since):
            for entry in entries:
                if self._finder.in_message(Envelope(entry.raw), handler):
                    at = entry.raw.position or ""
                    self.found[at] = entry.is_acknowledged and self.found.get(at, True)
            progress(len(entries))
