"""What shared commits and live transactions do alike: send writes, and make records done."""

from collections.abc import Sequence
from typing import Any

from redis.exceptions import ResponseError

from semel.dedupe.formats import span_of, storable
from semel.dedupe.model import Commit, Fenced, PartialCommit, Write
from semel.dedupe.redis.commands import staged
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.rows import fence, row_of
from semel.errors import UsageError


class Committer:
    def __init__(self, database: Database) -> None:
        self._lua = database.scripts(__file__)
        self._reserved = database.reserved.encode()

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
        return {
            **fence(commit.claim),
            "ttl": span_of(commit.ttl),
            "commands": [staged(write, self._reserved) for write in commit.writes],
            "outgoing": [row_of(one, delay=span_of(one.delay)) for one in commit.outgoing],
            "topic": storable(commit.topic),
            "envelope": commit.envelope,
            "leaves_ordering_key": commit.leaves_ordering_key,
        }


def _error(kind: bytes, text: bytes) -> Exception:
    if kind == b"fenced":
        return Fenced()
    return (PartialCommit if kind == b"partial" else ResponseError)(text.decode())
