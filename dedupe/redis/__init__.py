"""The Redis store. A module's Lua is in the file of the same name."""

from semel.dedupe.contract import Store
from semel.dedupe.model import StoreOptions
from semel.dedupe.redis.store import RedisStore


def create(url: str, options: StoreOptions) -> Store:
    return RedisStore(url, options)
