"""Which dead letters an operation is about, and reading them in bounded memory."""

import re
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Self, TypeAlias, TypedDict, get_args

from msgspec import structs

from semel.api.handler import is_count
from semel.dedupe.contract import Store
from semel.dedupe.model import Filter, Record
from semel.drivers.text import one_line
from semel.errors import Reason, SemelError, UsageError
from semel.messages.producers import id_text

Moment: TypeAlias = datetime | timedelta | str
"""A time, an age, or either as text: `2025-01-31T09:00`, `2h`. A time with no zone is local."""

Progress: TypeAlias = Callable[[int], None]
"""Is told of each number of letters that an operation has been through."""

PAGE = 500
CHUNK_BYTES = 8 * 2**20

_LETTER_ID = re.compile(r"[0-9a-fA-F]{32}")
_AGE = re.compile(r"(\d+(?:\.\d+)?) ?([smhdw])")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def unwatched(amount: int) -> None:
    """The progress that nobody follows."""


class Filters(TypedDict, total=False):
    handler: str | None
    topic: str | None
    reason: str | None
    error: str | None
    """Any part of the error."""
    since: Moment | None
    until: Moment | None
    limit: int | None


@dataclass(frozen=True)
class Selection:
    """The letters that have one of the ids, if any are given, and match every filter."""

    ids: Sequence[str] = ()
    """Each of a dead letter, or of a message."""
    handler: str | None = None
    topic: str | None = None
    reason: str | None = None
    error: str | None = None
    since: Moment | None = None
    until: Moment | None = None
    limit: int | None = None
    whole_error: str | None = None
    """With a handler and a reason, it selects one group of a summary and no other."""

    def __post_init__(self) -> None:
        if self.reason not in (None, *get_args(Reason)):
            reasons = ", ".join(get_args(Reason))
            raise UsageError(f"{self.reason!r} is not a reason. Choose from {reasons}.")
        if self.limit is not None and not is_count(self.limit):
            raise UsageError(f"{self.limit!r} is not a limit. Give a whole number above zero.")
        if self.error == "":  # as from an unset shell variable, and part of every error
            raise UsageError("the error to look for is empty. Give a part of its text.")

    @property
    def is_everything(self) -> bool:
        return not self.ids and replace(self, ids=()) == Selection()

    def filter(self, now: datetime) -> Filter:
        """It ends at `now`, so that a letter that dies again is not met twice."""
        since = None if self.since is None else _time(self.since, now)
        until = now if self.until is None else min(now, _time(self.until, now))
        handler, topic = (text and one_line(text) for text in (self.handler, self.topic))
        return Filter(handler, topic, self.reason, self.error, None, since, until, self.whole_error)

    def pinned(self, now: datetime) -> Self:
        """The letters that it selects at `now`, however much later it is used."""
        where = self.filter(now)
        return replace(self, since=where.since, until=where.until)


async def pages(store: Store, selection: Selection) -> AsyncIterator[list[Record]]:
    """The selected letters, oldest first, without envelope, history and steps."""
    where = selection.filter(await store.now())
    if not selection.ids:
        async for page in scan(store, where, selection.limit):
            yield page
        return
    named = {one.key: one for id in selection.ids for one in await _named(store, id, where)}
    letters = sorted(named.values(), key=lambda one: (one.changed_at, one.key))[: selection.limit]
    for start in range(0, len(letters), PAGE):
        yield letters[start : start + PAGE]


async def count(store: Store, selection: Selection) -> int:
    return sum([len(page) async for page in pages(store, selection)])


async def whole(store: Store, letters: Iterable[Record]) -> AsyncIterator[list[Record]]:
    """Those that are still dead, with all they hold, a few megabytes at a time."""
    for chunk in _by_size(letters):
        found = await store.records.find([letter.key for letter in chunk])
        yield [letter for letter in found if letter.state == "dead"]


async def only_letter(store: Store, id: str, handler: str | None = None) -> Record:
    """The one dead letter that the id stands for, whole."""
    selection = Selection([id], handler)
    letters = [letter async for page in pages(store, selection) for letter in page]
    if len(letters) > 1:
        raise ambiguous(id, letters, "Name one by its id")
    if letters and (letter := await still_dead(store, letters[0])):
        return letter
    raise no_such_letter(id)


async def still_dead(store: Store, letter: Record) -> Record | None:
    """As `whole`, for one."""
    found = await store.records.find([letter.key])
    return found[0] if found and found[0].state == "dead" else None


async def check_ids(store: Store, selection: Selection) -> None:
    """Refuse a mistyped id before anything is changed. A replayed letter's id still passes."""
    for id in selection.ids:
        if not await by_letter_id(store, id) and not await _named(store, id, Filter()):
            raise no_such_letter(id)


async def by_letter_id(store: Store, id: str) -> list[Record]:
    """The record that has this dead letter's id, in whatever state it now is."""
    return await store.records.find([bytes.fromhex(id)]) if _LETTER_ID.fullmatch(id) else []


def no_such_letter(id: str) -> SemelError:
    return SemelError(f"no dead letter has the id {id!r}. See `semel dlq list` or `semel inspect`.")


def ambiguous(id: str, letters: Sequence[Record], remedy: str) -> UsageError:
    choices = ", ".join(f"{one.key.hex()} ({one.handler}, {one.reason})" for one in letters[:5])
    return UsageError(f"{id!r} has {len(letters)} dead letters. {remedy}: {choices}.")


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
    if found := await by_letter_id(store, id):
        letters = [one for one in found if one.state == "dead" and _matches(one, where)]
        return [structs.replace(one, envelope=None, history=None, steps=()) for one in letters]
    where = structs.replace(where, message_id=id_text(id) or "")
    return [letter async for page in scan(store, where, None) for letter in page]


def _matches(letter: Record, where: Filter) -> bool:
    """The store's own test, for a letter that was found by its key."""
    died = letter.changed_at
    if died and ((where.since and died < where.since) or (where.until and died > where.until)):
        return False
    return (
        where.handler in (None, letter.handler)
        and where.topic in (None, letter.topic)
        and where.reason in (None, letter.reason)
        and (where.error or "") in (letter.error or "")
        and where.whole_error in (None, letter.error)
    )


def _by_size(letters: Iterable[Record]) -> Iterator[list[Record]]:
    chunk: list[Record] = []
    size = 0
    for letter in letters:
        if chunk and size + letter.size > CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
        chunk.append(letter)
        size += letter.size
    if chunk:
        yield chunk


def _time(moment: Moment, now: datetime) -> datetime:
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
