"""Connections to PostgreSQL, its faults as semel's, and the SQL for one schema."""

import asyncio
import hashlib
import re
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any, Literal, TypeAlias
from urllib.parse import parse_qsl, urlencode

import asyncpg

from semel.dedupe.model import StoreOptions
from semel.drivers.scripts import sql_beside
from semel.errors import SemelError, Unavailable, UsageError
from semel.urls import redacted

Connection: TypeAlias = "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"
Use: TypeAlias = Literal["control", "commits", "live", "setup"]

# By SQLSTATE: connection, resources, shutdown, read-only standby, idle transaction, deadlock.
_PASSING = ("08", "53", "57P0", "25006", "25P03", "40001", "40P01")
# A plan made stale by DDL; the driver's confusion when the server has just ended an idle session.
_STALE = asyncpg.InvalidCachedStatementError | asyncpg.InternalClientError
_REFUSED = (
    asyncpg.InvalidAuthorizationSpecificationError
    | asyncpg.InvalidCatalogNameError
    | asyncpg.InsufficientPrivilegeError
    | asyncpg.ClientConfigurationError
)
# PgBouncer has one SQLSTATE for all its errors.
_REFUSED_BY_POOLER = re.compile("authentication failed|no such (?:database|user)")


class Database:
    """A pool for each use, so that neither handlers nor their locks hold up claims or steps."""

    def __init__(self, url: str, options: StoreOptions) -> None:
        self.name = f"store {redacted(url)}"
        self.options = options
        self.app = options.app
        self.schema = '"{}"'.format(options.schema.replace('"', '""'))
        self.behind_pooler = False
        address, _, query = url.partition("?")
        kept = [pair for pair in parse_qsl(query) if pair[0] != "statement_cache_size"]
        self._url = f"{address}?{urlencode(kept)}"
        self.session_name = session_name(options.process)
        self._pools: dict[Use, asyncpg.Pool[asyncpg.Record]] = {}
        self._opening = asyncio.Lock()
        # A worker that stalls inside one of semel's own transactions loses it after a lease.
        self.begin = (
            "begin isolation level read committed;"
            f"set local idle_in_transaction_session_timeout = {round(options.lease * 1000)};"
        )

    @property
    def read_only(self) -> str:
        """For a live connection: what a handler writes after its own ROLLBACK must not commit.

        Behind a pooler the setting would reach other clients.
        """
        return "" if self.behind_pooler else "set default_transaction_read_only = on"

    def scripts(self, module_file: str) -> dict[str, str]:
        """The SQL that stands beside a module."""
        return {name: self.in_schema(sql) for name, sql in sql_beside(module_file).items()}

    def in_schema(self, sql: str) -> str:
        return re.sub(r"\bsemel\.(?=\w)", lambda _: f"{self.schema}.", sql)

    async def fetch(self, sql: str, *args: Any) -> list[asyncpg.Record]:
        """Run one of semel's own statements, as a transaction by itself."""
        async with self.borrow("control") as connection:
            return await connection.fetch(sql, *args)

    @asynccontextmanager
    async def transaction(self, use: Use = "control", setup: str = "") -> AsyncIterator[Connection]:
        async with self.borrow(use) as connection:
            await connection.execute(self.begin + setup)
            yield connection
            await connection.execute("commit")

    @asynccontextmanager
    async def borrow(self, use: Use) -> AsyncIterator[Connection]:
        connection = await self.acquire(use)
        try:
            yield connection
        except Exception as error:
            if not is_outage(error, connection):
                raise
            drop(connection)
            raise self.fault(error) from error
        finally:
            await self.release(use, connection)

    async def acquire(self, use: Use) -> Connection:
        try:
            return await (self._pools or await self._open())[use].acquire()
        except Exception as error:  # whatever keeps a connection from opening, no message did it
            raise self.fault(error) from error

    async def release(self, use: Use, connection: Connection) -> None:
        """Give a connection back. If its transaction cannot be rolled back, it is dropped."""
        try:
            if connection.is_in_transaction():
                await connection.execute("rollback", timeout=5)
            await self._pools[use].release(connection, timeout=5)
        except BaseException as error:
            drop(connection)
            if not isinstance(error, Exception):
                raise

    async def connect(self) -> "asyncpg.Connection[asyncpg.Record]":
        """A connection outside the pools."""
        return await asyncpg.connect(self._url, timeout=10, statement_cache_size=0)

    def fault(self, error: Exception) -> SemelError:
        cause = str(error).partition("\n")[0] or type(error).__name__
        if isinstance(error, ssl.SSLCertVerificationError | FileNotFoundError):
            return UsageError(
                f"{self.name}: {cause}. Check the URL's host, sslrootcert, sslcert and sslkey."
            )
        refused = isinstance(error, _REFUSED | ValueError) and not isinstance(error, OSError)
        if refused or _REFUSED_BY_POOLER.search(cause):
            return UsageError(f"{self.name}: {cause}. Check the URL's user, password and database.")
        return Unavailable(
            f"{self.name} is unavailable ({cause}). "
            "Check that PostgreSQL is running and takes writes."
        )

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.terminate()

    async def _open(self) -> "dict[Use, asyncpg.Pool[asyncpg.Record]]":
        async with self._opening:
            if not self._pools:
                self.behind_pooler = await self._finds_pooler()
                self._pools = {
                    "control": await self._pool(4, timeout=60),
                    "commits": await self._pool(4, timeout=120),
                    "live": await self._pool(self.options.pool_size, None, self._keep_read_only),
                    "setup": await self._pool(1, timeout=None),
                }
        return self._pools

    async def _finds_pooler(self) -> bool:
        """A pooler such as PgBouncer makes up the process id that it greets a client with."""
        connection = await self.connect()
        try:
            pid = await connection.fetchval("select pg_backend_pid()", timeout=10)
            return bool(pid != connection.get_server_pid())
        finally:
            await connection.close(timeout=5)

    async def _keep_read_only(self, connection: "asyncpg.Connection[asyncpg.Record]") -> None:
        if self.read_only:
            await connection.execute(self.read_only)

    async def _pool(
        self, size: int, timeout: float | None, init: Any = None
    ) -> "asyncpg.Pool[asyncpg.Record]":
        return await asyncpg.create_pool(
            self._url,
            min_size=0,
            max_size=size,
            init=init,
            reset=_no_reset,
            timeout=10,
            command_timeout=timeout,
            statement_cache_size=0 if self.behind_pooler else 100,
            # A plan made while a table was small must not outlive the next burst's first moments.
            max_cached_statement_lifetime=2,
            server_settings={"application_name": self.session_name},
        )


def session_name(process: str) -> str:
    """A digest, since the server shortens an `application_name` and replaces all but ASCII."""
    return f"semel {hashlib.blake2b(process.encode(), digest_size=8).hexdigest()}"


def lock_id(name: str) -> int:
    """The number of an advisory lock."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


def ddl_lock() -> str:
    """The statement that makes those who change tables take turns, until their transactions end."""
    return f"select pg_advisory_xact_lock({lock_id('semel ddl')})"


def is_outage(error: BaseException, connection: Connection) -> bool:
    """Whether the error says nothing about the statement, so that another try may succeed."""
    return (
        is_lost(connection)
        or isinstance(error, OSError | _STALE)
        or (getattr(error, "sqlstate", None) or "").startswith(_PASSING)
    )


def is_lost(connection: Connection) -> bool:
    try:
        return connection.is_closed()
    except asyncpg.InterfaceError:  # the pool has already taken it back
        return True


def drop(connection: Connection) -> None:
    with suppress(asyncpg.InterfaceError):
        connection.terminate()


async def _no_reset(connection: object) -> None:
    """Resetting costs a round trip, so only a transaction that may have set something does it."""
