"""The store as a whole: its roles, its format and its settings."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from semel.dedupe.formats import listing, pending, scripts_in
from semel.dedupe.model import StoreOptions
from semel.dedupe.postgres.contents import PostgresContents
from semel.dedupe.postgres.database import Connection, Database, ddl_lock
from semel.dedupe.postgres.effects import PostgresEffects
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.dedupe.postgres.records import PostgresRecords
from semel.dedupe.postgres.roles import (
    PostgresDeadLetters,
    PostgresHandlers,
    PostgresOrphans,
    PostgresOutbox,
    PostgresSchedules,
    PostgresSteps,
    PostgresTables,
    PostgresUnfinished,
    PostgresWorkers,
)
from semel.dedupe.sql_outbox import ordered
from semel.dedupe.sql_roles import SqlFlowControls
from semel.drivers.creation import never_set_up
from semel.errors import UsageError

_MIGRATIONS = Path(__file__).parent / "migrations"
_LOCAL = ("off", "local")


class PostgresStore:
    def __init__(self, url: str, options: StoreOptions) -> None:
        self._db = database = Database(url, options)
        self._sql = database.scripts(__file__)
        tables = PostgresTables(database)
        self.records = PostgresRecords(database)
        self.effects = PostgresEffects(database)
        self.dead_letters = PostgresDeadLetters(tables)
        self.unfinished = PostgresUnfinished(tables)
        self.ordering = PostgresOrdering(database)
        self.flow_control = SqlFlowControls(tables)
        self.steps = PostgresSteps(tables)
        self.outbox = PostgresOutbox(tables)
        self.schedules = PostgresSchedules(tables)
        self.workers = PostgresWorkers(tables)
        self.orphans = PostgresOrphans(tables)
        self.contents = PostgresContents(database)
        self.handlers = PostgresHandlers(tables)
        self._may_create = True

    def forbid_creation(self) -> None:
        self._may_create = False

    async def migrate(self) -> None:
        async with self._db.borrow("control") as connection:
            if wrong := self._wrong_encoding(await connection.fetchval(self._sql["encoding"])):
                raise UsageError(wrong[0])
            if not await self._pending(connection):
                return
        async with self._db.transaction("setup", ddl_lock()) as connection:
            for script in await self._pending(connection):
                await connection.execute(script)

    def _wrong_encoding(self, encoding: str) -> list[str]:
        if encoding in ("UTF8", "SQL_ASCII"):  # the second keeps any bytes as they are
            return []
        return [
            f"{self._db.name}: the database's encoding is {encoding}, which cannot hold every "
            "topic and error. Move it, with pg_dump, to one created with encoding 'UTF8'."
        ]

    async def _pending(self, connection: Connection) -> list[str]:
        schema = self._db.options.schema
        [(has_schema, has_tables)] = await connection.fetch(self._sql["exists"], schema)
        if not has_tables and not self._may_create:
            raise never_set_up(self._db.name, f"has no table {schema}.migrations")
        rows = await connection.fetch(self._sql["applied"]) if has_tables else []
        applied = {row["number"]: row["oldest_semel"] for row in rows}
        scripts = pending(self._db.name, applied, scripts_in(_MIGRATIONS))
        scripts = [self._db.in_schema(script) for script in scripts]
        return scripts if has_schema else [f"create schema {self._db.schema}", *scripts]

    def schema(self) -> str:
        scripts = self._db.in_schema(listing(scripts_in(_MIGRATIONS)))
        return f"create schema if not exists {self._db.schema};\n\n{scripts}"

    async def diagnose(self) -> list[str]:
        [(encoding,)] = await self._db.fetch(self._sql["encoding"])
        [replication] = await self._db.fetch(self._sql["replication"])
        findings = [
            f"{name} is off, so a crash of the server can undo commits whose messages were "
            f"acknowledged. Set {name} = on."
            for (name,) in await self._db.fetch(self._sql["switched_off"])
        ]
        findings += _replication_findings(*replication)
        return self._wrong_encoding(encoding) + [f"{self._db.name}: {one}" for one in findings]

    async def now(self) -> datetime:
        [row] = await self._db.fetch(self._sql["now"])
        now: datetime = row[0]
        return now

    async def advance(self, seconds: float) -> None:
        await self._db.fetch(self._sql["advance"], self._db.app, seconds, ordered(self._db.app))

    async def close(self) -> None:
        self.outbox.close()
        await self._db.close()


def _replication_findings(
    is_standby: bool, names: str, level: str, shown: str, standbys: int, synchronous: int
) -> Iterator[str]:
    if is_standby:
        yield "this server is a standby, which takes no writes. List the primary in the URL too."
        return
    loss = "a failover can lose commits whose messages were acknowledged"
    if standbys and not names:
        yield (
            f"the standbys are asynchronous, so {loss}. Name them in the primary's "
            "synchronous_standby_names, as in 'ANY 1 (*)'."
        )
    if names and not synchronous and level not in _LOCAL:
        yield (
            f"no standby in synchronous_standby_names, {names!r}, is connected, so every commit "
            "waits. Start one, or correct that setting."
        )
    if names and shown == "error":
        yield (
            "client_min_messages is error, which hides that a commit's wait for the standby was "
            f"cancelled, so {loss}. Set it to warning with `alter role`."
        )
    if (standbys or names) and level in _LOCAL:
        yield (
            f"synchronous_commit is {level} for semel's sessions, which waits for no standby, so "
            f"{loss}. Add ?synchronous_commit=on to the URL, or set it with `alter role`."
        )
