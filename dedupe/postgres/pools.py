"""A pool for each use, so that neither handlers nor their locks hold up claims or steps.

asyncpg's own pool cannot shrink, and fails a request whose new connection is refused although an
open one is about to be free.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from functools import cache, partial
from typing import Literal, TypeAlias

from semel.dedupe.postgres.driver import Connection, Driver
from semel.dedupe.postgres.faults import TooManyConnections

log = logging.getLogger("semel")

Use: TypeAlias = Literal["control", "commits", "handlers", "setup"]

_TICK = 1.0
_SPARE_IDLES = 2.0
_LAST_IDLES = 30.0
"""After how many idle seconds a pool closes a connection, and its last one."""
_ROOM_COMES = 5.0
"""For how many seconds a pool that has no connection waits for the server to have room."""
_ASK_AGAIN = 0.1


class Pools:
    """When connections are scarce they all shrink, and then grow again by one each second."""

    def __init__(
        self, name: str, sizes: dict[Use, int], connect: Callable[[Use], Awaitable[Driver]]
    ) -> None:
        self._name = name
        self._connect = connect
        self._pools = {use: _Pool(size) for use, size in sizes.items()}
        self._timer: asyncio.TimerHandle | None = None
        self._is_closed = False

    def has_waiters(self, use: Use) -> bool:
        return bool(self._pools[use].waiting)

    async def acquire(self, use: Use) -> Connection:
        pool, refused_since = self._pools[use], None
        while not (connection := pool.take_idle() or await pool.wait_for_turn()):
            try:
                connection = await self._open(use)
                break
            except TooManyConnections as refusal:
                self._shrink(refusal)
                refused_since = None if pool.open else refused_since or time.monotonic()
                if refused_since:
                    if time.monotonic() > refused_since + _ROOM_COMES:
                        raise
                    await asyncio.sleep(_ASK_AGAIN)
            finally:
                pool.end_turn()
        return connection.lend()

    def release(self, use: Use, connection: Connection) -> None:
        """It must be in no transaction, unless the pool has waiters."""
        self._pools[use].put(Driver.take_back(connection))

    def close(self) -> None:
        self._is_closed = True
        if self._timer:
            self._timer.cancel()
        for pool in self._pools.values():
            for connection in list(pool.open):
                connection.terminate()

    async def _open(self, use: Use) -> Driver:
        if not self._is_closed:
            connection = await self._connect(use)
            if not (self._is_closed or connection.is_closed()):
                self._pools[use].add(connection)
                self._timer = self._timer or self._later()
                return connection
            connection.terminate()
        raise ConnectionError("the connection was closed")

    def _shrink(self, refusal: TooManyConnections) -> None:
        _warn(self._name, refusal.remedy)
        for pool in self._pools.values():
            pool.limit = max(1, min(pool.limit, len(pool.open) * 3 // 4))
            pool.close_idle(0, _SPARE_IDLES)

    def _later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(_TICK, self._tend, context=Context())

    def _tend(self) -> None:
        for use, pool in self._pools.items():
            pool.close_idle(_SPARE_IDLES, 0 if use == "setup" else _LAST_IDLES)
            pool.limit = min(pool.size, pool.limit + 1)
            pool.give_turns()
        self._timer = self._later()


class _Pool:
    def __init__(self, size: int) -> None:
        self.size = self.limit = size
        self.open: set[Driver] = set()
        self.waiting: deque[asyncio.Future[Driver | None]] = deque()
        self._opening = 0
        self._idle: dict[Driver, float] = {}
        """Since when. The newest is used first, so that spare ones grow old."""

    def take_idle(self) -> Driver | None:
        return self._idle.popitem()[0] if self._idle else None

    async def wait_for_turn(self) -> Driver | None:
        """A connection that another has finished with, or None: open one, and then `end_turn`."""
        turn: asyncio.Future[Driver | None] = asyncio.get_running_loop().create_future()
        self.waiting.append(turn)
        self.give_turns()
        try:
            connection = await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                self.put(given) if (given := turn.result()) else self.end_turn()
            raise
        return await self.wait_for_turn() if connection and connection.is_closed() else connection

    def end_turn(self) -> None:
        self._opening -= 1
        self.give_turns()

    def give_turns(self) -> None:
        while len(self.open) + self._opening < self.limit and self._give(None):
            self._opening += 1

    def add(self, connection: Driver) -> None:
        self.open.add(connection)
        connection.pool_mates = self.open
        connection.on_close = partial(self._forget, connection)

    def put(self, connection: Driver) -> None:
        if connection.is_closed() or len(self.open) > self.limit:
            connection.terminate()
        elif not self._give(connection):
            if connection.is_in_transaction():  # begun for a waiter that has been cancelled
                connection.terminate()
            else:
                self._idle[connection] = time.monotonic()

    def close_idle(self, spare: float, last: float) -> None:
        for connection, since in list(self._idle.items()):
            if time.monotonic() - since >= (spare if len(self.open) > 1 else last):
                connection.terminate()

    def _give(self, connection: Driver | None) -> bool:
        while self.waiting:
            if not (turn := self.waiting.popleft()).done():
                turn.set_result(connection)
                return True
        return False

    def _forget(self, connection: Driver) -> None:
        self.open.discard(connection)
        self._idle.pop(connection, None)
        self.give_turns()


@cache
def _warn(store: str, remedy: str) -> None:
    log.warning("%s: semel goes on with fewer connections, and so more slowly. %s", store, remedy)
