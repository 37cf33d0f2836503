"""Time that passes only when a test says so.

A store's clock cannot be stopped, so a worker gets its store through a `Clock`, which keeps back
the retries and delayed messages that the store hands out before their time by this one.
Schedules go by this clock alone.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from semel.api.events import Kind, MessageRef
from semel.dedupe.contract import Store
from semel.dedupe.model import (
    Bookmark,
    Cancel,
    Claim,
    Claimant,
    Filter,
    Outgoing,
    Queued,
    Record,
    Reschedule,
)

_ROUNDING = 1e-6


class _Retry(NamedTuple):
    due: float
    reschedule: Reschedule


class Clock:
    def __init__(self, store: Store, start: datetime | None = None, ticking: bool = True) -> None:
        self._store = store
        self._start = start or datetime.now(UTC)
        self._ahead_at_start = self._start - datetime.now(UTC)
        self._ticking = ticking
        self._schedule_time = self._start
        self._now = 0.0
        self._advances: list[tuple[datetime, datetime]] = []
        """Just before each: the store's time plus all earlier advances, and this clock's time."""
        self._releasing = 0
        self.holds_records = False
        """Whether the worker gets nothing from the store, not even what is due."""
        self._retries: dict[bytes, _Retry] = {}
        """By the record's key."""
        self._delays: dict[tuple[str, str], float] = {}
        """When each delayed message is due, by topic and id."""
        self._times: dict[tuple[str, str], datetime] = {}
        """The same as times: for `at=`, the one that was given."""
        self._kept: dict[int, Queued] = {}
        """What the outbox has handed out before its time, by row."""
        self.record_polls, self.outbox_polls, self.schedule_polls = Polls(), Polls(), Polls()
        records = _Overlay(store.records, reschedule=self._reschedule, take=self._take_records)
        outbox = _Overlay(store.outbox, take=self._take_outbox)
        schedules = _Overlay(store.schedules, read=self._read_schedules)
        unfinished = _Overlay(
            store.unfinished, waiting=self._waiting, hurry=self._hurry, revoke=self._revoke
        )
        roles = {"records": records, "outbox": outbox, "schedules": schedules}
        self.store = cast(Store, _Overlay(store, **roles, unfinished=unfinished))

    @property
    def now(self) -> datetime:
        return self._start + timedelta(seconds=self._now)

    def due_time(self, timer: Queued) -> datetime:
        assert timer.timer_at
        return self._times.get((timer.topic, timer.message_id)) or timer.timer_at + self._ahead

    @property
    def _ahead(self) -> timedelta:
        """Of the store's clock."""
        return self._ahead_at_start + timedelta(seconds=self._now)

    def time_of(self, stored: datetime) -> datetime:
        """What this clock showed at a past time in the store, which each advance has moved back."""
        then = stored + timedelta(seconds=self._now)
        return next((shown for until, shown in self._advances if then <= until), self.now)

    async def advance(self, seconds: float) -> None:
        self._advances.append((await self._store.now() + timedelta(seconds=self._now), self.now))
        await self._store.advance(seconds)
        self._now += seconds

    @contextmanager
    def releasing(self) -> Iterator[None]:
        """Only meanwhile does the worker get what has come due."""
        self._releasing += 1
        try:
            yield
        finally:
            self._releasing -= 1

    def owes_a_retry(self) -> bool:
        return any(self._allows(retry.due) for retry in self._retries.values())

    def until_next(self) -> float:
        """Seconds until the next thing that it keeps back is due."""
        times = [*self._delays.values(), *(retry.due for retry in self._retries.values())]
        return min((due - self._now for due in times if due > self._now), default=float("inf"))

    def note_delays(self, kind: Kind, ref: MessageRef, changes: list[Outgoing | Cancel]) -> None:
        """Also turns `at=`, which is a time by this clock, into a delay for the store."""
        for place, one in enumerate(changes):
            if isinstance(one, Cancel):
                continue
            name, delay = (one.topic, one.message_id), one.delay
            if one.at:
                delay = max((one.at - self._ahead - datetime.now(UTC)).total_seconds(), _ROUNDING)
                changes[place] = replace(one, at=None, delay=delay)
            if delay:
                self._delays[name] = self._now + delay
                self._times[name] = one.at or self.now + timedelta(seconds=delay)
            else:
                self._delays.pop(name, None)

    def _allows(self, due: float) -> bool:
        return bool(self._releasing) and due <= self._now + _ROUNDING

    async def _reschedule(self, reschedules: Sequence[Reschedule]) -> list[bool]:
        rescheduled = await self._store.records.reschedule(reschedules)
        for reschedule, applied in zip(reschedules, rescheduled, strict=True):
            if applied and not reschedule.reason:
                self._retries[reschedule.claim.key] = _Retry(
                    self._now + reschedule.delay, reschedule
                )
        return rescheduled

    async def _take_records(
        self, claimant: Claimant, room: Mapping[str, int], since: float | None
    ) -> list[Claim]:
        """`since` is ignored, as this clock makes things come due in the past."""
        with self.record_polls.polling():
            claims, early = [], []
            for claim in await self._store.records.take(
                claimant, {} if self.holds_records else room
            ):
                retry = self._retries.get(claim.key)
                if retry and not self._allows(retry.due):
                    early.append(replace(retry.reschedule, claim=claim, delay=0))
                else:
                    self._retries.pop(claim.key, None)
                    claims.append(claim)
            if early:
                await self._store.records.reschedule(early)
            self.record_polls.found += len(claims)
            return claims

    def _waiting(
        self, where: Filter, size: int, due_after: datetime | None = None
    ) -> AsyncIterator[Record]:
        """`due_after` is ignored: what is due by the store's clock may not be by this one."""
        return self._store.unfinished.waiting(where, size)

    async def _hurry(self, waiting: Sequence[Record]) -> int:
        await self._store.unfinished.hurry(waiting)
        retries = {one.key: retry for one in waiting if (retry := self._retries.get(one.key))}
        self._retries |= {key: one._replace(due=self._now) for key, one in retries.items()}
        return sum(one.due > self._now + _ROUNDING for one in retries.values())

    async def _revoke(self, record: Record) -> None:
        await self._store.unfinished.revoke(record)
        self._retries.pop(record.key, None)

    async def _take_outbox(self, limit: int, hold: float) -> list[Queued]:
        with self.outbox_polls.polling():
            taken = await self._store.outbox.take(limit, hold)
            self.outbox_polls.found += len(taken)
            self._kept |= {queued.id: queued for queued in taken}
            due = [self._kept.pop(id) for id, one in list(self._kept.items()) if self._is_due(one)]
            return [one for one in due if not one.timer_at or not await self._is_cancelled(one)]

    async def _is_cancelled(self, timer: Queued) -> bool:
        return all(one.id != timer.id for one in await self._store.outbox.find(timer.message_id))

    async def _read_schedules(self) -> tuple[dict[str, Bookmark], datetime]:
        with self.schedule_polls.polling():
            if self._releasing and self._ticking:
                self._schedule_time = self.now
            bookmarks, _ = await self._store.schedules.read()
            return bookmarks, self._schedule_time

    def _is_due(self, queued: Queued) -> bool:
        due = self._delays.get((queued.topic, queued.message_id))
        return due is None or self._allows(due)


class Polls:
    """The times that a worker asks the store for work of one kind."""

    def __init__(self) -> None:
        self.found = 0
        self._waiting: list[asyncio.Event] = []

    def next(self) -> asyncio.Event:
        """Set at the end of a poll that has not yet begun."""
        self._waiting.append(ended := asyncio.Event())
        return ended

    @contextmanager
    def polling(self) -> Iterator[None]:
        served = len(self._waiting)
        yield
        for ended in self._waiting[:served]:
            ended.set()
        del self._waiting[:served]


class _Overlay:
    """An object with some of its attributes replaced."""

    def __init__(self, original: object, **replaced: Any) -> None:
        self._original = original
        vars(self).update(replaced)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)
