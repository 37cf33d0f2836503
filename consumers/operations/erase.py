"""Removing a person's data from all that the store holds of an app's messages.

The search runs in this process, so no server ever sees or logs the text.
"""

from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from semel.api.definition import Definition
from semel.api.handler import DEFAULTS
from semel.brokers.contract import Backlog
from semel.dedupe.model import MOVED, Record
from semel.drivers.text import counted
from semel.errors import NonRetryable, SemelError, seconds
from semel.messages import celery, codecs
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope
from semel.messages.producers import CLOUD_EVENT, unwrap_cloud_event
from semel.messages.search import Search
from semel.operations.inspection import OUTBOX
from semel.operations.selection import CHUNK_BYTES, PAGE
from semel.operations.status import promptly, registrations, subscription_of
from semel.runtime.aliases import aliases_in, as_replayed
from semel.runtime.services import Services

_UNSENT_AT_ONCE = 100
_USUAL_TTL = seconds(DEFAULTS["ttl"] or 0, "ttl")


@dataclass(frozen=True)
class Unerased:
    """A message that holds the text, and may still run or be sent."""

    id: str
    """The id that it has, or would have, as a dead letter; in the outbox, its number."""
    handler: str
    state: str
    message_id: str | None
    """None if that would repeat the text."""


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


async def erase(
    services: Services,
    text: str,
    *,
    discard: bool = False,
    dry_run: bool = False,
    confirm: Callable[[Erasure], None] | None = None,
) -> Erasure:
    """Each message changes in steps that leave it findable, so this may be killed and repeated.

    `confirm` is shown what the store holds, and may raise to prevent the erasure.
    """
    finder = _Finder(services.definition, Search(text))
    store = await services.migrated_store()
    if confirm and not dry_run:
        confirm(await _Eraser(services, finder, discard, dry_run=True).run())
    done = await _Eraser(services, finder, discard, dry_run).run()
    elsewhere = list(done.elsewhere)
    if not dry_run:
        while await store.records.purge(PAGE):  # an expired record is hidden, but still there
            pass
        elsewhere.append(await store.contents.compact())
    in_streams: list[str] = []
    try:
        elsewhere += await _search_broker(services, finder, in_streams)
    except SemelError as error:
        elsewhere.append(f"The broker could not be searched: {error}")
    return Erasure(done.erased, done.discarded, done.left, in_streams, elsewhere)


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
    """One pass over the store."""

    def __init__(self, services: Services, finder: _Finder, discard: bool, dry_run: bool) -> None:
        self._services, self._store = services, services.store
        self._finder = finder
        self._discards, self._dry_run = discard, dry_run
        self._met: set[bytes] = set()
        self._erased = self._discarded = self._interrupted = 0
        self._left: list[Unerased] = []

    async def run(self) -> Erasure:
        async for records in self._records():
            new = [one for one in records if one.key not in self._met]
            await self._erase([one for one in new if self._finder.in_record(one)])
        await self._erase_unsent()  # last, as a run that has just committed may have added some
        elsewhere = [
            f"{counted(self._interrupted, 'message')} had been claimed. An external call that was "
            "under way may yet log its result, so erase again once it has ended."
        ]
        return Erasure(
            self._erased, self._discarded, self._left, [], elsewhere if self._interrupted else []
        )

    async def _records(self) -> AsyncIterator[list[Record]]:
        """All of them, whole, a few megabytes at a time."""
        cursor = None
        while cursor != b"":
            sizes, cursor = await self._store.contents.sizes(cursor or b"")
            keys: list[bytes] = []
            weight = 0
            for key, size in sizes.items():
                if keys and weight + size > CHUNK_BYTES:
                    yield await self._store.records.find(keys)
                    keys, weight = [], 0
                keys.append(key)
                weight += size
            yield await self._store.records.find(keys)

    async def _erase(self, matches: list[Record]) -> None:
        self._met.update(one.key for one in matches)
        unfinished = [one for one in matches if one.state != "done"]
        self._erased += len(matches) - len(unfinished)
        if self._discards:
            self._discarded += len(unfinished)
        else:
            self._leave(unfinished)
        if self._dry_run or not matches:
            return
        if self._discards and unfinished:
            overtaken = len(unfinished) - await self._discard(unfinished)  # by their commits
            self._erased, self._discarded = self._erased + overtaken, self._discarded - overtaken
            matches = await self._store.records.find([one.key for one in matches])
        done = [self._finder.redacted(one) for one in matches if one.state == "done"]
        if await self._store.contents.redact(done) < len(done):  # as when one has just expired
            now = await self._store.records.find([one.key for one in done])
            self._leave([one for one in now if self._finder.in_record(one)])

    async def _discard(self, records: list[Record]) -> int:
        """Unlike `dlq discard`, this keeps an unkeyed dead letter's key: no copy must return."""
        known, lines = await registrations(self._services), defaultdict(list)
        for record in records:
            lines[record.handler, record.ordering_key].append(record)
            self._interrupted += record.state == "running"
        discarded = 0
        for (name, _), line in lines.items():
            ttl = known[name].ttl if name in known else _USUAL_TTL
            discarded += await self._store.contents.discard(line, ttl)
        return discarded

    def _leave(self, records: list[Record]) -> None:
        shown = self._finder.unless_it_matches
        self._left += [
            Unerased(one.key.hex(), one.handler, one.state, shown(one.message_id))
            for one in records
        ]

    async def _erase_unsent(self) -> None:
        finder, after = self._finder, 0
        while page := await self._store.outbox.page(after, _UNSENT_AT_ONCE):
            envelopes = await self._store.contents.unsent([one.id for one in page])
            matches = [
                one
                for one in page
                if finder.is_in(one.message_id, one.topic, one.order_key, one.error)
                or finder.in_envelope(envelopes.get(one.id))
            ]
            if not self._discards:
                self._left += [
                    Unerased(
                        str(one.id), OUTBOX, "unsent", finder.unless_it_matches(one.message_id)
                    )
                    for one in matches
                ]
            elif self._dry_run:
                self._discarded += len(matches)
            else:
                self._discarded += await self._store.outbox.remove([one.id for one in matches])
            if len(page) < _UNSENT_AT_ONCE:
                return
            after = page[-1].id


async def _search_broker(services: Services, finder: _Finder, found: list[str]) -> list[str]:
    """Adds the matching stream entries to `found`, and says what else the broker may hold."""
    broker, app, unsearched = services.broker, services.definition, {}
    for name, handler in (await registrations(services)).items():
        if name in app.handlers and app.handlers[name].schedule:
            continue
        for topic in handler.topics:
            if not (history := broker.history(topic, handler.queue)):
                backlog = await promptly("broker", broker.backlog(subscription_of(handler)))
                unsearched[handler.queue] = backlog or Backlog(0, 0)
                break
            async for entries in history.entries():
                raws = (entry.raw for entry in entries)
                found += [
                    raw.position or "" for raw in raws if finder.in_message(Envelope(raw), name)
                ]
    found[:] = dict.fromkeys(found)
    if not unsearched:
        return ["The broker's other streams were not searched, nor were its files."]
    queued = sum((one.ready or 0) + (one.unacknowledged or 0) for one in unsearched.values())
    return [
        f"The broker cannot be searched. This app's queues hold at least "
        f"{counted(queued, 'message')}, and its files may keep those that it has delivered."
    ]
