"""The broker and store that each run of a crash test gets afresh."""

import asyncio
import re
import secrets
import shutil
from collections.abc import Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from semel.dedupe.formats import scripts_in
from semel.drivers.urls import adapter
from semel.errors import UsageError
from semel.testing.crashes.tables import Table

_KINDS = {
    "postgresql": f"{__name__}_postgres",
    "postgres": f"{__name__}_postgres",
    "sqlite": f"{__name__}_sqlite",
}

T = TypeVar("T")


class ScratchDatabase(Protocol):
    """`schema` is the app's: it says which tables are semel's own."""

    url: str
    store: str
    """The module of the store that runs on it."""

    def sibling(self, name: str, folder: Path, *, may_open: bool) -> "ScratchDatabase":
        """One of the same kind that does not exist yet: on the same server, or in the folder.

        Unless `may_open`, the sibling never connects to this one.
        """

    async def copy(self, original: "ScratchDatabase | None") -> None:
        """Come to exist as a copy, or else empty, in place of an earlier one."""

    async def drop(self) -> None: ...

    async def forget_semel(self, schema: str) -> None:
        """Delete the records and messages that the original held."""

    async def tables(self, schema: str) -> list[Table]: ...


def database_at(url: str) -> ScratchDatabase:
    if url.startswith("redis"):
        raise UsageError(
            "the crash test cannot use Redis as scratch, as it could not keep a handler from the "
            "keys that are there. Name a PostgreSQL database or a SQLite file, or use Harness."
        )
    database: ScratchDatabase = adapter("scratch", url, _KINDS).create(url)
    return database


def semel_tables(store: str) -> set[str]:
    """The names of the store's own tables, without schema or prefix."""
    folder = Path(str(files(store))) / "migrations"
    return set(re.findall(r"create table semel[._](\w+)", "".join(scripts_in(folder).values())))


class Original(NamedTuple):
    url: str
    is_copied: bool = True
    """If not, it is never opened. It only says on which server to make an empty database."""


class Urls(NamedTuple):
    """Where a run works."""

    broker: str
    store: str
    others: Mapping[str, str]
    """A project's other databases, by name."""


class Project(Protocol):
    """A framework whose own settings name the databases, and whose migrations make the tables."""

    @property
    def original(self) -> Original: ...
    @property
    def others(self) -> Mapping[str, Original]: ...
    @property
    def modules(self) -> Sequence[str]: ...

    def enter(self, urls: Urls) -> None:
        """In a run's process, before the app is imported: make it reach these and no others."""

    def prepare(self) -> None:
        """Make and fill the tables that every run starts with."""

    def compared(self, tables: list[Table], urls: Urls) -> list[Table]:
        """The tables, with what only the framework knows of them."""


class _Copies:
    """A template that is prepared once, and the copy of it that each run gets."""

    def __init__(self, original: Original, folder: Path) -> None:
        database, name = database_at(original.url), f"semel_crashtest_{secrets.token_hex(6)}"
        self.original = database if original.is_copied else None
        self.template = database.sibling(f"{name}_template", folder, may_open=original.is_copied)
        self.copy = database.sibling(name, folder, may_open=original.is_copied)


class Scratch:
    """Every run finds the same URLs, so a module may keep those that it read on import."""

    def __init__(self, url: str | None, folder: Path, project: Project | None) -> None:
        given = Original(url) if url else Original("sqlite:///empty.db", is_copied=False)
        store = _Copies(project.original if project else given, folder)
        originals = project.others if project else {}
        others = {name: _Copies(original, folder) for name, original in originals.items()}
        self._all = [store, *others.values()]
        self._queues = folder / "broker"
        broker = f"sqlite:///{self._queues / 'broker.db'}"
        self.urls = Urls(broker, store.copy.url, {n: one.copy.url for n, one in others.items()})
        templates = {name: one.template.url for name, one in others.items()}
        self.templates = Urls(broker, store.template.url, templates)
        self.modules = [type(store.copy).__module__, store.copy.store, "semel.brokers.embedded"]
        """What every run will import."""
        self.modules += project.modules if project else ()

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            for one in self._all:
                stack.callback(_drop, one.template)
                stack.callback(_drop, one.copy)
                wait_for(one.template.copy(one.original))
            yield

    def renew(self) -> None:
        shutil.rmtree(self._queues, ignore_errors=True)
        for one in self._all:
            wait_for(one.copy.copy(one.template))


def _drop(database: ScratchDatabase) -> None:
    wait_for(database.drop())


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """On a thread: the caller's may be running a loop, and Ctrl-C must not leave work half done."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
