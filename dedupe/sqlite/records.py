"""Claims and parks."""

from collections.abc import Mapping, Sequence
from operator import itemgetter
from sqlite3 import Connection, Row
from typing import Any

import orjson

from semel.dedupe.decisions import conflicts, new_life, refusal
from semel.dedupe.model import Arrival, Claim, Park, Record, Seen, Step, Ticket
from semel.dedupe.sqlite.database import Database
from semel.dedupe.sqlite.ordering import SqliteLanes
from semel.dedupe.sqlite.rows import later, now, row_of, value_of
from semel.dedupe.texts import id_bytes, id_text


class SqliteRecords:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._lanes = SqliteLanes(database)
        self._sql = database.scripts(__file__)

    async def claim(self, ticket: Ticket, arrivals: Sequence[Arrival]) -> list[Claim | Seen]:
        def claim(connection: Connection) -> list[Claim | Seen]:
            created = [self._create(connection, ticket, each) for each in arrivals]
            asker = {} if all(created) else self._asker(ticket)
            return [
                new or self._contest(connection, ticket, asker, each)
                for each, new in zip(arrivals, created, strict=True)
            ]

        return await self._db.main.write(claim) if arrivals else []

    def _create(self, connection: Connection, ticket: Ticket, arrival: Arrival) -> Claim | None:
        message = arrival.key, arrival.handler, id_bytes(arrival.message_id), arrival.content
        owner = self._db.app, ticket.worker, ticket.token, ticket.token, now()
        created = connection.execute(self._sql["create"], message + owner).rowcount
        return new_life(ticket, arrival) if created else None

    def _contest(
        self, connection: Connection, ticket: Ticket, asker: dict[str, Any], arrival: Arrival
    ) -> Claim | Seen:
        """Answer for an arrival that has a record."""
        args = asker | {"key": arrival.key, "envelope": arrival.envelope}
        [(rowid, expired, state, content, *standing)] = connection.execute(self._sql["judge"], args)
        if expired:
            connection.execute(self._sql["delete"], args)
            self._create(connection, ticket, arrival)
            return new_life(ticket, arrival)
        seen = refusal(arrival, state, content, *standing)
        if seen is Seen.RUNNING and arrival.envelope:
            connection.execute(self._sql["hand_over"], args)
        elif not seen and conflicts(arrival, content):
            connection.execute(self._sql["set_content"], (arrival.content, rowid))
        return seen or self._own(connection, asker, [rowid])[0]

    async def take(self, ticket: Ticket, room: Mapping[str, int], ahead: float = 0) -> list[Claim]:
        def any_to_take(connection: Connection) -> bool:
            one_each = {handler: min(size, 1) for handler, size in room.items()}
            return bool(self._choose(connection, self._asker(ticket) | {"ahead": ahead}, one_each))

        def take(connection: Connection) -> list[Claim]:
            asker = self._asker(ticket) | {"ahead": ahead}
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
        self._carry_over_excuses(connection)
        args = asker | {"rowids": orjson.dumps(rowids).decode()}
        rows = connection.execute(self._sql["own"], args)
        claims = {
            rowid: Claim(key, token, handler, id_text(message_id), *rest)
            for rowid, key, token, handler, message_id, *rest in rows
        }
        return [claims[rowid] for rowid in rowids]

    def _asker(self, ticket: Ticket) -> dict[str, Any]:
        """What decides whether a record is abandoned.

        Read it under the write lock: else a worker could join and claim since, and pass for dead.
        """
        [(workers,)] = self._db.side.read_blocking(self._sql["workers"])
        held = orjson.dumps(list(ticket.held)).decode()
        return row_of(ticket, held=held, workers=workers, app=self._db.app, now=now())

    async def expose(self, claims: Sequence[Claim], exposed: bool) -> None:
        # A stopping worker must not wait for its own handler's open transaction. So it leaves an
        # excuse in the side file, and whoever next takes a record over brings that across.
        fences = [(claim.key, claim.token) for claim in claims]
        sql = self._sql["drop_excuse" if exposed else "excuse"]
        await self._db.side.change_each(sql, fences)
        if exposed:
            await self._db.main.write(lambda main: self._expose(main, fences, True))

    def _carry_over_excuses(self, connection: Connection) -> None:
        if excuses := self._db.side.read_blocking(self._sql["excuses"]):
            self._expose(connection, excuses, False)
            sql = self._sql["drop_excuse"]
            self._db.side.write_blocking(lambda side: side.executemany(sql, excuses))

    def _expose(self, connection: Connection, fences: Sequence[Any], exposed: bool) -> None:
        connection.executemany(self._sql["expose"], [(exposed, *fence) for fence in fences])

    async def park(self, parks: Sequence[Park]) -> list[bool]:
        def park(connection: Connection) -> list[bool]:
            return [self._park(connection, one) for one in parks]

        return await self._db.main.write(park) if parks else []

    def _park(self, connection: Connection, park: Park) -> bool:
        at, claim = now(), park.claim
        args = row_of(park, key=claim.key, token=claim.token, now=at, due_at=later(at, park.delay))
        parked = bool(connection.execute(self._sql["park"], args).rowcount)
        if parked and park.leaves_lane:
            self._lanes.move_up(connection, claim)
        return parked

    async def find(self, keys: Sequence[bytes]) -> list[Record]:
        def find(connection: Connection) -> list[Row]:
            sql, app = self._sql["find"], self._db.app
            return [row for key in keys for row in connection.execute(sql, (key, app, now()))]

        rows = await self._db.main.reader.run(find)
        return await self._db.side.reader.run(lambda side: [self._whole(side, row) for row in rows])

    def _whole(self, side: Connection, row: Row) -> Record:
        steps = side.execute(self._sql["find_steps"], (row["key"], row["life"]))
        return value_of(Record, row, steps=tuple(value_of(Step, step) for step in steps))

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
