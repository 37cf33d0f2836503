"""A handler's commands, and the script that applies them and makes their records done."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from msgspec.structs import replace
from redis.asyncio import Redis
from redis.exceptions import ResponseError

from semel.dedupe.formats import span_of, storable
from semel.dedupe.model import Cancel, Commit, Fenced, Outgoing, PartialCommit, Reply, Write
from semel.dedupe.redis.commands import encoded, reading, staged
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import fence, row_of
from semel.drivers.redis import RedisServer
from semel.errors import Unavailable, UsageError

_READS_ONLY = (
    "on a Redis store ctx.db only reads, since a write could not be rolled back. "
    'Use ctx.stage, as in ctx.stage("HINCRBY", key, field, 1).'
)


class RedisEffects:
    dialect = None
    can_roll_back = False

    def __init__(self, database: Database) -> None:
        self._url = database.url
        self._lua = database.scripts(__file__)
        self._reserved = database.reserved.encode()
        self._server = database.server
        self._for_handlers = database.server.new_client()

    def check(self, write: Write) -> None:
        staged(write, self._reserved)

    async def commit(self, commits: Sequence[Commit]) -> list[Exception | None]:
        errors: list[Exception | None] = [None] * len(commits)
        rows = {}
        for place, commit in enumerate(commits):
            try:
                rows[place] = self._row(commit)
            except UsageError as error:
                errors[place] = error
        for place, failure in zip(rows, await self._lua.each("commit", rows.values()), strict=True):
            if failure:
                errors[place] = _error(*failure)
        return errors

    def _row(self, commit: Commit) -> dict[str, Any]:
        row = _member(commit)
        row["commands"] = [staged(write, self._reserved) for write in commit.writes]
        row["outgoing"] = list(map(_change, commit.outgoing))
        if commit.others or commit.successors:
            row["others"] = [_member(one) | {"life": one.claim.life} for one in commit.others]
            row["successors"] = [fence(one) | {"life": one.life} for one in commit.successors]
        return row

    async def begin(self) -> "RedisTransaction":
        return RedisTransaction(self._server, self._for_handlers, self)

    def guest(self) -> NoReturn:
        raise UsageError("a Redis store shares no transaction with an ORM. Use the ORM's database.")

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


def _change(one: Outgoing | Cancel) -> dict[str, Any]:
    return row_of(one) if isinstance(one, Cancel) else row_of(one, delay=span_of(one.delay))


def _member(commit: Commit) -> dict[str, Any]:
    return {
        **fence(commit.claim),
        "ttl": span_of(commit.ttl),
        "topic": storable(commit.topic),
        "envelope": commit.envelope,
        "leaves_ordering_key": commit.leaves_ordering_key,
    }


def _error(kind: bytes, text: bytes) -> Exception:
    if kind == b"fenced":
        return Fenced()
    return (PartialCommit if kind == b"partial" else ResponseError)(text.decode())


class RedisTransaction:
    """On a server that has no transactions, reads happen now, and writes with the commit."""

    observer: Callable[[str], None] | None = None
    """Never called, since Redis runs no SQL."""

    def __init__(self, server: RedisServer, client: Redis, effects: RedisEffects) -> None:
        self._server = server
        self._client = client
        self._effects = effects
        self._held: list[Write] = []
        self._fault: Unavailable | None = None
        self._reading: asyncio.Task[Any] | None = None

    async def apply(self, writes: Sequence[Write]) -> None:
        self._held += writes

    async def execute(self, statement: str, args: Sequence[Any]) -> int:
        raise UsageError(_READS_ONLY)

    async def executemany(self, statement: str, rows: Sequence[Sequence[Any]]) -> None:
        raise UsageError(_READS_ONLY)

    async def copy(
        self, table: str, columns: Sequence[str] | None, rows: Sequence[Sequence[Any]]
    ) -> None:
        raise UsageError(_READS_ONLY)

    async def fetch(self, statement: str, args: Sequence[Any]) -> list[Any]:
        reply = await self.fetchval(statement, args)
        if isinstance(reply, list):
            return reply
        return [] if reply is None else [reply]

    async def fetchval(self, statement: str, args: Sequence[Any]) -> Any:
        """A read outlasts the handler's timeout, since only its end shows who was to blame."""
        self._reading = read = asyncio.create_task(self._read(reading(statement, args)))
        read.add_done_callback(lambda _: read.cancelled() or read.exception())
        await asyncio.wait([read])
        return read.result()

    async def _read(self, command: list[bytes]) -> Any:
        client: Any = self._client
        try:
            with self._server.faults(users=True):
                # The client reshapes replies by the command's name, but not by one in bytes.
                return await client.execute_command(*command)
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
        [error] = await self._effects.commit([whole])
        if error:
            raise error

    async def rollback(self) -> None:
        self._held.clear()
        if self._reading:
            await asyncio.wait([self._reading])
        if self._fault:
            raise self._fault
