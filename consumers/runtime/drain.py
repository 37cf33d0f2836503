"""Knowing when nothing is left to do."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from semel.api.handler import Queue
from semel.dedupe.model import Counts, Record
from semel.drivers.reconnect import Reconnector
from semel.drivers.text import counted, one_line
from semel.errors import SemelError
from semel.monitoring.counters import stats_in
from semel.runtime.aborts import finishable
from semel.runtime.services import Services

log = logging.getLogger("semel")

_PAUSE = 0.1
_TO_REDELIVER = 3.0
"""The least seconds for a broker to notice that a dead worker's connection is silent."""


class Stuck(SemelError):
    """All that is left needs an operator."""


class _Moving(Exception):
    """Something is left that will move by itself."""


class Drain:
    def __init__(
        self,
        services: Services,
        queues: Sequence[Queue],
        store: Reconnector,
        broker: Reconnector,
        progress: Callable[[], int | None],
        due_only: bool,
    ) -> None:
        """`progress` is None while the worker is busy, else a number that all work changes."""
        self._services = services
        self._queues = queues
        self._store = store
        self._broker = broker
        self._progress = progress
        self._due_only = due_only
        self._orphaned: dict[str, list[Record]] = {}
        self._orphaned_since = 0.0
        self._has_told_of_timers = False
        self._hides_held = False
        """Whether the broker leaves out of its count the messages that workers hold."""

    async def wait(self) -> None:
        """Return once nothing is left, or raise `Stuck` once nothing that is left can move."""
        # Work moves between broker, worker and outbox, so one look at each can miss it in transit.
        earlier = None
        while (look := await self._look()) is None or look != earlier:
            earlier = look
            await asyncio.sleep(_PAUSE)
        if stuck := look[1] + await self._judge_orphans():
            raise Stuck(" ".join(stuck))

    async def _look(self) -> tuple[int, list[str]] | None:
        """The worker's progress and what is stuck; None if anything is still moving."""
        progress, store = self._progress(), self._services.store
        if progress is None:
            return None
        controls, _ = await self._store.call(store.flow_control.read)
        paused = {name for name, control in controls.items() if control.paused}
        try:
            held = [(queue, await self._in_broker(queue, paused)) for queue in self._queues]
            counts = await self._store.call(store.handlers.counts)
            stuck = [text for _, texts in held for text in texts]
            stuck += await self._in_store(counts, paused)
            stuck += await self._in_outbox()
            await self._await_orphans(counts, [queue for queue, texts in held if not texts])
        except _Moving:
            return None
        return (progress, list(dict.fromkeys(stuck))) if progress == self._progress() else None

    async def _in_broker(self, queue: Queue, paused: set[str]) -> list[str]:
        if not queue.is_in_broker:
            return []
        backlog = await self._broker.call(
            partial(self._services.broker.backlog, queue.subscription)
        )
        self._hides_held |= bool(backlog and backlog.unacknowledged is None)
        if backlog and backlog.ready is None:
            return [
                f"the broker does not let this user count queue {queue.subscription.queue!r}, so "
                "it may hold more. Grant the user the configure permission on it."
            ]
        if not (backlog and (backlog.ready or backlog.unacknowledged)):
            return []
        if holding := [name for name in queue.names_in_store if name in paused]:
            return list(map(_is_paused, holding))
        raise _Moving

    async def _in_store(self, counts: Mapping[str, Counts], paused: set[str]) -> list[str]:
        stuck = []
        if any(one.aborting for one in counts.values()):
            about_to_die = await self._store.call(partial(finishable, self._services.store))
            if about_to_die:
                raise _Moving
        for name in (name for queue in self._queues for name in queue.names_in_store):
            left = counts.get(name, Counts())
            if name in paused:
                stuck += [_is_paused(name)] if left.running or left.waiting else []
            elif left.running:
                raise _Moving
            elif left.waiting > left.behind:
                has_due = partial(self._services.store.handlers.has_due, name)
                if not self._due_only or await self._store.call(has_due):
                    raise _Moving
            elif left.behind:
                stuck.append(
                    f"handler {name!r} has {counted(left.behind, 'message')} blocked by dead "
                    "letters with the same ordering key. See `semel dlq list`."
                )
        return stuck

    async def _await_orphans(self, counts: Mapping[str, Counts], empty: list[Queue]) -> None:
        """A broker may hide what a silent worker holds, so it gets time to deliver that again."""
        orphaned = {
            name: await self._store.call(partial(self._services.store.orphans.of, name))
            for queue in empty
            for name in queue.names_in_store
            if counts.get(name, Counts()).orphaned
        }
        if orphaned != self._orphaned:
            self._orphaned, self._orphaned_since = orphaned, time.monotonic()
        patience = max(self._services.lease / 2, _TO_REDELIVER)
        if orphaned and time.monotonic() < self._orphaned_since + patience:
            raise _Moving

    async def _judge_orphans(self) -> list[str]:
        """A worker may hold a message without its claim, as when it stops or has lost its lease."""
        stuck, in_doubt = [], self._orphaned and self._hides_held
        members = await self._store.call(self._services.store.workers.members) if in_doubt else []
        others = [one for one in members if one.process != self._services.process]
        for name, orphans in self._orphaned.items():
            if any(name in one.handlers and stats_in(one.score).is_busy for one in others):
                log.warning(
                    "handler %r has %s, unless a busy worker has the message. See `semel status`.",
                    *(name, counted(len(orphans), "orphaned claim")),
                )
            else:
                stuck.append(describe_orphans(name, len(orphans)))
        return stuck

    async def _in_outbox(self) -> list[str]:
        outbox = self._services.store.outbox
        counts = await self._store.call(outbox.counts)
        if counts.due > counts.refused + counts.behind:
            raise _Moving
        if not self._due_only and counts.size > counts.refused + counts.behind:
            await self._tell_of_timers()
            raise _Moving
        first_refused = partial(outbox.page, 0, 1000, refused=True)
        if not (refused := await self._store.call(first_refused) if counts.refused else []):
            return []
        topics = one_line(", ".join(sorted({repr(queued.topic) for queued in refused})), 200)
        return [
            f"the outbox holds messages for {topics} that the broker does not take: "
            f"{refused[0].error} See `semel outbox list`."
        ]

    async def _tell_of_timers(self) -> None:
        if self._has_told_of_timers:
            return
        timers = self._services.store.outbox.timers
        if soonest := await self._store.call(lambda: anext(timers(1), None)):
            self._has_told_of_timers = True
            log.info(
                "only timers are left, and the next is due at %s. "
                "With --due-only, the drain would end now.",
                f"{soonest.timer_at:%Y-%m-%d %H:%M:%S} UTC",
            )


def describe_orphans(handler: str, count: int) -> str:
    return (
        f"handler {handler!r} has {counted(count, 'orphaned claim')}: no worker has the message, "
        "and the broker does not deliver it again. A failover of the store may have lost commits. "
        f"Run `semel orphans {handler}`."
    )


def _is_paused(handler: str) -> str:
    return f"handler {handler!r} is paused with messages left. Run `semel resume {handler}`."
