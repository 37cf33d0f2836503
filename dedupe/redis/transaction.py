"""A live transaction on a server that has none: reads happen now, and writes with the commit."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace
from redis.asyncio import Redis

from semel.dedupe.model import Commit, Reply, Write
from semel.dedupe.redis.commands import reading
from semel.dedupe.redis.commits import Committer
from semel.drivers.redis import RedisServer
from semel.errors import Unavailable, UsageError

_READS_ONLY = (
    "on a Redis store ctx.db only reads, since a write could not be rolled back. "
    'Use ctx.stage, as in ctx.stage("HINCRBY", key, field, 1).'
)


class RedisTransaction:
    observer: Callable[[str], None] | None = None
    """Never called, since Redis runs no SQL."""

    def __init__(self, server: RedisServer, client: Redis, committer: Committer) -> None:
        self._server = server
        self._client = client
        self._committer = committer
        self._held: list[Write] = []
        self._fault: Unavailable | None = None

    async def apply(self, writes: Sequence[Write]) -> None:
        self._held += writes

    async def execute(self, statement: str, args: Sequence[Any]) -> int:
        raise UsageError(_READS_ONLY)

    async def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        raise UsageError(_READS_ONLY)

    async def fetch(self, statement: str, args: Sequence[Any]) -> list[Any]:
        reply = await self.fetchval(statement, args)
        if isinstance(reply, list):
            return reply
        return [] if reply is None else [reply]

    async def fetchval(self, statement: str, args: Sequence[Any]) -> Any:
        client: Any = self._client
        try:
            with self._server.faults(users=True):
                # The client reshapes replies by the command's name, but not by one in bytes.
                return await client.execute_command(*reading(statement, args))
        except Unavailable as outage:
            self._fault = outage  # it sticks, even if the handler swallows it
            raise

    async def query(self, statement: str, args: Sequence[Any]) -> Reply:
        raise UsageError(_READS_ONLY)

    def connection(self) -> Redis:
        return self._client

    async def commit(self, commit: Commit) -> None:
        if self._fault:
            raise self._fault
        whole = replace(commit, writes=[*self._held, *commit.writes])
        [error] = await self._committer.commit([whole])
        if error:
            raise error

    async def rollback(self) -> None:
        self._held.clear()
        if self._fault:
            raise self._fault
