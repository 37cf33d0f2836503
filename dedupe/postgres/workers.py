"""Heartbeats."""

import asyncpg

from semel.dedupe.model import Member
from semel.dedupe.postgres.database import Database, session_name


class PostgresWorkers:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def join(self, member: Member) -> None:
        fields = member.id, member.process, member.host, member.pid, member.handlers, member.lease
        session = session_name(member.process)
        await self._db.fetch(self._sql["join"], self._db.app, session, *fields, member.score)

    async def beat(self, worker: str, score: bytes = b"") -> bool:
        return bool(await self._db.fetch(self._sql["beat"], worker, score))

    async def reap(self, contact: float) -> list[Member]:
        return list(map(_member, await self._db.fetch(self._sql["reap"], self._db.app, contact)))

    async def deregister(self, process: str) -> None:
        await self._db.fetch(self._sql["deregister"], self._db.app, process)

    async def members(self) -> list[Member]:
        return list(map(_member, await self._db.fetch(self._sql["members"], self._db.app)))


def _member(row: asyncpg.Record) -> Member:
    id, process, host, pid, handlers, lease, seen_at, score = row[:8]
    return Member(id, process, host, pid, tuple(handlers), lease, seen_at, score)
