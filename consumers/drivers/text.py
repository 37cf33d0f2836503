"""Other people's text, made safe for a log line, a terminal or a text column."""

import traceback
from types import TracebackType

from semel.errors import SemelError

_LINE = 1000
_TRACEBACK = 6000
_PART = 3000
_PLUMBING = "semel.", "concurrent.futures."


def printable(text: str) -> str:
    """The text on one line, with control characters and lone surrogates spelled as escapes."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def one_line(text: str, limit: int = _LINE) -> str:
    return printable(text[:limit]) + ("..." if len(text) > limit else "")


def describe(error: BaseException) -> str:
    """An error as one bounded line. Those of semel explain themselves; others need their type."""
    try:
        text = str(error)
    except Exception:
        text = ""
    if not isinstance(error, SemelError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return one_line(text)


def traceback_of(error: BaseException) -> str:
    """The end of the error's traceback, which is where the cause is."""
    parts = traceback.format_exception(type(error), error, frames_of(error))
    # A long message must leave room for the frames.
    text = "".join(f"{part[:_PART]}...\n" if len(part) > _PART else part for part in parts)
    text = text[-_TRACEBACK:]
    return "\n".join(map(printable, text.splitlines()))


def frames_of(error: BaseException) -> TracebackType | None:
    """Its traceback from the first frame of the user's code, if there is such a frame."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(_PLUMBING):
        frames = frames.tb_next
    return frames or error.__traceback__


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
