"""What workers tell each other: who is live, which handlers exist, and what slows each."""

from collections.abc import Sequence
from datetime import datetime
from operator import attrgetter
from typing import Any

from msgspec import msgpack

from semel.dedupe.formats import span_of, time_of
from semel.dedupe.model import GONE_FOR, Counts, FlowControl, GoneWorker, Member, Registration
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import fields_of, row_of

_GONE_FOR = span_of(GONE_FOR)


class RedisWorkers:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def join(self, member: Member) -> None:
        await self._lua.run("join", member=row_of(member))

    async def beat(self, worker: str, stats: bytes = b"") -> bool:
        return bool(await self._lua.run("beat", worker=worker, score=stats))

    async def reap(self, contact: float) -> list[Member]:
        return _members(await self._lua.run("reap", contact=contact, gone_for=_GONE_FOR))

    async def deregister(self, process: str, *, died: bool = False) -> None:
        await self._lua.run("deregister", process=process, died=died, gone_for=_GONE_FOR)

    async def members(self) -> list[Member]:
        return _members(await self._lua.run("members"))

    async def gone(self, limit: int) -> list[GoneWorker]:
        gone = map(_gone_worker, await self._lua.run("gone", gone_for=_GONE_FOR))
        return sorted(gone, key=attrgetter("gone_at"), reverse=True)[:limit]


def _gone_worker(row: dict[bytes, Any]) -> GoneWorker:
    fields = fields_of(row)
    fields["handlers"] = tuple(map(bytes.decode, fields["handlers"]))
    fields["held"] = {handler.decode(): count for handler, count in fields["held"]}
    return GoneWorker(**fields)


def _members(rows: list[dict[bytes, Any]]) -> list[Member]:
    return sorted(map(_member, rows), key=attrgetter("id"))


def _member(row: dict[bytes, Any]) -> Member:
    fields = fields_of(row)
    fields["handlers"] = tuple(map(bytes.decode, fields["handlers"]))
    fields["lease"] = float(fields["lease"])
    return Member(**fields)


class RedisHandlers:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def remember(self, handlers: Sequence[Registration]) -> None:
        rows = ({"name": one.name, "packed": msgpack.encode(one)} for one in handlers)
        await self._lua.each("remember", rows)

    async def known(self) -> list[Registration]:
        known = [msgpack.decode(one, type=Registration) for one in await self._lua.run("known")]
        return sorted(known, key=attrgetter("name"))

    async def forget(self, name: str) -> None:
        await self._lua.run("forget", name=name)

    async def counts(self) -> dict[str, Counts]:
        rows = await self._lua.run("counts")
        return {handler.decode(): Counts(*counts) for handler, *counts in rows if any(counts)}

    async def has_due(self, name: str) -> bool:
        return bool(await self._lua.run("has_due", name=name))


class RedisFlowControls:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def read(self) -> tuple[dict[str, FlowControl], datetime]:
        rows, now = await self._lua.run("read")
        controls = {handler.decode(): FlowControl(**fields_of(row)) for handler, row in rows}
        return controls, time_of(now)

    async def swap(self, handler: str, control: FlowControl) -> bool:
        return bool(await self._lua.run("swap", handler=handler, control=row_of(control)))
