"""Connections to PostgreSQL, and the SQL for one schema."""

import asyncio
import hashlib
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from semel.dedupe.model import StoreOptions
from semel.dedupe.postgres import watchdog
from semel.dedupe.postgres.driver import (
    Backend,
    Driver,
    Session,
    drop,
    is_at_rest,
    is_lost,
    session_of,
)
from semel.dedupe.postgres.driver import Connection as Connection
from semel.dedupe.postgres.faults import Kind, NoPrimary, kind_of, login_fault, own_fault
from semel.dedupe.postgres.hosts import Hosts
from semel.dedupe.postgres.pools import Pools, Use
from semel.dedupe.postgres.url import address_of
from semel.drivers.scripts import sql_beside
from semel.drivers.urls import redacted
from semel.errors import SemelError, Unavailable, UsageError

_DEADLINES: dict[Use, float] = {"control": 60, "commits": 120, "setup": 3600}
"""Seconds to wait for a connection, and for a statement. A handler's has the handler's timeout."""
PROMPTLY = 10
"""Seconds to wait for a statement that needs no lock and does no work."""
_REFUSALS_PASS = 10.0
"""For how many seconds a login that has worked may be refused, as by a pooler that restarts."""
_ROLLBACK_DEADLINE = 5
"""It may first wait for a statement to be cancelled."""
_SETTINGS: dict[Use, str] = {
    # At a stricter default, workers' statements would often fail each other.
    "control": "set default_transaction_isolation = 'read committed'",
    "handlers": "set default_transaction_read_only = on",
}


class Database:
    def __init__(self, url: str, options: StoreOptions) -> None:
        self.name = f"store {redacted(url)}"
        self.options = options
        self.app = options.app
        self.schema = '"{}"'.format(options.schema.replace('"', '""'))
        self.behind_pooler = False
        self._address = address_of(self.name, url)
        self.session_name = session_name(options.process)
        sizes: dict[Use, int] = {
            "control": 4,
            "commits": 4,
            "handlers": options.pool_size,
            "setup": 1,
        }
        self.pools = Pools(self.name, sizes, self._connect_for)
        self._hosts = Hosts(self._address, options.lease)
        self._watchdog = watchdog.Watchdog(
            self._hosts, self._find_primary, sql_beside(watchdog.__file__), options.lease
        )
        self._has_worked = False
        self._refused_since = self._refused_at = float("-inf")
        self._halted = ""
        # A worker that stalls inside one of semel's own transactions loses it after a lease.
        self._begin = (
            "begin isolation level read committed;"
            f"set local idle_in_transaction_session_timeout = {round(options.lease * 1000)};"
        )

    @property
    def read_only(self) -> str:
        """For a handler's connection: what it writes after its own ROLLBACK must not commit.

        Behind a pooler the setting would reach other clients.
        """
        return "" if self.behind_pooler else _SETTINGS["handlers"]

    def begin(self, connection: Connection) -> str:
        """The SQL that opens one of semel's own transactions."""
        return self._begin + self.tag(connection)

    def tag(self, connection: Connection) -> str:
        """The SQL by which the watchdog can find a transaction behind a pooler."""
        if not self.behind_pooler:
            return ""
        session_of(connection).backend = Backend(tag=(tag := secrets.randbits(62)))
        return f"select pg_advisory_xact_lock_shared({tag});"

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
            await connection.execute(self.begin(connection) + setup)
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
            drop(connection)
            raise self.fault(cause) from error
        finally:
            await self.release(use, connection)

    async def acquire(self, use: Use) -> Connection:
        if self._halted:
            raise UsageError(self._halted)
        try:
            async with asyncio.timeout(_DEADLINES.get(use)):
                return await self.pools.acquire(use)
        except SemelError:
            raise
        except Exception as error:
            raise self.fault(error) from error

    async def release(self, use: Use, connection: Connection) -> None:
        """Give a connection back. If its transaction cannot be rolled back, it is dropped."""
        try:
            if not is_at_rest(connection):
                async with asyncio.timeout(_ROLLBACK_DEADLINE):
                    await connection.execute("rollback")
            if self.behind_pooler:
                session_of(connection).backend = Backend()  # its tag went with the transaction
            self.pools.release(use, connection)
        except BaseException as error:
            if isinstance(error, TimeoutError):
                session_of(connection).cut_for = "no answer to a rollback in time"
            drop(connection)
            if not isinstance(error, Exception):
                raise

    async def connect(self, **options: Any) -> Driver:
        """A connection outside the pools. They open theirs here too, with their own `options`."""
        try:
            connection = await self._find_primary(**options)
        except NoPrimary as failure:
            raise self._login_fault(failure) from failure.errors[self._hosts.current]
        self._has_worked, self._refused_at = True, float("-inf")
        self.behind_pooler |= connection.session.backend.pid is None
        self._watchdog.watch(connection)
        return connection

    async def _find_primary(self, **options: Any) -> Driver:
        settings = {"application_name": self.session_name}
        defaults = {"statement_cache_size": 0, "server_settings": settings}
        connection = await self._hosts.connect(**defaults | options)
        if connection.is_writable:
            self._watchdog.found(connection)
        return connection

    async def _connect_for(self, use: Use) -> Driver:
        is_direct = not self.behind_pooler
        connection = await self.connect(
            command_timeout=_DEADLINES.get(use),
            statement_cache_size=100 if is_direct else 0,
            # A plan made while a table was small must not outlive the next burst's first moments.
            max_cached_statement_lifetime=2,
        )
        if is_direct and self.behind_pooler:  # as has turned out only now
            connection.terminate()
            return await self._connect_for(use)
        try:
            if is_direct and use in _SETTINGS:
                await connection.execute(_SETTINGS[use], timeout=PROMPTLY)
        except BaseException:
            connection.terminate()
            raise
        return connection

    def fault(self, error: Exception) -> SemelError:
        return own_fault(self.name, error)

    def halt(self, error: UsageError) -> None:
        """Refuse all further requests, so that the worker ends before it counts an attempt."""
        self._halted = str(error)

    def _login_fault(self, failure: NoPrimary) -> SemelError:
        tls_remedy = None if self._address.is_unix_socket else self._address.tls_remedy
        fault = login_fault(self.name, failure, tls_remedy, has_worked=self._has_worked)
        if not (self._has_worked and isinstance(fault, UsageError)):
            return fault
        now = time.monotonic()
        if now > self._refused_at + _REFUSALS_PASS:
            self._refused_since = now
        self._refused_at = now
        if now > self._refused_since + _REFUSALS_PASS:
            return fault
        return Unavailable(f"{fault} This login has worked before.")

    async def close(self) -> None:
        self._watchdog.close()
        self.pools.close()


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
