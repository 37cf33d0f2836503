"""A Redis client that never resends a command, and whose faults are semel's."""

import asyncio
import sys
from asyncio import CancelledError
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from redis.asyncio import BlockingConnectionPool, Redis, SSLConnection
from redis.asyncio.connection import AbstractConnection
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError, ResponseError

from semel.drivers.redis_errors import OUTAGE, TLS, kind_of, words_of
from semel.drivers.redis_options import options_of
from semel.drivers.urls import redacted
from semel.errors import SemelError, Unavailable, UnknownError, UsageError

_DEFAULTS = {
    "max_connections": 64,
    "timeout": 30.0,  # for a free connection
    "socket_timeout": 30.0,
    "socket_connect_timeout": 5.0,
    "socket_keepalive": True,
    "driver_info": None,  # sending it would hide the words of a server that refuses the client
}


class RedisServer:
    """One Redis, in the `role` of broker or store. Replies are RESP2, with bytes for text."""

    def __init__(self, role: str, url: str) -> None:
        self.name = f"{role} {redacted(url)}"
        self._pools: list[_Pool] = []
        try:
            self._options = _DEFAULTS | options_of(url)
            self.client = self.new_client()
            connection = self._pools[0].make_connection()  # type: ignore[no-untyped-call]
        except (TypeError, ValueError) as error:
            raise UsageError(f"{self.name}: {words_of(error)}. Correct the URL.") from error
        if isinstance(connection, SSLConnection):
            try:  # now, since later a file that cannot be read would pass for a server that is down
                connection.ssl_context.get()
            except (OSError, ValueError) as error:
                raise UsageError(f"{self.name}: {words_of(error)}. {TLS.remedy}") from error
        self.max_connections = self._pools[0].max_connections
        self.socket_timeout = connection.socket_timeout or 0.0

    def new_client(self) -> Redis:
        """A client with a pool of its own, so that its users cannot starve those of `client`."""
        options: dict[str, Any] = self._options
        self._pools.append(_Pool(protocol=2, retry=Retry(NoBackoff(), 0), **options))
        return Redis.from_pool(self._pools[-1])

    @contextmanager
    def faults(self, *, users: bool = False) -> Iterator[None]:
        """Raise each error as its kind. The reply to a `users` command passes, unless an outage."""
        try:
            with _keeping_cancellation():
                yield
        except SemelError:
            raise
        except Exception as error:
            kind, words = kind_of(error), words_of(error)
            if kind is OUTAGE:
                # The address may lead to another server by now, as after a failover.
                for pool in self._pools:
                    pool.expire()
            if kind and kind.raised_as is Unavailable:
                raise Unavailable(f"{self.name} is unavailable ({words}). {kind.remedy}") from error
            if kind and kind.raised_as and not (users and isinstance(error, ResponseError)):
                raise UsageError(f"{self.name}: {words}. {kind.remedy}") from error
            if users:
                raise
            raise UnknownError(
                f"{self.name} gave an unexpected error ({words}). Check Redis's log."
            ) from error

    async def close(self) -> None:
        """Never raises, and a later command connects again."""
        for pool in self._pools:
            with suppress(RedisError, OSError):
                await pool.aclose()


class _Pool(BlockingConnectionPool):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._trusted: set[AbstractConnection] = set()

    def expire(self) -> None:
        """Have each connection connect anew before its next use."""
        self._trusted.clear()

    async def ensure_connection(self, connection: AbstractConnection) -> None:
        if connection not in self._trusted:
            await connection.disconnect(nowait=True)
            self._trusted.add(connection)
        await super().ensure_connection(connection)


@contextmanager
def _keeping_cancellation() -> Iterator[None]:
    """redis-py sends through `wait_for`, which on Python 3.11 can swallow a cancellation."""
    task = asyncio.current_task()
    before = task.cancelling() if task else 0
    try:
        yield
    finally:
        if task and task.cancelling() > before and not isinstance(sys.exception(), CancelledError):
            raise CancelledError
