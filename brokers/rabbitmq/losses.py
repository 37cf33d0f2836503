"""Ways in which someone else's queue loses messages, each as a warning with its remedy."""

from collections.abc import Iterator, Mapping
from typing import Any

from semel.drivers.text import counted

_DEAD_LETTERING = "or with x-dead-letter-exchange"


def lossy_settings(queue: str, settings: Mapping[str, Any]) -> Iterator[str]:
    def warning(loss: str, remedy: str) -> str:
        return f"queue {queue!r} {loss}. Have its owner declare it {remedy}."

    if settings.get("durable") is False:
        yield warning("is not durable, so a restart of RabbitMQ deletes its messages", "durable")
    if settings.get("auto_delete"):
        yield warning(
            "is auto-delete, so its messages are deleted when the last worker stops or pauses",
            "without auto-delete",
        )
    if expires := settings.get("x-expires"):
        yield warning(
            f"is deleted with its messages after {expires} ms with no worker", "without x-expires"
        )
    if settings.get("x-dead-letter-exchange") is not None:
        return  # What it drops goes where its owner wants it.
    if (ttl := settings.get("x-message-ttl")) is not None:
        yield warning(
            f"drops messages that have waited {ttl} ms", f"without x-message-ttl, {_DEAD_LETTERING}"
        )
    for limit in ("x-max-length", "x-max-length-bytes"):
        if limit in settings and settings.get("x-overflow", "drop-head") == "drop-head":
            yield warning(
                f"drops its oldest messages beyond {limit}={settings[limit]}",
                f"with x-overflow=reject-publish, {_DEAD_LETTERING}",
            )


def unread_delay_queue(queue: str, messages: int) -> str:
    return (
        f"queue {queue!r} holds {counted(messages, 'message')} and has no consumer. Dramatiq keeps "
        "delayed messages and retries there, and only its own workers move them on. "
        f'Run a handler with queue="{queue}", as "Delayed messages" in docs/moving.md shows.'
    )
