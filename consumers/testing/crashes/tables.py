"""A user's tables, less what the database makes up: serial ids, random ids and times. No I/O."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

_MADE_UP = re.compile(
    r"\b(nextval|now|current_(timestamp|date|time)|localtime\w*|\w+_timestamp|unixepoch)\b"
    r"|\b(date|time|datetime|julianday)\(\)|\b\w*(random|uuid)\w*\(",
    re.IGNORECASE,
)
_DEPTH = 3
"""How many references are followed from a row. They may form a long chain, or a circle."""


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[dict[str, Any]]
    made_up: frozenset[str]
    """The columns that the database fills."""
    key: str | None
    """Its primary key, if that is one column."""
    references: dict[str, tuple[str, str | None]]
    """By column: the table that its foreign key names, and the column unless it is the key."""

    def within(self, database: str) -> "Table":
        """Named apart from the tables of other databases."""
        references = {
            column: (f"{database}.{table}", key) for column, (table, key) in self.references.items()
        }
        return replace(self, name=f"{database}.{self.name}", references=references)


def is_made_up(default: str | None) -> bool:
    return bool(default and not default.startswith("'") and _MADE_UP.search(default))


class Tables:
    """Shows a reference to a made-up id as the row that it leads to.

    `by_name` also takes `invoice_id` for a reference to `invoices`, with no foreign key to say so.
    """

    def __init__(self, tables: Sequence[Table], *, by_name: bool) -> None:
        self._tables = {table.name: table for table in tables}
        self._indexes: dict[tuple[str, str], dict[str, dict[str, Any]]] = {}
        self._named = {
            name: (table.name, table.key)
            for table in tables
            if by_name and table.key in table.made_up
            for name in _names_for(table.name)
        }

    def rows(self) -> dict[str, list[dict[str, Any]]]:
        return {
            name: [self._row(table, row, _DEPTH) for row in table.rows]
            for name, table in self._tables.items()
        }

    def resolved(self, value: Any, depth: int = _DEPTH) -> Any:
        """Any value, such as a payload, with the references that its names suggest followed."""
        if isinstance(value, dict):
            return {name: self._field(name, item, None, depth) for name, item in value.items()}
        if isinstance(value, list):
            return [self.resolved(item, depth) for item in value]
        return value

    def _row(self, table: Table, row: dict[str, Any], depth: int) -> dict[str, Any]:
        return {
            column: self._field(column, value, table.references.get(column), depth)
            for column, value in row.items()
            if column not in table.made_up or column in table.references
        }

    def _field(self, name: str, value: Any, target: tuple[str, Any] | None, depth: int) -> Any:
        target = target or self._named.get(_plain(name))
        if not (target and (table := self._tables.get(target[0]))):
            return self.resolved(value, depth)
        column = target[1] or table.key or ""
        is_stable = column not in table.made_up and column not in table.references
        if is_stable or not (row := self._index(table, column).get(str(value))):
            return value
        return {table.name: self._row(table, row, depth - 1) if depth else "..."}

    def _index(self, table: Table, column: str) -> dict[str, dict[str, Any]]:
        if (table.name, column) not in self._indexes:
            self._indexes[table.name, column] = {str(row[column]): row for row in table.rows}
        return self._indexes[table.name, column]


def _names_for(table: str) -> Iterable[str]:
    name = _plain(table.rpartition(".")[2])
    stems = {name, name.removesuffix("s"), name.removesuffix("es"), re.sub("ies$", "y", name)}
    return (stem + suffix for stem in stems for suffix in ("", "id"))


def _plain(name: str) -> str:
    return name.lower().replace("_", "")
