"""The store as a whole: its roles, its format and its settings."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from redis.exceptions import ResponseError

from semel.dedupe.formats import pending, scripts_in, span_of, time_of
from semel.dedupe.model import StoreOptions
from semel.dedupe.redis.contents import RedisContents
from semel.dedupe.redis.coordination import RedisFlowControls, RedisHandlers, RedisWorkers
from semel.dedupe.redis.database import Database
from semel.dedupe.redis.dead_letters import RedisDeadLetters
from semel.dedupe.redis.effects import RedisEffects
from semel.dedupe.redis.outbox import RedisOutbox
from semel.dedupe.redis.records import (
    RedisOrdering,
    RedisOrphans,
    RedisRecords,
    RedisSchedules,
    RedisSteps,
)
from semel.dedupe.redis.unfinished import RedisUnfinished
from semel.drivers.creation import never_set_up
from semel.drivers.redis_replication import failover_risks
from semel.errors import UsageError

_MIGRATIONS = Path(__file__).parent / "migrations"
_LOSS = "so a crash of the server can undo commits whose messages were acknowledged"


class RedisStore:
    def __init__(self, url: str, options: StoreOptions) -> None:
        self._db = database = Database(url, options)
        self._client: Any = database.server.client
        self._lua = database.scripts(__file__)
        self.records = RedisRecords(database)
        self.effects = RedisEffects(database)
        self.dead_letters = RedisDeadLetters(database)
        self.unfinished = RedisUnfinished(database)
        self.ordering = RedisOrdering(database)
        self.flow_control = RedisFlowControls(database)
        self.steps = RedisSteps(database)
        self.outbox = RedisOutbox(database)
        self.schedules = RedisSchedules(database)
        self.workers = RedisWorkers(database)
        self.orphans = RedisOrphans(database)
        self.contents = RedisContents(database)
        self.handlers = RedisHandlers(database)
        self._may_create = True

    def forbid_creation(self) -> None:
        self._may_create = False

    async def migrate(self) -> None:
        if faults := _refusals(await self._info()):
            raise UsageError(f"{self._db.name}: {faults[0]}")
        if denied := await self._lua.run("denied"):
            raise UsageError(
                f"{self._db.name}: this user may not run {b', '.join(denied).decode()} on keys "
                f"that start with {self._db.reserved!r}. Allow that in the user's ACL."
            )
        key = self._db.migrations_key
        with self._db.server.faults():
            rows = await self._client.hgetall(key)
            if not rows and not self._may_create:
                raise never_set_up(self._db.name, f"has no key {key}")
            applied = {int(number): oldest.decode() for number, oldest in rows.items()}
            for script in pending(self._db.name, applied, scripts_in(_MIGRATIONS)):
                await self.outbox.tidy()  # now and in short calls, or the first cancel would
                await self._client.eval(script, 1, key)

    def schema(self) -> str:
        return ""

    async def diagnose(self) -> list[str]:
        info = await self._info()
        # Hosted servers often forbid CONFIG, and then INFO is all there is to go by.
        with self._db.server.faults(), suppress(ResponseError):
            info |= await self._client.config_get("*appendfsync*")
        lost = "commits and dead letters, whose messages were acknowledged"
        faults = _refusals(info) + _risks(info) + failover_risks(info, self._db.server.url, lost)
        return [f"{self._db.name}: {fault}" for fault in faults]

    async def _info(self) -> dict[str, Any]:
        with self._db.server.faults():
            return dict(await self._client.info())

    async def now(self) -> datetime:
        return time_of(await self._lua.run("now"))

    async def advance(self, seconds: float) -> None:
        with self._db.server.faults():
            # A set, since SCAN may name a key twice.
            keys = {key async for key in self._client.scan_iter(f"{self._db.prefix}*", count=1000)}
        await self._lua.each("advance", keys, span=span_of(seconds))

    async def close(self) -> None:
        await self._db.server.close()


def _refusals(settings: Mapping[str, Any]) -> list[str]:
    """Why the server cannot be a store at all."""
    faults = []
    if settings.get("cluster_enabled"):
        faults.append(
            "Redis Cluster cannot commit keys of different slots together. "
            "Use a Redis with one primary."
        )
    if int(str(settings.get("redis_version", 7)).partition(".")[0]) < 7:
        faults.append(f"Redis {settings['redis_version']} is too old. Use Redis 7+ or Valkey.")
    if (policy := settings.get("maxmemory_policy", "noeviction")) != "noeviction":
        faults.append(
            f"maxmemory-policy is {policy}, so eviction can drop records and let messages take "
            "effect twice. Set maxmemory-policy noeviction."
        )
    return faults


def _risks(settings: Mapping[str, Any]) -> list[str]:
    """Why a commit may not be on disk when it is reported."""
    if settings.get("aof_enabled") == 0:
        return [f"appendonly is off, {_LOSS}. Set appendonly yes and appendfsync always."]
    return [
        f"{name} is {settings[name]}, {_LOSS}. Set {name} {safe}."
        for name, safe in (("appendfsync", "always"), ("no-appendfsync-on-rewrite", "no"))
        if settings.get(name, safe) != safe
    ]
