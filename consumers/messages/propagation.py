"""The headers that go from a message to all that its handler publishes and logs. No I/O."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from semel.brokers.contract import RawMessage
from semel.brokers.raw_messages import is_plain
from semel.errors import NonRetryable, UsageError
from semel.messages import codecs
from semel.messages.limits import Limits
from semel.messages.producers import CLOUD_EVENT, ID_HEADERS, unwrap_cloud_event

_NEVER = {
    **dict.fromkeys(ID_HEADERS, "identifies a message, so those published would be duplicates"),
    **dict.fromkeys(("compression", "content_encoding"), "says how to read one message's body"),
    **dict.fromkeys(("CC", "BCC", "x-death"), "is part of how RabbitMQ routes one message"),
}


def checked_names(propagate: Iterable[str]) -> tuple[str, ...]:
    is_list = isinstance(propagate, Iterable) and not isinstance(propagate, str | Mapping)
    names = tuple(propagate) if is_list else ("",)
    if not all(isinstance(name, str) and name and name.isprintable() for name in names):
        raise UsageError(
            f"propagate={propagate!r} is not valid. "
            'Give a list of header names, such as ["correlation_id"].'
        )
    for name in _NEVER.keys() & names:
        raise UsageError(f"propagate: the header {name!r} {_NEVER[name]}. Leave it out.")
    return names


def propagated_by(names: Sequence[str], limits: Limits, raw: RawMessage) -> dict[str, Any]:
    if codecs.media_type(raw.content_type) == CLOUD_EVENT:  # its headers are in its body
        with suppress(NonRetryable):
            raw = unwrap_cloud_event(raw, codecs.inflate(raw, limits), limits)
    headers = raw.headers
    return {name: headers[name] for name in names if name in headers and is_plain(headers[name])}


def shared_by(members: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Those that have one value in all members of a batch."""
    return dict(pair for pair in members[0].items() if all(pair in one.items() for one in members))
