"""Leasing messages from an embedded queue."""

import time
from collections.abc import Collection, Sequence
from functools import partial
from sqlite3 import Connection

from msgspec import msgpack

from semel.brokers.contract import Delivery, RawMessage, Subscription
from semel.brokers.embedded.file import SQL, QueueFile
from semel.errors import Unavailable

_IMPORT_PAGE = 100
_decode = msgpack.Decoder(RawMessage).decode


class Reader:
    """A `Source` whose receipts are message ids."""

    def __init__(
        self, file: QueueFile, subscription: Subscription, name: str, lease: float
    ) -> None:
        self._file = file
        self._subscription = subscription
        self._name = name
        self._lease = lease
        self._keys = {"queue": subscription.queue, "owner": name}
        self._declared = False
        self._inheriting = True
        """Whether an earlier reader of this name may have left leases that still run."""

    async def take(self, room: int, held: Collection[int]) -> list[Delivery]:
        while True:
            version = self._file.changes.version
            if deliveries := await self._at_hand(room, held):
                return deliveries
            await self._file.changes.beyond(version)

    async def settle(self, receipts: Sequence[int]) -> None:
        await self._file.write(lambda db: db.executemany(SQL["settle"], zip(receipts)).close())

    async def renew(self, receipts: Sequence[int]) -> None:
        def extend(db: Connection) -> None:
            expires = time.time() + self._lease
            db.executemany(SQL["renew"], [(expires, each, self._name) for each in receipts])

        if receipts:
            await self._file.write(extend)

    async def release(self) -> None:
        await self._file.write(lambda db: db.execute(SQL["release"], self._keys).close())

    async def _at_hand(self, room: int, held: Collection[int]) -> list[Delivery]:
        if not self._declared:
            await self._file.declare(self._subscription)
            self._declared = True
        # A look first, so that an idle consumer never takes the write lock.
        if not await self._file.read(partial(self._has_work, frozenset(held))):
            return []
        return await self._file.write(partial(self._lease_next, room, frozenset(held)))

    def _has_work(self, held: frozenset[int], db: Connection) -> bool:
        _, ready = self._queue(db)
        return bool(ready or self._abandoned(held, db))

    def _lease_next(self, room: int, held: frozenset[int], db: Connection) -> list[Delivery]:
        delivered, _ = self._queue(db)
        abandoned = self._abandoned(held, db)[:room]
        rows = [row for each in abandoned for row in db.execute(SQL["message"], [each])]
        page = self._keys | {"delivered": delivered, "count": room - len(rows)}
        if new := db.execute(SQL["undelivered"], page).fetchall():
            db.execute(SQL["advance"], page | {"delivered": new[-1]["id"], "count": len(new)})
        deliveries = [
            Delivery(_decode(row["parcel"]), row["id"], row["id"] <= delivered)
            for row in rows + new
        ]
        lease = (self._subscription.queue, self._name, time.time() + self._lease)
        db.executemany(SQL["lease"], [(each.receipt, *lease) for each in deliveries])
        return deliveries

    def _queue(self, db: Connection) -> tuple[int, int]:
        """How far the queue is delivered, and how many messages are ready."""
        if rows := db.execute(SQL["queue"], self._keys).fetchall():
            return rows[0]["delivered"], rows[0]["ready"]
        self._declared = False
        raise Unavailable(
            f"{self._file.name}: queue {self._subscription.queue!r} was deleted. "
            "Stop its workers before you retire a handler."
        )

    def _abandoned(self, held: frozenset[int], db: Connection) -> list[int]:
        """Messages whose lease has run out, or that an earlier reader of this name left."""
        keys = self._keys | {"now": time.time(), "own": self._inheriting}
        found = [each for (each,) in db.execute(SQL["abandoned"], keys) if each not in held]
        if not found:
            self._inheriting = False
        return found


class SoleReader(Reader):
    """A reader that takes messages only while it has the lease on the whole queue."""

    async def renew(self, receipts: Sequence[int]) -> None:
        await self._file.write(partial(self._set_expiry, "renew_queue", self._lease))
        await super().renew(receipts)

    async def release(self) -> None:
        await self._file.write(partial(self._set_expiry, "renew_queue", 0))
        await super().release()

    def _has_work(self, held: frozenset[int], db: Connection) -> bool:
        return not self._standing_by(db) and super()._has_work(held, db)

    def _lease_next(self, room: int, held: frozenset[int], db: Connection) -> list[Delivery]:
        if self._standing_by(db):
            return []
        self._set_expiry("lease_queue", self._lease, db)
        return super()._lease_next(room, held, db)

    def _abandoned(self, held: frozenset[int], db: Connection) -> list[int]:
        """Whoever had them, and however lately: to skip one would leave a gap."""
        rows = db.execute(SQL["unacknowledged"], self._keys)
        return [each for (each,) in rows if each not in held]

    def _standing_by(self, db: Connection) -> bool:
        return bool(db.execute(SQL["other_reader"], self._keys | {"now": time.time()}).fetchall())

    def _set_expiry(self, script: str, seconds: float, db: Connection) -> None:
        db.execute(SQL[script], self._keys | {"expires": time.time() + seconds})


class Importer(Reader):
    """A reader that ends where another would wait."""

    async def take(self, room: int, held: Collection[int]) -> list[Delivery]:
        return await self._at_hand(min(room, _IMPORT_PAGE), held)
