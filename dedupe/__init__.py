"""Stores keep records and opaque envelopes. `contract` says what each of them guarantees."""

from semel.dedupe.contract import Store
from semel.dedupe.model import StoreOptions
from semel.drivers.urls import adapter

_ADAPTERS = {
    "postgresql": "semel.dedupe.postgres",
    "postgres": "semel.dedupe.postgres",
    "redis": "semel.dedupe.redis",
    "rediss": "semel.dedupe.redis",
    "redis+sentinel": "semel.dedupe.redis",
    "rediss+sentinel": "semel.dedupe.redis",
    "sqlite": "semel.dedupe.sqlite",
}


def store_for(url: str, options: StoreOptions) -> Store:
    """One app's view of the store at `url`. It connects on first use."""
    store: Store = adapter("store", url, _ADAPTERS).create(url, options)
    return store
