"""A message's record: its claims, its place in an ordering key, and its steps."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from operator import itemgetter
from typing import Any

from semel.dedupe.formats import span_of, time_of
from semel.dedupe.model import (
    BYTES_BEHIND,
    BlockedKey,
    Bookmark,
    Claim,
    Claimant,
    ClaimRefusal,
    ClaimRequest,
    Fenced,
    Record,
    Reschedule,
    Step,
    new_life,
)
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import (
    as_read,
    claim_of,
    fence,
    record_of,
    request_row,
    row_of,
    step_of,
)


class RedisRecords:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def claim(
        self, claimant: Claimant, requests: Sequence[ClaimRequest]
    ) -> list[Claim | ClaimRefusal]:
        answers = await self._lua.each(
            "claim", map(request_row, requests), claimant=_claimant(claimant)
        )
        return [
            new_life(claimant, request) if answer == b"new" else _answer(answer)
            for request, answer in zip(requests, answers, strict=True)
        ]

    async def take(
        self,
        claimant: Claimant,
        room: Mapping[str, int],
        *,
        ahead: float = 0,
        since: float | None = None,
    ) -> list[Claim]:
        left = dict(room)
        taken: list[tuple[int, Claim]] = []
        more = True
        while more:
            rows, more = await self._lua.run(
                "take", claimant=_claimant(claimant), room=left, ahead=span_of(ahead)
            )
            for due_since, row in rows:
                claim = claim_of(row)
                left[claim.handler] -= 1
                taken.append((due_since, claim))
        return [claim for _, claim in sorted(taken, key=itemgetter(0))]

    async def count_crashes(self, claims: Sequence[Claim], counts: bool) -> None:
        await self._lua.each("count_crashes", map(fence, claims), counts=counts)

    async def reschedule(self, reschedules: Sequence[Reschedule]) -> list[bool]:
        return await self._lua.each("reschedule", map(_reschedule, reschedules))

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        return [record_of(row) for row in await self._lua.each("find", map(bytes.hex, keys)) if row]

    async def purge(self, limit: int) -> int:
        """The server deletes expired records and their steps by itself, so none is left."""
        return 0


def _claimant(claimant: Claimant) -> dict[str, Any]:
    return row_of(claimant, held=list(claimant.held))


def _reschedule(reschedule: Reschedule) -> dict[str, Any]:
    return row_of(
        reschedule, claim=None, delay=span_of(reschedule.delay), **fence(reschedule.claim)
    )


def _answer(answer: bytes | list[Any]) -> Claim | ClaimRefusal:
    return ClaimRefusal(answer.decode()) if isinstance(answer, bytes) else claim_of(answer)


class RedisOrphans:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def disown(self, claimant: Claimant) -> None:
        await self._lua.run("disown", claimant=_claimant(claimant))

    async def of(self, handler: str) -> list[Record]:
        orphans = map(record_of, await self._lua.run("orphans", handler=handler))
        return sorted(orphans, key=lambda one: (one.changed_at, one.key))

    async def dismiss(self, orphans: Sequence[Record]) -> int:
        rows = ({"key": one.key.hex(), "owner": one.owner} for one in orphans)
        return sum(await self._lua.each("dismiss", rows))


class RedisOrdering:
    """Each ordering key is a list of records, which `leave_ordering_key` in the prelude pops."""

    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def enqueue(self, requests: Sequence[ClaimRequest]) -> list[ClaimRefusal | None]:
        answers = await self._lua.each("enqueue", map(request_row, requests))
        return [ClaimRefusal(answer.decode()) if answer else None for answer in answers]

    async def behind(self, firsts: Sequence[Claim], each: int, most: int) -> list[Claim]:
        limits = {"each": each, "most": most, "bytes": BYTES_BEHIND}
        rows = await self._lua.run("behind", firsts=list(map(fence, firsts)), **limits)
        return list(map(claim_of, rows))

    async def blocked(self, limit: int) -> list[BlockedKey]:
        start, longest = "-", []
        while start:
            start, rows = await self._lua.run("blocked", start=start)
            longest += rows
            longest.sort(key=_longest_then_oldest)
            del longest[limit:]
        return [BlockedKey(record_of(first), behind) for behind, first in longest]

    async def first(self, handler: str, ordering_key: str) -> Record | None:
        row = await self._lua.run("first", handler=handler, ordering_key=ordering_key)
        return record_of(row) if row else None


def _longest_then_oldest(row: list[Any]) -> tuple[int, int]:
    behind, first = row
    return -behind, first[b"changed_at"]


class RedisSchedules:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def read(self) -> tuple[dict[str, Bookmark], datetime]:
        rows, now = await self._lua.run("bookmarks")
        return {handler.decode(): Bookmark(*fields) for handler, *fields in rows}, time_of(now)

    async def swap(self, handler: str, bookmark: Bookmark, tick: ClaimRequest | None) -> bool:
        request = row_of(bookmark, handler=handler, tick=request_row(tick) if tick else None)
        return bool(await self._lua.run("swap_bookmark", **request))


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

    async def resolve(self, dead_letter: Record, name: str, step: Step | None) -> bool:
        resolved = await self._lua.run(
            "resolve",
            dead_letter=as_read(dead_letter),
            name=name,
            read=next((row_of(one) for one in dead_letter.steps if one.name == name), None),
            step=step and row_of(step),
        )
        return bool(resolved)
