"""Reading streams: as a member of a group, as its only reader, or from end to end."""

import asyncio
import logging
import time
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from semel.brokers.contract import BrokerOptions, Delivery, Subscription
from semel.brokers.redis_streams.entries import unpack, unpack_dead
from semel.brokers.redis_streams.streams import POLL, Streams, rank
from semel.drivers.redis_cluster import in_slot_of
from semel.drivers.scripts import named_scripts
from semel.errors import UsageError

log = logging.getLogger("semel")

Receipt = tuple[str, bytes]
"""A stream and an entry id."""

_LUA = named_scripts(Path(__file__).with_name("pending.lua"))
_SOLE_LUA = named_scripts(Path(__file__).with_name("sole_reader.lua"))
_IMPORT_PAGE = 100


class GroupReader:
    """A `Source` for which an entry's idle time in the pending list is its lease."""

    def __init__(
        self, streams: Streams, subscription: Subscription, name: str, options: BrokerOptions
    ) -> None:
        self._streams = streams
        self._subscription = subscription
        self._topics = subscription.topics
        self._name = name
        self._lease_ms = round(options.lease * 1000)
        self._trim = options.trim
        self._declared = False
        self._reclaim_at = 0.0
        self._losses: dict[str, str] = {}
        self._watches: dict[str, asyncio.Task[Any]] = {}

    async def take(self, room: int, held: Collection[Receipt]) -> list[Delivery]:
        try:
            if not self._declared:
                await self._streams.declare(self._subscription)
                self._declared = True
            while not (deliveries := await self._next(room, held)):
                pass
        except Exception:
            # The group may be gone, and a lost reply leaves entries pending that nobody holds.
            self._declared, self._reclaim_at = False, 0.0
            raise
        if len(self._topics) > 1:
            deliveries.sort(key=lambda each: rank(each.receipt[1]))
        return deliveries

    async def settle(self, receipts: Sequence[Receipt]) -> None:
        for stream in self._topics:
            if ids := _ids_in(stream, receipts):
                await self._streams.call(stream, "XACK", stream, self._subscription.queue, *ids)

    async def renew(self, receipts: Sequence[Receipt]) -> None:
        for stream in self._topics:
            if ids := _ids_in(stream, receipts):
                self._report(stream, await self._run("renew", stream, *ids))
        await self._keep_house()
        for stream in self._topics:
            loss = await self._streams.loss(stream, self._subscription.queue)
            if loss and loss != self._losses.get(stream):
                self._losses[stream] = loss
                log.warning("%s", loss)

    async def release(self) -> None:
        for watch in self._watches.values():
            watch.cancel()
        await asyncio.gather(*self._watches.values(), return_exceptions=True)
        for stream in self._topics:
            self._report(stream, await self._run("release", stream))
        await self._keep_house()

    async def _next(self, room: int, held: Collection[Receipt]) -> list[Delivery]:
        """What is at hand, or else what a short wait brings."""
        return await self._reclaim(room, held) or await self._read(room)

    async def _reclaim(self, room: int, held: Collection[Receipt]) -> list[Delivery]:
        if time.monotonic() < self._reclaim_at:
            return []
        for stream in self._topics:
            ids = _ids_in(stream, held)
            entries, lost = await self._run("reclaim", stream, self._lease_ms, room, *ids)
            self._report(stream, lost)
            if entries:
                return _deliveries(stream, entries, len(entries))
        # Only once none is left, so that old entries all come before new ones.
        self._reclaim_at = time.monotonic() + POLL
        return []

    async def _read(self, room: int) -> list[Delivery]:
        topics = self._topics
        count = max(1, room // len(topics))  # COUNT applies to each stream.
        if len(topics) > 1 and await self._streams.is_cluster():
            return await self._read_apart(count)
        reply = await self._streams.read(
            ", ".join(topics),
            ("XREADGROUP", "GROUP", self._subscription.queue, self._name, "COUNT", count),
            (*topics, *[">"] * len(topics)),
        )
        return [each for key, entries in reply or () for each in _deliveries(key.decode(), entries)]

    async def _read_apart(self, count: int) -> list[Delivery]:
        """On a cluster, one command cannot read streams of different slots."""
        deliveries, newest = [], {}
        for stream in self._topics:
            entries, newest[stream] = await self._run("read", stream, count)
            deliveries += _deliveries(stream, entries)
        if not deliveries:
            # XREAD takes nothing, so those that are still waiting can be left for the next time.
            for stream in self._topics:
                if stream not in self._watches or self._watches[stream].done():
                    self._watches[stream] = self._watch(stream, newest[stream])
            ended, _ = await asyncio.wait(self._watches.values(), return_when="FIRST_COMPLETED")
            for watch in ended:
                watch.result()
        return deliveries

    def _watch(self, stream: str, beyond: bytes) -> asyncio.Task[Any]:
        watch = asyncio.create_task(self._streams.wait_for_entry(stream, beyond))
        # If nobody is waiting when it fails, the next read meets the same fault.
        watch.add_done_callback(lambda _: watch.cancelled() or watch.exception())
        return watch

    async def _keep_house(self) -> None:
        for stream in self._topics:
            if not self._subscription.foreign:
                await self._run("tidy", stream, self._lease_ms)
            if self._trim is not None:
                await self._streams.trim(stream, self._trim)

    async def _run(self, script: str, stream: str, *arguments: Any) -> Any:
        member = (self._subscription.queue, self._name)
        return await self._streams.call(
            stream, "EVAL", _LUA[script], 1, stream, *member, *arguments
        )

    def _report(self, stream: str, lost: list[bytes]) -> None:
        if lost:
            log.warning(
                "stream %r lost %d entries (%s to %s) before group %r acknowledged them, so they "
                "cannot be delivered again. Replace MAXLEN, XTRIM and XDEL with App(trim=True).",
                *(stream, len(lost), lost[0].decode(), lost[-1].decode()),
                self._subscription.queue,
            )


class SoleReader(GroupReader):
    """A member that reads only while it has the lease on the whole group, which has one stream."""

    async def renew(self, receipts: Sequence[Receipt]) -> None:
        await self._run_leased("renew")
        await super().renew(receipts)

    async def release(self) -> None:
        await self._run_leased("release")
        await super().release()

    @property
    def _stream(self) -> str:
        return self._topics[0]

    async def _next(self, room: int, held: Collection[Receipt]) -> list[Delivery]:
        stream = self._stream
        reply = await self._run_leased("read", room, *_ids_in(stream, held))
        if reply is None:  # Another reader has the lease.
            await asyncio.sleep(POLL)
            return []
        entries, lost, newest, reclaimed = reply
        self._report(stream, lost)
        if not entries:
            # A script cannot wait. XREAD can, and takes nothing, so it needs no lease.
            await self._streams.wait_for_entry(stream, newest)
        return _deliveries(stream, entries, reclaimed)

    async def _run_leased(self, script: str, *arguments: Any) -> Any:
        stream, group = self._stream, self._subscription.queue
        lease_key = f"{stream}.#.reader.{group}"  # No topic has a wildcard, so none has this name.
        if await self._streams.is_cluster():
            lease_key = in_slot_of(stream, lease_key)
        return await self._streams.call(
            stream,
            *("EVAL", _SOLE_LUA[script], 2, stream, lease_key),
            *(group, self._name, self._lease_ms, *arguments),
        )


class Importer:
    """A `Source` that reads a stream without a group, and so holds no leases."""

    def __init__(self, streams: Streams, stream: str) -> None:
        self._streams = streams
        self._stream = stream
        self._start = b"-"

    async def take(self, room: int, held: Collection[bytes]) -> list[Delivery]:
        stream, call = self._stream, self._streams.call
        entries = await call(stream, "XRANGE", stream, self._start, "+", "COUNT", _IMPORT_PAGE)
        if entries:
            self._start = b"(" + entries[-1][0]
        elif self._start == b"-" and not await call(stream, "EXISTS", stream):
            raise UsageError(f"{self._streams.name} has no stream {stream!r}. Correct the name.")
        return [Delivery(unpack_dead(stream, id_, entry), id_) for id_, entry in entries]

    async def settle(self, receipts: Sequence[bytes]) -> None:
        await self._streams.call(self._stream, "XDEL", self._stream, *receipts)

    async def renew(self, receipts: Sequence[bytes]) -> None:
        pass

    async def release(self) -> None:
        pass


def _deliveries(stream: str, entries: list[Any], reclaimed: int = 0) -> list[Delivery]:
    """The first `reclaimed` entries came from the pending list."""
    return [
        Delivery(unpack(stream, id_, entry), (stream, id_), place < reclaimed)
        for place, (id_, entry) in enumerate(entries)
    ]


def _ids_in(stream: str, receipts: Collection[Receipt]) -> list[bytes]:
    return [entry_id for source, entry_id in receipts if source == stream]
