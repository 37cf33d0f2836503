"""What PostgreSQL adds to the roles in `sql_roles`."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import asyncpg
from msgspec.structs import astuple

from semel.dedupe import sql_outbox, sql_roles, sql_unfinished
from semel.dedupe.formats import id_bytes, id_text, span_of, storable
from semel.dedupe.model import (
    Bookmark,
    Claim,
    Claimant,
    ClaimRequest,
    Counts,
    Fenced,
    Member,
    Move,
    Note,
    Outgoing,
    Record,
    Step,
    Write,
)
from semel.dedupe.postgres.database import PROMPTLY, Connection, Database, lock_id, session_name
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.dedupe.postgres.rows import columns
from semel.dedupe.sql_roles import Fields, as_read, step_rows
from semel.drivers.scripts import sql_beside
from semel.errors import SemelError


class PostgresTables:
    def __init__(self, database: Database, *more_modules: str) -> None:
        self.db = database
        self.app = database.app
        shared = sql_roles.__file__, sql_outbox.__file__, sql_unfinished.__file__
        statements = sql_beside(*shared, __file__, *more_modules)
        self.sql = {name: database.in_schema(sql) for name, sql in statements.items()}

    async def read(self, name: str, *args: Any) -> list[Fields]:
        return list(map(_fields, await self.db.fetch(self.sql[name], *args)))

    change = read

    async def by_index(self, name: str, *args: Any) -> list[asyncpg.Record]:
        """Run a statement that must stay away from the done records."""
        async with self.db.transaction(setup=self.sql["by_index"]) as connection:
            return list(await connection.fetch(self.sql[name], *args))

    async def read_by_index(self, name: str, *args: Any) -> list[Fields]:
        return list(map(_fields, await self.by_index(name, *args)))

    async def change_in_turn(self, names: Sequence[str], *args: Any) -> list[Fields]:
        turn = lock_id(f"{self.db.options.schema} outbox {self.app}")
        setup = f"{self.sql['by_index']}; select pg_advisory_xact_lock({turn})"
        async with self.db.transaction(setup=setup) as connection:
            results = [await connection.fetch(self.sql[name], *args) for name in names]
        return list(map(_fields, results[-1]))

    async def change_each(self, name: str, rows: Sequence[Sequence[Any]]) -> int:
        if not rows:
            return 0
        async with self.db.borrow("control") as connection:
            # The driver sends all rows without waiting, and they commit together.
            return len(await connection.fetchmany(self.sql[name], rows))


def _fields(row: asyncpg.Record) -> Fields:
    fields = {name: tuple(one) if isinstance(one, list) else one for name, one in row.items()}
    if "message_id" in fields:
        fields["message_id"] = id_text(row["message_id"])
    return fields


class PostgresDeadLetters(sql_roles.SqlDeadLetters[PostgresTables]):
    def __init__(self, tables: PostgresTables) -> None:
        super().__init__(tables)
        self._ordering = PostgresOrdering(tables.db)

    async def add(self, dead_letters: Sequence[Record]) -> list[bool]:
        if not dead_letters:
            return []
        sql = self._tables.sql
        arrays = columns(
            (
                *(one.key, one.handler, id_bytes(one.message_id), one.content, one.life),
                *(one.changed_at, one.attempts, one.crashes, storable(one.topic), one.reason),
                *(storable(one.error), one.envelope, one.history, one.cause),
            )
            for one in dead_letters
        )
        async with self._tables.db.transaction() as connection:
            keys = {key for (key,) in await connection.fetch(sql["add"], self._app, *arrays)}
            # Of several dead letters with one key, the first was added.
            first = {one.key: one for one in reversed(dead_letters) if one.key in keys}
            await connection.execute(sql["delete_steps"], list(first))
            if steps := [row for one in first.values() for row in step_rows(one, one.steps)]:
                await connection.executemany(sql["add_step"], steps)
        return [first.pop(one.key, None) is not None for one in dead_letters]

    async def move(
        self,
        dead_letter: Record,
        requests: Sequence[ClaimRequest],
        ttl: float | None,
        note: Note | None,
    ) -> Move:
        sql, span = self._tables.sql, span_of(ttl)
        async with self._tables.db.transaction() as connection:
            # The ordering lock also makes the writers of a handler's notes take turns.
            await self._ordering.lock_to_append(connection, {one.handler for one in requests})
            if refusal := await self._refusal(connection, dead_letter, requests, note):
                return refusal
            try:
                for request in requests:
                    await self._ordering.append(connection, [request])
                await connection.execute(sql["mark_moved"], dead_letter.key, span)
                if note:
                    row = note.key, self._app, note.handler, id_bytes(note.message_id)
                    await connection.execute(sql["write_note"], *row, note.after, span)
                    if rival := note.rival:
                        kept = rival.key, *row[1:], rival.content, span
                        await connection.execute(sql["keep_rival"], *kept)
            except asyncpg.UniqueViolationError:  # the transaction is aborted
                return Move.TAKEN  # by a claim, just now
        return Move.DONE

    async def _refusal(
        self,
        connection: Connection,
        dead_letter: Record,
        requests: Sequence[ClaimRequest],
        note: Note | None,
    ) -> Move | None:
        sql = self._tables.sql
        if not await connection.fetch(
            sql["unchanged"], *as_read(dead_letter), dead_letter.envelope
        ):
            return Move.STALE
        keys = [one.key for one in (*requests, note) if one]
        await connection.execute(sql["delete_expired"], keys)
        rows = await connection.fetch(sql["histories"], keys)
        histories = {row["key"]: row["history"] for row in rows}
        if note and histories.pop(note.key, None) != note.before:
            return Move.STALE
        return Move.TAKEN if histories else None

    async def discard(self, dead_letters: Sequence[Record], ttl: float | None) -> int:
        if not dead_letters:
            return 0
        in_lock_order = sorted(dead_letters, key=lambda one: one.key)
        read = columns((*as_read(one), one.envelope) for one in in_lock_order)
        sql = self._tables.sql["discard"]
        return len(await self._ordering.leave(dead_letters, sql, *read, span_of(ttl)))


class PostgresUnfinished(sql_unfinished.SqlUnfinished[PostgresTables]):
    async def revoke(self, record: Record) -> None:
        await self._tables.change("add_aborted_owner")
        await self._tables.change("revoke", record.key, record.life)

    async def lost(self, claims: Sequence[Claim]) -> list[Claim]:
        rows = await self._tables.read_by_index("holders", [one.key for one in claims])
        return sql_unfinished.not_held(claims, rows)


class PostgresOrphans(sql_roles.SqlOrphans[PostgresTables]):
    async def disown(self, claimant: Claimant) -> None:
        tokens = claimant.token, claimant.held
        await self._tables.by_index("disown", self._app, claimant.worker, *tokens)

    async def of(self, handler: str) -> list[Record]:
        rows = await self._tables.by_index("orphans", self._app, handler)
        return [Record(**_fields(row)) for row in rows]


class PostgresSteps(sql_roles.SqlSteps[PostgresTables]):
    async def open(self, claim: Claim, name: str, input: bytes, key: str) -> tuple[Step, datetime]:
        rows = await self._tables.change("open_step", claim.key, claim.token, name, input, key)
        if not rows:
            raise Fenced
        now = rows[0].pop("now")
        return Step(**rows[0]), now

    async def renew(self, claim: Claim, name: str) -> None:
        if not await self._tables.change("renew_step", claim.key, claim.token, name):
            raise Fenced

    async def resolve(self, dead_letter: Record, name: str, step: Step | None) -> bool:
        sql, place = self._tables.sql, (dead_letter.key, dead_letter.life, name)
        async with self._tables.db.transaction() as connection:
            args = *as_read(dead_letter), dead_letter.envelope
            if not await connection.fetch(sql["unchanged"], *args):
                return False
            logged = [Step(*row) for row in await connection.fetch(sql["find_step"], *place)]
            if logged != [one for one in dead_letter.steps if one.name == name]:
                return False
            await connection.execute(sql["delete_step"], *place)
            if step:
                await connection.executemany(sql["add_step"], step_rows(dead_letter, [step]))
        return True


class PostgresOutbox(sql_outbox.SqlOutbox[PostgresTables]):
    def __init__(self, tables: PostgresTables) -> None:
        super().__init__(tables)
        self._db = tables.db
        self._listener: asyncpg.Connection[asyncpg.Record] | None = None
        self._announced = asyncio.Event()

    def addition(self, outgoing: Outgoing) -> Write:
        message = outgoing.topic, id_bytes(outgoing.message_id), outgoing.envelope
        sql, app = self._tables.sql, self._app
        if outgoing.order_key is None:
            return sql["addition"], (app, *message, outgoing.delay, outgoing.at, app)
        return sql["ordered_addition"], (self._ordered, *message, outgoing.order_key, app)

    async def added(self) -> None:
        if not self._db.behind_pooler and (not self._listener or self._listener.is_closed()):
            await self._listen()
        await self._announced.wait()
        self._announced.clear()

    async def _listen(self) -> None:
        def announce(connection: object, pid: int, channel: str, app: object) -> None:
            if app == self._app:
                self._announced.set()

        await self._db.fetch("select")  # the first use is what finds a pooler
        if self._db.behind_pooler:
            return  # it carries no notifications: there the relay's own polling finds the messages
        try:
            self._listener = await self._db.connect()
            self._listener.add_termination_listener(lambda _: self._announced.set())
            async with asyncio.timeout(PROMPTLY):
                await self._listener.add_listener("semel_outbox", announce)
        except BaseException as error:
            self.close()  # also when cancelled, or it would pass for one that listens
            if isinstance(error, Exception) and not isinstance(error, SemelError):
                raise self._db.fault(error) from error
            raise
        self._announced.set()  # for what was added while nobody listened

    def close(self) -> None:
        if self._listener:
            self._listener.terminate()


class PostgresSchedules(sql_roles.SqlSchedules[PostgresTables]):
    def __init__(self, tables: PostgresTables) -> None:
        super().__init__(tables)
        self._ordering = PostgresOrdering(tables.db)

    async def swap(self, handler: str, bookmark: Bookmark, tick: ClaimRequest | None) -> bool:
        db, sql = self._tables.db, self._tables.sql["swap_bookmark"]
        async with db.transaction() as connection:
            if not await connection.fetch(sql, self._app, handler, *astuple(bookmark)):
                return False
            try:
                if tick:
                    await self._ordering.enqueue_in(connection, [tick])
            except asyncpg.UniqueViolationError:  # an imported dead letter has just taken the key
                return False  # and the transaction is aborted
        return True


class PostgresWorkers(sql_roles.SqlWorkers[PostgresTables]):
    async def join(self, member: Member) -> None:
        await self._tables.change("join", *self._row(member), session_name(member.process))

    async def reap(self, contact: float) -> list[Member]:
        return await self._declare_dead("reap", contact)


class PostgresHandlers(sql_roles.SqlHandlers[PostgresTables]):
    async def forget(self, name: str) -> None:
        await self._tables.change("forget", self._app, name)

    async def counts(self) -> dict[str, Counts]:
        rows = await self._tables.by_index("record_counts", self._app)
        return {handler: Counts(*counts) for handler, *counts in rows}
