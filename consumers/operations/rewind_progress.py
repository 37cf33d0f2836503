"""How far a rewind has come. It is kept as the handler's bookmark, which is otherwise unused."""

import shlex
from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct

from semel.dedupe.model import Bookmark


class RewindProgress(Struct, frozen=True):
    """A stored format. A field may be added, with a default; none may be renamed or removed."""

    to: str
    """As it was given. An age means another time whenever it is read."""
    since: datetime | None
    resumes: bool
    """Whether the handler ran when the rewind began."""
    cutoff: datetime | None = None
    """When the handler had come to rest. Nothing is changed before this is stored, and a record
    that is done later is never forgotten."""


def progress_in(bookmark: Bookmark | None) -> RewindProgress | None:
    with suppress(msgspec.DecodeError):  # that of a schedule, or of a rewind that has ended
        return msgspec.msgpack.decode(bookmark.data if bookmark else b"", type=RewindProgress)
    return None


def describe_unfinished(handler: str, to: str) -> str:
    return (
        f"handler {handler!r} is in the middle of a rewind. If no command is still at it, "
        f"finish it with `semel rewind {handler} --to {shlex.quote(to)}`."
    )
