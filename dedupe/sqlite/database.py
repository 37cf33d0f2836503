"""The store's two files, the connections to them, and the contract's values as their rows."""

import asyncio
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from sqlite3 import Connection, Row
from typing import Any, TypeVar

import orjson
from msgspec import Struct
from msgspec.structs import asdict

from semel.dedupe.formats import id_bytes, id_text, instant_of, storable, time_of
from semel.dedupe.model import StoreOptions
from semel.dedupe.sqlite.guard import GuardedConnection
from semel.drivers.scripts import sql_beside
from semel.drivers.sqlite import SqliteFile, path_of, transaction

T = TypeVar("T")

_STRETCH = 0.1
_PAUSE = 0.003
"""In seconds. See `Turns`."""


class Database:
    """A write to a file blocks all others, so heartbeats, steps and flow control have a side file.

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
        self.for_handlers = SqliteFile("store", path, GuardedConnection, users=True)

    def forbid_creation(self) -> None:
        # Not of the side file, which is still missing after a team's own migrations.
        for file in (self.main.reader, self.main.writer, self.for_handlers):
            file.required_table = f"{self.options.schema}_migrations"

    def scripts(self, module_file: str) -> dict[str, str]:
        """The SQL that stands beside a module."""
        return {name: self.in_schema(sql) for name, sql in sql_beside(module_file).items()}

    def in_schema(self, sql: str) -> str:
        prefix = self.options.schema.replace('"', '""')
        return re.sub(r"\bsemel[._](\w+)", lambda name: f'"{prefix}_{name[1]}"', sql)

    async def read_both(self, work: Callable[[Connection], T]) -> T:
        """Run queries that name tables of both files."""

        def read(connection: Connection) -> T:
            connection.execute("attach ? as side", (str(self._side_path),))
            try:
                return work(connection)
            finally:
                connection.execute("detach side")

        return await self.main.reader.run(read)

    async def close(self) -> None:
        await self.for_handlers.close()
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


# Times are stored as microseconds, message ids as bytes, and lists as JSON.
_DECODERS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["began_at", "changed_at", "created_at", "due_at", "ended_at"], time_of),
    **dict.fromkeys(["expires_at", "seen_at", "first", "last", "oldest", "now"], time_of),
    **dict.fromkeys(["next_run", "open_until", "timer_at", "gone_at"], time_of),
    **dict.fromkeys(["paused", "foreign"], bool),
    **dict.fromkeys(["handlers", "topics"], lambda text: tuple(orjson.loads(text))),
    "message_id": id_text,
}
_ENCODERS: dict[str, Callable[[Any], Any]] = {
    "changed_at": instant_of,
    "topic": storable,
    "error": storable,
    "message_id": id_bytes,
}


def row_of(value: Struct, **more: Any) -> dict[str, Any]:
    """A value as the named arguments of a statement."""
    return _converted(asdict(value), _ENCODERS) | more


def fields_of(row: Row) -> dict[str, Any]:
    """A row whose columns are named as the fields of a value."""
    return _converted(dict(row), _DECODERS)


def _converted(fields: dict[str, Any], by_name: dict[str, Callable[[Any], Any]]) -> dict[str, Any]:
    for name, value in fields.items():
        if name in by_name and value is not None:
            fields[name] = by_name[name](value)
    return fields


def now() -> int:
    return time.time_ns() // 1000


def later(start: int, seconds: float | None) -> int | None:
    return None if seconds is None else start + round(seconds * 1e6)
