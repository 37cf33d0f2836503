"""What dead letters are grouped by. No I/O.

A cause is read from the stored traceback, which every release has written. So a worker and a
command come to the same one, also for a dead letter that was stored without it.
"""

import hashlib
import re
from typing import NamedTuple, Self

from semel.messages.envelope import failures_in

GROUP_ID = re.compile(r"[0-9a-f]{12}")

# The traceback of an exception group has a margin of bars.
_FRAME = re.compile(r'^[ |]+File "(.+)", line (\d+), in (.+)$', re.MULTILINE)
_EXCEPTION = re.compile(r"^(?: +\| )?([^\W\d][\w.<>]*)(?::|$)", re.MULTILINE)
_TRACEBACK = "Traceback (most recent call last):\n"
_CHAINED = re.compile(r"(?:the following exception|another exception occurred):$", re.MULTILINE)
_LIBRARY = re.compile(r"^<|/(?:site-packages|dist-packages|lib/python[\d.]+t?)/")
_SEMEL = re.compile(r"/semel/(?:api|brokers|dedupe|django|drivers|messages|runtime)/")

_QUOTED = re.compile(r"""(?<!\w)(?:'[^']*'|"[^"]*")""")
_WORD = re.compile(r"\w[\w@.+-]*")
_VARIES = re.compile(r"[\d@]")


class Cause(NamedTuple):
    group: str
    """The id of all dead letters with this handler, reason and cause."""
    exception: str | None = None
    location: str | None = None

    @classmethod
    def parse(cls, stored: str) -> Self:
        return cls(*stored.split(" ", 2))


def cause_of(handler: str, reason: str | None, error: str | None, history: bytes | None) -> str:
    """A `Cause` as the store keeps it. It holds nothing of the message or of the error's text."""
    last = next(reversed(failures_in(history)), None)
    # A message that an operator or the store has made dead may have failed otherwise before.
    origin = _origin(last.traceback or "") if last and last.error == error else ()
    common = origin or [_without_values(error or "", reason or "")]
    digest = hashlib.blake2b(ascii([handler, reason, *common]).encode(), digest_size=6)
    return " ".join([digest.hexdigest(), *origin])


def _origin(traceback: str) -> tuple[str, ...]:
    """The exception's type and the line that raised it, or nothing if no user's code ran."""
    last = traceback.rpartition(_TRACEBACK)[2]
    frames = list(_FRAME.finditer(last))
    # An error from within a library belongs to the line that called the library.
    own = [one for one in frames if not (_LIBRARY.search(one[1]) or _SEMEL.search(one[1]))]
    if not own and (not frames or _SEMEL.search(frames[0][1])):
        return ()
    # A timeout has no frames of its own. It follows those of the handler that it cancelled.
    exception = _EXCEPTION.search(_CHAINED.split(last[frames[-1].end() :])[-1])
    path, line, function = (own or frames)[-1].groups()
    file = path.rpartition("/")[2]  # each deploy may have another folder
    return (exception[1], f"{file}:{line} in {function}") if exception else ()


def _without_values(error: str, reason: str) -> str:
    """The text without what is quoted, or has a digit or an @. A step's name is no value."""
    text = error if reason.startswith("step-") else _QUOTED.sub("#", error)
    return _WORD.sub(lambda word: "#" if _VARIES.search(word[0]) else word[0], text)
