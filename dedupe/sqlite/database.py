"""The store's two files, the connections to them, and the contract's values as their rows."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from sqlite3 import Connection, Row
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from semel.dedupe.formats import id_bytes, id_text, instant_of, storable, time_of
from semel.dedupe.model import Record, StoreOptions
from semel.dedupe.sqlite.guard import GuardedConnection
from semel.drivers.scripts import sql_beside
from semel.drivers.sqlite import SqliteFile, path_of, transaction

T = TypeVar("T")

_STRETCH = 0.1
_PAUSE = 0.003
"""In seconds. See `Turns`."""


class Database:
    """A write to a file blocks all others, so heartbeats, steps and brakes have a side file.

    Work on `main` may wait for `side`, and work on either for a read. Nothing waits the other way.
    """

    def __init__(self, url: str, options: StoreOptions) -> None:
        path = path_of(url).resolve()  # so that every name of the file leads to one side file
        self.name = f"store {path}"
        self.options = options
        self.app = options.app
        self.main = File(path)
        self._side_path = path.with_name(f"{path.name}-semel")
        self.side = File(self._side_path)
        self.live = SqliteFile("store", path, GuardedConnection, users=True)

    def forbid_creation(self) -> None:
        # Not of the side file, which is still missing after a team's own migrations.
        for file in (self.main.reader, self.main.writer, self.live):
            file.required_table = f"{self.options.schema}_migrations"

    def scripts(self, module_file: str) -> dict[str, str]:
        """The SQL that stands beside a module."""
        return {name: self.in_schema(sql) for name, sql in sql_beside(module_file).items()}

    def in_schema(self, sql: str) -> str:
        prefix = self.options.schema.replace('"', '""')
        return re.sub(r"\bsemel_(\w+)", lambda name: f'"{prefix}_{name[1]}"', sql)

    async def read_both(self, sql: str, /, **args: Any) -> list[Row]:
        """As `File.read`, for a query that names tables of both files."""

        def read(connection: Connection) -> list[Row]:
            connection.execute("attach ? as side", (str(self._side_path),))
            try:
                return connection.execute(sql, args).fetchall()
            finally:
                connection.execute("detach side")

        return await self.main.reader.run(read)

    async def close(self) -> None:
        await self.live.close()
        await self.main.close()
        await self.side.close()


class File:
    """One connection writes, and another reads without ever waiting for a writer."""

    def __init__(self, path: Path) -> None:
        self.turns = Turns()
        self.reader = SqliteFile("store", path)
        self.writer = SqliteFile("store", path)

    async def read(self, sql: str, /, **args: Any) -> list[Row]:
        return await self.reader.run(lambda connection: connection.execute(sql, args).fetchall())

    async def change(self, sql: str, /, **args: Any) -> list[Row]:
        """Run one statement, as a transaction by itself."""
        return await self.write(lambda connection: connection.execute(sql, args).fetchall())

    async def change_each(self, sql: str, rows: Sequence[Any]) -> int:
        """Run one statement for each row, in one transaction. Says how many rows changed."""
        if not rows:
            return 0
        return await self.write(lambda connection: connection.executemany(sql, rows).rowcount)

    async def write(self, work: Callable[[Connection], T]) -> T:
        async with self.turns:
            return await self.writer.write(work)

    def read_blocking(self, sql: str, /, **args: Any) -> list[Row]:
        """As `read`, from within work on the other file."""
        return self.reader.submit(lambda reader: reader.execute(sql, args).fetchall()).result()

    def write_blocking(self, work: Callable[[Connection], object]) -> None:
        """As `write`, from within work on the other file."""

        def transact(connection: Connection) -> None:
            with transaction(connection):
                work(connection)

        self.writer.submit(transact).result()

    async def close(self) -> None:
        await self.writer.close()
        await self.reader.close()


class Turns:
    """This process's writers, first come first served.

    SQLite keeps no queue between processes, so an unbroken stretch of writing ends in a pause that
    is long enough for another process to get in.
    """

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._stretch_began = self._released_at = 0.0

    async def acquire(self) -> None:
        await self._lock.acquire()
        if time.monotonic() - self._released_at > _PAUSE:
            self._stretch_began = time.monotonic()
        elif time.monotonic() - self._stretch_began > _STRETCH:
            try:
                await asyncio.sleep(_PAUSE)
            except BaseException:
                self._lock.release()
                raise
            self._stretch_began = time.monotonic()

    def release(self) -> None:
        self._released_at = time.monotonic()
        self._lock.release()

    async def __aenter__(self) -> None:
        await self.acquire()

    async def __aexit__(self, *_: object) -> None:
        self.release()


# Times are stored as microseconds, and message ids as bytes.
_TIMES = frozenset(
    {"began_at", "changed_at", "created_at", "due_at", "ended_at", "expires_at", "seen_at"}
    | {"first", "last", "next_run", "oldest", "open_until", "since", "until"}
)


def row_of(value: Struct, **more: Any) -> dict[str, Any]:
    """A value as the named arguments of a statement."""
    fields = asdict(value)
    for name in _TIMES.intersection(fields):
        fields[name] = instant_of(fields[name])
    for name in {"topic", "error"}.intersection(fields):
        fields[name] = storable(fields[name])
    if "message_id" in fields:
        fields["message_id"] = id_bytes(fields["message_id"])
    return fields | more


def as_read(letter: Record) -> dict[str, Any]:
    """What a change must match, lest the letter has died again since."""
    return {"key": letter.key, "died_at": instant_of(letter.changed_at)}


def value_of(kind: Callable[..., T], row: Row, **more: Any) -> T:
    """Build a value from a row whose columns are named as its fields."""
    fields = dict(row)
    for name in _TIMES.intersection(fields):
        fields[name] = None if fields[name] is None else time_of(fields[name])
    if "message_id" in fields:
        fields["message_id"] = id_text(fields["message_id"])
    return kind(**fields | more)


def now() -> int:
    return time.time_ns() // 1000


def later(start: int, seconds: float | None) -> int | None:
    return None if seconds is None else start + round(seconds * 1e6)
