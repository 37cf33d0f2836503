"""Finding a text in what a message leaves behind, however it was encoded or quoted. No I/O."""

import re
import unicodedata
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from itertools import pairwise

from msgspec import Struct
from msgspec.structs import astuple

from semel.errors import UsageError

SHORTEST = 4

_ESCAPES = re.compile(
    r"(?P<units>(?:\\u[0-9a-fA-F]{4})+)|(?P<bytes>(?:(?:\\x|%)[0-9a-fA-F]{2})+)"
    r"|\\U(?P<point>00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})|\\(?P<single>[^0-9a-zA-Z]|[bfnrt])"
)
_CONTROLS = dict(zip("bfnrt", "\b\f\n\r\t", strict=True))
_LAYERS = 4
"""How often a text may have been quoted or compressed, as JSON within JSON within an error is."""
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAGIC = b"\x1f\x8b", b"\x78\x01", b"\x78\x5e", b"\x78\x9c", b"\x78\xda"
_STRIDE = 2**13
"""Compressed bytes to inflate at once. They grow a thousandfold at most."""
_TRAILER = 8


class Search:
    """For one text, in any case. No character in it has a special meaning."""

    def __init__(self, text: str) -> None:
        """Its errors never quote the text."""
        if not isinstance(text, str) or len(text := _folded(text.strip())) < SHORTEST:
            raise UsageError(
                f"the text to look for has under {SHORTEST} characters, so it would match other "
                "people's messages. Give a whole address, name or number."
            )
        self._forms = {text, text.replace(" ", "+")}  # as in a URL's query
        self._overlap = 64 * len(text)
        """Bytes: enough for the text with every character escaped, and then again."""

    def is_in(self, *values: object) -> bool:
        """In text or bytes, or anywhere in a payload."""
        return any(
            self._in_bytes(leaf) if isinstance(leaf, bytes) else self._in_text(str(leaf))
            for leaf in _leaves(values)
        )

    def _in_bytes(self, data: bytes, layers: int = _LAYERS) -> bool:
        if self._in_text(data.decode(errors="replace")):
            return True
        # Without its NULs, UTF-16 reads as Latin-1.
        if (b"\0" in data or not data.isascii()) and self._in_text(
            data.replace(b"\0", b"").decode("latin-1")
        ):
            return True
        pieces = self._inflated(data) if layers and data.startswith(_MAGIC) else ()
        return any(self._in_bytes(piece, layers - 1) for piece in pieces)

    def _in_text(self, text: str) -> bool:
        for _ in range(_LAYERS):
            folded = _folded(text)
            if any(form in folded for form in self._forms):
                return True
            text, count = (
                _ESCAPES.subn(_unescaped, text) if "\\" in text or "%" in text else ("", 0)
            )
            if not count:
                break
        return False

    def _inflated(self, data: bytes) -> Iterator[bytes]:
        """Overlapping pieces of all that can be inflated, even if it is too large or damaged."""
        member, piece = zlib.decompressobj(_GZIP_OR_ZLIB), b""
        # The trailer goes by itself, since a wrong checksum takes its call's output with it.
        trailer = max(len(data) - _TRAILER, 0)
        with suppress(zlib.error):
            for start, end in pairwise([*range(0, trailer, _STRIDE), trailer, len(data)]):
                rest = data[start:end]
                while rest:
                    member = zlib.decompressobj(_GZIP_OR_ZLIB) if member.eof else member
                    piece = piece[-self._overlap :] + member.decompress(rest)
                    rest = member.unused_data
                    yield piece


def _folded(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text.casefold())


def _unescaped(match: re.Match[str]) -> str:
    """What an escape of JSON, of Python or of a URL stands for."""
    if single := match["single"]:
        return _CONTROLS.get(single, single)
    if point := match["point"]:
        return chr(int(point, 16))
    data = bytes.fromhex(re.sub(r"\\[ux]|%", "", match[0]))
    try:
        return data.decode("utf-16-be", "surrogatepass") if match["units"] else data.decode()
    except UnicodeDecodeError:
        return data.decode("latin-1")


def _leaves(value: object) -> Iterator[object]:
    """A map's names count, as they are data. A model's do not."""
    left, seen = [value], {}
    while left:
        if (value := left.pop()) is None or isinstance(value, bool) or id(value) in seen:
            continue
        if isinstance(value, str | bytes | int | float):
            yield value
            continue
        seen[id(value)] = value  # what decode= returns may hold itself
        if isinstance(value, Mapping):
            left += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            left += value
        elif isinstance(value, Struct):
            left += astuple(value)
        elif is_dataclass(value):
            left += [getattr(value, field.name) for field in fields(value)]
        else:
            left += [str(value), *getattr(value, "__dict__", {}).values()]
