"""A message's record: its claims, and its place in an ordering key."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from itertools import takewhile
from operator import itemgetter
from sqlite3 import Connection, Row
from typing import Any

import orjson

from semel.dedupe.formats import id_bytes, id_text
from semel.dedupe.model import (
    BYTES_BEHIND,
    BlockedKey,
    Claim,
    Claimant,
    ClaimRefusal,
    ClaimRequest,
    Commit,
    Record,
    Reschedule,
    Step,
    conflicts,
    new_life,
    refusal,
)
from semel.dedupe.sqlite.database import Database, fields_of, later, now, row_of


class SqliteRecords:
    def __init__(self, database: Database, carry_over_aborts: Callable[[Connection], None]) -> None:
        self._db = database
        self._carry_over_aborts = carry_over_aborts
        self._ordering = SqliteOrdering(database)
        self._sql = database.scripts(__file__)

    async def claim(
        self, claimant: Claimant, requests: Sequence[ClaimRequest]
    ) -> list[Claim | ClaimRefusal]:
        def claim(connection: Connection) -> list[Claim | ClaimRefusal]:
            created = [self._create(connection, claimant, each) for each in requests]
            asker = {} if all(created) else self._asker_under_lock(connection, claimant)
            return [
                new or self._contest(connection, claimant, asker, each)
                for each, new in zip(requests, created, strict=True)
            ]

        return await self._db.main.write(claim) if requests else []

    def _create(
        self, connection: Connection, claimant: Claimant, request: ClaimRequest
    ) -> Claim | None:
        message = request.key, request.handler, id_bytes(request.message_id), request.content
        owner = self._db.app, claimant.worker, claimant.token, claimant.token, now()
        created = connection.execute(self._sql["create"], message + owner).rowcount
        return new_life(claimant, request) if created else None

    def _contest(
        self,
        connection: Connection,
        claimant: Claimant,
        asker: dict[str, Any],
        request: ClaimRequest,
    ) -> Claim | ClaimRefusal:
        """Answer for a request that has a record."""
        args = asker | {"key": request.key, "envelope": request.envelope}
        [(rowid, expired, state, content, *standing)] = connection.execute(self._sql["judge"], args)
        if expired:
            connection.execute(self._sql["delete"], args)
            self._create(connection, claimant, request)
            return new_life(claimant, request)
        refused = refusal(request, state, content, *standing)
        if refused is ClaimRefusal.RUNNING and request.envelope:
            connection.execute(self._sql["hand_over"], args)
        elif not refused and conflicts(request, content):
            connection.execute(self._sql["set_content"], (request.content, rowid))
        return refused or self._own(connection, asker, [rowid])[0]

    async def take(
        self,
        claimant: Claimant,
        room: Mapping[str, int],
        *,
        ahead: float = 0,
        since: float | None = None,
    ) -> list[Claim]:
        def any_to_take(connection: Connection) -> bool:
            one_each = {handler: min(size, 1) for handler, size in room.items()}
            return bool(
                self._choose(connection, self._asker(claimant) | {"ahead": ahead}, one_each)
            )

        def take(connection: Connection) -> list[Claim]:
            asker = self._asker_under_lock(connection, claimant) | {"ahead": ahead}
            return self._own(connection, asker, self._choose(connection, asker, room))

        if not await self._db.main.reader.run(any_to_take):
            return []  # an idle worker never takes the write lock
        return await self._db.main.write(take)

    def _choose(
        self, connection: Connection, asker: dict[str, Any], room: Mapping[str, int]
    ) -> list[int]:
        chosen: list[Row] = []
        for handler, size in room.items():
            args = asker | {"handler": handler, "size": size}
            chosen += connection.execute(self._sql["choose"], args)
        return [rowid for rowid, _ in sorted(chosen, key=itemgetter(1))]

    def _own(self, connection: Connection, asker: dict[str, Any], rowids: list[int]) -> list[Claim]:
        """Claim records that are waiting or abandoned."""
        self._carry_over_exemptions(connection)
        args = asker | {"rowids": orjson.dumps(rowids).decode()}
        rows = connection.execute(self._sql["own"], args)
        claims = {
            rowid: Claim(key, token, handler, id_text(message_id), *rest)
            for rowid, key, token, handler, message_id, *rest in rows
        }
        return [claims[rowid] for rowid in rowids]

    def _asker_under_lock(self, connection: Connection, claimant: Claimant) -> dict[str, Any]:
        """Without the write lock, a worker could join and claim meanwhile, and pass for dead."""
        self._carry_over_aborts(connection)
        return self._asker(claimant)

    def _asker(self, claimant: Claimant) -> dict[str, Any]:
        """What decides whether a record is abandoned."""
        [(workers,)] = self._db.side.read_blocking(self._sql["workers"])
        held = orjson.dumps(list(claimant.held)).decode()
        return row_of(claimant, held=held, workers=workers, app=self._db.app, now=now())

    async def count_crashes(self, claims: Sequence[Claim], counts: bool) -> None:
        # A stopping worker must not wait for its own handler's open transaction. So it leaves an
        # exemption in the side file, and whoever next takes a record over brings that across.
        fences = [(claim.key, claim.token) for claim in claims]
        sql = self._sql["drop_exemption" if counts else "exempt"]
        await self._db.side.change_each(sql, fences)
        if counts:
            await self._db.main.write(lambda main: self._count_crashes(main, fences, True))

    def _carry_over_exemptions(self, connection: Connection) -> None:
        if exemptions := self._db.side.read_blocking(self._sql["exemptions"]):
            self._count_crashes(connection, exemptions, False)
            sql = self._sql["drop_exemption"]
            self._db.side.write_blocking(lambda side: side.executemany(sql, exemptions))

    def _count_crashes(self, connection: Connection, fences: Sequence[Any], counts: bool) -> None:
        connection.executemany(self._sql["count_crashes"], [(counts, *fence) for fence in fences])

    async def reschedule(self, reschedules: Sequence[Reschedule]) -> list[bool]:
        def reschedule(connection: Connection) -> list[bool]:
            self._carry_over_aborts(connection)
            return [self._reschedule(connection, one) for one in reschedules]

        return await self._db.main.write(reschedule) if reschedules else []

    def _reschedule(self, connection: Connection, reschedule: Reschedule) -> bool:
        at, claim = now(), reschedule.claim
        args = row_of(
            reschedule, key=claim.key, token=claim.token, now=at, due_at=later(at, reschedule.delay)
        )
        rescheduled = bool(connection.execute(self._sql["reschedule"], args).rowcount)
        if rescheduled and reschedule.leaves_ordering_key:
            self._ordering.move_up(connection, claim)
        return rescheduled

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        def find(connection: Connection) -> list[Row]:
            sql, app = self._sql["find"], self._db.app
            return [row for key in keys for row in connection.execute(sql, (key, app, now()))]

        rows = await self._db.main.reader.run(find)
        return await self._db.side.reader.run(lambda side: [self._whole(side, row) for row in rows])

    def _whole(self, side: Connection, row: Row) -> Record:
        steps = side.execute(self._sql["find_steps"], (row["key"], row["life"]))
        return Record(**fields_of(row), steps=tuple(Step(**fields_of(step)) for step in steps))

    async def purge(self, limit: int) -> int:
        args = {"app": self._db.app, "now": now(), "limit": limit}

        def purge(connection: Connection) -> int:
            keys = connection.execute(self._sql["purge"], args).fetchall()
            # The steps go first: after a crash in between, their records would lead to them again.
            sql = self._sql["purge_steps"]
            self._db.side.write_blocking(lambda side: side.executemany(sql, keys))
            return len(keys)

        any_expired = await self._db.main.read(self._sql["any_expired"], **args)
        return await self._db.main.write(purge) if any_expired else 0


class SqliteOrdering:
    """The file has one writer at a time, so nothing joins a key while its first message leaves."""

    def __init__(self, database: Database) -> None:
        self._db = database
        self._sql = database.scripts(__file__)

    async def enqueue(self, requests: Sequence[ClaimRequest]) -> list[ClaimRefusal | None]:
        def enqueue(connection: Connection) -> list[ClaimRefusal | None]:
            return [self.enqueue_in(connection, each) for each in requests]

        return await self._db.main.write(enqueue) if requests else []

    def enqueue_in(self, connection: Connection, request: ClaimRequest) -> ClaimRefusal | None:
        if self._append(connection, request):
            return None
        args = {"key": request.key, "envelope": request.envelope, "now": now()}
        [(state, content, expired)] = connection.execute(self._sql["judge_to_enqueue"], args)
        if expired:
            connection.execute(self._sql["delete"], args)
            return self.enqueue_in(connection, request)
        refused = refusal(request, state, content, abandoned=False)
        if refused is ClaimRefusal.RUNNING:
            connection.execute(self._sql["hand_over"], args)
        return refused

    def _append(self, connection: Connection, request: ClaimRequest) -> bool:
        at, ordering_key = now(), (self._db.app, request.handler, request.ordering_key)
        [(last,)] = connection.execute(self._sql["last_place"], ordering_key)
        message = request.key, id_bytes(request.message_id), request.content, request.envelope
        place, due_at = (1, at) if last is None else (last + 1, None)
        row = (
            *ordering_key,
            *message,
            at,
            at,
            None if request.ordering_key is None else place,
            due_at,
        )
        return bool(connection.execute(self._sql["append"], row).rowcount)

    async def behind(self, firsts: Sequence[Claim], each: int, most: int) -> list[Claim]:
        def behind(connection: Connection) -> list[Claim]:
            claims: list[Claim] = []
            weight = 0
            for first in firsts:
                args = first.key, first.token, min(each, most - len(claims))
                with closing(connection.execute(self._sql["behind"], args)) as rows:
                    for row in takewhile(itemgetter("token"), rows):
                        if (weight := weight + len(row["envelope"])) > BYTES_BEHIND:
                            return claims
                        claims.append(Claim(**fields_of(row)))
            return claims

        return await self._db.main.reader.run(behind)

    def promote(self, connection: Connection, commit: Commit) -> None:
        """Make the followers `running`, if the commit's own claim holds."""
        holder = now(), commit.claim.key, commit.claim.token
        rows = [(*holder, one.key, one.token, one.life) for one in commit.followers]
        connection.executemany(self._sql["promote"], rows)

    def move_up(self, connection: Connection, left: Claim | Record) -> None:
        """If a record was first in its order until this transaction, make the next one due."""
        if left.ordering_key is not None:
            connection.execute(
                self._sql["move_up"], (now(), self._db.app, left.handler, left.ordering_key)
            )

    async def blocked(self, limit: int) -> list[BlockedKey]:
        rows = await self._db.main.read(self._sql["blocked"], app=self._db.app, limit=limit)
        return list(map(_blocked_key, rows))

    async def first(self, handler: str, ordering_key: str) -> Record | None:
        sql = self._sql["first"]
        rows = await self._db.main.read(
            sql, app=self._db.app, handler=handler, ordering_key=ordering_key
        )
        return Record(**fields_of(rows[0])) if rows else None


def _blocked_key(row: Row) -> BlockedKey:
    fields = fields_of(row)
    behind = fields.pop("behind")
    return BlockedKey(Record(**fields), behind)
