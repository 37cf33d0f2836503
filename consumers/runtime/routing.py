"""Which of a queue's handlers gets a message. No I/O.

The topic, or the name of a Celery task, picks the candidates. A lone one gets the message, and its
`when=` may skip it. Of several, exactly one must want it: none of them speaks for the others.
"""

from collections.abc import Iterable

from semel.api.handler import Handler, Queue
from semel.brokers.contract import RawMessage
from semel.brokers.topics import matches
from semel.dedupe.model import Registration
from semel.drivers.text import one_line
from semel.errors import NonRetryable
from semel.messages.celery import task_of
from semel.messages.envelope import Envelope
from semel.messages.limits import Limits
from semel.messages.outcomes import Dead
from semel.runtime.decoding import DecodedMessage
from semel.runtime.deploys import is_task


def route(queue: Queue, envelope: Envelope, limits: Limits) -> DecodedMessage:
    """The message as its handler reads it. Raises `NonRetryable` unless there is just one."""
    candidates = queue.handlers_for(envelope.raw)
    if queue.is_lone(candidates):
        return DecodedMessage(candidates[0], envelope, limits)
    wanted = [one for each in candidates if (one := _if_wanted(each, envelope, limits))]
    if len(wanted) == 1:
        return wanted[0]
    if wanted:
        fault = f"{_names(one.handler for one in wanted)} each want it, and only one may have it"
        raise NonRetryable("no-handler", f"{fault}. Correct their when=, then replay.")
    raise NonRetryable("no-handler", _why_none(queue, envelope.raw, candidates))


def _if_wanted(handler: Handler, envelope: Envelope, limits: Limits) -> DecodedMessage | None:
    decoded = DecodedMessage(handler, envelope, limits)
    try:
        return decoded if decoded.is_wanted() else None
    except NonRetryable as error:  # its dead letter is filed under the queue, so name the handler
        raise NonRetryable(error.reason, f"handler {handler.name!r}: {error}") from error.__cause__


def _why_none(queue: Queue, raw: RawMessage, candidates: list[Handler]) -> str:
    nobody = f"no handler of queue {queue.name!r}"
    if queue.subscription.celery and "task" in raw.headers:
        return (
            f"{nobody} takes task {one_line(repr(task_of(raw)), 200)}. Add an @app.celery_task "
            "for it, then replay; or route the task to a queue that Celery's workers read."
        )
    if candidates:
        return f"{nobody} wants it, by the when= of {_names(candidates)}. Add one, then replay."
    if queue.subscription.celery:
        return (
            f"{nobody} takes it, as it has no header that names its task. "
            "Have the producer use Celery's task_protocol = 2, and send it again."
        )
    return f"{nobody} takes this topic. Add one, then replay."


def _names(handlers: Iterable[Handler]) -> str:
    return " and ".join(repr(one.name) for one in handlers)


def wanted_elsewhere(handler: str, topic: str, of_queue: Iterable[Registration]) -> Dead | None:
    """Why a handler that is alone in this worker may not skip a message, if it may not.

    During a deploy, the handler that wants the message may be in other workers' code only.
    """
    for other in of_queue:
        if other.name != handler and (
            is_task(other) or any(matches(one, topic) for one in other.topics)
        ):
            return Dead(
                "no-handler",
                f"{handler!r} does not want it, and {other.name!r}, which shares queue "
                f"{other.queue!r}, is not in this worker's code. Replay it after the deploy; "
                f"or, if that handler has gone for good, run `semel retire {other.name}`.",
            )
    return None
