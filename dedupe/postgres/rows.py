"""The contract's values as rows, and back. Many rows travel as one array for each column."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import asyncpg

from semel.dedupe.formats import id_text

T = TypeVar("T")


def columns(rows: Iterable[tuple[Any, ...]]) -> list[tuple[Any, ...]]:
    """Rows as one array a column, for `unnest`."""
    return list(zip(*rows, strict=True))


def value_of(kind: Callable[..., T], row: asyncpg.Record, **more: Any) -> T:
    """Build a value from a row whose columns are named as its fields."""
    return kind(**dict(row, message_id=id_text(row["message_id"])), **more)
