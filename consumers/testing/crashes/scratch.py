"""The broker and store that each run of a crash test gets afresh."""

import asyncio
import re
import secrets
import shutil
from collections.abc import Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any, Protocol, TypeVar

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

    def sibling(self, name: str, folder: Path) -> "ScratchDatabase":
        """One of the same kind that does not exist yet: on the same server, or in the folder."""

    async def copy(self, original: "ScratchDatabase") -> None:
        """Come to exist as a copy, in place of an earlier one."""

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


class Scratch:
    """Every run finds the same URLs, so a module may keep those that it read on import."""

    def __init__(self, url: str | None, folder: Path) -> None:
        empty = folder / "empty.db"
        empty.touch()
        self._original = database_at(url or f"sqlite:///{empty}")
        name = f"semel_crashtest_{secrets.token_hex(6)}"
        self._template = self._original.sibling(f"{name}_template", folder)
        self._copy = self._original.sibling(name, folder)
        self._queues = folder / "broker"
        self.broker = f"sqlite:///{self._queues / 'broker.db'}"
        self.store = self._copy.url
        self.template = self._template.url
        self.modules = [type(self._copy).__module__, self._copy.store, "semel.brokers.embedded"]
        """What every run will import."""

    @contextmanager
    def in_use(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(lambda: wait_for(self._template.drop()))
            stack.callback(lambda: wait_for(self._copy.drop()))
            wait_for(self._template.copy(self._original))
            yield

    def renew(self) -> None:
        shutil.rmtree(self._queues, ignore_errors=True)
        wait_for(self._copy.copy(self._template))


def wait_for(work: Coroutine[Any, Any, T]) -> T:
    """On a thread: the caller's may be running a loop, and Ctrl-C must not leave work half done."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, work).result()
