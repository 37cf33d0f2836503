"""A SQLite connection on a thread of its own, so that waiting for the file blocks no event loop."""

import asyncio
import errno
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

from semel.drivers.creation import never_set_up
from semel.errors import SemelError, Unavailable, UnknownError, UsageError

T = TypeVar("T")

_PATIENCE = 5.0
_POLL = 0.001

KINDS: dict[int, type[SemelError] | None] = {
    sqlite3.SQLITE_BUSY: Unavailable,
    sqlite3.SQLITE_FULL: Unavailable,
    sqlite3.SQLITE_IOERR: Unavailable,
    sqlite3.SQLITE_NOMEM: Unavailable,
    sqlite3.SQLITE_PROTOCOL: Unavailable,
    sqlite3.SQLITE_SCHEMA: Unavailable,
    sqlite3.SQLITE_READONLY_CANTLOCK: Unavailable,
    sqlite3.SQLITE_READONLY_RECOVERY: Unavailable,
    sqlite3.SQLITE_CANTOPEN: UsageError,
    sqlite3.SQLITE_CORRUPT: UsageError,
    sqlite3.SQLITE_NOLFS: UsageError,
    sqlite3.SQLITE_NOTADB: UsageError,
    sqlite3.SQLITE_PERM: UsageError,
    sqlite3.SQLITE_READONLY: UsageError,
    sqlite3.SQLITE_ABORT: None,
    sqlite3.SQLITE_AUTH: None,
    sqlite3.SQLITE_CONSTRAINT: None,
    sqlite3.SQLITE_ERROR: None,
    sqlite3.SQLITE_INTERNAL: None,
    sqlite3.SQLITE_INTERRUPT: None,
    sqlite3.SQLITE_LOCKED: None,  # by the connection's own open cursor, so waiting cannot help
    sqlite3.SQLITE_MISMATCH: None,
    sqlite3.SQLITE_MISUSE: None,
    sqlite3.SQLITE_NOTFOUND: None,
    sqlite3.SQLITE_RANGE: None,
    sqlite3.SQLITE_TOOBIG: None,
}
"""What an error is raised as, by its extended result code or else its primary one.

None marks the statement's own error, which is unknown if the statement is semel's.
"""


def path_of(url: str) -> Path:
    """The file of `sqlite:///relative` or `sqlite:////absolute`."""
    name = url.removeprefix("sqlite:///")
    if name in (url, "", ":memory:"):
        raise UsageError(
            f"{url!r} names no file, and workers share their state through one. "
            "Write sqlite:///relative.db or sqlite:////absolute/path.db."
        )
    return Path(name).absolute()


