"""Keeping a message that kills its process from taking others with it.

A crash counts against a message only once it has a record, but `decode=`, `when=` and selector
functions run before that. And each crash returns every prefetched message to the broker, which may
drop them at its delivery limit. So a redelivered message is stored and acknowledged before any of
the user's code sees it, and then runs from the store.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from semel.brokers.contract import Delivery
from semel.dedupe.model import Arrival, Claim, Fenced
from semel.envelope import Envelope, seal
from semel.errors import UnknownError
from semel.handler import Queue
from semel.identity import unread_key
from semel.outcomes import SUSPECT
from semel.producers import producer_id
from semel.runtime.claims import Claims
from semel.runtime.floor import Floor
from semel.runtime.lineup import Lineup
from semel.runtime.work import Workplace

_LANE = "<unread>"
_LULL = 1.0
"""Seconds that redelivered messages get to be stored, before a suspect may crash the process."""
_POLL = 0.05


class Quarantine:
    def __init__(
        self, queue: Queue, place: Workplace, claims: Claims, lineup: Lineup, floor: Floor
    ) -> None:
        self._queue = queue
        self._place = place
        self._claims = claims
        self._lineup = lineup
        self._floor = floor
        self._lane = _LANE if queue.subscription.ordered else None
        self._last_redelivery = time.monotonic()

    async def screen(
        self, deliveries: list[Delivery], acknowledge: Callable[[list[Delivery]], Awaitable[None]]
    ) -> list[Delivery]:
        """Store those that are not safe to read, and return the others."""
        places = [place for place, each in enumerate(deliveries) if each.redelivered]
        if places:
            self._last_redelivery = time.monotonic()
        if not self._queue.reads_with_user_code:
            return deliveries
        if self._lane and places:  # with all before them, to keep the order
            places = list(range(places[-1] + 1))
        if stored := await self._store_unread(deliveries, places):
            await acknowledge([deliveries[place] for place in stored])
            self._last_redelivery = time.monotonic()
        rest = [each for place, each in enumerate(deliveries) if place not in stored]
        while rest and self._lane and await self._has_unread():
            await asyncio.sleep(_POLL)
        return rest

    async def lull(self) -> None:
        """Wait until a crash would return no message for a second time, where that may drop it."""
        while self._queue.subscription.foreign and not self._floor.stopping:
            if time.monotonic() > self._last_redelivery + _LULL:
                return
            await asyncio.sleep(_POLL)

    @asynccontextmanager
    async def reading(self, claim: Claim) -> AsyncIterator[None]:
        """Around reading a stored message: a crash meanwhile counts against it, and no other."""
        async with AsyncExitStack() as stack:
            if claim.deaths >= SUSPECT:
                await stack.enter_async_context(self._floor.alone())
            if self._floor.stopping:
                raise Fenced  # the store keeps it for the next worker
            if claim.deaths:
                await self._claims.expose(claim)
                stack.push_async_callback(self._claims.expose, claim, False)
            yield

    async def _has_unread(self) -> bool:
        head = partial(self._place.store.lanes.head, self._queue.name, _LANE)
        return await self._place.link.call(head) is not None

    async def _store_unread(self, deliveries: list[Delivery], places: list[int]) -> set[int]:
        """Returns the places of those that the store has taken."""
        arrivals = {place: self._unread(deliveries[place]) for place in places}
        distinct = {arrival.key: arrival for arrival in arrivals.values()}
        answers = await asyncio.gather(*map(self._lineup.enqueue, distinct.values()))
        by_key = dict(zip(distinct, answers, strict=True))
        return {at for at, one in arrivals.items() if not isinstance(by_key[one.key], UnknownError)}

    def _unread(self, delivery: Delivery) -> Arrival:
        parcel, app, queue = delivery.parcel, self._queue.handlers[0].app, self._queue.name
        id = producer_id(parcel)
        key = unread_key(app, queue, id, parcel)
        return Arrival(key, queue, id or "", None, seal(Envelope(parcel)), self._lane)
