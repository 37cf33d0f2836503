"""What a deploy has changed about the handlers, and whether that is safe. No I/O.

A record is found by its handler's name and its message's id. A change to either makes old messages
new, and a change of queue or topic leaves messages where no worker reads them.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import product

import msgspec
from msgspec import Struct

from semel.api.handler import A_FUNCTION, Handler
from semel.brokers.topics import overlap
from semel.dedupe.model import Registration

Binding = tuple[str, str]
"""A queue that semel declared, and a topic that feeds it."""

_EFFECTS = {
    "id": "If it gives other ids than before, copies of earlier messages take effect again.",
    "content": "Copies of earlier messages may become conflicts, and a message whose run was "
    "interrupted gets other default idempotency keys.",
    "decode": "If it gives other values than before, copies of earlier messages may not be "
    "recognised.",
    "order_by": "New messages may overtake those that already wait in the store.",
}


class Details(Struct, frozen=True, omit_defaults=True):
    """A stored format. A field may be added, with a default; none may be renamed or removed."""

    reading: dict[str, str] | None = None
    """None if the handler last ran on 0.1.0."""
    stale: list[Binding] = []


def details_of(registration: Registration) -> Details:
    packed = registration.details
    return msgspec.msgpack.decode(packed, type=Details) if packed else Details()


def with_details(registration: Registration, details: Details) -> Registration:
    return msgspec.structs.replace(registration, details=msgspec.msgpack.encode(details))


class Deploy:
    """The app's handlers, beside those that the store remembers."""

    def __init__(self, handlers: Mapping[str, Handler], known: Iterable[Registration]) -> None:
        self._handlers = handlers
        self._known = {registration.name: registration for registration in known}
        self._kept = [(new, old) for new in handlers.values() if (old := self._known.get(new.name))]

    def refusals(self, accepted: Collection[str] = ()) -> Iterator[str]:
        """The changes that would let old messages take effect again."""
        yield from self._renames()
        moves = *self._new_queues(), *self._moved_topics(), *self._moved_messages()
        for name, fault in (*self._new_ids(), *moves):
            if name not in accepted:
                yield (
                    f"handler {name!r} {fault}. Undo that; or, once no such message can come, "
                    f"run `semel setup --accept {name}`."
                )

    def warnings(self) -> Iterator[str]:
        for new, old in self._kept:
            before = details_of(old).reading
            if before is None and new.id:
                yield (
                    f"handler {new.name!r} last ran on semel 0.1.0, which did not record its id=. "
                    f"{_EFFECTS['id']}"
                )
            for option, effect in _EFFECTS.items():
                if before is not None and before.get(option) != new.fingerprints.get(option):
                    yield f"handler {new.name!r} has another {option}= than before. {effect}"
            for queue, topic in self.stale_bindings(new.name):
                yield (
                    f"handler {new.name!r} no longer reads topic {topic!r} from queue {queue!r}, "
                    f"which still gets its messages. Run `semel unbind {new.name}`."
                )
        # No backlog grows for these, so nothing else would tell of what they have left.
        queues = {one.queue for one in self._handlers.values()}
        for name, old in self._known.items():
            if name not in self._handlers and (is_task(old) or old.queue in queues):
                yield (
                    f"handler {name!r} of queue {old.queue!r} is not in this code, so its messages "
                    "that wait in the store, for an eta or a retry, will not run here. If it has "
                    f"gone for good, run `semel retire {name}`."
                )

    def stale_bindings(self, name: str) -> list[Binding]:
        """Those that were declared for the handler, and that nothing in the app reads now."""
        if not (old := self._known.get(name)):
            return []
        declared = [] if old.foreign else product([old.queue], old.topics)
        read = {(one.queue, topic) for one in self._handlers.values() for topic in one.topics}
        return sorted({*details_of(old).stale, *declared} - read)

    def registrations(self) -> Iterator[Registration]:
        for name, one in self._handlers.items():
            registration = Registration(name, one.topics, one.queue, one.foreign, one.ttl)
            yield with_details(
                registration, Details(dict(one.fingerprints), self.stale_bindings(name))
            )

    def _renames(self) -> Iterator[str]:
        added = [one for name, one in self._handlers.items() if name not in self._known]
        gone = [one for name, one in self._known.items() if name not in self._handlers]
        for new, old in product(added, gone):
            if _meet(new.topics, old.topics) or _are_rivals(new, old):
                yield (
                    f"handler {new.name!r} is new on a topic of {old.name!r}, which has gone, and "
                    f'would handle old messages again. If you renamed it, pass name="{old.name}"; '
                    f"if not, run `semel retire {old.name}`."
                )

    def _new_ids(self) -> Iterator[tuple[str, str]]:
        for new, old in self._kept:
            if (before := details_of(old).reading) is None:
                continue
            was, now = _source_of_ids(before), _source_of_ids(new.fingerprints)
            if was != now:
                yield (
                    new.name,
                    f"now takes its ids from {now}, and took them from {was}, so a copy of an "
                    "earlier message would take effect again",
                )

    def _new_queues(self) -> Iterator[tuple[str, str]]:
        for new, old in self._kept:
            if new.queue != old.queue:
                yield (
                    new.name,
                    f"has moved from queue {old.queue!r} to {new.queue!r}, so messages may be "
                    "left in the first, or come again from the second after their ttl",
                )

    def _moved_topics(self) -> Iterator[tuple[str, str]]:
        for new, old in product(self._handlers.values(), self._known.values()):
            had = known.topics if (known := self._known.get(new.name)) else ()
            keeps = kept.topics if (kept := self._handlers.get(old.name)) else ()
            gained = [topic for topic in new.topics if topic not in had]
            listed = (*old.topics, *(topic for _, topic in details_of(old).stale))
            dropped = [topic for topic in listed if not _meet([topic], keeps)]
            if new.name != old.name and (known or kept) and _meet(gained, dropped):
                yield (
                    new.name,
                    f"takes over a topic of {old.name!r}, and would handle again what that "
                    "one has handled",
                )

    def _moved_messages(self) -> Iterator[tuple[str, str]]:
        """A message moves between rivals only if both have changed what they take."""
        for new, old in product(self._handlers.values(), self._known.values()):
            kept, before = self._handlers.get(old.name), self._known.get(new.name)
            if new.name == old.name or not ((before or kept) and _are_rivals(new, old)):
                continue
            was_rival = before and (
                is_task(before) or is_task(old) or _meet(before.topics, old.topics)
            )
            takes_no_more = was_rival and _chooses_as_before(new, before)
            if not (takes_no_more or _chooses_as_before(kept, old)):
                yield (
                    new.name,
                    f"may now get messages of queue {new.queue!r} that {old.name!r} got before, "
                    "and would handle a copy of an earlier one again",
                )


