"""From `settings.SEMEL` to the app, and to a system check's error for each wrong setting."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

from django.conf import settings
from django.core import checks
from django.db import DEFAULT_DB_ALIAS, connections

from semel.api.handler import DEFAULTS, build_handler, check_name
from semel.app import App
from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions
from semel.dedupe import store_for
from semel.dedupe.model import StoreOptions
from semel.django.project import DjangoApp, definition_in
from semel.errors import UsageError

_OWN = ("NAME", "DATABASE", "MODULES")
_OF_APP = {name.upper(): name for name in (*(App.__init__.__kwdefaults__ or ()), *DEFAULTS)}
_EXAMPLE = """SEMEL = {"NAME": "shop", "BROKER": "amqp://localhost"}"""


class Problem(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Configuration:
    app: DjangoApp
    modules: tuple[str, ...]
    """Those to import from each installed app."""
    problems: list[Problem]


@cache
def configured() -> Configuration:
    """Wrong settings still give an app, so that Django starts and its checks can report them.

    That app refuses to reach any server.
    """
    given = getattr(settings, "SEMEL", None)
    if not isinstance(given, Mapping):
        fault = "is not set" if given is None else f"is a {type(given).__name__}, not a dict"
        right, problems = {}, [Problem(1, f"SEMEL {fault}. Write it as {_EXAMPLE}.")]
    else:
        wrong = {key: problem for key in given if (problem := _problem_of(key, given[key]))}
        right = {key: value for key, value in given.items() if key not in wrong}
        problems = list(wrong.values())
        if "NAME" not in given:
            text = "SEMEL has no 'NAME'. Name the app, for good: its records and queues carry it."
            problems.append(Problem(2, text))
        if "DATABASE" not in wrong:
            problems += _database_problems(right.get("DATABASE", DEFAULT_DB_ALIAS), given)
    options = {_OF_APP[key]: value for key, value in right.items() if key in _OF_APP}
    app = DjangoApp(
        right.get("NAME", "unnamed"), right.get("DATABASE", DEFAULT_DB_ALIAS), **options
    )
    definition_in(app).refusal = problems[0].text if problems else None
    return Configuration(app, tuple(right.get("MODULES", ["handlers"])), problems)


def check_settings(**details: Any) -> list[Any]:
    return [checks.Error(text, id=f"semel.E{number:03}") for number, text in configured().problems]


def _problem_of(key: object, value: Any) -> Problem | None:
    if not (isinstance(key, str) and key in (*_OWN, *_OF_APP)):
        known = [*_OWN, *_OF_APP]
        choices = get_close_matches(str(key).upper(), known, 1) or known
        return Problem(3, f"SEMEL has no setting {key!r}. Choose from {', '.join(choices)}.")
    try:
        _check_value(key, value)
    except UsageError as error:
        return Problem(4, f"SEMEL[{key!r}]: {error}")
    return None


def _check_value(key: str, value: Any) -> None:
    match key:
        case "NAME":
            check_name(value, "Give one")
        case "DATABASE":
            if not (isinstance(value, str) and value in connections):
                aliases = ", ".join(map(repr, connections))
                raise UsageError(f"DATABASES has no alias {value!r}. Choose from {aliases}.")
        case "MODULES":
            if not (isinstance(value, list | tuple) and all(isinstance(one, str) for one in value)):
                raise UsageError(f"{value!r} is not a list of names. Write it as ['handlers'].")
        case "BROKER" | "STORE" if value is None:
            pass
        case "BROKER" | "STORE" | "EXCHANGE" | "SCHEMA" if not isinstance(value, str):
            raise UsageError(f"it is a {type(value).__name__}. Give a string.")
        case "BROKER":
            broker_for(value, BrokerOptions())
        case "STORE":
            store_for(value, StoreOptions("check")).effects.guest()
        case _:
            option: dict[str, Any] = {_OF_APP[key]: value}
            App("check", **option)
            if _OF_APP[key] in DEFAULTS and key != "BATCH":  # some are checked only with a handler
                options: Any = DEFAULTS | option
                build_handler("check", "check", ("check",), lambda payload: None, options, {})


def _database_problems(alias: str, given: Mapping[str, Any]) -> Iterator[Problem]:
    connection = connections[alias]
    if connection.vendor not in ("postgresql", "sqlite"):
        yield Problem(
            5,
            f"DATABASES[{alias!r}] uses {connection.settings_dict['ENGINE']}, and semel keeps its "
            "records in PostgreSQL or SQLite. Name such a database in SEMEL['DATABASE'].",
        )
    elif connection.vendor != "sqlite" and not (given.get("BROKER") or os.getenv("SEMEL_BROKER")):
        yield Problem(6, "SEMEL has no 'BROKER'. Give the URL of RabbitMQ or Redis.")
