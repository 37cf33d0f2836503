"""Heartbeats."""

from operator import attrgetter
from typing import Any

from semel.dedupe.model import Member
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import fields_of, row_of


class RedisWorkers:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def join(self, member: Member) -> None:
        await self._lua.run("join", member=row_of(member))

    async def beat(self, worker: str, score: bytes = b"") -> bool:
        return bool(await self._lua.run("beat", worker=worker, score=score))

    async def reap(self, contact: float) -> list[Member]:
        return _members(await self._lua.run("reap", contact=contact))

    async def deregister(self, process: str) -> None:
        await self._lua.run("deregister", process=process)

    async def members(self) -> list[Member]:
        return _members(await self._lua.run("members"))


def _members(rows: list[dict[bytes, Any]]) -> list[Member]:
    return sorted(map(_member, rows), key=attrgetter("id"))


def _member(row: dict[bytes, Any]) -> Member:
    fields = fields_of(row)
    fields["handlers"] = tuple(map(bytes.decode, fields["handlers"]))
    fields["lease"] = float(fields["lease"])
    return Member(**fields)
