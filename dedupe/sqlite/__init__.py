"""The SQLite store. A module's SQL is in the file of the same name."""

from semel.dedupe.contract import Store
from semel.dedupe.model import StoreOptions
from semel.dedupe.sqlite.store import SqliteStore


def create(url: str, options: StoreOptions) -> Store:
    return SqliteStore(url, options)