class SqliteFile:
    """One connection, in WAL and autocommit mode, opened on first use. Work runs in call order."""

    def __init__(
        self,
        role: str,
        path: Path,
        kind: type[sqlite3.Connection] = sqlite3.Connection,
        *,
        users: bool = False,
    ) -> None:
        """The errors of a `users` connection pass as they are, unless they are outages."""
        self.name = f"{role} {path}"
        self.required_table: str | None = None
        """If set, a file that lacks this table is refused, and neither created nor changed."""
        self._path = path
        self._kind = kind
        self._users = users
        self._thread = _new_thread()
        self._connection: sqlite3.Connection | None = None

    async def run(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """Call `work` on the connection's thread. Once begun, it ends even if this is cancelled."""
        return await asyncio.get_running_loop().run_in_executor(self._thread, self._call, work)

    async def write(self, work: Callable[[sqlite3.Connection], T]) -> T:
        """As `run`, in a transaction that holds the write lock from its start."""

        def transact(connection: sqlite3.Connection) -> T:
            with transaction(connection):
                return work(connection)

        return await self.run(transact)

    async def rewrite(self) -> None:
        """Leave no deleted byte in the file's free space, nor in its write-ahead log."""

        def rewrite(connection: sqlite3.Connection) -> None:
            with _impatient(connection):
                _insist(connection, "vacuum", _PATIENCE)
                deadline = time.monotonic() + _PATIENCE
                while connection.execute("pragma wal_checkpoint(truncate)").fetchone()["busy"]:
                    if time.monotonic() > deadline:
                        raise Unavailable(
                            f"{self.name}: another connection's open transaction keeps deleted "
                            "data in the write-ahead log. End it, and try again."
                        )
                    time.sleep(_POLL)

        await self.run(rewrite)

    def submit(self, work: Callable[[sqlite3.Connection], T]) -> Future[T]:
        """As `run`, from any thread, and beyond the reach of cancellation."""
        return self._thread.submit(self._call, work)

    def forget(self) -> None:
        """From within `work`: leave the connection to whoever holds it, and open another."""
        self._connection = None

    async def close(self) -> None:
        """End the connection and its thread. Safe to repeat; later work opens them again."""
        try:
            await asyncio.wrap_future(self._thread.submit(self._disconnect))
        except RuntimeError:  # Python is exiting, and has ended the thread first
            self._disconnect()
        ended, self._thread = self._thread, _new_thread()
        ended.shutdown()

    def _call(self, work: Callable[[sqlite3.Connection], T]) -> T:
        if not self._connection:
            with self._faults(users=False):
                self._connection = self._connect()
        with self._faults(self._users):
            return work(self._connection)

    def _connect(self) -> sqlite3.Connection:
        try:
            if self.required_table:
                self._require(self.required_table)
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EIO):
                raise unavailable(self.name, error) from error
            raise UsageError(f"{self.name}: {error.strerror}. Choose another path.") from error
        connection = sqlite3.connect(
            self._path,
            timeout=_PATIENCE,
            isolation_level=None,
            check_same_thread=False,
            factory=self._kind,
        )
        connection.row_factory = sqlite3.Row
        # This pragma ignores the busy timeout: beside a writer it fails at once.
        _insist(connection, "pragma journal_mode = wal", _PATIENCE)
        connection.execute("pragma synchronous = full")
        connection.execute("pragma foreign_keys = on")
        # A batch of random keys touches hundreds of pages. With the defaults it would spill from
        # the cache, and every other one would pay for a checkpoint.
        connection.execute("pragma cache_size = -8000")
        connection.execute("pragma wal_autocheckpoint = 8000")
        return connection

    def _require(self, table: str) -> None:
        if not self._path.exists():
            raise never_set_up(self.name, "does not exist")
        with closing(sqlite3.connect(self._path, timeout=_PATIENCE)) as connection:
            if not connection.execute("select 1 from pragma_table_info(?)", [table]).fetchall():
                raise never_set_up(self.name, f"has no table {table}")

    def _disconnect(self) -> None:
        if self._connection:
            sqlite3.Connection.close(self._connection)  # whatever a `kind` has to say
            self._connection = None

    @contextmanager
    def _faults(self, users: bool) -> Iterator[None]:
        try:
            yield
        except SemelError:
            raise
        except Exception as error:
            if is_outage(error):
                raise unavailable(self.name, error) from error
            if users:
                raise
            if _code(error) == sqlite3.SQLITE_CANTOPEN and _may_open(self._path):
                raise Unavailable(
                    f"{self.name} is unavailable ({error}). Check the limit on open files."
                ) from error
            if _kind(error) is UsageError:
                raise UsageError(
                    f"{self.name}: {error}. Name an intact SQLite file that this user may write."
                ) from error
            raise UnknownError(
                f"{self.name} gave an unexpected error ({type(error).__name__}: {error}). "
                "Check that nothing else changes semel's tables."
            ) from error


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    begin(connection)
    with connection:
        yield


def begin(connection: sqlite3.Connection, patience: float = _PATIENCE) -> None:
    """Open a transaction that holds the write lock from its start."""
    with _impatient(connection):
        _insist(connection, "begin immediate", patience)


@contextmanager
def _impatient(connection: sqlite3.Connection) -> Iterator[None]:
    """SQLite's own waiting backs off to 100 ms, and so misses the gaps that a writer leaves."""
    connection.execute("pragma busy_timeout = 0")
    try:
        yield
    finally:
        connection.execute(f"pragma busy_timeout = {_PATIENCE * 1000:.0f}")


def unavailable(name: str, error: BaseException) -> Unavailable:
    return Unavailable(
        f"{name} is unavailable ({error}). "
        "Check for a long write by another process, and for free disk space."
    )


def is_busy(error: BaseException) -> bool:
    return _code(error) == sqlite3.SQLITE_BUSY


def is_outage(error: BaseException) -> bool:
    return _kind(error) is Unavailable


def _new_thread() -> ThreadPoolExecutor:
    """It starts with its first work."""
    return ThreadPoolExecutor(1, thread_name_prefix="semel-sqlite")


def _kind(error: BaseException) -> type[SemelError] | None:
    return KINDS.get(getattr(error, "sqlite_errorcode", 0), KINDS.get(_code(error)))


def _may_open(path: Path) -> bool:
    """SQLite says the same of a wrong path as of a process that has no file descriptor left."""
    files = [f"{path}{suffix}" for suffix in ("", "-wal", "-shm")]
    try:
        present = [file for file in map(Path, files) if file.exists()]
    except OSError:
        return False
    return os.access(path.parent, os.W_OK) and all(
        file.is_file() and os.access(file, os.R_OK | os.W_OK) for file in present
    )


def _code(error: BaseException) -> int:
    return int(getattr(error, "sqlite_errorcode", 0)) & 0xFF


def _insist(connection: sqlite3.Connection, statement: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            connection.execute(statement)
        except sqlite3.OperationalError as error:
            if not is_busy(error) or time.monotonic() > deadline:
                raise
            time.sleep(_POLL)
        else:
            return
