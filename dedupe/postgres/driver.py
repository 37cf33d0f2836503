"""asyncpg's connection, with what it lacks. Its private parts are used here and in `pipeline`."""

import asyncio
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeAlias

import asyncpg

from semel.dedupe.postgres.url import Address

Connection: TypeAlias = "asyncpg.pool.PoolConnectionProxy[asyncpg.Record]"
if TYPE_CHECKING:
    Unpooled: TypeAlias = asyncpg.Connection[asyncpg.Record]
else:
    Unpooled = asyncpg.Connection

# An ErrorResponse's severity, SQLSTATE and text.
_FATAL = re.compile(rb"[SV]FATAL\0C(\w{5})\0M([^\0]*)\0")
_TAKE_SQL = ("execute", "executemany", "fetch", "fetchmany", "fetchrow", "fetchval", "prepare")


class Session(asyncio.Protocol):
    """Stands between socket and driver, which discards an error that answers no request."""

    def __init__(self, protocol: Any) -> None:
        self._protocol = protocol
        self._fatal: re.Match[bytes] | None = None
        self.guard: Callable[[str], None] | None = None
        """Is shown each statement before it is sent, and may raise."""
        self.listener: Callable[[bytes], None] | None = None
        """Is shown all that the server sends."""

    @property
    def last_words(self) -> Exception | None:
        """Why the server ended the session, if it has said so."""
        if not self._fatal:
            return None
        code, text = (field.decode(errors="replace") for field in self._fatal.groups())
        error: Any = asyncpg.PostgresError(text)
        error.sqlstate = code
        return error  # type: ignore[no-any-return]

    def data_received(self, data: bytes) -> None:
        # Any reply ends with ReadyForQuery, so what only looks like an error in a row is forgotten.
        # The first error is the server's, and a second one a pooler's.
        self._fatal = (self._fatal or _FATAL.search(data)) if data[-2:] == b"\0\0" else None
        if self.listener:
            self.listener(data)
        self._protocol.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


class _Driver(Unpooled):
    def __init__(self, protocol: Any, transport: Any, *more: Any) -> None:
        super().__init__(protocol, transport, *more)
        self.socket = transport.get_extra_info("socket")
        self.session = Session(protocol)
        transport.set_protocol(self.session)


def _guarded(name: str) -> Any:
    @wraps(getattr(Unpooled, name))
    def guarded(self: _Driver, *args: Any, **options: Any) -> Any:
        if self.session.guard:
            self.session.guard(args[0] if args else options.get("query") or options["command"])
        return getattr(Unpooled, name)(self, *args, **options)

    return guarded


for _name in _TAKE_SQL:
    setattr(_Driver, _name, _guarded(_name))


async def connect(address: Address, **options: Any) -> Unpooled:
    options |= {"timeout": address.timeout, "connection_class": _Driver}
    connection: _Driver = await asyncpg.connect(address.dsn, **options)
    if connection.socket.family in (socket.AF_INET, socket.AF_INET6):
        try:
            for option in address.socket_options:
                connection.socket.setsockopt(*option)
        except (OSError, TypeError, OverflowError) as error:
            connection.terminate()
            raise ValueError(f"keepalives or tcp_user_timeout is out of range ({error})") from None
    return connection


def session_of(connection: "Connection | Unpooled") -> Session:
    """Ask early: the pool takes a lost connection back, and its session with it."""
    return getattr(connection, "session", None) or Session(None)


def is_lost(connection: "Connection | Unpooled") -> bool:
    try:
        return connection.is_closed() or session_of(connection).last_words is not None
    except asyncpg.InterfaceError:  # the pool has already taken it back
        return True


def drop(connection: Connection) -> None:
    with suppress(asyncpg.InterfaceError):
        connection.terminate()


def nest_transactions(connection: Any, *, inside: bool) -> None:
    """asyncpg's `transaction()` makes a savepoint only in a transaction that it knows of."""
    connection._con._top_xact = connection.transaction() if inside else None
