"""Scratch databases: making copies, and reading a user's tables from them."""

import re
from importlib.resources import files
from pathlib import Path
from typing import Protocol

from semel.dedupe.formats import scripts_in
from semel.drivers.urls import adapter
from semel.errors import UsageError
from semel.testing.crashes.tables import Table

_KINDS = {
    "postgresql": f"{__name__}.postgres",
    "postgres": f"{__name__}.postgres",
    "sqlite": f"{__name__}.sqlite",
}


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
    if url.startswith(("redis://", "rediss://")):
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
