"""The log of outside calls."""

from datetime import datetime

from msgspec.structs import astuple

from semel.dedupe.model import Claim, Fenced, Record, Step
from semel.dedupe.postgres.database import Database


class PostgresSteps:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def open(self, claim: Claim, name: str, input: bytes, key: str) -> tuple[Step, datetime]:
        rows = await self._db.fetch(self._sql["open"], claim.key, claim.token, name, input, key)
        if not rows:
            raise Fenced
        now, *step = rows[0]
        return Step(*step), now

    async def renew(self, claim: Claim, name: str) -> None:
        if not await self._db.fetch(self._sql["renew"], claim.key, claim.token, name):
            raise Fenced

    async def finish(self, claim: Claim, step: Step, result: bytes) -> bytes:
        intent = step.name, step.input, step.key, claim.token, step.began_at
        sql = self._sql["finish"]
        [(standing,)] = await self._db.fetch(sql, claim.key, claim.life, *intent, result)
        return bytes(standing)

    async def abandon(self, claim: Claim, name: str, *, clear: bool) -> None:
        sql = self._sql["clear" if clear else "end"]
        await self._db.fetch(sql, claim.key, claim.life, name, claim.token)

    async def resolve(self, letter: Record, name: str, step: Step | None) -> bool:
        async with self._db.transaction() as connection:
            args = letter.key, letter.changed_at, letter.envelope
            if not await connection.fetch(self._sql["still_dead"], *args):
                return False
            rows = await connection.fetch(self._sql["lock"], letter.key, letter.life, name)
            if [Step(*row) for row in rows] != [one for one in letter.steps if one.name == name]:
                return False
            await connection.execute(self._sql["delete"], letter.key, letter.life, name)
            if step:
                await connection.execute(self._sql["add"], letter.key, letter.life, *astuple(step))
        return True
