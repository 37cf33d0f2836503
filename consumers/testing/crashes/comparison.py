"""Whether two runs ended the same. No I/O.

A run's end state is plain values: `tables`, `published`, `dead_letters` and `observed`. A *place*
in it is a path of names; lists add nothing to a path, and their order is not compared.
"""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache
from typing import Any, TypeAlias

import orjson

from semel.operations.jsonable import jsonable
from semel.testing.crashes.run import Ending
from semel.testing.crashes.tables import Tables

Place: TypeAlias = tuple[str, ...]

_ANY_NAME = "*"
_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d")
_SKEW = 2.0
"""Seconds by which a reading of the clock may fall outside the test."""


@dataclass(frozen=True)
class Difference:
    place: str
    value: str
    """As JSON."""
    expected: int
    found: int
    """How many times the value is there."""


class Baseline:
    """How two undisturbed runs ended, as the measure for all others."""

    def __init__(self, first: Ending, second: Ending, ignore: Sequence[str], began: float) -> None:
        # A name can suggest a reference where there is none, so a match either way is a match.
        views = [_View(first, second, ignore, began, by_name) for by_name in (False, True)]
        best = min(views, key=lambda view: len(view.varying))
        self._views = [view for view in views if len(view.varying) == len(best.varying)]
        self.varying = sorted(".".join(place) for place in best.varying)
        """The places where the two differ. Values there are counted, but not compared."""
        self.disagreement = best.disagreement
        self.is_usable = not self.differences(second)

    def differences(self, ending: Ending) -> list[Difference]:
        return min((view.differences(ending) for view in self._views), key=len)


class _View:
    """One way to read end states: with or without the references that only names suggest."""

    def __init__(
        self, first: Ending, second: Ending, ignore: Sequence[str], began: float, by_name: bool
    ) -> None:
        self._ignore = tuple(ignore)
        self._began = began
        self._by_name = by_name
        self.varying: set[Place] = set()
        self._renamed: set[Place] = set()
        one, other = self._state(first), self._state(second)
        self.disagreement = _differences(one, other)
        self._find_varying([one], [other], ())
        self._expected = self._masked(one, ())

    def differences(self, ending: Ending) -> list[Difference]:
        return _differences(self._expected, self._masked(self._state(ending), ()))

    def _state(self, ending: Ending) -> Any:
        tables = Tables(ending.tables, by_name=self._by_name)
        dead_letters = [
            {"handler": one.handler, "id": one.message_id, "reason": one.reason}
            for one in ending.dead_letters
        ]
        state = {
            "tables": jsonable(tables.rows()),
            "published": tables.resolved(jsonable(ending.published)),
            "dead_letters": dead_letters,
            "observed": tables.resolved(jsonable(ending.observed)),
        }
        return self._comparable(state, "")

    def _comparable(self, value: Any, place: str) -> Any:
        """Without what the user ignores, and without readings of the clock."""
        if isinstance(value, dict):
            return {
                name: self._comparable(item, f"{place}.{name}")
                for name, item in value.items()
                if not _is_ignored(f"{place}.{name}", self._ignore)
            }
        if isinstance(value, list):
            return [self._comparable(item, place) for item in value]
        is_recent = any(self._began - _SKEW < at < time.time() + _SKEW for at in _as_times(value))
        return "(clock)" if is_recent else value

    def _find_varying(self, ones: list[Any], others: list[Any], place: Place) -> None:
        ones, others = list(_spread(ones)), list(_spread(others))
        if Counter(map(_json, ones)) == Counter(map(_json, others)):
            return
        if not all(isinstance(each, dict) for each in (*ones, *others)):
            self.varying.add(place)
        elif (names := set().union(*ones)) == set().union(*others):
            for name in names:
                self._find_varying(_named(ones, name), _named(others, name), (*place, name))
        else:  # such as charges by their random keys
            self.varying.add(place)
            self._renamed.add(place)
            self._find_varying(_values(ones), _values(others), (*place, _ANY_NAME))

    def _masked(self, value: Any, place: Place) -> Any:
        if isinstance(value, list):
            return [self._masked(item, place) for item in value]
        if isinstance(value, dict) and place in self._renamed:
            return [self._masked(item, (*place, _ANY_NAME)) for item in value.values()]
        if place in self.varying:
            return "(varies)"
        if isinstance(value, dict):
            return {name: self._masked(item, (*place, name)) for name, item in value.items()}
        return value


@cache
def _is_ignored(place: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(place, f"*.{pattern}") for pattern in patterns)


def _as_times(value: Any) -> list[float]:
    """The Unix times that a value could stand for."""
    if isinstance(value, int | float):
        return [value / unit for unit in (1, 1e3, 1e6, 1e9)]
    if isinstance(value, str) and _TIME.match(value):
        with suppress(ValueError, OverflowError):
            read = datetime.fromisoformat(value)
            return [read.timestamp(), read.replace(tzinfo=read.tzinfo or UTC).timestamp()]
    return []


def _differences(expected: Any, found: Any) -> list[Difference]:
    ones, others = Counter(_lines(expected, ())), Counter(_lines(found, ()))
    changed = sorted(line for line in ones | others if ones[line] != others[line])
    return [Difference(*line, ones[line], others[line]) for line in changed]


def _lines(value: Any, place: Place) -> Iterator[tuple[str, str]]:
    """Each item of the outermost lists, and each value that is in none."""
    if isinstance(value, dict):
        for name, item in value.items():
            yield from _lines(item, (*place, name))
    else:
        for item in value if isinstance(value, list) else [value]:
            yield ".".join(place), _json(item)


def _spread(values: list[Any]) -> Iterator[Any]:
    for value in values:
        yield from _spread(value) if isinstance(value, list) else [value]


def _named(dicts: list[dict[str, Any]], name: str) -> list[Any]:
    return [each[name] for each in dicts if name in each]


def _values(dicts: list[dict[str, Any]]) -> list[Any]:
    return [value for each in dicts for value in each.values()]


def _json(value: Any) -> str:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()