def is_task(registration: Registration) -> bool:
    return "task" in (details_of(registration).reading or ())


def _are_rivals(new: Handler, old: Registration) -> bool:
    """Whether only `when=` can tell their messages apart."""
    is_mixed = bool(new.task) != is_task(old)
    return new.queue == old.queue and (is_mixed or _meet(new.topics, old.topics))


def _chooses_as_before(now: Handler | None, before: Registration | None) -> bool:
    if not (now and before) or (reading := details_of(before).reading) is None:
        return False
    return all(reading.get(one) == now.fingerprints.get(one) for one in ("when", "task"))


def _meet(topics: Iterable[str], others: Iterable[str]) -> bool:
    return any(overlap(*pair) for pair in product(topics, others))


def _source_of_ids(reading: Mapping[str, str]) -> str:
    """All functions count as one, since an edit to a function may well keep its results."""

    def kind(option: str, default: str) -> str:
        given = reading.get(option, default)
        return A_FUNCTION if given.startswith(A_FUNCTION) else given

    source = kind("id", "the producer")
    if source == "by_content":
        source = f"a hash of {kind('content', 'the payload')}"
    # A selector's ids count for one topic, and a task's topic is its name, not its routing key.
    return f"{source} of task {reading['task']}" if {"id", "task"} <= reading.keys() else source
