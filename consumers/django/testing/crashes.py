"""The Django project under a crash test: each of its databases is replaced by a scratch one."""

import json
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from django.apps import apps
from django.conf import settings
from django.core import mail
from django.core.management import CommandError, call_command
from django.db import connections
from django.test.utils import setup_test_environment

from semel.django.project import definition_in, url_of
from semel.drivers.sqlite import path_of
from semel.errors import UsageError
from semel.processes.loading import DJANGO_APP, load_app
from semel.testing.crashes.report import MAIL
from semel.testing.crashes.scratch import Original, Urls
from semel.testing.crashes.tables import Table

_MADE_UP = {getattr(uuid, name, uuid.uuid4) for name in ("uuid1", "uuid4", "uuid7")}


@dataclass(frozen=True)
class DjangoProject:
    original: Original
    others: Mapping[str, Original]
    alias: str
    mirrors: Mapping[str, str]
    """Each alias that stands for another in tests, such as a replica."""
    fixtures: Sequence[str]
    modules = (__name__, "semel.django.apps")

    def enter(self, urls: Urls) -> None:
        """Before Django is set up, since that runs the project's own code."""
        scratch = {self.alias: urls.store, **urls.others}
        for alias, database in settings.DATABASES.items():
            if url := scratch.get(self.mirrors.get(alias, alias)):
                _point(database, url)
            else:  # a kind that has no scratch copy
                database["ENGINE"] = "django.db.backends.dummy"
        setup_test_environment(debug=False)
        mail.outbox = _Mail(_mail_file(urls))

    def prepare(self) -> None:
        for alias in (self.alias, *self.others):
            call_command("migrate", database=alias, run_syncdb=True, verbosity=0)
        try:
            if self.fixtures:
                call_command("loaddata", *self.fixtures, database=self.alias, verbosity=0)
        except CommandError as error:
            raise UsageError(f"--fixture: {error} Name it as for `manage.py loaddata`.") from None
        connections.close_all()

    def compared(self, tables: list[Table], urls: Urls) -> list[Table]:
        """Without the ids that models make up, and with the mail that was sent."""
        made_up = {
            model._meta.db_table: {
                field.column
                for field in model._meta.concrete_fields
                if callable(field.default) and field.default in _MADE_UP
            }
            for model in apps.get_models()
        }
        file = _mail_file(urls)
        sent = list(map(json.loads, file.read_text().splitlines())) if file.exists() else []
        return [
            *(replace(one, made_up=one.made_up.union(made_up.get(one.name, ()))) for one in tables),
            Table(MAIL, sent, frozenset(), None, {}),
        ]


def create(scratch: str | None, fixtures: Sequence[str]) -> DjangoProject:
    """In the process that starts the test. It reads the settings, and connects to nothing."""
    definition = definition_in(load_app(DJANGO_APP))
    own = definition.connection()
    if scratch and not scratch.replace("postgres:", "postgresql:").startswith(f"{own.vendor}:"):
        raise UsageError(
            f"scratch is not of the kind of DATABASES[{own.alias!r}], which is {own.display_name}. "
            "Name such a database, or none."
        )
    mirrors, empty = {}, {}
    for one in connections.all():
        if mirrored := one.settings_dict["TEST"]["MIRROR"]:
            mirrors[one.alias] = mirrored
        elif one.vendor in ("postgresql", "sqlite") and one is not own:
            empty[one.alias] = Original(url_of(one), is_copied=False)
    original = Original(scratch or definition.store or url_of(own), is_copied=bool(scratch))
    return DjangoProject(original, empty, own.alias, mirrors, fixtures)


def _point(database: dict[str, Any], url: str) -> None:
    if url.startswith("sqlite:"):
        database["NAME"] = str(path_of(url))
        return
    parts = urlsplit(url)
    given = {"host": parts.hostname, "port": parts.port, "user": parts.username}
    given |= {"password": parts.password}
    named = {name: unquote(str(value)) for name, value in given.items() if value}
    named |= {name: value for name, value in parse_qsl(parts.query) if name in given}
    database |= {name.upper(): value for name, value in named.items()} | {"NAME": parts.path[1:]}
    for name in ("dbname", "database"):  # which would win over NAME
        database.get("OPTIONS", {}).pop(name, None)


def _mail_file(urls: Urls) -> Path:
    """Beside the broker, and so as new for each trial."""
    return path_of(urls.broker).with_name("mail.jsonl")


class _Mail(list[Any]):
    """Django's `mail.outbox`, which a SIGKILL does not empty."""

    def __init__(self, file: Path) -> None:
        self._file = file

    def append(self, message: Any) -> None:
        sent = {"to": message.recipients(), "subject": message.subject, "body": message.body}
        with self._file.open("a") as file:
            print(json.dumps(sent, default=str), file=file)
