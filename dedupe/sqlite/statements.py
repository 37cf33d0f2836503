"""A user's SQL, as SQLite's driver needs it. No I/O."""

import re
import sqlite3
from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any
from uuid import UUID

from semel.errors import UsageError

_QUOTED = r"""'[^']*'|"[^"]*"|`[^`]*`|\[[^]]*]|--[^\n]*|/\*.*?\*/"""
_PARAMETER = re.compile(rf"{_QUOTED}|(?<!\w)\$(\d+)(::)?", re.DOTALL)


def bound(statement: str, args: Sequence[Any]) -> Sequence[Any] | dict[str, Any]:
    """To SQLite `$1` is a name: given a sequence, it would bind `$2, $1` the wrong way round."""
    names, args = _names(statement), list(map(_bindable, args))
    if not names:
        return args
    if len(args) != len(names):
        raise sqlite3.ProgrammingError(
            f"the statement takes {len(names)} arguments, and {len(args)} were given"
        )
    return dict(zip(names, args, strict=True))


def _bindable(value: Any) -> Any:
    if isinstance(value, Decimal):
        # As text it would compare as greater than any sum, and as a float it would be rounded.
        raise UsageError(
            "SQLite has no exact decimals. Pass whole cents, or str(value) for a text column; "
            "or test on PostgreSQL, with Harness(store=) or crashtest --scratch."
        )
    return str(value) if isinstance(value, UUID) else value


@lru_cache(maxsize=1024)
def _names(statement: str) -> tuple[str, ...]:
    highest = 0
    for number, cast in _PARAMETER.findall(statement):
        if cast:
            raise UsageError(f"SQLite has no ${number}::type. Write cast(${number} as type).")
        highest = max(highest, int(number or 0))
    return tuple(str(number + 1) for number in range(highest))


def split(script: str) -> Iterator[str]:
    """A script's statements. The driver's own `executescript` would commit before it began."""
    statement = ""
    for piece in re.split(r"(?<=;)", script):
        statement += piece
        if sqlite3.complete_statement(statement):
            yield statement
            statement = ""
    if statement.strip():
        yield statement
