"""Ordering keys.

If a record joined an ordering key while its first record left, neither transaction would see the
other, and the key would be blocked for ever. So each handler has a lock: `enqueue` takes it
exclusively, and a transaction that removes a first record shares it. Both take it before they lock
any record.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import asyncpg

from semel.dedupe.formats import id_bytes
from semel.dedupe.model import (
    BYTES_BEHIND,
    BlockedKey,
    Claim,
    ClaimRefusal,
    ClaimRequest,
    Commit,
    Record,
    Write,
    refusal,
)
from semel.dedupe.postgres.database import Connection, Database, lock_id
from semel.dedupe.postgres.rows import columns, value_of
from semel.errors import UsageError

Leaving = Sequence[Claim | Record]


class PostgresOrdering:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def enqueue(self, requests: Sequence[ClaimRequest]) -> list[ClaimRefusal | None]:
        if not requests:
            return []
        async with self._db.transaction() as connection:
            try:
                return await self.enqueue_in(connection, requests)
            except asyncpg.UniqueViolationError:  # the transaction is aborted
                if len({each.key for each in requests}) < len(requests):
                    raise
        return await self.enqueue(requests)  # a claim or a dead letter has just taken a key

    async def enqueue_in(
        self, connection: Connection, requests: Sequence[ClaimRequest]
    ) -> list[ClaimRefusal | None]:
        await self.lock_to_append(connection, [requests[0].handler])
        refused = await self._judge(connection, {each.key: each for each in requests})
        await self.append(connection, [each for each in requests if each.key not in refused])
        return [refused.get(each.key) for each in requests]

    async def _judge(
        self, connection: Connection, requests: dict[bytes, ClaimRequest]
    ) -> dict[bytes, ClaimRefusal | None]:
        """Answer for the requests that have a record, and clear the way for the others."""
        rows = await connection.fetch(self._sql["judge"], list(requests))
        refused = {
            key: refusal(requests[key], state, content, abandoned=False)
            for key, state, content, is_expired in rows
            if not is_expired
        }
        if expired := [row["key"] for row in rows if row["expired"]]:
            await connection.execute(self._sql["delete"], expired)
        if running := [
            (key, requests[key].envelope) for key in refused if refused[key] is ClaimRefusal.RUNNING
        ]:
            await connection.execute(self._sql["hand_over"], *columns(running))
        return refused

    async def append(self, connection: Connection, new: Sequence[ClaimRequest]) -> None:
        rows = (
            (one.key, id_bytes(one.message_id), one.content, one.envelope, one.ordering_key)
            for one in new
        )
        if arrays := columns(rows):
            await connection.execute(self._sql["append"], self._db.app, new[0].handler, *arrays)

    async def behind(self, firsts: Sequence[Claim], each: int, most: int) -> list[Claim]:
        fences = [one.key for one in firsts], [one.token for one in firsts]
        rows = await self._db.fetch(self._sql["behind"], *fences, each, most, BYTES_BEHIND)
        return [value_of(Claim, row) for row in rows]

    def promotion(self, commit: Commit) -> Write:
        """What makes the followers `running`, between `lock_to_leave` and the fence."""
        arrays = columns((one.key, one.token, one.life) for one in commit.followers)
        return self._sql["promote"], (commit.claim.key, *arrays)

    async def leave(self, leaving: Leaving, update: str, *args: Any) -> list[asyncpg.Record]:
        """Run an update that clears `lane` and returns `key`, and make each successor due."""
        if not (lock := self.lock_to_leave(leaving)):
            return await self._db.fetch(update, *args)
        async with self._db.transaction() as connection:
            await self.lock(connection, lock)
            return await connection.fetch(self.with_successors(update), *args)

    async def lock_to_append(self, connection: Connection, handlers: Iterable[str]) -> None:
        await self.lock(connection, self._lock_of(handlers, exclusive=True))

    def lock_to_leave(self, leaving: Leaving) -> Write | None:
        """What must run before `with_successors`, or None if none of them is ordered."""
        handlers = {one.handler for one in leaving if one.ordering_key is not None}
        return self._lock_of(handlers, exclusive=False) if handlers else None

    def with_successors(self, update: str) -> str:
        return self._sql["leave"].replace("{update}", update)

    def _lock_of(self, handlers: Iterable[str], exclusive: bool) -> Write:
        options = self._db.options
        ids = sorted(lock_id(f"{options.schema} lanes {options.app} {one}") for one in handlers)
        return self._sql["lock"], (ids, exclusive, str(round(options.lease * 1000)))

    async def lock(self, connection: Connection, lock: Write) -> None:
        isolation = await connection.fetchval(lock[0], *lock[1])
        if isolation in ("repeatable read", "serializable"):
            raise UsageError(
                f"{self._db.name}: ctx.db runs at {isolation}, which would hide the next message "
                "of an ordering key. Set default_transaction_isolation = 'read committed' for "
                "semel's user, or write with ctx.stage."
            )

    async def blocked(self, limit: int) -> list[BlockedKey]:
        return list(
            map(_blocked_key, await self._db.fetch(self._sql["blocked"], self._db.app, limit))
        )

    async def first(self, handler: str, ordering_key: str) -> Record | None:
        rows = await self._db.fetch(self._sql["first"], self._db.app, handler, ordering_key)
        return value_of(Record, rows[0]) if rows else None


def _blocked_key(row: asyncpg.Record) -> BlockedKey:
    def blocked(behind: int, **first: Any) -> BlockedKey:
        return BlockedKey(Record(**first), behind)

    return value_of(blocked, row)
