"""Knowing when nothing is left to do."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from semel.api.handler import Queue
from semel.dedupe.model import Counts
from semel.drivers.reconnect import Reconnector
from semel.drivers.text import counted, one_line
from semel.errors import SemelError
from semel.runtime.services import Services

_PAUSE = 0.1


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

    async def wait(self) -> None:
        """Return once nothing is left, or raise `Stuck` once nothing that is left can move."""
        # Work moves between broker, worker and outbox, so one look at each can miss it in transit.
        earlier = None
        while (look := await self._look()) is None or look != earlier:
            earlier = look
            await asyncio.sleep(_PAUSE)
        if stuck := look[1]:
            raise Stuck(" ".join(stuck))

    async def _look(self) -> tuple[int, list[str]] | None:
        """The worker's progress and what is stuck; None if anything is still moving."""
        progress, store = self._progress(), self._services.store
        if progress is None:
            return None
        brakes, _ = await self._store.call(store.flow_control.read)
        paused = {name for name, brake in brakes.items() if brake.paused}
        try:
            stuck = [
                text for queue in self._queues for text in await self._in_broker(queue, paused)
            ]
            stuck += await self._in_store(await self._store.call(store.handlers.counts), paused)
            stuck += await self._in_outbox()
        except _Moving:
            return None
        return (progress, list(dict.fromkeys(stuck))) if progress == self._progress() else None

    async def _in_broker(self, queue: Queue, paused: set[str]) -> list[str]:
        if not queue.is_in_broker:
            return []
        backlog = await self._broker.call(
            partial(self._services.broker.backlog, queue.subscription)
        )
        if not (backlog and (backlog.ready or backlog.unacknowledged)):
            return []
        if holding := [name for name in queue.names_in_store if name in paused]:
            return list(map(_is_paused, holding))
        raise _Moving

    async def _in_store(self, counts: Mapping[str, Counts], paused: set[str]) -> list[str]:
        stuck = []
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
                    f"handler {name!r} has {counted(left.behind, 'message')} held behind dead "
                    "letters. See `semel status`, then replay or discard those."
                )
        return stuck

    async def _in_outbox(self) -> list[str]:
        outbox = self._services.store.outbox
        counts = await self._store.call(outbox.counts)
        if (counts.due if self._due_only else counts.size) > counts.refused + counts.behind:
            raise _Moving
        first_refused = partial(outbox.page, 0, 1000, refused=True)
        if not (refused := await self._store.call(first_refused) if counts.refused else []):
            return []
        topics = one_line(", ".join(sorted({repr(queued.topic) for queued in refused})), 200)
        return [
            f"the outbox holds messages for {topics} that the broker does not take: "
            f"{refused[0].error} See `semel outbox list`."
        ]


def _is_paused(handler: str) -> str:
    return f"handler {handler!r} is paused with messages left. Run `semel resume {handler}`."
