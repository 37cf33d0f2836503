"""The log of outside calls. It is in the side file, and its fences are reads of the main one.

A fence is read under the side file's write lock. So if a takeover follows that read, the next owner
waits for the lock, and then sees the intent.
"""

from datetime import datetime
from sqlite3 import Connection
from typing import Any

from semel.dedupe.formats import time_of
from semel.dedupe.model import Claim, Fenced, Record, Step
from semel.dedupe.sqlite.database import Database, as_read, now, row_of, value_of


class SqliteSteps:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def open(self, claim: Claim, name: str, input: bytes, key: str) -> tuple[Step, datetime]:
        def open(side: Connection) -> tuple[Step, datetime]:
            self._fence(claim)
            args = _intent(claim, name, input=input, key=key)
            [row] = side.execute(self._sql["open"], args)
            return value_of(Step, row), time_of(args["now"])

        return await self._db.side.write(open)

    async def renew(self, claim: Claim, name: str) -> None:
        def renew(side: Connection) -> None:
            self._fence(claim)
            side.execute(self._sql["renew"], _intent(claim, name))

        await self._db.side.write(renew)

    def _fence(self, claim: Claim) -> None:
        sql = self._sql["still_held"]
        if not self._db.main.read_blocking(sql, key=claim.key, token=claim.token):
            raise Fenced

    async def finish(self, claim: Claim, step: Step, result: bytes) -> bytes:
        args = row_of(step, **_intent(claim, step.name), result=result)
        [(standing,)] = await self._db.side.change(self._sql["finish"], **args)
        return bytes(standing)

    async def abandon(self, claim: Claim, name: str, *, clear: bool) -> None:
        await self._db.side.change(self._sql["clear" if clear else "end"], **_intent(claim, name))

    async def resolve(self, letter: Record, name: str, step: Step | None) -> bool:
        def resolve(side: Connection) -> bool:
            args = as_read(letter) | {"envelope": letter.envelope}
            if not self._db.main.read_blocking(self._sql["still_dead"], **args):
                return False
            rows = side.execute(self._sql["find"], (letter.key, letter.life, name))
            logged = [value_of(Step, row) for row in rows]
            if logged != [one for one in letter.steps if one.name == name]:
                return False
            side.execute(self._sql["delete"], (letter.key, letter.life, name))
            if step:
                row = row_of(step, record=letter.key, life=letter.life)
                side.execute(self._sql["add"], row)
            return True

        return await self._db.side.write(resolve)


def _intent(claim: Claim, name: str, **more: Any) -> dict[str, Any]:
    place = {"record": claim.key, "life": claim.life, "name": name}
    return place | {"token": claim.token, "now": now()} | more
