"""Taking over a dead-letter queue or stream that something else filled."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from semel.api.dead_letter import Tally
from semel.api.definition import Definition
from semel.api.events import MessageRef
from semel.api.handler import Queue
from semel.brokers.contract import RawMessage
from semel.brokers.topics import has_wildcard
from semel.dedupe.model import Record
from semel.drivers.text import one_line
from semel.errors import UsageError
from semel.messages.envelope import Envelope, decode_envelope
from semel.messages.outcomes import Dead
from semel.messages.outgoing import check_topic
from semel.messages.producers import producer_id
from semel.operations.selection import Progress, unwatched
from semel.runtime.dead_letters import key_under, unkeyed_dead_letter
from semel.runtime.services import Services

HELD = "the store already has it."


async def take_over(
    services: Services,
    queue: str,
    *,
    handler: str | None = None,
    topic: str | None = None,
    progress: Progress = unwatched,
) -> Tally:
    """Store its messages as unkeyed dead letters, so that a replay deduplicates them."""
    filing = _Filing(services.definition, queue, handler, topic)
    store = await services.migrated_store()
    reader = services.broker.importer(queue)
    added = held = 0
    try:
        while deliveries := await reader.receive():
            dead_letters = [
                dead_letter for one in deliveries for dead_letter in filing.dead_letters(one.raw)
            ]
            new = sum(await store.dead_letters.add(dead_letters))
            await reader.ack(deliveries)  # only now: this deletes them
            added, held = added + new, held + len(dead_letters) - new
            progress(len(deliveries))
    finally:
        await reader.close()
    return Tally(added, {HELD: held} if held else {})


def names_for(queues: Iterable[Queue], raw: RawMessage) -> list[str]:
    """What to file a message under, so that each queue that takes it gets it once."""
    return [queue.name_for(raw) for queue in queues if queue.handlers_for(raw)]


def refiled(app: Definition, dead_letter: Record, name: str) -> Record:
    """An unkeyed dead letter's copy for a handler. Making it twice gives the same key."""
    raw = decode_envelope(dead_letter.envelope or b"").raw
    copy_id = dead_letter.message_id or dead_letter.key.hex()
    return replace(dead_letter, key=key_under(app, name, copy_id, raw), handler=name)


class _Filing:
    """Decides under which handlers a message is kept."""

    def __init__(self, app: Definition, queue: str, handler: str | None, topic: str | None) -> None:
        self._app, self._queue, self._topic = app, queue, topic
        self._chosen = None if handler is None else app.handler(handler)
        self._queues = [Queue([self._chosen])] if self._chosen else app.all_queues()
        if topic is not None:
            check_topic(topic)
        if any(queue in (one.queue, *one.topics) for one in app.handlers.values()):
            raise UsageError(
                f"{queue!r} feeds a handler of this app, and importing would empty it. "
                "Name the dead-letter queue."
            )

    def dead_letters(self, raw: RawMessage) -> Iterator[Record]:
        raw = replace(raw, topic=self._topic_of(raw))
        chosen = self._chosen
        names = names_for(self._queues, raw)
        dead = self._cause(raw) if names else self._unrouted()
        for name in names or [chosen.queue if chosen else one_line(self._queue)]:
            ref = MessageRef(name, raw.topic, producer_id(raw))
            yield unkeyed_dead_letter(self._app, Envelope(raw), ref, dead)

    def _topic_of(self, raw: RawMessage) -> str:
        if self._topic:
            return self._topic
        # A message that recorded no topic comes under the name of the queue that held it.
        topics = self._chosen.topics if self._chosen else ()
        if raw.topic == self._queue and len(topics) == 1 and not has_wildcard(topics[0]):
            return topics[0]
        return raw.topic

    def _cause(self, raw: RawMessage) -> Dead:
        why = raw.headers.get("x-first-death-reason")
        error = f"imported from {self._queue!r}" + (f" ({why})" if why else "")
        return Dead("rejected" if why == "rejected" else "failed", one_line(error))

    def _unrouted(self) -> Dead:
        whose = f"{self._chosen.name!r} does not take" if self._chosen else "no handler takes"
        error = f"imported from {self._queue!r}, and {whose} this topic. Add it, then replay."
        return Dead("no-handler", one_line(error))
