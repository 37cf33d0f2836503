"""Which dead letters an operation is about, and reading them in bounded memory."""

import hashlib
import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Self, TypeAlias, TypedDict, TypeVar, get_args

from msgspec import structs

from semel.api.handler import is_count
from semel.dedupe.contract import Store
from semel.dedupe.model import Filter, Record
from semel.drivers.text import one_line
from semel.errors import Reason, SemelError, StaleVersion, UsageError
from semel.messages.causes import GROUP_ID, cause_of
from semel.messages.envelope import encode_envelope
from semel.messages.producers import id_text

T = TypeVar("T")

Moment: TypeAlias = datetime | timedelta | str
"""A time, an age, or either as text: `2025-01-31T09:00`, `2h`. A time with no zone is local."""

Progress: TypeAlias = Callable[[int], None]
"""Is told of each number of messages that an operation has been through."""
Phases: TypeAlias = Callable[[str], AbstractContextManager[Progress]]
"""Is entered for each part of a long operation, with that part's name."""

PAGE = 500
CHUNK_BYTES = 8 * 2**20

_DEAD_LETTER_ID = re.compile(r"[0-9a-fA-F]{32}")
_VERSION = re.compile(r"[0-9a-f]{12}")
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([smhdw])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def unwatched(amount: int) -> None:
    """The progress that nobody follows."""


def unwatched_phases(name: str) -> AbstractContextManager[Progress]:
    return nullcontext(unwatched)


class Filters(TypedDict, total=False):
    handler: str | None
    topic: str | None
    reason: str | None
    error: str | None
    """Any part of the error."""
    since: Moment | None
    until: Moment | None
    limit: int | None
    group: str | None
    """The id of a group in the summary."""


@dataclass(frozen=True)
class Selection:
    """The dead letters that have one of the ids, if any are given, and match every filter."""

    ids: Sequence[str] = ()
    """Each of a dead letter, or of a message."""
    handler: str | None = None
    topic: str | None = None
    reason: str | None = None
    error: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    limit: int | None = None
    group: str | None = None
    any_case: bool = False
    """Whether `error` is matched in either case."""
    version: str | None = None
    """The version at which the one dead letter was seen. Reading any other is refused."""

    def __post_init__(self) -> None:
        if self.reason not in (None, *get_args(Reason)):
            reasons = ", ".join(get_args(Reason))
            raise UsageError(f"{self.reason!r} is not a reason. Choose from {reasons}.")
        if self.limit is not None and not is_count(self.limit):
            raise UsageError(f"{self.limit!r} is not a limit. Give a whole number above zero.")
        if self.error == "":  # as from an unset shell variable, and part of every error
            raise UsageError("the error to look for is empty. Give a part of its text.")
        if self.group is not None and not GROUP_ID.fullmatch(self.group):
            raise UsageError(f"{self.group!r} is not a group's id. See `semel dlq summary`.")
        if self.version is not None:
            check_version(self.version)
            if len(self.ids) != 1:
                raise UsageError("a version belongs to one dead letter. Give exactly one id.")

    @property
    def is_everything(self) -> bool:
        return not self.ids and replace(self, ids=(), any_case=False) == Selection()

    def filter(self, now: datetime) -> Filter:
        """It ends at `now`, so that a dead letter that dies again is not met twice."""
        since = None if self.since is None else time_of_moment(self.since, now)
        until = now if self.until is None else min(now, time_of_moment(self.until, now))
        handler, topic = (text and one_line(text) for text in (self.handler, self.topic))
        fields = handler, topic, self.reason, self.error, None, since, until
        return Filter(*fields, cause=self.group, any_case=self.any_case)

    def pinned(self, now: datetime) -> Self:
        """The dead letters that it selects at `now`, however much later it is used."""
        where = self.filter(now)
        return replace(self, since=where.since, until=where.until)


async def pages(store: Store, selection: Selection) -> AsyncIterator[list[Record]]:
    """The selected dead letters, oldest first, without envelope, history and steps.

    One that is selected by its version is whole, so the store changes it only if it is still so.
    """
    where = selection.filter(await store.now())
    if not selection.ids:
        async for page in scan(store, where, selection.limit):
            yield page
        return
    named = {one.key: one for id in selection.ids for one in await _named(store, id, where)}
    dead_letters = sorted(named.values(), key=lambda one: (one.changed_at, one.key))[
        : selection.limit
    ]
    if selection.version is not None:
        found = await store.records.find([one.key for one in dead_letters])
        dead_letters = [as_seen(selection.ids[0], found, selection.version)]
    for start in range(0, len(dead_letters), PAGE):
        yield dead_letters[start : start + PAGE]


def version_of(record: Record) -> str | None:
    """A digest of all that an operator decides by. Only a dead letter has one."""
    if record.state != "dead":
        return None
    seen = encode_envelope([record.key, record.changed_at, record.envelope, record.steps])
    return hashlib.blake2b(seen, digest_size=6).hexdigest()


def check_version(version: str) -> None:
    if not _VERSION.fullmatch(version):
        raise UsageError(f"{version!r} is not a version. See `semel dlq show`.")


