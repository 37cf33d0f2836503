"""Storing messages to be run from the store: ordered ones, in the order of their delivery.

Order rests on one fact: the store only ever gains the next message of the broker's sequence. A
reader gets that sequence without gaps, and stores it front to back. So even one that has lost its
place to another reader can only offer what is next, or what the store already has.
"""

from collections.abc import Awaitable, Callable

from semel.dedupe.model import Arrival, Seen
from semel.errors import UnknownError
from semel.runtime.batcher import Batcher
from semel.runtime.reconnect import BatchRequest
from semel.runtime.work import Workplace


class Lineup:
    def __init__(self, place: Workplace, wake_due: Callable[[], None]) -> None:
        self._enqueue = BatchRequest(place.link, place.store.lanes.enqueue)
        self._wake_due = wake_due
        self._arrivals = Batcher(self._enqueue_all)
        self._failure: Exception | None = None

    def enqueue(self, arrival: Arrival) -> Awaitable[Seen | UnknownError | None]:
        """Its place is fixed by this call, so nothing may be awaited between receipt and here."""
        return self._arrivals.submit(arrival, len(arrival.envelope))

    async def close(self) -> None:
        await self._arrivals.close()

    async def _enqueue_all(self, arrivals: list[Arrival]) -> list[Seen | UnknownError | None]:
        if self._failure:  # the worker is stopping, and no later batch may jump the gap
            raise self._failure
        answers: dict[bytes, Seen | UnknownError | None] = {}
        try:
            for handler in {arrival.handler for arrival in arrivals}:
                own = [arrival for arrival in arrivals if arrival.handler == handler]
                seen = await self._enqueue(own)
                answers.update(zip((arrival.key for arrival in own), seen, strict=True))
        except Exception as error:
            self._failure = error
            raise
        self._wake_due()
        return [answers[arrival.key] for arrival in arrivals]
