"""asyncpg's connection, with what it lacks. Its private parts are used here and in `pipeline`."""

import asyncio
import gc
import re
import socket
from collections.abc import Callable, Collection
from contextlib import suppress
from datetime import datetime
from functools import wraps
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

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

_PLAIN = dict.fromkeys(("range_subtype", "attrtypoids", "basetype", "basetype_name"))
_ARRAYS = [
    _PLAIN | {"ns": "pg_catalog", "name": name, "oid": oid, "elemtype": element, "elemdelim": b","}
    for name, oid, element in (
        ("_bool", 1000, 16),
        ("_bytea", 1001, 17),
        ("_int4", 1007, 23),
        ("_int8", 1016, 20),
        ("_float8", 1022, 701),
        ("_timestamptz", 1185, 1184),
    )
]
"""Those of semel's statements. The driver would look them up for each connection, with a query that
takes seconds behind a pooler, where its switching off of JIT reaches another session."""


class Backend(NamedTuple):
    """How to find the server's process that serves a connection."""

    pid: int | None = None
    seen_at: datetime | None = None
    tag: int | None = None
    """Behind a pooler, which hides the pid: an advisory lock that the transaction holds."""


class Session(asyncio.Protocol):
    """Stands between socket and driver, which discards an error that answers no request."""

    def __init__(self, protocol: Any) -> None:
        self._protocol = protocol
        self._fatal: re.Match[bytes] | None = None
        self.backend = Backend()
        self.reads = 0
        self.cut_for: str | None = None
        """Why semel has given the connection up."""
        self.guard: Callable[[str], None] | None = None
        """Is shown each statement before it is sent, and may raise."""
        self.listener: Callable[[bytes], None] | None = None
        """Is shown all that the server sends."""

    @property
    def last_words(self) -> Exception | None:
        """Why the session has ended, if the server has said so or semel has cut it."""
        if self.cut_for:
            return ConnectionError(self.cut_for)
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
        self.reads += 1
        if self.listener:
            self.listener(data)
        self._protocol.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._protocol.connection_lost(exc)
        self._protocol.resume_writing()  # or a large `executemany` would wait for ever

    def pause_writing(self) -> None:
        self._protocol.pause_writing()

    def resume_writing(self) -> None:
        self._protocol.resume_writing()


class Driver(Unpooled):
    server: object = None
    """Differs from one server to another, and after a restart."""
    is_writable = False
    was_in_use = False
    """When it was closed."""
    pool_mates: Collection["Driver"] = ()
    on_close: Callable[[], None] | None = None

    def __init__(self, protocol: Any, transport: Any, *more: Any) -> None:
        super().__init__(protocol, transport, *more)
        self.socket = transport.get_extra_info("socket")
        self.session = Session(protocol)
        self._wire = protocol
        transport.set_protocol(self.session)
        protocol.get_settings().register_data_types(_ARRAYS)

    @property
    def _inner(self) -> Any:
        """For the private parts, which the driver's type stubs leave out."""
        return self

    @property
    def is_waiting(self) -> bool:
        """Whether a request is unanswered. Only the garbage collector is shown its future."""
        parts = gc.get_referents(self._wire)
        return any(asyncio.isfuture(part) and not part.done() for part in parts)

    @property
    def is_in_use(self) -> bool:
        return self._wire.is_in_transaction() or self.is_waiting

    @property
    def is_listening(self) -> bool:
        return bool(self._inner._listeners) and not self.pool_mates

    @property
    def progress(self) -> object:
        """Changes whenever something has been received, or part of a large request been sent."""
        unsent = 0 if self.is_closed() else self._inner._transport.get_write_buffer_size()
        return self.session.reads, unsent

    def cut(self, reason: str) -> None:
        """Fail its request, and all later ones, as an outage."""
        if not self.is_closed():
            self.session.cut_for = reason
            self.terminate()

    def lend(self) -> Connection:
        """A handle that stops working at `take_back`, or when the connection is lost."""
        return asyncpg.pool.PoolConnectionProxy(None, self)  # type: ignore[arg-type]

    @staticmethod
    def take_back(connection: Any) -> "Driver":
        driver = connection._detach()
        driver._on_release()
        driver._listeners.clear()
        driver._log_listeners.clear()
        return driver  # type: ignore[no-any-return]

    def _abort(self) -> None:
        self.was_in_use = self.is_in_use
        super()._abort()  # type: ignore[misc]

    def _cleanup(self) -> None:
        self.was_in_use |= self.is_in_use
        super()._cleanup()  # type: ignore[misc]
        if self._inner._proxy:
            self._inner._proxy._detach()
        if self.on_close:
            self.on_close()

    def _drop_global_statement_cache(self) -> None:
        for one in self.pool_mates or [self]:
            one._inner._drop_local_statement_cache()

    def _drop_global_type_cache(self) -> None:
        for one in self.pool_mates or [self]:
            one._inner._drop_local_type_cache()

    def _process_log_message(self, fields: dict[str, str], query: str) -> None:
        # A COMMIT whose wait for the standby is cancelled succeeds, with only this warning.
        if fields.get("F") == "syncrep.c" and fields.get("V") == "WARNING":
            self.cut(fields["M"])
        super()._process_log_message(fields, query)  # type: ignore[misc]


def _guarded(name: str) -> Any:
    @wraps(getattr(Unpooled, name))
    def guarded(self: Driver, *args: Any, **options: Any) -> Any:
        if self.session.guard:
            self.session.guard(args[0] if args else options.get("query") or options["command"])
        return getattr(Unpooled, name)(self, *args, **options)

    return guarded


for _name in _TAKE_SQL:
    setattr(Driver, _name, _guarded(_name))


async def connect(address: Address, host: str, **options: Any) -> Driver:
    options |= {"connection_class": Driver}
    connection: Driver = await asyncpg.connect(address.dsns[host], **options)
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


def is_at_rest(connection: Any) -> bool:
    """Whether it is in no transaction, and no cancelled statement may yet leave it in one."""
    return not (connection.is_in_transaction() or connection._protocol._is_cancelling())


def nest_transactions(connection: Any, *, inside: bool) -> None:
    """asyncpg's `transaction()` makes a savepoint only in a transaction that it knows of."""
    connection._con._top_xact = connection.transaction() if inside else None
