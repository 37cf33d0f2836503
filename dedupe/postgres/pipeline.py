"""Different statements in one round trip, which PostgreSQL's protocol allows and asyncpg does not.

asyncpg still prepares each statement, encodes its arguments and raises the errors. Only the
sending is done here: the requests go out together, with a single Sync after the last. The server
runs them in order, and after an error it skips the rest.
"""

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import asyncpg
from asyncpg.protocol import protocol as wire

from semel.dedupe.model import Write
from semel.dedupe.postgres.driver import Connection


def _message(kind: bytes, body: bytes = b"") -> bytes:
    return kind + (len(body) + 4).to_bytes(4) + body


_SYNC = _message(b"S")
_READY = _message(b"Z", b"I")
_LOGGED_IN = _message(b"R", bytes(4)) + _READY
_RUN_UNNAMED = _message(b"B", bytes(8)) + _message(b"E", bytes(5))
"""Bind and Execute, for the unnamed statement with no arguments."""


class Pipeline:
    """Runs one transaction's statements, from its BEGIN on, and discards their rows."""

    def __init__(self, connection: Connection) -> None:
        self.completed = 0
        """How many statements have succeeded. After an error, the index of the one that failed."""
        self._driver: Any = connection._con  # type: ignore[attr-defined]
        self._requests: list[bytes] = []
        self._prepared: dict[str, Any] = {}
        self._unnamed: str | None = None
        self._partial_header = b""
        self._unread = 0

    async def run(self, statements: Sequence[Write]) -> None:
        """One round trip, and two more for each statement that must first be prepared."""
        encoder = _encoders.get(self._driver) or _Encoder(self._driver)
        _encoders[self._driver] = encoder
        uses = Counter(sql for sql, _ in statements)
        for sql, args in statements:
            try:
                if args or "$" in sql or (uses[sql] > 1 and self._driver._stmt_cache_enabled):
                    prepared = self._prepared.get(sql) or await self._prepare(sql)
                    name, request = prepared.name, await encoder.encode(prepared, args)
                else:
                    name, request = "", _RUN_UNNAMED
                if not name and sql != self._unnamed:
                    self._requests.append(_message(b"P", b"\0%b\0\0\0" % sql.encode()))
                    self._unnamed = sql
            except Exception:
                await self._flush()  # an earlier statement's error comes first
                raise
            self._requests.append(request)
        await self._flush()

    async def _prepare(self, sql: str) -> Any:
        prepared = self._driver._stmt_cache.get((sql, asyncpg.Record, False))
        if prepared is None:
            await self._flush()  # an earlier statement may create what this one names
            prepared = await self._driver._get_statement(sql, None)
            # That has closed any statement that left the cache, and may have used the unnamed one.
            self._prepared = {text: one for text, one in self._prepared.items() if not one.name}
            self._unnamed = None
        self._prepared[sql] = prepared
        return prepared

    async def _flush(self) -> None:
        if not self._requests:
            return
        driver, requests, self._requests = self._driver, self._requests, []
        driver._check_open()
        driver.session.listener = self._count_replies
        try:
            driver._transport.write(b"".join(requests))
            # This sends the Sync, and passes over all replies but an error until it is answered.
            await driver._protocol.close_portal("", None)
        except asyncpg.InvalidCachedStatementError:
            driver._drop_global_statement_cache()
            raise
        finally:
            driver.session.listener = None

    def _count_replies(self, data: bytes) -> None:
        data, at = self._partial_header + data, self._unread
        while at + 5 <= len(data):
            self.completed += data[at] in b"CI"  # CommandComplete, EmptyQueryResponse
            at += 1 + int.from_bytes(data[at + 1 : at + 5])
        self._partial_header, self._unread = data[at:], max(0, at - len(data))


class _Encoder(asyncio.Transport):
    """asyncpg encodes arguments only to send them, so it is given a transport that keeps them."""

    def __init__(self, driver: Any) -> None:
        super().__init__()
        loop = asyncio.get_running_loop()
        self._written = b""
        self._protocol: Any = wire.Protocol(
            driver._addr, loop.create_future(), driver._params, asyncpg.Record, loop
        )
        self._protocol.connection_made(self)
        self._protocol.data_received(_LOGGED_IN)

    async def encode(self, prepared: Any, args: Sequence[Any]) -> bytes:
        """A statement's Bind and Execute. It never waits, since `write` answers at once."""
        await self._protocol.bind_execute(prepared, args, "", 0, False, wire.NO_TIMEOUT)
        return self._written

    def write(self, data: Any) -> None:
        if data[-5:] == _SYNC:
            self._written = bytes(data[:-5])
            self._protocol.data_received(_READY)


_encoders: WeakKeyDictionary[Any, _Encoder] = WeakKeyDictionary()
