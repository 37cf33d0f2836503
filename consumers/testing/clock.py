"""Time that passes only when a test says so.

A store's clock cannot be stopped, so a worker gets its store through a `Clock`, which keeps back
the retries and delayed messages that the store hands out before their time by this one.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

from msgspec.structs import replace

from semel.api.events import Kind, MessageRef
from semel.dedupe.contract import Store
from semel.dedupe.model import Claim, Claimant, Outgoing, Queued, Reschedule

_ROUNDING = 1e-6


class _Retry(NamedTuple):
    due: float
    reschedule: Reschedule


class Clock:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._now = 0.0
        self._releasing = 0
        self._retries: dict[bytes, _Retry] = {}
        """By the record's key."""
        self._delays: dict[tuple[str, str], float] = {}
        """When each delayed message is due, by topic and id."""
        self._kept: dict[int, Queued] = {}
        """What the outbox has handed out before its time, by row."""
        self.record_looks, self.outbox_looks = Looks(), Looks()
        records = _Overlay(store.records, reschedule=self._reschedule, take=self._take_records)
        outbox = _Overlay(store.outbox, take=self._take_outbox)
        self.store = cast(Store, _Overlay(store, records=records, outbox=outbox))

    async def advance(self, seconds: float) -> None:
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

    def note_delays(self, kind: Kind, ref: MessageRef, published: Sequence[Outgoing]) -> None:
        for one in published:
            if one.delay:
                self._delays[one.topic, one.message_id] = self._now + one.delay
            else:
                self._delays.pop((one.topic, one.message_id), None)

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
        with self.record_looks.looking():
            claims, early = [], []
            for claim in await self._store.records.take(claimant, room):
                retry = self._retries.get(claim.key)
                if retry and not self._allows(retry.due):
                    early.append(replace(retry.reschedule, claim=claim, delay=0))
                else:
                    self._retries.pop(claim.key, None)
                    claims.append(claim)
            if early:
                await self._store.records.reschedule(early)
            self.record_looks.found += len(claims)
            return claims

    async def _take_outbox(self, limit: int, hold: float) -> list[Queued]:
        with self.outbox_looks.looking():
            taken = await self._store.outbox.take(limit, hold)
            self.outbox_looks.found += len(taken)
            self._kept |= {queued.id: queued for queued in taken}
            return [self._kept.pop(id) for id, one in list(self._kept.items()) if self._is_due(one)]

    def _is_due(self, queued: Queued) -> bool:
        due = self._delays.get((queued.topic, queued.message_id))
        return due is None or self._allows(due)


class Looks:
    """The times that a worker asks the store for work of one kind."""

    def __init__(self) -> None:
        self.found = 0
        self._waiting: list[asyncio.Event] = []

    def next(self) -> asyncio.Event:
        """Set at the end of a look that has not yet begun."""
        self._waiting.append(ended := asyncio.Event())
        return ended

    @contextmanager
    def looking(self) -> Iterator[None]:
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
