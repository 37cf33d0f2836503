"""The new ids under which operators have replayed messages, such as with `--as-id`. No I/O.

A producer knows nothing of a new id, and may send its message again under the old one. So the store
keeps a note for the old id. It is a stored format: a list of `Alias`, as msgpack.
"""

from collections.abc import Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from semel.api.definition import Definition
from semel.dedupe.model import Record
from semel.errors import NonRetryable
from semel.messages.envelope import Envelope
from semel.messages.identity import unkeyed_key
from semel.runtime.decoding import DecodedMessage
from semel.runtime.routing import route


class Alias(Struct, frozen=True):
    message_id: str
    """The new one."""
    contents: list[bytes]
    """The message's content hashes: as it was replayed, and as it came if it was edited."""


def note_key(app: str, handler: str, old_id: str) -> bytes:
    return unkeyed_key(app, handler, old_id, "\0aliases", b"")


def aliases_in(notes: Sequence[Record]) -> list[Alias]:
    histories = (note.history for note in notes if note.history)
    return [one for each in histories for one in msgspec.msgpack.decode(each, type=list[Alias])]


def new_id_of(content: bytes, notes: Sequence[Record]) -> str | None:
    return next((one.message_id for one in aliases_in(notes) if content in one.contents), None)


def as_replayed(app: Definition, filed_under: str, envelope: Envelope) -> DecodedMessage:
    """A dead letter as its handler would read it. Raises `NonRetryable` if the app has none."""
    for queue in app.all_queues():
        if filed_under in queue.names_in_store:
            return route(queue, envelope, app.limits)
    raise NonRetryable(
        "no-handler", f"the app has no handler {filed_under!r}. Name the app that has it."
    )


def delivered_content(app: Definition, filed_under: str, envelope: Envelope) -> bytes:
    """The content hash of a message before any edit, even if it has no id. Empty if unreadable."""
    if envelope.original is not None:
        return envelope.original
    try:
        decoded = as_replayed(app, filed_under, replace(envelope, assigned_id="any"))
        return decoded.identify().content or b""
    except NonRetryable:
        return b""
