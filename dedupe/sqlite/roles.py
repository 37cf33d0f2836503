"""What SQLite adds to the roles in `sql_roles`."""

import asyncio
from collections.abc import Sequence
from datetime import datetime
from sqlite3 import Connection
from typing import Any

import orjson
from msgspec.structs import astuple

from semel.dedupe import sql_outbox, sql_roles, sql_unfinished
from semel.dedupe.formats import id_bytes, instant_of, span_of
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
    Queued,
    Record,
    Registration,
    Step,
    Write,
)
from semel.dedupe.sql_roles import Fields, as_read, step_rows
from semel.dedupe.sqlite.commits import outbox_row
from semel.dedupe.sqlite.database import Database, File, fields_of, now, row_of
from semel.dedupe.sqlite.records import SqliteOrdering
from semel.drivers.scripts import sql_beside

_POLL = 0.05


class SqliteTables:
    """Those of one file. A statement also gets `:now`, the time at which it has got the file."""

    def __init__(self, database: Database, file: File, *more_modules: str) -> None:
        self.db = database
        self.app = database.app
        shared = sql_roles.__file__, sql_outbox.__file__, sql_unfinished.__file__
        statements = sql_beside(*shared, __file__, *more_modules)
        self.sql = {name: database.in_schema(sql) for name, sql in statements.items()}
        self._file = file

    async def read(self, name: str, *args: Any) -> list[Fields]:
        return await self._file.reader.run(lambda reader: self.run(reader, name, *args))

    read_by_index = read

    async def change_in_turn(self, names: Sequence[str], *args: Any) -> list[Fields]:
        def change(writer: Connection) -> list[list[Fields]]:
            return [self.run(writer, name, *args) for name in names]

        return (await self._file.write(change))[-1]

    async def change(self, name: str, *args: Any) -> list[Fields]:
        return await self._file.write(lambda writer: self.run(writer, name, *args))

    async def change_each(self, name: str, rows: Sequence[Sequence[Any]]) -> int:
        def change(writer: Connection) -> int:
            return sum(len(self.run(writer, name, *row)) for row in rows)

        return await self._file.write(change) if rows else 0

    def run(self, connection: Connection, name: str, /, *args: Any, **named: Any) -> list[Fields]:
        """Run a statement from within work on either file."""
        numbered = {str(number): _stored(arg) for number, arg in enumerate(args, 1)}
        rows = connection.execute(self.sql[name], {"now": now()} | numbered | named)
        return list(map(fields_of, rows))

    def read_main_blocking(self, name: str, *args: Any) -> list[Fields]:
        """Read the main file from within work on the side file."""
        return self.db.main.reader.submit(lambda main: self.run(main, name, *args)).result()


class BothFiles(SqliteTables):
    """The main file's tables, and for reads also the side file's."""

    async def read(self, name: str, *args: Any) -> list[Fields]:
        return await self.db.read_both(lambda reader: self.run(reader, name, *args))

    read_by_index = read


def _stored(value: Any) -> Any:
    if isinstance(value, datetime):
        return instant_of(value)
    return orjson.dumps(value).decode() if isinstance(value, list | tuple) else value


class SqliteDeadLetters(sql_roles.SqlDeadLetters[BothFiles]):
    def __init__(self, tables: BothFiles) -> None:
        super().__init__(tables)
        self._db = tables.db
        self._run = tables.run
        self._ordering = SqliteOrdering(tables.db)

    async def add(self, dead_letters: Sequence[Record]) -> list[bool]:
        def add(main: Connection) -> list[bool]:
            rows = (row_of(one, app=self._app) for one in dead_letters)
            added = [bool(self._run(main, "add", **row)) for row in rows]
            # The steps are committed first, so that no crash leaves a dead letter without them.
            new = [one for one, is_new in zip(dead_letters, added, strict=True) if is_new]
            self._db.side.write_blocking(lambda side: self._add_steps(side, new))
            return added

        return await self._db.main.write(add) if dead_letters else []

    def _add_steps(self, side: Connection, dead_letters: Sequence[Record]) -> None:
        for one in dead_letters:
            self._run(side, "delete_steps", one.key)
            for row in step_rows(one, one.steps):
                self._run(side, "add_step", *row)

    async def move(
        self,
        dead_letter: Record,
        requests: Sequence[ClaimRequest],
        ttl: float | None,
        note: Note | None,
    ) -> Move:
        def move(main: Connection) -> Move:
            at, span = now(), span_of(ttl)
            if refusal := self._refusal(main, dead_letter, requests, note):
                return refusal
            for request in requests:
                self._ordering.enqueue_in(main, request)
            self._run(main, "mark_moved", dead_letter.key, span, now=at)
            if note:
                row = note.key, self._app, note.handler, id_bytes(note.message_id)
                self._run(main, "write_note", *row, note.after, span, now=at)
                if rival := note.rival:
                    self._run(main, "keep_rival", rival.key, *row[1:], rival.content, span, now=at)
            return Move.DONE

        return await self._db.main.write(move)

    def _refusal(
        self,
        main: Connection,
        dead_letter: Record,
        requests: Sequence[ClaimRequest],
        note: Note | None,
    ) -> Move | None:
        def history(key: bytes) -> list[bytes | None]:
            return [row["history"] for row in self._run(main, "history", key)]

        if not self._run(main, "unchanged", *as_read(dead_letter), dead_letter.envelope):
            return Move.STALE
        if note and (history(note.key) or [None]) != [note.before]:
            return Move.STALE
        return Move.TAKEN if any(history(request.key) for request in requests) else None

    async def discard(self, dead_letters: Sequence[Record], ttl: float | None) -> int:
        def discard(main: Connection) -> int:
            count = 0
            for one in dead_letters:
                if self._run(main, "discard", *as_read(one), one.envelope, span_of(ttl)):
                    self._ordering.move_up(main, one)
                    count += 1
            return count

        return await self._db.main.write(discard) if dead_letters else 0


