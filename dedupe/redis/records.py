"""Claims and parks."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from semel.dedupe.formats import span_of
from semel.dedupe.model import (
    Claim,
    Claimant,
    ClaimRefusal,
    ClaimRequest,
    Record,
    Reschedule,
    new_life,
)
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import arrival_row, claim_of, fence, record_of, row_of


class RedisRecords:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def claim(
        self, claimant: Claimant, requests: Sequence[ClaimRequest]
    ) -> list[Claim | ClaimRefusal]:
        answers = await self._lua.each(
            "claim", map(arrival_row, requests), claimant=_claimant(claimant)
        )
        return [
            new_life(claimant, request) if answer == b"new" else _answer(answer)
            for request, answer in zip(requests, answers, strict=True)
        ]

    async def take(
        self, claimant: Claimant, room: Mapping[str, int], ahead: float = 0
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

    async def count_crashes(self, claims: Sequence[Claim], exposed: bool) -> None:
        await self._lua.each("count_crashes", map(fence, claims), exposed=exposed)

    async def reschedule(self, reschedules: Sequence[Reschedule]) -> list[bool]:
        return await self._lua.each("reschedule", map(_park, reschedules))

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        return [record_of(row) for row in await self._lua.each("find", map(bytes.hex, keys)) if row]

    async def purge(self, limit: int) -> int:
        """The server deletes expired records and their steps by itself, so none is left."""
        return 0


def _claimant(claimant: Claimant) -> dict[str, Any]:
    return row_of(claimant, held=list(claimant.held))


def _park(reschedule: Reschedule) -> dict[str, Any]:
    return row_of(
        reschedule, claim=None, delay=span_of(reschedule.delay), **fence(reschedule.claim)
    )


def _answer(answer: bytes | list[Any]) -> Claim | ClaimRefusal:
    return ClaimRefusal(answer.decode()) if isinstance(answer, bytes) else claim_of(answer)
