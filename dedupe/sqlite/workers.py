"""Heartbeats. They are in the side file."""

from sqlite3 import Connection, Row

import orjson

from semel.dedupe.model import Member
from semel.dedupe.sqlite.database import Database, now, row_of, value_of


class SqliteWorkers:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def join(self, member: Member) -> None:
        await self._change("join", **row_of(member, handlers=orjson.dumps(member.handlers)))

    async def beat(self, worker: str, score: bytes = b"") -> bool:
        return bool(await self._change("beat", id=worker, score=score))

    async def reap(self, contact: float) -> list[Member]:
        # The time is read before any wait for the file, since that wait holds up heartbeats too.
        args = {"app": self._db.app, "contact": contact, "now": now()}
        return list(map(_member, await self._db.side.change(self._sql["reap"], **args)))

    async def deregister(self, process: str) -> None:
        await self._change("deregister", process=process)

    async def members(self) -> list[Member]:
        return list(map(_member, await self._db.side.read(self._sql["members"], app=self._db.app)))

    async def _change(self, script: str, **args: object) -> list[Row]:
        """Run a statement, with the time at which it got the file."""

        def change(side: Connection) -> list[Row]:
            common = {"app": self._db.app, "now": now()}
            return side.execute(self._sql[script], args | common).fetchall()

        return await self._db.side.write(change)


def _member(row: Row) -> Member:
    return value_of(Member, row, handlers=tuple(orjson.loads(row["handlers"])))
