"""The connections of live transactions, given out with a transaction already begun."""

from __future__ import annotations

import asyncio
from collections import deque

from semel.dedupe.postgres.database import Connection, Database, cause_of
from semel.dedupe.postgres.driver import drop, session_of

_BEGIN_DEADLINE = 60


class LiveConnections:
    """While handlers wait, each COMMIT also begins the next transaction: a round trip less."""

    def __init__(self, database: Database, begin: str) -> None:
        self._db = database
        self._begin = begin
        self._free = database.options.pool_size
        self._waiting: deque[asyncio.Future[Connection | None]] = deque()

    @property
    def next_begin(self) -> str:
        """What to send after a COMMIT. A pooler must get its connection back for other clients."""
        return self._begin if self._waiting and not self._db.behind_pooler else ""

    async def acquire(self) -> Connection:
        connection = await self._wait_for_place()
        if connection:
            return connection
        try:
            return await self._begun(await self._db.acquire("live"))
        except BaseException:
            self._give_place(None)
            raise

    async def _begun(self, connection: Connection) -> Connection:
        session = session_of(connection)
        try:
            # Behind a pooler, this waits for one of its connections to the server.
            await connection.execute(self._begin, timeout=_BEGIN_DEADLINE)
        except Exception as error:
            cause = cause_of(error, connection, session)
            drop(connection)
            raise self._db.fault(cause) from error
        except BaseException:
            drop(connection)
            raise
        return connection

    async def release(self, connection: Connection | None, *, begun: bool = False) -> None:
        """`begun` says that `next_begin` has run on it, and that nobody else can still use it."""
        if begun and any(not turn.done() for turn in self._waiting):
            self._give_place(connection)
            return
        try:
            if connection:
                await self._db.release("live", connection)
        finally:
            self._give_place(None)

    async def _wait_for_place(self) -> Connection | None:
        if self._free:
            self._free -= 1
            return None
        turn: asyncio.Future[Connection | None] = asyncio.get_running_loop().create_future()
        self._waiting.append(turn)
        try:
            return await turn
        except asyncio.CancelledError:
            if turn.done() and not turn.cancelled():
                await self.release(turn.result())
            raise

    def _give_place(self, connection: Connection | None) -> None:
        while self._waiting:
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(connection)
                return
        self._free += 1
