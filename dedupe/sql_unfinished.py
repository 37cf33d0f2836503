"""The messages that are neither done nor dead, on PostgreSQL and SQLite."""

from collections.abc import AsyncIterator, Sequence
from datetime import datetime
from typing import Any

from semel.dedupe.formats import storable
from semel.dedupe.model import Claim, Filter, Record
from semel.dedupe.sql_roles import BEGINNING, Fields, Role, T


class SqlUnfinished(Role[T]):
    async def running(self, where: Filter) -> list[Record]:
        rows = await self._tables.read_by_index("running", *self._matching(where))
        return [Record(**row) for row in rows]

    async def claims(self) -> dict[tuple[str, str], int]:
        rows = await self._tables.read_by_index("claim_counts", self._app)
        return {(row["handler"], row["owner"]): row["count"] for row in rows}

    async def handlers(self) -> list[str]:
        rows = await self._tables.read_by_index("waiting_handlers", self._app)
        return [row["handler"] for row in rows]

    async def waiting(
        self, where: Filter, size: int, due_after: datetime | None = None
    ) -> AsyncIterator[Record]:
        start = (due_after or BEGINNING, b"\xff" * 17)
        async for row in self._scan("waiting_page", where, size, ("due_at", "key"), start):
            yield Record(**row)

    async def behind(self, where: Filter, size: int) -> AsyncIterator[Record]:
        async for row in self._scan("behind_page", where, size, ("ordering_key", "place"), ("", 0)):
            del row["place"]
            yield Record(**row)

    async def hurry(self, waiting: Sequence[Record]) -> int:
        in_lock_order = sorted((one.key, one.changed_at) for one in waiting)
        return await self._tables.change_each("make_due", in_lock_order)

    async def aborted(self) -> list[Record]:
        return [Record(**row) for row in await self._tables.read_by_index("aborted", self._app)]

    async def _scan(
        self, name: str, where: Filter, size: int, order: Sequence[str], after: Sequence[Any]
    ) -> AsyncIterator[Fields]:
        while rows := await self._tables.read_by_index(name, *self._matching(where), *after, size):
            after = [rows[-1][column] for column in order]
            for row in rows:
                yield row
            if len(rows) < size:
                return

    def _matching(self, where: Filter) -> tuple[Any, ...]:
        texts = where.handler, storable(where.topic), storable(where.error) or ""
        return self._app, *texts, where.since, where.until, where.any_case


def not_held(claims: Sequence[Claim], rows: Sequence[Fields]) -> list[Claim]:
    """The claims that these rows of `holders` do not bear out."""
    held = {(row["key"], row["token"]) for row in rows}
    return [one for one in claims if held.isdisjoint({(one.key, one.token), (one.key, None)})]
