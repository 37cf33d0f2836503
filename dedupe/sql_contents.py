"""What PostgreSQL and SQLite do alike of `Contents`."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from semel.dedupe.formats import id_bytes, span_of, storable
from semel.dedupe.model import ClaimRequest, Record
from semel.dedupe.sql_outbox import ordered
from semel.dedupe.sql_roles import Fields, Role, T, as_read

_PAGE = 1000


class SqlContents(Role[T]):
    async def sizes(self, cursor: bytes) -> tuple[dict[bytes, int], bytes]:
        rows = await self._tables.read_by_index("sizes", self._app, cursor, _PAGE)
        sizes = {row["key"]: row["size"] for row in rows}
        return sizes, rows[-1]["key"] if len(rows) == _PAGE else b""

    async def unsent(self, ids: Sequence[int]) -> dict[int, bytes]:
        rows = await self._tables.read("unsent_envelopes", self._app, list(ids), ordered(self._app))
        return {row["id"]: row["envelope"] for row in rows}

    async def redact(self, records: Sequence[Record]) -> int:
        rows = [
            (*as_read(one), id_bytes(one.message_id), storable(one.topic), one.history)
            for one in _in_lock_order(records)
        ]
        return await self._change_and_drop_steps("redact_record", rows)

    async def forget(self, records: Sequence[Record]) -> int:
        rows = list(map(as_read, _in_lock_order(records)))
        return await self._change_and_drop_steps("forget_record", rows)

    async def keep(self, requests: Sequence[ClaimRequest], ttl: float | None) -> None:
        rows = [
            (one.key, self._app, one.handler, id_bytes(one.message_id), one.content, span_of(ttl))
            for one in sorted(requests, key=attrgetter("key"))
        ]
        await self._tables.change_each("keep_rival", rows)

    def _ordering_key_of(self, records: Sequence[Record]) -> tuple[str, str, str | None]:
        """The arguments of `in_order`."""
        return self._app, records[0].handler, records[0].ordering_key

    async def _change_and_drop_steps(self, name: str, rows: Sequence[Sequence[Any]]) -> int:
        """As `change_each`, for a statement that returns the keys whose steps are to go."""
        raise NotImplementedError


def discard_rows(records: Sequence[Record], ttl: float | None) -> list[tuple[Any, ...]]:
    return [(one.key, one.life, span_of(ttl)) for one in _in_lock_order(records)]


def are_all_of_key(rows: Sequence[Fields], records: Sequence[Record]) -> bool:
    """Whether the rows of `records_of_key` are these records, unchanged."""
    return [(row["key"], row["changed_at"]) for row in rows] == sorted(map(as_read, records))


def _in_lock_order(records: Sequence[Record]) -> list[Record]:
    return sorted(records, key=attrgetter("key"))
