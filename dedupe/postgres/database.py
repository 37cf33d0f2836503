"""Connections to PostgreSQL, and the SQL for one schema."""

import asyncio
import hashlib
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, Literal, TypeAlias

import asyncpg

from semel.dedupe.model import StoreOptions
from semel.dedupe.postgres import driver
from semel.dedupe.postgres.driver import Connection as Connection
from semel.dedupe.postgres.driver import Session, Unpooled, drop, is_lost, session_of
from semel.dedupe.postgres.faults import Kind, kind_of, login_fault, own_fault
from semel.dedupe.postgres.url import address_of
from semel.drivers.scripts import sql_beside
from semel.drivers.urls import redacted
from semel.errors import SemelError, Unavailable, UsageError

Use: TypeAlias = Literal["control", "commits", "live", "setup"]

_DEADLINES: dict[Use, float] = {"control": 60, "commits": 120, "live": 60, "setup": 3600}
"""Seconds to wait for a connection, and for a statement. A handler's has the handler's timeout."""
PROMPTLY = 10
"""Seconds to wait for a statement that needs no lock and does no work."""
_REFUSALS_PASS = 10.0
"""For how many seconds a login that has worked may be refused, as by a pooler that restarts."""


class Database:
    """A pool for each use, so that neither handlers nor their locks hold up claims or steps."""

    def __init__(self, url: str, options: StoreOptions) -> None:
        self.name = f"store {redacted(url)}"
        self.options = options
        self.app = options.app
        self.schema = '"{}"'.format(options.schema.replace('"', '""'))
        self.behind_pooler = False
        self._address = address_of(self.name, url)
        self.session_name = session_name(options.process)
        self._pools: dict[Use, asyncpg.Pool[asyncpg.Record]] = {}
        self._opening = asyncio.Lock()
        self._refused_since = self._refused_at = float("-inf")
        self._halted = ""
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
        """A connection for semel's own statements. Their errors come out as semel's."""
        connection = await self.acquire(use)
        session = session_of(connection)
        try:
            yield connection
        except SemelError:
            raise
        except Exception as error:
            cause = cause_of(error, connection, session)
            is_taken = isinstance(cause, asyncpg.UniqueViolationError) and use == "control"
            if is_taken and connection.is_in_transaction():
                raise  # another worker was first with a key, which `enqueue` takes as an answer
            drop(connection)
            raise self.fault(cause) from error
        finally:
            await self.release(use, connection)

    async def acquire(self, use: Use) -> Connection:
        if self._halted:
            raise UsageError(self._halted)
        try:
            async with asyncio.timeout(_DEADLINES[use]):
                return await (self._pools or await self._open())[use].acquire()
        except SemelError:
            raise
        except Exception as error:
            raise self.fault(error) from error

    async def release(self, use: Use, connection: Connection) -> None:
        """Give a connection back. If its transaction cannot be rolled back, it is dropped."""
        try:
            if connection.is_in_transaction():
                async with asyncio.timeout(5):  # it may first wait for a cancellation
                    await connection.execute("rollback")
            await self._pools[use].release(connection, timeout=5)
        except BaseException as error:
            drop(connection)
            if not isinstance(error, Exception):
                raise

    async def connect(self, *_: object, **options: Any) -> Unpooled:
        """A connection outside the pools. They open theirs here too, with their own `options`."""
        settings = {"application_name": self.session_name}
        defaults = {"statement_cache_size": 0, "server_settings": settings}
        try:
            connection = await driver.connect(self._address, **defaults | options)
        except Exception as error:
            raise self._login_fault(error) from error
        self._refused_at = float("-inf")
        return connection

    def fault(self, error: Exception) -> SemelError:
        return own_fault(self.name, error)

    def halt(self, error: UsageError) -> None:
        """Refuse all further requests, so that the worker ends before it counts an attempt."""
        self._halted = str(error)

    def _login_fault(self, error: Exception) -> SemelError:
        address = self._address
        fault = login_fault(
            self.name, error, None if address.is_unix_socket else address.tls_remedy
        )
        if not (self._pools and isinstance(fault, UsageError)):
            return fault
        now = time.monotonic()
        if now > self._refused_at + _REFUSALS_PASS:
            self._refused_since = now
        self._refused_at = now
        if now > self._refused_since + _REFUSALS_PASS:
            return fault
        return Unavailable(f"{fault} This login has worked before.")

    async def close(self) -> None:
        for pool in self._pools.values():
            pool.terminate()

    async def _open(self) -> "dict[Use, asyncpg.Pool[asyncpg.Record]]":
        async with self._opening:
            if not self._pools:
                self.behind_pooler = await self._finds_pooler()
                size = self.options.pool_size
                self._pools = {
                    "control": await self._pool(4, _DEADLINES["control"], self._read_committed),
                    "commits": await self._pool(4, _DEADLINES["commits"]),
                    "live": await self._pool(size, None, self._keep_read_only),
                    "setup": await self._pool(1, _DEADLINES["setup"]),
                }
        return self._pools

    async def _finds_pooler(self) -> bool:
        """A pooler such as PgBouncer makes up the process id that it greets a client with."""
        connection = await self.connect()
        try:
            pid = await connection.fetchval("select pg_backend_pid()", timeout=PROMPTLY)
            return bool(pid != connection.get_server_pid())
        except Exception as error:  # a pooler may log in to the server only now
            raise self._login_fault(session_of(connection).last_words or error) from error
        finally:
            connection.terminate()

    async def _read_committed(self, connection: Unpooled) -> None:
        """At a stricter default, workers' statements would often fail each other."""
        if not self.behind_pooler:
            await connection.execute("set default_transaction_isolation = 'read committed'")

    async def _keep_read_only(self, connection: Unpooled) -> None:
        if self.read_only:
            await connection.execute(self.read_only)

    async def _pool(
        self, size: int, timeout: float | None, init: Any = None
    ) -> "asyncpg.Pool[asyncpg.Record]":
        return await asyncpg.create_pool(
            connect=self.connect,
            min_size=0,
            max_size=size,
            init=init,
            reset=_no_reset,
            command_timeout=timeout,
            statement_cache_size=0 if self.behind_pooler else 100,
            # A plan made while a table was small must not outlive the next burst's first moments.
            max_cached_statement_lifetime=2,
        )


def session_name(process: str) -> str:
    """A digest, since the server shortens an `application_name` and replaces all but ASCII."""
    return f"semel {hashlib.blake2b(process.encode(), digest_size=8).hexdigest()}"


def lock_id(name: str) -> int:
    """The number of an advisory lock."""
    return int.from_bytes(hashlib.blake2b(name.encode(), digest_size=7).digest())


def ddl_lock() -> str:
    """The SQL that makes those who change tables take turns, until their transactions end."""
    # The role's limits are meant for its statements, not for the wait for a turn.
    return (
        "set local lock_timeout = 0; set local statement_timeout = 0;"
        f"select pg_advisory_xact_lock({lock_id('semel ddl')});"
        "set local lock_timeout to default; set local statement_timeout to default"
    )


def cause_of(error: Exception, connection: Connection, session: Session) -> Exception:
    """The error to judge. What the driver raises on a lost connection does not say why it is."""
    if not is_lost(connection):
        return error
    cause = session.last_words or error
    if kind_of(cause) in (Kind.OUTAGE, Kind.LIMIT):
        return cause
    return ConnectionError(session.last_words or "the connection was lost")


async def _no_reset(connection: object) -> None:
    """Resetting costs a round trip, so only a transaction that may have set something does it."""
