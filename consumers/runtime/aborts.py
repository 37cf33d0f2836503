"""A worker's part in `semel abort`: interrupting the handler, and storing the dead letter.

The operator only revokes the claim, after which the message can no longer commit. Its record
becomes dead once it has the envelope, and is the first of any ordering key. Whoever first finds
it so makes that change: the operator, the worker that held the claim, or any other.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from semel.api.definition import Definition
from semel.dedupe.contract import Store
from semel.dedupe.model import ABORTED, REVOKED, Claim, Record, Reschedule
from semel.drivers.text import one_line
from semel.messages.envelope import decode_envelope
from semel.runtime.job import Runtime
from semel.runtime.pipeline import Pipeline

log = logging.getLogger("semel")

_POLL = 1.0
_ERROR = "an operator aborted it. Replay it or discard it."


async def finishable(store: Store) -> list[Record]:
    """The aborted records that can become dead letters now."""

    async def is_first(record: Record) -> bool:
        if record.ordering_key is None:
            return True
        first = await store.ordering.first(record.handler, record.ordering_key)
        return first is not None and first.key == record.key

    return [record for record in await store.unfinished.aborted() if await is_first(record)]


async def finish_aborts(store: Store, app: Definition) -> int:
    """Make dead letters of those, and say how many."""
    finished = 0
    for aborted in await finishable(store):
        for record in await store.records.find([aborted.key]):
            if record.owner == ABORTED and record.envelope:
                dead_letter = _as_dead(app, record, record.envelope)
                finished += sum(await store.records.reschedule([dead_letter]))
    return finished


def _as_dead(app: Definition, record: Record | Claim, envelope: bytes) -> Reschedule:
    """It applies only to a record that has been revoked."""
    names = record.handler, record.message_id, record.content, record.life
    claim = Claim(record.key, REVOKED, *names, ordering_key=record.ordering_key)
    topic, handler = decode_envelope(envelope).raw.topic, app.handlers.get(record.handler)
    skips = bool(record.ordering_key is not None and handler and handler.on_dead == "skip")
    past = record.attempts, 0, record.history
    return Reschedule(
        claim, one_line(topic), envelope, *past, _ERROR, "aborted", leaves_ordering_key=skips
    )


class Aborts:
    """Two loops, as on SQLite a write may wait for the very handler that is to be interrupted."""

    def __init__(self, runtime: Runtime, pipelines: Sequence[Pipeline]) -> None:
        self._runtime = runtime
        self._pipelines = pipelines
        self._held: dict[int, Claim] = {}

    async def interrupt(self) -> None:
        await _repeat(self._interrupt_lost)

    async def finish(self) -> None:
        finish = partial(finish_aborts, self._runtime.store, self._runtime.app)
        await _repeat(partial(self._runtime.reconnector.call, finish))

    async def _interrupt_lost(self) -> None:
        """Only a claim that has outlasted a look is asked about, so quick messages cost nothing."""
        runtime, earlier = self._runtime, self._held
        self._held = runtime.claims.current()
        if not (lasting := [claim for at, claim in self._held.items() if at in earlier]):
            return
        answer = await runtime.reconnector.call(partial(runtime.store.unfinished.lost, lasting))
        # A worker that was declared dead lets its handlers end, so that their steps get results.
        lost = runtime.claims.revoke(answer)
        for run, (_, jobs) in runtime.limiter.runs.items():
            if not run.is_over and any(id(job.claim) in lost for job in jobs):
                about = run.ref.handler, run.ref.message_id
                text = "this worker has lost its claim, as after an abort, and interrupts the run"
                log.warning("handler %r, message %r: %s", *about, text)
                run.aborted = True
                run.deadline.expire_now()
        for claim in lost.values():
            for job in filter(None, (one.delivery_of(claim) for one in self._pipelines)):
                runtime.spawn(self._hand_over(_as_dead(runtime.app, claim, job.encoded())))

    async def _hand_over(self, dead_letter: Reschedule) -> None:
        """Without waiting for the job to end: its handler may ignore the interruption."""
        await self._runtime.claims.reschedule(dead_letter)


async def _repeat(look: Callable[[], Awaitable[object]]) -> None:
    """A slow look is made less often."""
    took = 0.0
    while True:
        await asyncio.sleep(min(_POLL + 10 * took, 5 * _POLL))
        began = time.monotonic()
        await look()
        took = time.monotonic() - began
