"""Where other producers put a message's id, and how a CloudEvent wraps its data. No I/O."""

import base64
from collections.abc import Mapping
from typing import Any
from uuid import UUID

import msgspec
import orjson

from semel.brokers.contract import RawMessage
from semel.brokers.raw_messages import is_plain
from semel.errors import NonRetryable
from semel.messages import codecs
from semel.messages.limits import Limits

CLOUD_EVENT = "application/cloudevents+json"
_CLOUD_EVENT_PREFIXES = ("ce-", "cloudEvents_", "cloudEvents:")
ID_HEADERS = ("id", "_watermill_message_uuid", *(f"{each}id" for each in _CLOUD_EVENT_PREFIXES))
"""Those that `producer_id` may take an id from."""


def producer_id(raw: RawMessage) -> str | None:
    """The id by the first convention that gives one."""
    headers = raw.headers
    in_headers = headers and (
        _cloud_event_id(headers)
        or id_text(headers.get("_watermill_message_uuid"))
        or ("task" in headers and id_text(headers.get("id")))  # Celery
    )
    # The property comes late because some clients fill it at random on each send.
    return in_headers or raw.message_id or raw.position or None


def id_text(value: Any) -> str | None:
    """A string, integer, UUID or tuple of those as an id; None for anything else, or for empty."""
    if isinstance(value, str):
        return (
            value if value.isascii() else value.encode(errors="backslashreplace").decode()
        ) or None
    if isinstance(value, int | UUID) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, tuple) and value:
        parts = [None if isinstance(part, tuple) else id_text(part) for part in value]
        return orjson.dumps(parts).decode() if all(parts) else None
    return None


def unwrap_cloud_event(raw: RawMessage, body: bytes, limits: Limits) -> RawMessage:
    """A structured CloudEvent as the binary one that says the same."""
    event = codecs.parse(body, "json", limits)
    try:
        headers = {
            f"ce-{name}": event[name] for name in event if name not in ("data", "data_base64")
        }
        content_type = str(event.get("datacontenttype") or "application/octet-stream")
        # Serializers write the member that is not in use as null, or as empty.
        value, encoded = event.get("data"), event.get("data_base64")
        if encoded or (encoded is not None and value is None):
            data = base64.b64decode(encoded, validate=True)
        elif isinstance(value, str) and is_plain(value) and not _is_json(event):
            data = value.encode()
        else:
            data, content_type = codecs.members(body).get("data", b"null"), codecs.JSON
    except (TypeError, ValueError, AttributeError, LookupError):
        raise NonRetryable(
            "undecodable",
            "the body is not a structured CloudEvent. Correct the producer or its content type.",
        ) from None
    return msgspec.structs.replace(
        raw, body=data, content_type=content_type, headers=raw.headers | headers
    )


def _is_json(event: Mapping[str, Any]) -> bool:
    return codecs.syntax_of(event.get("datacontenttype")) == "json"


def _cloud_event_id(headers: Mapping[str, Any]) -> str | None:
    for prefix in _CLOUD_EVENT_PREFIXES:
        if f"{prefix}specversion" in headers:
            # An event's id is unique only within its source.
            return id_text((headers.get(f"{prefix}source"), headers.get(f"{prefix}id")))
    return None
