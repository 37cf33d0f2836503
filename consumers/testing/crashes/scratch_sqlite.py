"""A SQLite file as scratch."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from semel.drivers.scripts import named_scripts
from semel.drivers.sqlite import path_of
from semel.errors import UsageError
from semel.testing.crashes.scratch import ScratchDatabase, semel_tables
from semel.testing.crashes.tables import Table, is_made_up

_SQL = named_scripts(Path(__file__).with_suffix(".sql"))


def create(url: str) -> ScratchDatabase:
    return SqliteDatabase(url)


class SqliteDatabase:
    store = "semel.dedupe.sqlite"

    def __init__(self, url: str) -> None:
        self.url = url
        self._path = path_of(url)

    def sibling(self, name: str, folder: Path, *, may_open: bool) -> ScratchDatabase:
        # In a folder of its own, with the store's second file and both their logs.
        return SqliteDatabase(f"sqlite:///{folder / name / 'store.db'}")

    async def copy(self, original: ScratchDatabase | None) -> None:
        await self.drop()
        self._path.parent.mkdir()
        if not original:
            self._path.touch()
            return
        try:
            source = sqlite3.connect(f"{path_of(original.url).as_uri()}?mode=ro", uri=True)
            with closing(source), closing(sqlite3.connect(self._path)) as copy:
                source.execute(_SQL["tables"]).fetchall()  # `backup` would wait for ever on a lock
                source.backup(copy)
        except sqlite3.Error as error:
            raise UsageError(
                f"scratch {original.url}: {error}. Name a SQLite file that holds your tables."
            ) from None

    async def drop(self) -> None:
        shutil.rmtree(self._path.parent, ignore_errors=True)

    async def forget_semel(self, schema: str) -> None:
        with closing(sqlite3.connect(self._path)) as connection, connection:
            for name in semel_tables(self.store) - {"migrations"}:
                connection.execute(f"delete from {_quoted(f'{schema}_{name}')}")

    async def tables(self, schema: str) -> list[Table]:
        own = {f"{schema}_{name}" for name in semel_tables(self.store)}
        with closing(sqlite3.connect(self._path)) as connection:
            names = [name for (name,) in connection.execute(_SQL["tables"]) if name not in own]
            return [_table(connection, name) for name in sorted(names)]


def _table(connection: sqlite3.Connection, name: str) -> Table:
    columns = connection.execute(_SQL["columns"], {"table": name}).fetchall()
    links = connection.execute(_SQL["references"], {"table": name}).fetchall()
    rows = connection.execute(f"select * from {_quoted(name)}")
    names = [column for column, *_ in rows.description]
    return Table(
        name,
        [dict(zip(names, row, strict=True)) for row in rows],
        frozenset(column for column, default, _, auto in columns if auto or is_made_up(default)),
        next((column for column, _, is_key, _ in columns if is_key), None),
        {column: (table, target) for column, table, target in links},
    )


def _quoted(name: str) -> str:
    return '"{}"'.format(name.replace('"', '""'))
