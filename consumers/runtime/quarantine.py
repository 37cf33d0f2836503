"""Keeping a message that kills its process from taking others with it.

A crash counts against a message only once it has a record, but `decode=`, `when=` and selector
functions run before that. And each crash returns every prefetched message to the broker, which may
drop them at its delivery limit. So a redelivered message is stored and acknowledged before any of
the user's code sees it, and then runs from the store.

A worker of 0.1.0 does not know of these unread messages, and would overtake those of an ordered
queue. So none is stored while such a worker runs, and a worker that stops first reads the rest.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from semel.api.events import MessageRef
from semel.api.handler import Queue, unread_name
from semel.dedupe.model import Claim, ClaimRequest, Member, Record
from semel.messages.identity import unread_key
from semel.messages.outcomes import RUNS_ALONE, Dead
from semel.messages.producers import producer_id
from semel.monitoring.counters import stats_in
from semel.runtime.job import Job, Runtime

log = logging.getLogger("semel")

CRASHES_WHEN_READ = Dead(
    "crashed",
    "its process kept dying while decode=, when= or a selector read this message. "
    "Look there for os._exit, a segfault or too much memory; then replay.",
)

_UNREAD = "<unread>"
"""The ordering key of an ordered queue's unread messages."""
_TO_STORE = 1.0
"""Seconds for storing redelivered messages, before one that may crash the process runs."""
_POLL = 0.05
_BETWEEN_WARNINGS = 5.0


class Quarantine:
    def __init__(self, runtime: Runtime, queue: Queue) -> None:
        self._runtime = runtime
        self._queue = queue
        self._name = unread_name(queue.name)
        self._ordering_key = _UNREAD if queue.subscription.ordered else None
        self._last_redelivery = time.monotonic()
        self._next_warning = 0.0
        self._storing: list[asyncio.Future[None]] = []
        self._has_met_unread = False

    async def screen(self, jobs: list[Job]) -> AsyncIterator[list[Job]]:
        """The jobs in parts, each when it may be handled. Some are marked to be stored unread."""
        unread = [job for job in jobs if job.has_come_back]
        if unread:
            self._last_redelivery = time.monotonic()
        if not self._queue.reads_with_user_code:
            unread = []  # though an earlier deploy may have left some in the store
        if unread and self._ordering_key:  # with all before them, to keep the order
            unread = [] if await self._older_worker() else jobs[: jobs.index(unread[-1]) + 1]
        if unread:
            self._storing, self._has_met_unread = list(map(self._mark_unread, unread)), True
            jobs = [job for job in jobs if not job.request]
            yield unread
            await asyncio.wait(self._storing)
        while jobs and self._ordering_key and await self._first_unread():
            await asyncio.sleep(_POLL)
        yield jobs

    async def wait_for_redeliveries(self) -> None:
        """Wait until a crash would return no message for a second time, where that may drop it."""
        while self._queue.subscription.foreign and not self._runtime.limiter.stopping:
            if time.monotonic() > self._last_redelivery + _TO_STORE:
                return
            await asyncio.sleep(_POLL)

    async def wait_until_read(self) -> None:
        """At a stop: wait while the grace lasts, until an ordered queue has no unread message."""
        if not (self._ordering_key and self._has_met_unread):
            return
        try:
            await asyncio.gather(*self._storing)
            while first := await self._first_unread():
                if self._runtime.limiter.out_of_grace or first.crashes >= RUNS_ALONE:
                    break
                await asyncio.sleep(_POLL)
        finally:
            if self._has_met_unread:
                log.warning(
                    "messages are left under %r, and a worker of semel 0.1.0 would overtake them. "
                    "Start none until `semel status` no longer lists that name.",
                    self._name,
                )

    @asynccontextmanager
    async def reading(self, claim: Claim) -> AsyncIterator[bool]:
        """Around reading a stored message: a crash meanwhile counts against it, and no other.

        Gives False if a stopping worker leaves the message in the store, for the next worker.
        """
        self._has_met_unread = True
        if self._ordering_key:
            await self._warn_if_overtaken()
        limiter, claims = self._runtime.limiter, self._runtime.claims
        async with AsyncExitStack() as stack:
            if claim.crashes >= RUNS_ALONE:
                await stack.enter_async_context(limiter.alone())
            if claim.crashes and not limiter.stopping:
                await claims.count_crashes(claim)
                stack.push_async_callback(claims.count_crashes, claim, False)
            yield not limiter.stopping or bool(self._ordering_key and claim.crashes < RUNS_ALONE)

    def _mark_unread(self, job: Job) -> asyncio.Future[None]:
        raw, queue = job.envelope.raw, self._queue.name
        id = producer_id(raw)
        key = unread_key(self._runtime.app.name, queue, id, raw)
        job.ref = MessageRef(self._queue.name_for(raw), raw.topic, id)
        job.request = ClaimRequest(key, self._name, id or "", None, b"", self._ordering_key)
        return job.turn_ended()

    async def _first_unread(self) -> Record | None:
        find = partial(self._runtime.store.ordering.first, self._name, _UNREAD)
        first = await self._runtime.reconnector.call(find)
        self._has_met_unread = first is not None
        return first

    async def _older_worker(self) -> Member | None:
        """One of 0.1.0 that reads this queue, and has not been declared dead."""
        names = {handler.name for handler in self._queue.handlers}
        members = await self._runtime.reconnector.call(self._runtime.store.workers.members)
        readers = (one for one in members if names.intersection(one.handlers))
        return next((one for one in readers if stats_in(one.score).is_from_0_1), None)

    async def _warn_if_overtaken(self) -> None:
        """Nothing can keep a worker of 0.1.0 from starting after the messages were stored."""
        if time.monotonic() < self._next_warning:
            return
        self._next_warning = time.monotonic() + _BETWEEN_WARNINGS
        if older := await self._older_worker():
            log.warning(
                "pid %d on %s runs semel 0.1.0, which does not wait for the messages under %r. "
                "They run now, but later ones may have overtaken them. Check their effects.",
                *(older.pid, older.host, self._name),
            )
