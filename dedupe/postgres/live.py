"""The connections of handlers' transactions, given out with a transaction already begun."""

import asyncpg

from semel.dedupe.postgres.database import Connection, Database, cause_of
from semel.dedupe.postgres.driver import drop, session_of

_BEGIN_DEADLINE = 60


class LiveConnections:
    """While handlers wait, each COMMIT also begins the next transaction: a round trip less."""

    def __init__(self, database: Database, begin: str) -> None:
        self._db = database
        self._begin = begin

    @property
    def next_begin(self) -> str:
        """What to send after a COMMIT. A pooler must get its connection back for other clients."""
        is_awaited = self._db.pools.has_waiters("live") and not self._db.behind_pooler
        return self._begin if is_awaited else ""

    async def acquire(self) -> Connection:
        connection = await self._db.acquire("live")
        if connection.is_in_transaction():
            return connection
        session, begin = session_of(connection), f"{self._begin};{self._db.tag(connection)}"
        try:
            # Behind a pooler, this waits for one of its connections to the server.
            await connection.execute(begin, timeout=_BEGIN_DEADLINE)
        except Exception as error:
            cause = cause_of(error, connection, session)
            drop(connection)
            if isinstance(cause, asyncpg.FeatureNotSupportedError):  # READ WRITE, on a standby
                cause = ConnectionError(cause)
            raise self._db.fault(cause) from error
        except BaseException:
            drop(connection)
            raise
        return connection

    async def release(self, connection: Connection, *, begun: bool = False) -> None:
        """`begun` says that `next_begin` has run on it."""
        if begun and self._db.pools.has_waiters("live"):
            self._db.pools.release("live", connection)
        else:
            await self._db.release("live", connection)
