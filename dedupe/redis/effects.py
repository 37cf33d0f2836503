"""Shared commits: the staged commands of many messages in one script."""

from collections.abc import Sequence
from typing import Any

from redis import ResponseError

from semel.dedupe.model import Commit, Write
from semel.dedupe.redis.commands import encoded
from semel.dedupe.redis.commits import Committer
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.transaction import RedisTransaction
from semel.drivers.redis import RedisServer
from semel.errors import UsageError


class RedisEffects:
    dialect = None
    can_roll_back = False

    def __init__(self, database: Database) -> None:
        self._url = database.url
        self._committer = Committer(database)
        self._server = database.server
        self._live = database.server.new_client()

    def check(self, write: Write) -> None:
        self._committer.check(write)

    async def commit(self, commits: Sequence[Commit]) -> list[Exception | None]:
        return await self._committer.commit(commits)

    async def begin(self) -> RedisTransaction:
        return RedisTransaction(self._server, self._live, self._committer)

    async def execute(self, statement: str, args: Sequence[Any]) -> None:
        # On a connection of its own, since a command such as SELECT would change a pooled one.
        server = RedisServer("store", self._url)
        client: Any = server.client
        try:
            with server.faults(users=True):
                await client.execute_command(*encoded(statement, [statement, *args]))
        except ResponseError as error:
            raise UsageError(
                f"app.execute: the store is Redis, which refused {statement!r:.60} "
                f"({error!s:.80}). Give a command and then its arguments."
            ) from None
        finally:
            await server.close()
