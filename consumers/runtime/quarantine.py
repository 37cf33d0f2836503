"""Keeping a message that kills its process from taking others with it.

A crash counts against a message only once it has a record, but `decode=`, `when=` and selector
functions run before that. And each crash returns every prefetched message to the broker, which may
drop them at its delivery limit. So a redelivered message is stored and acknowledged before any of
the user's code sees it, and then runs from the store.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial

from semel.api.events import MessageRef
from semel.api.handler import Queue, unread_name
from semel.dedupe.model import Claim, ClaimRequest
from semel.messages.identity import unread_key
from semel.messages.outcomes import RUNS_ALONE, Dead
from semel.messages.producers import producer_id
from semel.runtime.job import Job, Runtime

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


class Quarantine:
    def __init__(self, runtime: Runtime, queue: Queue) -> None:
        self._runtime = runtime
        self._queue = queue
        self._name = unread_name(queue.name)
        self._ordering_key = _UNREAD if queue.subscription.ordered else None
        self._last_redelivery = time.monotonic()

    async def screen(self, jobs: list[Job]) -> AsyncIterator[list[Job]]:
        """The jobs in parts, each when it may be handled. Some are marked to be stored unread."""
        unread = [job for job in jobs if job.has_come_back]
        if unread:
            self._last_redelivery = time.monotonic()
        if not self._queue.reads_with_user_code:
            unread = []  # though an earlier deploy may have left some in the store
        if unread and self._ordering_key:  # with all before them, to keep the order
            unread = jobs[: jobs.index(unread[-1]) + 1]
        if stored := list(map(self._mark_unread, unread)):
            jobs = [job for job in jobs if not job.request]
            yield unread
            await asyncio.gather(*stored)
        while jobs and self._ordering_key and await self._has_unread():
            await asyncio.sleep(_POLL)
        yield jobs

    async def wait_for_redeliveries(self) -> None:
        """Wait until a crash would return no message for a second time, where that may drop it."""
        while self._queue.subscription.foreign and not self._runtime.limiter.stopping:
            if time.monotonic() > self._last_redelivery + _TO_STORE:
                return
            await asyncio.sleep(_POLL)

    @asynccontextmanager
    async def reading(self, claim: Claim) -> AsyncIterator[bool]:
        """Around reading a stored message: a crash meanwhile counts against it, and no other.

        Gives False if the worker is stopping. The store then keeps the message for the next.
        """
        limiter, claims = self._runtime.limiter, self._runtime.claims
        async with AsyncExitStack() as stack:
            if claim.crashes >= RUNS_ALONE:
                await stack.enter_async_context(limiter.alone())
            if claim.crashes and not limiter.stopping:
                await claims.count_crashes(claim)
                stack.push_async_callback(claims.count_crashes, claim, False)
            yield not limiter.stopping

    def _mark_unread(self, job: Job) -> asyncio.Future[None]:
        raw, queue = job.envelope.raw, self._queue.name
        id = producer_id(raw)
        key = unread_key(self._runtime.app.name, queue, id, raw)
        job.ref = MessageRef(self._queue.name_for(raw), raw.topic, id)
        job.request = ClaimRequest(key, self._name, id or "", None, b"", self._ordering_key)
        return job.turn_ended()

    async def _has_unread(self) -> bool:
        first = partial(self._runtime.store.ordering.first, self._name, _UNREAD)
        return await self._runtime.reconnector.call(first) is not None
