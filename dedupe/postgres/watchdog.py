"""Telling a connection that has gone silent from a statement that is slow.

The two look alike from here. So when a request has waited for a good part of a lease, the primary
is asked, on a fresh connection, whether that request's backend is really working. No statement pays
for this: a timer looks at the connections.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from semel.dedupe.postgres.driver import Driver
from semel.dedupe.postgres.faults import NoPrimary, is_unreachable
from semel.dedupe.postgres.hosts import Hosts

log = logging.getLogger("semel")

_TICKS_IN_A_LEASE = 8
_PATIENCE = 3
"""For how many ticks a request may wait before the server is asked about it."""
_LOOK_AROUND = 12
"""After how many ticks the primary is looked for anyway. A former one may go on answering reads."""


@dataclass(slots=True)
class _Silence:
    """How many ticks have passed since a connection last made progress."""

    progress: object = None
    ticks: int = 0
    waiting: int = 0
    """Those of them in which a request was waiting."""


class Watchdog:
    def __init__(
        self,
        hosts: Hosts,
        connect: Callable[[], Awaitable[Driver]],
        sql: dict[str, str],
        lease: float,
    ) -> None:
        self._hosts = hosts
        self._connect = connect
        self._sql = sql
        self._tick = lease / _TICKS_IN_A_LEASE
        self._open: dict[Driver, _Silence] = {}
        self._orphans: set[Driver] = set()
        """Closed here, though the server may not have heard so, and would keep their locks."""
        self._timer: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_inquiring = False
        self._ticks_since_inquiry = 0

    def watch(self, connection: Driver) -> None:
        self._open[connection] = _Silence()
        self._timer = self._timer or self._later()

    def found(self, primary: Driver) -> None:
        """Give up the connections to any other server, which is a former primary."""
        for connection in self._open:
            if connection.server != primary.server:
                connection.cut("the primary has changed")

    def close(self) -> None:
        for pending in filter(None, (self._timer, *self._tasks)):
            pending.cancel()

    def _later(self) -> asyncio.TimerHandle:
        return asyncio.get_running_loop().call_later(self._tick, self._look, context=Context())

    def _look(self) -> None:
        for connection, silence in list(self._open.items()):
            if connection.is_closed():
                del self._open[connection]
                if connection.was_in_use:
                    self._orphans.add(connection)
                continue
            if silence.progress != connection.progress:
                silence = self._open[connection] = _Silence(connection.progress)
            silence.ticks += 1
            silence.waiting = silence.waiting + 1 if connection.is_waiting else 0
            if connection.is_listening and silence.ticks > _PATIENCE and not silence.waiting:
                self._spawn(_ping(connection))
        suspects = [one for one, silence in self._open.items() if silence.waiting >= _PATIENCE]
        self._ticks_since_inquiry += 1
        is_due = self._open and self._ticks_since_inquiry >= _LOOK_AROUND
        if (suspects or self._orphans or is_due) and not self._is_inquiring:
            self._is_inquiring, self._ticks_since_inquiry = True, 0
            self._spawn(self._inquire(suspects))
        self._timer = self._later() if self._open or self._orphans else None

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _inquire(self, suspects: list[Driver]) -> None:
        before = {one: one.progress for one in self._open}

        def unmoved(connections: list[Driver]) -> list[Driver]:
            return [one for one in connections if one.progress == before[one]]

        try:
            primary = await self._connect()
            try:
                async with asyncio.timeout(self._hosts.timeout):
                    if silent := await self._not_served(primary, suspects):
                        await asyncio.sleep(self._tick)  # a reply may be on its way
                        self._cut(unmoved(await self._not_served(primary, unmoved(silent))))
                    await self._end_orphans(primary)
            finally:
                primary.terminate()
        except NoPrimary as failure:
            # A server that refuses the login, or answers on another connection, is not gone.
            is_gone = is_unreachable(failure.errors[self._hosts.current])
            if is_gone and unmoved(list(before)) == list(before):
                self._cut(suspects)
        except Exception:  # the next round asks again
            log.debug("could not ask PostgreSQL about its connections", exc_info=True)
        finally:
            for silence in filter(None, map(self._open.get, suspects)):
                silence.waiting = 0
        await asyncio.sleep(self._tick)
        self._is_inquiring = False

    async def _not_served(self, primary: Driver, connections: list[Driver]) -> list[Driver]:
        return [
            one
            for one in connections
            if not await self._holds(primary, "is_served", *one.session.backend, self._tick)
        ]

    async def _holds(self, primary: Driver, question: str, *args: Any) -> bool:
        async with primary.transaction():
            # A role that the login has taken may not be shown the login's own backends.
            await primary.execute("set local role none")
            return bool(await primary.fetchval(self._sql[question], *args))

    def _cut(self, silent: list[Driver]) -> None:
        """Idle connections go too, or each would in turn hold up a request for as long."""
        for connection, silence in self._open.items():
            is_idle = silence.ticks > 1 and not connection.is_in_use
            if connection in silent or (silent and is_idle):
                connection.cut("its connection has gone silent")

    async def _end_orphans(self, primary: Driver) -> None:
        for orphan in list(self._orphans):
            is_here = orphan.server == primary.server
            if not (is_here and await self._holds(primary, "end_orphan", *orphan.session.backend)):
                self._orphans.discard(orphan)


async def _ping(listener: Driver) -> None:
    """It sends no requests by itself, so its silence would never be noticed."""
    with suppress(Exception):
        await listener.execute("select")