def as_seen(id: str, records: Iterable[Record], version: str) -> Record:
    """The one of these whole records that has the version."""
    for record in records:
        if version_of(record) == version:
            return record
    raise StaleVersion(id)


async def count(store: Store, selection: Selection) -> int:
    return sum([len(page) async for page in pages(store, selection)])


async def whole(store: Store, dead_letters: Iterable[Record]) -> AsyncIterator[list[Record]]:
    """Those that are still dead, with all they hold, a few megabytes at a time."""
    for chunk in by_size(dead_letters, lambda one: one.size):
        # One that has been read whole stays as it was read.
        found = await store.records.find([one.key for one in chunk if one.envelope is None])
        found += [one for one in chunk if one.envelope is not None]
        yield [dead_letter for dead_letter in found if dead_letter.state == "dead"]


async def only_dead_letter(
    store: Store, id: str, handler: str | None = None, version: str | None = None
) -> Record:
    """The one dead letter that the id stands for, whole."""
    selection = Selection([id], handler, version=version)
    dead_letters = [dead_letter async for page in pages(store, selection) for dead_letter in page]
    if len(dead_letters) > 1:
        raise ambiguous(id, dead_letters, "Name one by its id")
    async for found in whole(store, dead_letters):
        for dead_letter in found:
            return dead_letter
    raise no_such_dead_letter(id)


async def still_dead(store: Store, dead_letter: Record) -> Record | None:
    """As `whole`, for one."""
    found = await store.records.find([dead_letter.key])
    return found[0] if found and found[0].state == "dead" else None


async def check_ids(store: Store, selection: Selection) -> None:
    """Refuse a mistyped id before anything is changed. A replayed dead letter's id still passes."""
    for id in selection.ids if selection.version is None else ():
        if not await by_dead_letter_id(store, id) and not await _named(store, id, Filter()):
            raise no_such_dead_letter(id)


async def by_dead_letter_id(store: Store, id: str) -> list[Record]:
    """The record that has this dead letter's id, in whatever state it now is."""
    return await store.records.find([bytes.fromhex(id)]) if _DEAD_LETTER_ID.fullmatch(id) else []


def no_such_dead_letter(id: str) -> SemelError:
    return SemelError(f"no dead letter has the id {id!r}. See `semel dlq list` or `semel inspect`.")


def ambiguous(id: str, dead_letters: Sequence[Record], remedy: str) -> UsageError:
    choices = ", ".join(
        f"{one.key.hex()} ({one.handler}, {one.reason})" for one in dead_letters[:5]
    )
    return UsageError(f"{id!r} has {len(dead_letters)} dead letters. {remedy}: {choices}.")


async def scan(store: Store, where: Filter, limit: int | None) -> AsyncIterator[list[Record]]:
    last, seen = None, 0
    while size := PAGE if limit is None else min(PAGE, limit - seen):
        page = await store.dead_letters.page(where, last, size)
        if page:
            yield page
        if len(page) < size:
            return
        last, seen = page[-1], seen + size


async def _named(store: Store, id: str, where: Filter) -> list[Record]:
    if found := await by_dead_letter_id(store, id):
        dead_letters = [one for one in found if one.state == "dead" and _matches(one, where)]
        return [structs.replace(one, envelope=None, history=None, steps=()) for one in dead_letters]
    where = structs.replace(where, message_id=id_text(id) or "")
    return [dead_letter async for page in scan(store, where, None) for dead_letter in page]


def _matches(dead_letter: Record, where: Filter) -> bool:
    """The store's own test, for a dead letter that was found by its key."""
    died = dead_letter.changed_at
    if died and ((where.since and died < where.since) or (where.until and died > where.until)):
        return False
    fold = bytes.lower if where.any_case else bytes
    part, error = (
        fold((text or "").encode(errors="replace")) for text in (where.error, dead_letter.error)
    )
    cause = cause_of(
        dead_letter.handler, dead_letter.reason, dead_letter.error, dead_letter.history
    )
    return (
        where.handler in (None, dead_letter.handler)
        and where.topic in (None, dead_letter.topic)
        and where.reason in (None, dead_letter.reason)
        and part in error
        and cause.startswith(where.cause or "")
    )


def by_size(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    """In chunks of up to CHUNK_BYTES. A larger item makes a chunk of its own."""
    chunk: list[T] = []
    size = 0
    for item in items:
        if chunk and size + size_of(item) > CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(item)
        size += size_of(item)
    if chunk:
        yield chunk


def time_of_moment(moment: Moment, now: datetime) -> datetime:
    try:
        if isinstance(moment, timedelta):
            return now - moment
        if isinstance(moment, datetime):
            return moment.astimezone(UTC)
        if age := _AGE.fullmatch(moment.strip()):
            return now - timedelta(seconds=float(age[1]) * _SECONDS[age[2]])
        return datetime.fromisoformat(moment.strip()).astimezone(UTC)
    except (ValueError, OverflowError, AttributeError):
        raise UsageError(
            f"{moment!r} is not a time. Give one such as 2025-01-31T09:00, "
            "or an age such as 30s, 15m, 2h, 7d or 4w."
        ) from None
