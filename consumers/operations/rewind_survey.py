"""Reading a handler's streams beside its records, to decide what a rewind does to each message.

A message belongs to the time of its first entry. So a copy after the rewind's time does not make
an earlier message run again.
"""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise

from msgspec.structs import replace

from semel.api.handler import Handler
from semel.brokers.contract import Entry, History, RawMessage
from semel.dedupe.model import ABORTED, ClaimRequest, Record, conflicts
from semel.drivers.text import counted
from semel.errors import NonRetryable, SemelError
from semel.messages.envelope import Envelope, decode_envelope, failures_in
from semel.operations.selection import Progress
from semel.runtime.decoding import DecodedMessage
from semel.runtime.services import Services

EARLIER = "a copy of a message from before that time."
UNFINISHED = "waiting or dead, and it stays so."
DISCARDED = "discarded, so it never took effect."
RUN_AGAIN = "already run again since this rewind began."
UNUSABLE = "unreadable, or in conflict with an earlier entry."

_MOST_NAMED = 10


@dataclass
class Page:
    """What is to be done about some entries."""

    forget: list[Record] = field(default_factory=list)
    keep: list[ClaimRequest] = field(default_factory=list)
    """Those that must still be duplicates when they are read again."""


class Survey:
    """One pass. It changes nothing, and its counts are complete once `pages` has ended."""

    def __init__(
        self,
        services: Services,
        handler: Handler,
        histories: Mapping[str, History],
        since: datetime | None,
        cutoff: datetime | None,
    ) -> None:
        self._store, self._limits = services.store, services.definition.limits
        self._handler = handler
        self._histories = histories
        self._since, self._cutoff = since, cutoff
        self._earlier: set[bytes] = set()
        self._contents: dict[bytes, bytes | None] = {}
        """By key, the content of each message that has been met from `since` on."""
        self._done_earlier: datetime | None = None
        """By the store's clock: a record that was done before this has lost its first entry."""
        self._rerun_keys: set[str | None] = set()
        self._unfinished = defaultdict[str, list[Record]](list)
        self._overtaking: set[str] = set()
        self._immovable: dict[str, str] = {}
        self._losses: list[str] = []
        self._unusable: list[str] = []
        self._replayed: list[str] = []
        self.done = self.unrecorded = 0
        self.steps, self.skipped = Counter[str](), Counter[str]()

    async def pages(self, progress: Progress) -> AsyncIterator[Page]:
        for topic, history in self._histories.items():
            await self._look_back(topic, history, progress)
        for history in self._histories.values():
            async for entries in history.entries(self._since):
                firsts = list(self._firsts(entries))
                found = await self._store.records.find([request.key for _, request in firsts])
                records, page = {record.key: record for record in found}, Page()
                for entry, request in firsts:
                    self._judge(entry, request, records.get(request.key), page)
                yield page
                progress(len(entries))

    def warnings(self) -> Iterator[str]:
        """Where the messages will not have the effects that they had."""
        yield from self._losses
        if self._unusable:
            yield (
                "these entries become dead letters again, except any that was replayed with an "
                f"edit or a new id, whose effect you must repeat yourself: {_some(self._unusable)}."
            )
        if self._replayed:
            yield (
                "these messages were dead letters, and any edit of theirs is not repeated: "
                f"{_some(self._replayed)}."
            )

    def to_withdraw(self) -> dict[str, list[Record]]:
        """By ordering key, the waiting messages that would run ahead of earlier ones.

        They must leave the store, and come from the stream again in their turn.
        """
        for key in self._overtaking.intersection(self._immovable):
            raise SemelError(
                f"handler {self._handler.name!r} cannot be rewound in order: {self._immovable[key]}"
                ", so it would stay ahead of that key's earlier messages. Let it finish, or replay "
                "or discard it."
            )
        return {key: self._unfinished[key] for key in self._overtaking}

    async def _look_back(self, topic: str, history: History, progress: Progress) -> None:
        store_time = await self._store.now()  # first, so that the clocks' difference errs low
        extent, since = await history.extent(), self._since
        if extent.lost and not (since and extent.begins <= since):
            self._losses.append(
                f"stream {topic!r} has lost {counted(extent.lost, 'message')} to trimming or "
                f"deletion, and begins at {extent.begins.isoformat(' ', 'seconds')}. What it has "
                "lost does not run again."
            )
        if not since:
            return
        if extent.lost:
            self._done_earlier = since + (store_time - extent.now)
        async for entries in history.entries(before=since):
            for entry in entries:
                with suppress(NonRetryable):
                    if request := self._identify(entry.raw):
                        self._earlier.add(request.key)
            progress(len(entries))

    def _identify(self, raw: RawMessage) -> ClaimRequest | None:
        decoded = DecodedMessage(self._handler, Envelope(raw), self._limits)
        return decoded.identify() if decoded.is_wanted() else None

    def _firsts(self, entries: Sequence[Entry]) -> Iterator[tuple[Entry, ClaimRequest]]:
        for entry in entries:
            try:
                request = self._identify(entry.raw)
            except NonRetryable:
                self._note_unusable(entry.raw)
                continue
            if request and request.key not in self._contents:
                self._contents[request.key] = request.content
                yield entry, request
            elif request and conflicts(request, self._contents[request.key]):
                self._note_unusable(entry.raw)

    def _judge(
        self, entry: Entry, request: ClaimRequest, record: Record | None, page: Page
    ) -> None:
        if record and record.state != "done":
            self._note_unfinished(entry.raw, request, record)
        elif why := self._why_not(request, record):
            # With no record, only an acknowledged copy proves that the message has been handled.
            if record or entry.is_acknowledged:
                self.skipped[why] += 1
                page.keep.append(request)
        elif record:
            self._rerun_keys.add(request.ordering_key)
            self.done += 1
            self.steps.update(step.name for step in record.steps)
            page.forget.append(record)
            if _was_replayed(record):
                self._replayed.append(repr(request.message_id))
        else:
            self._rerun_keys.add(request.ordering_key)
            self.unrecorded += entry.is_acknowledged

    def _why_not(self, request: ClaimRequest, record: Record | None) -> str | None:
        if request.key in self._earlier:
            return EARLIER
        if not (record and record.changed_at):
            return None
        if record.reason:
            return DISCARDED
        if self._done_earlier and record.changed_at < self._done_earlier:
            return EARLIER
        return RUN_AGAIN if self._cutoff and record.changed_at > self._cutoff else None

    def _note_unusable(self, raw: RawMessage) -> None:
        self.skipped[UNUSABLE] += 1
        self._unusable.append(raw.position or "")

    def _note_unfinished(self, raw: RawMessage, request: ClaimRequest, record: Record) -> None:
        self.skipped[UNFINISHED] += 1
        if (key := record.ordering_key) is None:
            return
        self._unfinished[key].append(replace(record, envelope=None, history=None))
        if request.ordering_key in self._rerun_keys:
            self._overtaking.add(key)
        if fault := _why_immovable(record, raw):
            self._immovable.setdefault(key, f"message {record.message_id!r} of key {key!r} {fault}")


def _was_replayed(done: Record) -> bool:
    """A done record does not show an edit. But a replay starts the count of attempts again."""
    attempts = [0, *(one.attempt for one in failures_in(done.history)), done.attempts]
    return len(attempts) > 2 and any(later <= earlier for earlier, later in pairwise(attempts))


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")


def _why_immovable(record: Record, raw: RawMessage) -> str | None:
    """What the record knows that its entry does not."""
    if record.state == "dead":
        return "is a dead letter"
    if record.owner == ABORTED:
        return "has been aborted"
    if record.steps:
        return "has made an external call"
    return (
        "has been edited" if decode_envelope(record.envelope or b"").raw.body != raw.body else None
    )
