"""The messages of a crash test, from a file or from dicts."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from semel.brokers.contract import RawMessage
from semel.drivers.text import one_line
from semel.errors import SemelError, UsageError
from semel.messages import codecs
from semel.messages.json_file import JsonFile
from semel.messages.limits import Limits
from semel.testing.scratch_worker import raw_message_for

_FORM = 'Write each message as {"topic": "orders.paid", "id": "m-1", "payload": {...}}.'


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    topic: str
    payload: Any
    id: str | int | msgspec.UnsetType | None = msgspec.UNSET
    headers: dict[str, Any] | None = None
    content_type: str | None = None


def raw_messages_in(
    messages: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
) -> dict[str, RawMessage]:
    """Each by a name for where it stands."""
    entries: Iterable[tuple[str, object]]
    if isinstance(messages, str | os.PathLike):
        subject, entries = os.fspath(messages), _read(os.fspath(messages))
    elif isinstance(messages, Mapping):
        raise UsageError("messages is a single dict. Pass a list of them.")
    else:
        subject = "messages"
        entries = ((f"messages[{index}]", entry) for index, entry in enumerate(messages))
    raw_messages = {
        place: _raw(entry, place, f"message-{number}")
        for number, (place, entry) in enumerate(entries, 1)
    }
    if not raw_messages:
        raise UsageError(f"{subject}: there are no messages. {_FORM}")
    return raw_messages


def _read(path: str) -> Iterator[tuple[str, bytes]]:
    longest = Limits().max_body
    try:
        with io.FileIO(0 if path == "-" else path, closefd=path != "-") as stream:
            file = JsonFile(stream, path, None, longest)
            yield from ((f"{path}, {file.unit} {number}", line) for number, line in file)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a JSON Lines file of messages.") from None
    except SemelError as error:
        fault, _, _ = str(error).rpartition(". ")  # its remedy is for `semel publish`
        raise UsageError(f"{fault}. {_FORM}") from None


def _decoded(line: bytes) -> _Entry:
    entry = msgspec.convert(codecs.from_json(line), _Entry)
    if not entry.content_type:  # as written, so that a decimal never passes through a float
        entry.payload, entry.content_type = codecs.members(line)["payload"], codecs.JSON
    return entry


def _raw(given: object, place: str, default_id: str) -> RawMessage:
    try:
        entry = _decoded(given) if isinstance(given, bytes) else msgspec.convert(given, _Entry)
        id = default_id if entry.id is msgspec.UNSET else entry.id
        return raw_message_for(entry.topic, entry.payload, id, entry.headers, entry.content_type)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place}: {one_line(str(error), 200)}. {_FORM}") from None
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
