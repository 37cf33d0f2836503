"""Claims and parks."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any

from semel.dedupe.decisions import new_life
from semel.dedupe.model import Arrival, Claim, Park, Record, Seen, Ticket
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import arrival_row, claim_of, fence, record_of, row_of
from semel.dedupe.times import span_of


class RedisRecords:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)

    async def claim(self, ticket: Ticket, arrivals: Sequence[Arrival]) -> list[Claim | Seen]:
        answers = await self._lua.each("claim", map(arrival_row, arrivals), ticket=_ticket(ticket))
        return [
            new_life(ticket, arrival) if answer == b"new" else _answer(answer)
            for arrival, answer in zip(arrivals, answers, strict=True)
        ]

    async def take(self, ticket: Ticket, room: Mapping[str, int], ahead: float = 0) -> list[Claim]:
        left = dict(room)
        taken: list[tuple[int, Claim]] = []
        more = True
        while more:
            rows, more = await self._lua.run(
                "take", ticket=_ticket(ticket), room=left, ahead=span_of(ahead)
            )
            for due_since, row in rows:
                claim = claim_of(row)
                left[claim.handler] -= 1
                taken.append((due_since, claim))
        return [claim for _, claim in sorted(taken, key=itemgetter(0))]

    async def expose(self, claims: Sequence[Claim], exposed: bool) -> None:
        await self._lua.each("expose", map(fence, claims), exposed=exposed)

    async def park(self, parks: Sequence[Park]) -> list[bool]:
        return await self._lua.each("park", map(_park, parks))

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        return [record_of(row) for row in await self._lua.each("find", map(bytes.hex, keys)) if row]

    async def purge(self, limit: int) -> int:
        """The server deletes expired records and their steps by itself, so none is left."""
        return 0


def _ticket(ticket: Ticket) -> dict[str, Any]:
    return row_of(ticket, held=list(ticket.held))


def _park(park: Park) -> dict[str, Any]:
    return row_of(park, claim=None, delay=span_of(park.delay), **fence(park.claim))


def _answer(answer: bytes | list[Any]) -> Claim | Seen:
    return Seen(answer.decode()) if isinstance(answer, bytes) else claim_of(answer)
