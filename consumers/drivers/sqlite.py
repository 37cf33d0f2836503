"""A SQLite connection on a thread of its own, so that waiting for the file blocks no event loop."""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from semel.errors import Unavailable, UsageError

T = TypeVar("T")

_PATIENCE = 5.0
_POLL = 0.001
_PASSING = {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL}
_UNUSABLE = {sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_READONLY}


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
        self, role: str, path: Path, kind: type[sqlite3.Connection] = sqlite3.Connection
    ) -> None:
        self.name = f"{role} {path}"
        self._path = path
        self._kind = kind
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
        with self._faults():
            self._connection = self._connection or self._connect()
            return work(self._connection)

    def _connect(self) -> sqlite3.Connection:
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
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

    def _disconnect(self) -> None:
        if self._connection:
            sqlite3.Connection.close(self._connection)  # whatever a `kind` has to say
            self._connection = None

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if is_outage(error):
                raise unavailable(self.name, error) from error
            if _code(error) in _UNUSABLE:
                raise UsageError(
                    f"{self.name}: {error}. Name a SQLite file that this user may write."
                ) from error
            raise


@contextmanager
def transaction(connection: sqlite3.Connection) -> Iterator[None]:
    begin(connection)
    with connection:
        yield


def begin(connection: sqlite3.Connection, patience: float = _PATIENCE) -> None:
    """Open a transaction that holds the write lock from its start."""
    # SQLite's own waiting backs off to 100 ms, and so misses the gaps that a busy writer leaves.
    connection.execute("pragma busy_timeout = 0")
    try:
        _insist(connection, "begin immediate", patience)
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
    return _code(error) in _PASSING


def _new_thread() -> ThreadPoolExecutor:
    """It starts with its first work."""
    return ThreadPoolExecutor(1, thread_name_prefix="semel-sqlite")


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
