"""A file of messages: JSON Lines, or one document. Each message is kept as it was written."""

import io
import re
from collections.abc import Iterator
from itertools import chain, count
from pathlib import PurePath
from typing import Literal, TypeAlias

import msgspec

from semel.errors import SemelError
from semel.messages import codecs

Layout: TypeAlias = Literal["lines", "array"]

_LARGEST_DOCUMENT = 128 * 2**20
_SPACE = " \t\n\ufeff"  # files that were joined with `cat` keep their BOMs


class BadFile(SemelError):
    """The file cannot be split into messages."""


class JsonFile:
    def __init__(
        self, stream: io.RawIOBase, name: str, layout: Layout | None, longest: int
    ) -> None:
        """A line over `longest` bytes is cut a little past that, for the caller to refuse."""
        # Bytes that are not UTF-8 pass as surrogates, to be refused with their line's number.
        self._text = io.TextIOWrapper(io.BufferedReader(stream), "utf-8-sig", "surrogateescape")
        self._name = name
        self._layout = layout
        self._longest = longest
        self.unit = "line"
        """What the numbers count."""

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        lines = self._lines()
        number, first = next(lines, (0, ""))
        if not first:
            return iter(())
        opening = "" if self._layout == "lines" else first.strip(_SPACE)
        head = [(number, first)]
        if self._layout == "array" or (opening.startswith("[") and not _is_json(opening)):
            return self._items(number, self._rest(first))
        if opening == "{":
            return iter([(number, self._rest(first))])
        if opening.startswith("["):
            if not (second := next(lines, None)):
                self._refuse_if_named_lines()
                return self._items(number, _body(first))
            head.append(second)
        return ((number, self._cut(line)) for number, line in chain(head, lines))

    def _lines(self) -> Iterator[tuple[int, str]]:
        for number in count(1):
            if not (line := self._text.readline(self._longest + 2)):
                return
            if line.strip(_SPACE) or self._is_cut(line):
                yield number, line
            while self._is_cut(line):
                line = self._text.readline(self._longest + 2)

    def _is_cut(self, line: str) -> bool:
        return len(line) > self._longest and not line.endswith("\n")

    def _cut(self, line: str) -> bytes:
        """A cut line keeps its spaces, or its start could pass for a whole message."""
        return line.encode(errors="surrogateescape") if self._is_cut(line) else _body(line)

    def _rest(self, first: str) -> bytes:
        rest = self._text.read(_LARGEST_DOCUMENT)
        if len(first) + len(rest) > _LARGEST_DOCUMENT:
            raise BadFile(
                f"{self._name}: a single JSON document is read whole, and this one is over "
                f"{_LARGEST_DOCUMENT >> 20} MiB. Give one message on each line: jq -c '.[]'."
            )
        return _body(first + rest)

    def _items(self, first_line: int, document: bytes) -> Iterator[tuple[int, bytes]]:
        try:
            items = codecs.members(document)
            if not isinstance(items, list):
                raise ValueError("it is an object")
        except (ValueError, msgspec.DecodeError, RecursionError) as error:
            offset = re.search(r" \(byte (\d+)\)$", str(error))
            line = first_line + document.count(b"\n", 0, int(offset[1]) if offset else None)
            raise BadFile(
                f"{self._name}, line {line}: not one JSON array ({error}). "
                "Fix it, or pass --format lines if each line is a message."
            ) from None
        self.unit = "item"
        return enumerate(items, 1)

    def _refuse_if_named_lines(self) -> None:
        if PurePath(self._name).suffix.lower() in (".jsonl", ".ndjson"):
            raise BadFile(
                f"{self._name}: its only line is an array. Pass --format lines to send that as "
                "one message, or --format array to send its items."
            )


def _body(text: str) -> bytes:
    return text.strip(_SPACE).encode(errors="surrogateescape")


def _is_json(text: str) -> bool:
    try:
        codecs.members(_body(text))
    except (ValueError, msgspec.DecodeError, RecursionError):
        return False
    return True
