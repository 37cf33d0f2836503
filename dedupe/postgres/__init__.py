"""The PostgreSQL store. A module's SQL is in the file of the same name."""

from semel.dedupe.contract import Store
from semel.dedupe.model import StoreOptions
from semel.dedupe.postgres.store import PostgresStore


def create(url: str, options: StoreOptions) -> Store:
    return PostgresStore(url, options)
