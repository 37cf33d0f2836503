"""A consumer for brokers that push nothing: it asks for deliveries, and keeps their leases."""

import asyncio
import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Any, Protocol

from semel.brokers.contract import MOST_BYTES_HELD, Delivery
from semel.errors import Unavailable, UnknownError

log = logging.getLogger("semel")

_CLOSE_TIMEOUT = 3.0
_MOST_IN_ONE_READ = 256
"""The size of a body is known only once it has been read."""


class Source(Protocol):
    """One reader's side of a queue. A receipt names a message, whichever delivery it came in."""

    async def take(self, room: int, held: Collection[Any]) -> list[Delivery]:
        """Wait for about `room` deliveries at most, other than those `held`, which is a live view.

        An empty list means that no more will come.
        """

    async def settle(self, receipts: Sequence[Any]) -> None: ...

    async def renew(self, receipts: Sequence[Any]) -> None:
        """Extend the leases that this reader still has. Called three times in each lease."""

    async def release(self) -> None:
        """End all of this reader's leases."""


class LeasingConsumer:
    def __init__(self, source: Source, prefetch: int, lease: float) -> None:
        self._source = source
        self._prefetch = prefetch
        self._lease = lease
        self._held: dict[Any, Delivery] = {}
        self._bytes = 0
        self._unreceived: list[Delivery] = []
        self._settled = asyncio.Event()
        self._taking: asyncio.Task[None] | None = None
        self._renewing: asyncio.Task[None] | None = None

    async def receive(self) -> list[Delivery]:
        self._renewing = self._renewing or asyncio.create_task(self._renew())
        await self._until_there_is_room()
        if self._taking or not self._unreceived:
            # The read outlives a cancelled wait, and the next call picks up its result.
            taking = self._taking = self._taking or asyncio.create_task(self._take())
            await asyncio.wait([taking])
            self._taking = None
            if taking.cancelled():
                raise Unavailable("the consumer was closed. Open another.")
            taking.result()
        await self._until_there_is_room()  # a resize may have taken it
        room = self._room()
        deliveries, self._unreceived = self._unreceived[:room], self._unreceived[room:]
        return deliveries

    async def ack(self, deliveries: Sequence[Delivery]) -> None:
        receipts = [each.receipt for each in deliveries if self._held.get(each.receipt) == each]
        if receipts:
            await self._source.settle(receipts)
            # Only now: a message that is leased and not held would be taken again.
            for receipt in receipts:
                if settled := self._held.pop(receipt, None):
                    self._bytes -= len(settled.raw.body)
            self._settled.set()

    def resize(self, prefetch: int) -> None:
        self._prefetch = prefetch
        self._settled.set()

    async def close(self) -> None:
        tasks = [task for task in (self._taking, self._renewing) if task]
        if not tasks:
            return
        self._taking = self._renewing = None
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        self._held.clear()
        self._bytes = 0
        self._unreceived.clear()
        # Should this fail, the leases run out by themselves.
        with suppress(Exception):
            async with asyncio.timeout(_CLOSE_TIMEOUT):
                await self._source.release()

    async def _until_there_is_room(self) -> None:
        while self._room() <= 0 or (self._bytes > MOST_BYTES_HELD and not self._unreceived):
            self._settled.clear()
            await self._settled.wait()

    def _room(self) -> int:
        return self._prefetch - len(self._held) + len(self._unreceived)

    async def _take(self) -> None:
        room = min(max(self._room(), 1), _MOST_IN_ONE_READ)
        self._unreceived = await self._source.take(room, self._held.keys())
        # A server that has failed over may have forgotten a delivery, and make it again.
        new = (each for each in self._unreceived if each.receipt not in self._held)
        self._bytes += sum(len(each.raw.body) for each in new)
        self._held.update((each.receipt, each) for each in self._unreceived)

    async def _renew(self) -> None:
        while True:
            await asyncio.sleep(self._lease / 3)
            try:
                await self._source.renew(list(self._held))
            except Exception as error:
                # `receive` and `ack` meet the same outage, and report it.
                if isinstance(error, UnknownError) or not isinstance(error, Unavailable):
                    log.warning("deliveries in progress may be delivered again: %s", error)
