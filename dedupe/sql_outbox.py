"""The outbox on PostgreSQL and SQLite.

A message with an ordering key is added like any other, as its producer may have no right but to
insert. The relay that finds it behind an earlier message sets it aside, and removing a key's first
message makes the next one due. Those two changes take turns, or each could miss the other.

Only a producer's ordered message needs a column that 0.1.0 lacks. So a producer that sends none can
be upgraded before the store is.
"""

from collections.abc import AsyncIterator, Iterable, Sequence
from operator import attrgetter
from typing import Any

from semel.dedupe.formats import id_bytes, id_text, span_of, storable
from semel.dedupe.model import OutboxCounts, Outgoing, Queued, Write
from semel.dedupe.sql_roles import Role, T

MOST_TIMERS_COUNTED = 10_000
"""A count reads every row, and a report must not slow down with the number of timers."""


def ordered(app: str) -> str:
    """The `app` of messages with an ordering key. A relay of 0.1.0 would send them in any order."""
    return f"{app} (ordered)"


def app_of(app: str, outgoing: Outgoing) -> str:
    return app if outgoing.order_key is None else ordered(app)


def outgoing_in(rows: Iterable[Sequence[Any]]) -> list[Outgoing]:
    """From the rows of a guest's `take_outbox`."""
    return [
        Outgoing(topic, id_text(bytes(id)) or "", bytes(envelope), delay, order_key=key)
        for _, topic, id, envelope, delay, key in sorted(map(tuple, rows))
    ]


class SqlOutbox(Role[T]):
    def __init__(self, tables: T) -> None:
        super().__init__(tables)
        self._ordered = ordered(tables.app)
        self._apps = self._app, self._ordered

    def cancellation(self, message_id: str) -> Write:
        return self._tables.sql["cancel"], (self._app, id_bytes(message_id))

    async def cancel(self, message_id: str) -> None:
        await self._tables.change("cancel", self._app, id_bytes(message_id))

    async def take(self, limit: int, hold: float) -> list[Queued]:
        while True:
            rows = await self._tables.change("take", *self._apps, limit, span_of(hold))
            behind = [row["id"] for row in rows if row["envelope"] is None]
            if behind:
                await self._tables.change_in_turn(["set_aside"], self._ordered, behind)
            if len(rows) > len(behind) or not rows:
                taken = (Queued(**row) for row in rows if row["envelope"] is not None)
                return sorted(taken, key=attrgetter("id"))

    async def remove(self, ids: Sequence[int]) -> int:
        removed = len(await self._tables.change("remove", self._app, list(ids))) if ids else 0
        if removed < len(ids):
            statements = ["move_up", "remove"]
            removed += len(await self._tables.change_in_turn(statements, self._ordered, list(ids)))
        return removed

    async def refuse(self, refusals: Sequence[tuple[int, str, float]]) -> None:
        rows = [(id, storable(error), span_of(delay)) for id, error, delay in sorted(refusals)]
        await self._tables.change_each("refuse", rows)

    async def hurry(self) -> None:
        await self._tables.change("hurry", *self._apps)
        await self._tables.change_in_turn(["free_keys"], self._ordered)

    async def page(self, after: int, limit: int, *, refused: bool = False) -> list[Queued]:
        statement = "refused_page" if refused else "outbox_page"
        rows = await self._tables.read(statement, *self._apps, after, limit)
        return [Queued(**row) for row in rows]

    async def find(self, message_id: str) -> list[Queued]:
        rows = await self._tables.read_by_index("find_queued", *self._apps, id_bytes(message_id))
        return [Queued(**row) for row in rows]

    async def timers(self, size: int) -> AsyncIterator[Queued]:
        [clock] = await self._tables.read("clock")
        after = clock["now"], 2**63 - 1
        while rows := await self._tables.read_by_index("timer_page", self._app, *after, size):
            after = rows[-1]["due_at"], rows[-1]["id"]
            for row in rows:
                yield Queued(**row)

    async def counts(self) -> OutboxCounts:
        most = MOST_TIMERS_COUNTED
        [row] = await self._tables.read_by_index("outbox_counts", *self._apps, most + 1)
        timers = min(row["timers"], most)
        more = {"size": row["size"] + timers, "timers": timers, "more_timers": row["timers"] > most}
        return OutboxCounts(**row | more)
