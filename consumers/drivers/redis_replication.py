"""What a failover of a Redis could lose, from a primary's reply to INFO. No I/O."""

from collections.abc import Mapping
from typing import Any

from semel.drivers.redis_options import RedisUrl


def failover_risks(info: Mapping[str, Any], url: RedisUrl, lost: str) -> list[str]:
    """`lost` says, in the plural, what the role keeps there."""
    replicas, awaited = int(info.get("connected_slaves", 0)), url.wait_replicas
    # With this many, a majority of the nodes has each write.
    enough = (replicas + 1) // 2
    if info.get("role") == "slave":
        return [
            "it is a replica, which takes no writes. Name the primary, or use redis+sentinel://."
        ]
    if awaited > replicas:
        return [
            f"wait_replicas is {awaited} and {replicas} replicas are connected, so no write is "
            "confirmed. Bring a replica back, or lower wait_replicas."
        ]
    if not replicas and (url.service or int(info.get("cluster_enabled", 0))):
        return ["it has no replica, so nothing can take over from it. Add one."]
    if awaited < enough:
        return [
            f"replication is asynchronous, and semel waits for {awaited} of {replicas} replicas, "
            f"so a failover can lose the latest {lost}. Put wait_replicas={enough} in the URL."
        ]
    return []
