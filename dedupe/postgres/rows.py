"""The contract's values as rows, and back. Many rows travel as one array for each column."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import asyncpg

from semel.dedupe.formats import id_text
from semel.dedupe.model import Record

T = TypeVar("T")


def columns(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Rows as one array a column, for `unnest`."""
    return list(zip(*rows, strict=True))


def as_read(letters: Sequence[Record]) -> tuple[list[Any], list[Any]]:
    """What a change must match, lest a letter has died again since. In key order, for the locks."""
    ordered = sorted(letters, key=lambda letter: letter.key)
    return [one.key for one in ordered], [one.changed_at for one in ordered]


def value_of(kind: Callable[..., T], row: asyncpg.Record, **more: Any) -> T:
    """Build a value from a row whose columns are named as its fields."""
    return kind(**dict(row, message_id=id_text(row["message_id"])), **more)
