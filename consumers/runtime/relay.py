"""Moving the outbox to the broker."""

from functools import partial

import msgspec

from semel.api.events import Kind, MessageRef
from semel.api.policies import Retry, pause_after
from semel.api.unit_of_work import WorkerContext
from semel.brokers.contract import Refusal
from semel.dedupe.model import Queued
from semel.drivers.reconnect import BatchRequest, Reconnector
from semel.drivers.text import one_line
from semel.errors import UnknownError
from semel.messages.envelope import Envelope, decode_envelope
from semel.runtime.services import Services
from semel.runtime.tasks import Sleeper

_POLL = 0.5
_BATCH = 256
_AFTER_REFUSAL = Retry(first=1, cap=60)
_UNREADABLE = Refusal("its envelope was not written by semel. Discard it, and publish it again.")


class Relay:
    def __init__(
        self, services: Services, worker: WorkerContext, broker: Reconnector, sleeper: Sleeper
    ) -> None:
        self._services = services
        self._outbox = worker.store.outbox
        self._worker = worker
        self._store = worker.reconnector
        self._publish = BatchRequest(broker, services.publish)
        self._sleeper = sleeper
        self.is_idle = False

    async def run(self) -> None:
        # A start often follows the fix for what was refused, and a drain must not give up untried.
        await self._store.call(self._outbox.hurry)
        take = partial(self._outbox.take, _BATCH, self._services.lease)
        while True:
            batch = await self._store.call(take)
            self.is_idle = not batch
            await (self._send(batch) if batch else self._sleeper.sleep(_POLL))

    async def listen(self) -> None:
        """Wake for what producers add in their own transactions."""
        while True:
            await self._store.wait(self._outbox.added, self._worker.store.now)
            self._sleeper.wake()

    async def _send(self, batch: list[Queued]) -> None:
        envelopes = list(map(_envelope_of, batch))
        self._emit("relay-taken", batch)
        raw_messages = [envelope.raw for envelope in envelopes if envelope]
        answers = iter(await self._publish(raw_messages) if raw_messages else ())
        sent, refused = [], []
        for queued, envelope in zip(batch, envelopes, strict=True):
            refusal = next(answers) if envelope else _UNREADABLE
            if isinstance(refusal, UnknownError):
                refusal = Refusal(str(refusal))
            if not refusal or (refusal.unrouted and envelope and envelope.drop_if_unrouted):
                sent.append(queued)
                continue
            pause = pause_after(queued.refusals + 1, _AFTER_REFUSAL)
            refused.append((queued.id, one_line(refusal.error), pause))
            self._emit("relay-refused", [queued], refusal.error)
        self._emit("relay-sent", sent)
        # Only now, with the broker's confirmation: a crash before this sends them again.
        await self._store.call(partial(self._outbox.remove, [queued.id for queued in sent]))
        self._emit("relay-removed", sent)
        if refused:
            await self._store.call(partial(self._outbox.refuse, refused))

    def _emit(self, kind: Kind, messages: list[Queued], error: str | None = None) -> None:
        for queued in messages:
            ref = MessageRef("", queued.topic, queued.message_id, queued.refusals + 1)
            self._worker.events.emit(kind, ref, queued if error is None else error)


def _envelope_of(queued: Queued) -> Envelope | None:
    try:
        return decode_envelope(queued.envelope or b"")
    except msgspec.DecodeError:
        return None
