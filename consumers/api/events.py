"""The one stream of events that logs, metrics, traces and the test kit all listen to."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, TypeAlias, get_args

from msgspec import Struct

Milestone: TypeAlias = Literal[
    "received",  # identified, and about to be claimed
    "enqueued",  # it waits in the store to be claimed; for a tick, the detail is its time
    "claimed",  # the detail is the RawMessage that will run
    "wrote",  # a statement ran in the handler's transaction
    "step-intended",  # for the three of a step, the detail is its name
    "step-acted",
    "step-logged",
    "handled",  # the handler returned, and the commit is next; the detail is what it published
    "settled",  # the detail is the Outcome, which is durable
    "acknowledged",  # the detail is the RawMessage
    "relay-taken",  # here and below, the detail is the Queued
    "relay-sent",
    "relay-removed",
    "relay-refused",  # the detail is the broker's error
]
"""A crash leaves something else behind after each of these than before it."""

Kind: TypeAlias = Literal[
    Milestone,
    "opened",  # about to be read, so the ref is only its queue; the detail is the RawMessage
    "began",  # the handler is called next; for a batch, the detail is its RawMessages
    "publishing",  # the detail is the RawMessage, whose headers may still be added to
    "step-began",  # the detail is its name
    "step-ended",  # for this and the next two, the detail is the exception, if any
    "raised",  # the run failed, or the handler's transaction did not commit
    "narrowed",  # a batch's run failed, and its members go on apart; the detail is the exception
    "dropped",  # the claim was lost, or its task cancelled, so "settled" will not follow
]
"""One message's events come in one `contextvars` context, or in a copy that its handler made.

A batch has one "began" and one "handled" for each run, in the context of its first member.
"""

log = logging.getLogger("semel")


class MessageRef(Struct, frozen=True, gc=False):
    """The message that an event is about. For one in the outbox, `handler` is empty."""

    handler: str
    topic: str
    message_id: str | None
    attempt: int = 0
    propagated: Mapping[str, Any] | None = None
    """Those of its headers that the app's `propagate` names."""

    def __hash__(self) -> int:
        return hash((self.handler, self.topic, self.message_id, self.attempt))


Listener: TypeAlias = Callable[[Kind, MessageRef, Any], None]

handling: ContextVar[MessageRef | None] = ContextVar("semel.handling", default=None)
"""The message whose handler is running in this task or thread."""


class Events:
    """Listeners are called in line, before the runtime takes its next step, and cannot fail it."""

    def __init__(self) -> None:
        self._listeners: dict[Kind, list[Listener]] = {kind: [] for kind in get_args(Kind)}

    def listen(self, listener: Listener, *kinds: Kind) -> None:
        """Hear these kinds of event, or every milestone."""
        for kind in kinds or get_args(Milestone):
            self._listeners[kind].append(listener)

    def emit(self, kind: Kind, ref: MessageRef, detail: Any = None) -> None:
        for listener in self._listeners[kind]:
            try:
                listener(kind, ref, detail)
            except Exception as error:
                _report(error)


@contextmanager
def unfailing() -> Iterator[None]:
    """Treat the body as a listener."""
    try:
        yield
    except Exception as error:
        _report(error)


_reported: set[type[Exception]] = set()


def _report(error: Exception) -> None:
    """What fails for one message will for all, so only the first of a kind is an error."""
    level = logging.DEBUG if type(error) in _reported else logging.ERROR
    _reported.add(type(error))
    log.log(level, "monitoring failed; messages are not affected", exc_info=error)
