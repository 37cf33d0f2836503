"""The log of outside calls."""

from datetime import datetime

from semel.dedupe.formats import time_of
from semel.dedupe.model import Claim, Fenced, Record, Step
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import as_read, fence, row_of, step_of


class RedisSteps:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def open(self, claim: Claim, name: str, input: bytes, key: str) -> tuple[Step, datetime]:
        reply = await self._lua.run("open", claim=fence(claim), name=name, input=input, key=key)
        if not reply:
            raise Fenced
        step, now = reply
        return step_of(step), time_of(now)

    async def renew(self, claim: Claim, name: str) -> None:
        if not await self._lua.run("renew", claim=fence(claim), name=name):
            raise Fenced

    async def finish(self, claim: Claim, step: Step, result: bytes) -> bytes:
        intent = row_of(step, token=claim.token, result=None)
        standing: bytes = await self._lua.run(
            "finish", claim=fence(claim), life=claim.life, intent=intent, result=result
        )
        return standing

    async def abandon(self, claim: Claim, name: str, *, clear: bool) -> None:
        await self._lua.run("abandon", claim=fence(claim), life=claim.life, name=name, clear=clear)

    async def resolve(self, letter: Record, name: str, step: Step | None) -> bool:
        resolved = await self._lua.run(
            "resolve",
            letter=as_read(letter),
            envelope=letter.envelope,
            name=name,
            read=next((row_of(one) for one in letter.steps if one.name == name), None),
            step=step and row_of(step),
        )
        return bool(resolved)
