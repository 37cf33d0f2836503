"""A stream as a record of the past: reading it without taking from it, and moving a group back."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

from semel.brokers.contract import Entry, Extent
from semel.brokers.redis_streams.entries import unpack
from semel.brokers.redis_streams.streams import Streams, entry_id_of, rank
from semel.drivers.scripts import named_scripts

_LUA = named_scripts(Path(__file__).with_name("history.lua"))
_PAGE = 256
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


class StreamHistory:
    def __init__(self, streams: Streams, stream: str, group: str) -> None:
        self._streams = streams
        self._stream = stream
        self._group = group

    async def extent(self) -> Extent:
        lost, first, _ = await self._run("extent")
        now = await self._streams.clock(self._stream)
        # A producer may choose its entries' ids, and those need not be times.
        begins = min(rank(first) // 2**64, now)
        return Extent(lost, _EPOCH + begins * _MILLISECOND, _EPOCH + now * _MILLISECOND)

    async def entries(
        self, since: datetime | None = None, before: datetime | None = None
    ) -> AsyncIterator[list[Entry]]:
        stream, call = self._stream, self._streams.call
        start, stop = _rank_at(since), rank((await self._run("extent"))[2]) + 1
        stop = min(stop, _rank_at(before)) if before else stop
        while start < stop:
            span = entry_id_of(start), entry_id_of(stop - 1)
            if not (page := await call(stream, "XRANGE", stream, *span, "COUNT", _PAGE)):
                return
            cursor, pending = await self._cursor(), set()
            if start <= cursor:
                ends = page[0][0], page[-1][0], 2**31 - 1
                pending = {
                    id for id, *_ in await call(stream, "XPENDING", stream, self._group, *ends)
                }
            yield [
                Entry(unpack(stream, id, fields), rank(id) <= cursor and id not in pending)
                for id, fields in page
            ]
            start = rank(page[-1][0]) + 1

    async def rewind(self, since: datetime | None) -> None:
        cursor = max(_rank_at(since) - 1, 0)
        if cursor < await self._cursor():
            await self._run("seek", entry_id_of(cursor))

    async def _cursor(self) -> int:
        """The rank of the last entry that the group was given; below all if there is no group."""
        group = await self._streams.group(self._stream, self._group)
        return rank(group[b"last-delivered-id"]) if group else -1

    async def _run(self, script: str, *arguments: Any) -> Any:
        stream = self._stream
        return await self._streams.call(
            stream, "EVAL", _LUA[script], 1, stream, self._group, *arguments
        )


def _rank_at(time: datetime | None) -> int:
    """That of the first id that an entry could get at this time."""
    return max((time - _EPOCH) // _MILLISECOND, 0) * 2**64 if time else 0
