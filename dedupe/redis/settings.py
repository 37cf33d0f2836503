"""Server settings that break a promise, from the replies to INFO and CONFIG GET. No I/O."""

from collections.abc import Mapping
from typing import Any

_LOSS = "so a crash of the server can undo commits whose messages were acknowledged"


def unfitness(settings: Mapping[str, Any]) -> list[str]:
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


def risks(settings: Mapping[str, Any]) -> list[str]:
    """Why a commit may not be on disk when it is reported."""
    if settings.get("aof_enabled") == 0:
        return [f"appendonly is off, {_LOSS}. Set appendonly yes and appendfsync always."]
    return [
        f"{name} is {settings[name]}, {_LOSS}. Set {name} {safe}."
        for name, safe in (("appendfsync", "always"), ("no-appendfsync-on-rewrite", "no"))
        if settings.get(name, safe) != safe
    ]
