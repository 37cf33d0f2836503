"""A PostgreSQL database as scratch."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TypeAlias
from urllib.parse import urlsplit

import asyncpg
import msgspec

from semel.dedupe.model import StoreOptions
from semel.dedupe.postgres.database import Database as Server
from semel.drivers.scripts import named_scripts
from semel.drivers.urls import redacted
from semel.errors import SemelError, UsageError
from semel.testing.crashes.scratch import ScratchDatabase, semel_tables
from semel.testing.crashes.tables import Table, is_made_up

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

_SQL = named_scripts(Path(__file__).with_suffix(".sql"))
_TIMEOUT = 120


def create(url: str) -> ScratchDatabase:
    return PostgresDatabase(url)


class PostgresDatabase:
    store = "semel.dedupe.postgres"

    def __init__(self, url: str, name: str = "", home: str = "") -> None:
        """A copy has a `name`, and is dropped from `home`, another database on its server."""
        self.url = url
        self._name = name
        self._home = home or url
        self._may_exist = False

    def sibling(self, name: str, folder: Path, *, may_open: bool) -> ScratchDatabase:
        return PostgresDatabase(
            self._at(name), name, self._home if may_open else self._at("postgres")
        )

    def _at(self, name: str) -> str:
        parts = urlsplit(self.url)
        return f"{parts.scheme}://{parts.netloc}/{name}?{parts.query}".removesuffix("?")

    async def copy(self, original: ScratchDatabase | None) -> None:
        # From within the original, since no other session may be in it while it is copied.
        url = original.url if original else self._home
        async with _connected(url) as connection:
            await self._drop(connection)
            template = await connection.fetchval(_SQL["own_name"]) if original else "default"
            self._may_exist = True
            try:
                create = f"create database {self._name} template {template}"
                await connection.execute(create, timeout=_TIMEOUT)
            except asyncpg.ObjectInUseError:
                raise UsageError(
                    f"scratch {redacted(url)} cannot be copied while others are connected "
                    "to it. Close their sessions, or name a database that is not in use."
                ) from None
            except asyncpg.InsufficientPrivilegeError as error:
                raise UsageError(
                    f"scratch {redacted(url)}: {error}. "
                    "Connect as its owner, and grant that user CREATEDB."
                ) from None

    async def drop(self) -> None:
        if self._may_exist:
            async with _connected(self._home) as connection:
                await self._drop(connection)

    async def _drop(self, connection: Connection) -> None:
        drop = f"drop database if exists {self._name} with (force)"
        await connection.execute(drop, timeout=_TIMEOUT)

    async def forget_semel(self, schema: str) -> None:
        names = [f'"{schema}".{name}' for name in semel_tables(self.store) - {"migrations"}]
        async with _connected(self.url) as connection:
            await connection.execute(f"truncate {', '.join(names)}")

    async def tables(self, schema: str) -> list[Table]:
        async with _connected(self.url) as connection:
            found = await connection.fetch(_SQL["tables"], schema, semel_tables(self.store))
            names = {oid: name for oid, _, name in found}
            return [await _table(connection, oid, sql_name, names) for oid, sql_name, _ in found]


async def _table(connection: Connection, oid: int, sql_name: str, names: dict[int, str]) -> Table:
    columns = await connection.fetch(_SQL["columns"], oid)
    links = await connection.fetch(_SQL["references"], oid)
    rows = await connection.fetchval(_SQL["rows"].format(table=sql_name))
    return Table(
        names[oid],
        msgspec.json.decode(rows),
        frozenset(column for column, default, _, auto in columns if auto or is_made_up(default)),
        next((column for column, _, is_key, _ in columns if is_key), None),
        {column: (names[table], target) for column, table, target in links if table in names},
    )


@asynccontextmanager
async def _connected(url: str) -> AsyncIterator[Connection]:
    server = Server(url, StoreOptions("crashtest"))
    server.name = f"scratch {redacted(url)}"
    try:
        connection = await server.connect()
        try:
            yield connection
        finally:
            await connection.close(timeout=5)
    except SemelError:
        raise
    except (OSError, ValueError, asyncpg.PostgresError, asyncpg.InterfaceError) as error:
        raise server.fault(error) from error
