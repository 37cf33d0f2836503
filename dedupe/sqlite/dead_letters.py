"""Dead letters."""

from collections.abc import Sequence
from sqlite3 import Connection

from semel.dedupe.formats import instant_of
from semel.dedupe.model import ClaimRequest, Filter, Group, Move, Note, Record
from semel.dedupe.sqlite.database import Database, as_read, later, now, row_of, value_of
from semel.dedupe.sqlite.records import SqliteOrdering


class SqliteDeadLetters:
    def __init__(self, database: Database) -> None:
        self._db = database
        self._ordering = SqliteOrdering(database)
        self._sql = database.scripts(__file__)

    async def add(self, letters: Sequence[Record]) -> list[bool]:
        def add(connection: Connection) -> list[bool]:
            rows = (row_of(one, app=self._db.app, now=now()) for one in letters)
            added = [bool(connection.execute(self._sql["add"], row).rowcount) for row in rows]
            # The steps are committed first, so that no crash leaves a letter without them.
            new = [one for one, is_new in zip(letters, added, strict=True) if is_new]
            self._db.side.write_blocking(lambda side: self._add_steps(side, new))
            return added

        return await self._db.main.write(add) if letters else []

    def _add_steps(self, side: Connection, letters: Sequence[Record]) -> None:
        side.executemany(self._sql["delete_steps"], [(one.key,) for one in letters])
        for letter in letters:
            steps = (row_of(step, record=letter.key, life=letter.life) for step in letter.steps)
            side.executemany(self._sql["add_step"], steps)

    async def page(self, where: Filter, after: Record | None, limit: int) -> list[Record]:
        at, key = (instant_of(after.changed_at), after.key) if after else (None, b"")
        args = row_of(where, app=self._db.app, at=at, key=key, limit=limit)
        rows = await self._db.read_both(self._sql["page"], **args)
        return [value_of(Record, row) for row in rows]

    async def summary(self, where: Filter) -> list[Group]:
        rows = await self._db.read_both(self._sql["summary"], **row_of(where, app=self._db.app))
        return [value_of(Group, row) for row in rows]

    async def replay(self, letters: Sequence[Record]) -> int:
        at = now()
        rows = [as_read(letter) | {"now": at} for letter in letters]
        return await self._db.main.change_each(self._sql["replay"], rows)

    async def edit(self, letter: Record, envelope: bytes) -> bool:
        rows = [as_read(letter) | {"envelope": envelope, "before": letter.envelope}]
        return bool(await self._db.main.change_each(self._sql["edit"], rows))

    async def move(
        self, letter: Record, requests: Sequence[ClaimRequest], ttl: float | None, note: Note | None
    ) -> Move:
        def move(connection: Connection) -> Move:
            at = now()
            if refusal := self._refusal(connection, letter, requests, note):
                return refusal
            for request in requests:
                self._ordering._enqueue(connection, request)
            times = {"now": at, "expires_at": later(at, ttl)}
            connection.execute(self._sql["mark_moved"], as_read(letter) | times)
            if note:
                connection.execute(self._sql["write_note"], row_of(note, app=self._db.app, **times))
            return Move.DONE

        return await self._db.main.write(move)

    def _refusal(
        self,
        connection: Connection,
        letter: Record,
        requests: Sequence[ClaimRequest],
        note: Note | None,
    ) -> Move | None:
        def history(key: bytes) -> list[bytes | None]:
            return [one for (one,) in connection.execute(self._sql["history"], (key, now()))]

        args = as_read(letter) | {"before": letter.envelope}
        if not connection.execute(self._sql["unchanged"], args).fetchall():
            return Move.STALE
        if note and (history(note.key) or [None]) != [note.before]:
            return Move.STALE
        return Move.TAKEN if any(history(request.key) for request in requests) else None

    async def discard(self, letters: Sequence[Record], ttl: float | None) -> int:
        def discard(connection: Connection) -> int:
            return sum(self._discard(connection, letter, ttl) for letter in letters)

        return await self._db.main.write(discard) if letters else 0

    def _discard(self, connection: Connection, letter: Record, ttl: float | None) -> bool:
        at = now()
        args = as_read(letter) | {"now": at, "expires_at": later(at, ttl)}
        discarded = bool(connection.execute(self._sql["discard"], args).rowcount)
        if discarded:
            self._ordering.move_up(connection, letter)
        return discarded