class SqliteOrphans(sql_roles.SqlOrphans[SqliteTables]):
    def __init__(self, main: SqliteTables, side: SqliteTables) -> None:
        super().__init__(main)
        self._side = side

    async def disown(self, claimant: Claimant) -> None:
        args = self._app, claimant.worker, claimant.token, claimant.held
        if await self._tables.read("unheld", *args):  # a read waits for no transaction
            await self._tables.change("disown", *args)

    async def of(self, handler: str) -> list[Record]:
        [workers] = await self._side.read("worker_ids")
        rows = await self._tables.read("orphans", self._app, workers["ids"], handler)
        return [Record(**row) for row in rows]


class SqliteSteps(sql_roles.SqlSteps[SqliteTables]):
    """Steps are in the side file, and their fences are reads of the main one.

    A fence is read under the side file's write lock. So if a takeover follows that read, the next
    owner waits for the lock, and then sees the intent.
    """

    async def open(self, claim: Claim, name: str, input: bytes, key: str) -> tuple[Step, datetime]:
        [row] = await self._fenced("open_step", claim, name, input, key)
        opened_at = row.pop("now")
        return Step(**row), opened_at

    async def renew(self, claim: Claim, name: str) -> None:
        await self._fenced("renew_step", claim, name)

    async def _fenced(self, statement: str, claim: Claim, *args: Any) -> list[Fields]:
        def change(side: Connection) -> list[Fields]:
            if not self._tables.read_main_blocking("still_held", claim.key, claim.token):
                raise Fenced
            return self._tables.run(side, statement, claim.key, claim.life, claim.token, *args)

        return await self._tables.db.side.write(change)

    async def resolve(self, dead_letter: Record, name: str, step: Step | None) -> bool:
        run, place = self._tables.run, (dead_letter.key, dead_letter.life, name)

        def resolve(side: Connection) -> bool:
            args = *as_read(dead_letter), dead_letter.envelope
            if not self._tables.read_main_blocking("unchanged", *args):
                return False
            logged = [Step(**row) for row in run(side, "find_step", *place)]
            if logged != [one for one in dead_letter.steps if one.name == name]:
                return False
            run(side, "delete_step", *place)
            for row in step_rows(dead_letter, [step] if step else []):
                run(side, "add_step", *row)
            return True

        return await self._tables.db.side.write(resolve)


class SqliteOutbox(sql_outbox.SqlOutbox[SqliteTables]):
    _newest: int | None = None

    def addition(self, outgoing: Outgoing) -> Write:
        row, sql = outbox_row(self._app, outgoing), self._tables.sql
        return (sql["ordered_addition"], row) if outgoing.order_key else (sql["addition"], row[:-1])

    async def added(self) -> None:
        while True:
            [row] = await self._tables.read("newest", f"{self._tables.db.options.schema}_outbox")
            if row["id"] != self._newest:
                self._newest = row["id"]
                return
            await asyncio.sleep(_POLL)

    async def take(self, limit: int, hold: float) -> list[Queued]:
        any_due = await self._tables.read("any_due", *self._apps)  # so an idle relay takes no lock
        return await super().take(limit, hold) if any_due else []


class SqliteSchedules(sql_roles.SqlSchedules[SqliteTables]):
    def __init__(self, tables: SqliteTables) -> None:
        super().__init__(tables)
        self._ordering = SqliteOrdering(tables.db)

    async def swap(self, handler: str, bookmark: Bookmark, tick: ClaimRequest | None) -> bool:
        def swap(main: Connection) -> bool:
            if not self._tables.run(main, "swap_bookmark", self._app, handler, *astuple(bookmark)):
                return False
            if tick:
                self._ordering.enqueue_in(main, tick)
            return True

        return await self._tables.db.main.write(swap)


class SqliteWorkers(sql_roles.SqlWorkers[SqliteTables]):
    def __init__(self, main: SqliteTables, side: SqliteTables) -> None:
        super().__init__(side)
        self._main = main

    async def join(self, member: Member) -> None:
        await self._tables.change("join", *self._row(member))

    async def reap(self, contact: float) -> list[Member]:
        # The time is read before any wait for the file, since that wait holds up heartbeats too.
        at = now()
        any_silent = await self._tables.read("any_silent", self._app, contact, None, at)
        return await self._declare_dead("reap", contact, at) if any_silent else []

    async def _declare_dead(self, statement: str, *args: Any) -> list[Member]:
        [claims] = await self._main.read("held_by_owner", self._app)
        first, *others = args
        return await super()._declare_dead(statement, first, claims["held"], *others)


class SqliteHandlers(sql_roles.SqlHandlers[SqliteTables]):
    def __init__(self, main: SqliteTables, side: SqliteTables) -> None:
        super().__init__(main)
        self._side = side

    async def remember(self, handlers: Sequence[Registration]) -> None:
        # A worker that has nothing new to say can start while another's transaction is open.
        await super().remember(list(set(handlers).difference(await self.known())))

    async def forget(self, name: str) -> None:
        await self._side.change("forget_flow_control", self._app, name)
        await self._tables.change("forget", self._app, name)

    async def counts(self) -> dict[str, Counts]:
        [workers] = await self._side.read("worker_ids")
        rows = await self._tables.read("record_counts", self._app, workers["ids"])
        return {handler: Counts(*counts) for handler, *counts in map(dict.values, rows)}
