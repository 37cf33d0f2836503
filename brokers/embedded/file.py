"""The file that holds the queues: its format, and news of writes to it by any process."""

import asyncio
import threading
from collections.abc import Callable
from pathlib import Path
from sqlite3 import Connection
from typing import TypeVar

from semel.brokers.contract import Subscription
from semel.drivers.scripts import named_scripts
from semel.drivers.sqlite import SqliteFile
from semel.errors import UsageError

T = TypeVar("T")

SQL = named_scripts(Path(__file__).with_name("queue.sql"))

_FORMAT = 1
_POLL = 0.02
_POLLS_PER_WATCH = 25


class QueueFile:
    def __init__(self, path: Path) -> None:
        self._file = SqliteFile("broker", path)
        self.name = self._file.name
        self._prepared = False
        self.changes = Changes(path)

    def forbid_creation(self) -> None:
        self._file.required_table = "semel_queue_format"

    async def read(self, work: Callable[[Connection], T]) -> T:
        await self._prepare()
        return await self._file.run(work)

    async def write(self, work: Callable[[Connection], T]) -> T:
        await self._prepare()
        return await self._file.write(work)

    async def declare(self, subscription: Subscription) -> None:
        queue = {"queue": subscription.queue}

        def create(db: Connection) -> None:
            db.execute(SQL["create_queue"], queue)
            db.executemany(SQL["bind"], [queue | {"pattern": each} for each in subscription.topics])

        if subscription.celery or not subscription.foreign:
            await self.write(create)
        elif not await self.read(lambda db: db.execute(SQL["queue"], queue).fetchall()):
            raise UsageError(
                f"{self.name} has no queue {subscription.queue!r}. "
                "Correct the name, or first set up the app that owns it."
            )

    async def close(self) -> None:
        await self.changes.close()
        await self._file.close()

    async def _prepare(self) -> None:
        if self._prepared:
            return
        version = await self._file.run(_format) or await self._file.write(_create)
        if version > _FORMAT:
            raise UsageError(
                f"{self.name} has queue format {version}, and this semel reads {_FORMAT}. "
                "Upgrade semel."
            )
        self._prepared = True


class Changes:
    """One watch for all idle consumers. It polls on a thread, so the event loop stays asleep."""

    def __init__(self, path: Path) -> None:
        # A connection of its own, since `data_version` leaves out a connection's own writes.
        self._file = SqliteFile("broker", path)
        self._closing = threading.Event()
        self._watch: asyncio.Task[None] | None = None
        self.version = 0

    async def beyond(self, version: int) -> None:
        """Wait for a write after `version`, or for half a second: leases run out unannounced."""
        if version != self.version:
            return
        if not self._watch or self._watch.done():
            self._watch = asyncio.create_task(self._file.run(self._poll))
        await asyncio.shield(self._watch)

    async def close(self) -> None:
        self._closing.set()
        await self._file.close()
        self._closing.clear()  # or a later watch would end at once, and its consumer spin

    def _poll(self, db: Connection) -> None:
        for _ in range(_POLLS_PER_WATCH):
            if self._closing.wait(_POLL):
                return
            [(version,)] = db.execute("pragma data_version")
            if version != self.version:
                self.version = version
                return


def _format(db: Connection) -> int:
    if not db.execute(SQL["has_schema"]).fetchall():
        return 0
    [(version,)] = db.execute(SQL["format"])
    return int(version)


def _create(db: Connection) -> int:
    if not _format(db):
        # Not `executescript`, which would commit and so give up the lock.
        for statement in SQL["schema"].split(";"):
            db.execute(statement)
    return _format(db)
