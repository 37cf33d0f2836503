"""What can be told from the text of a user's SQL, on PostgreSQL and SQLite alike. No I/O."""

import re
from functools import lru_cache

from semel.dedupe.model import TransactionEnded

_FIRST_WORD = re.compile(r"(?:[\s;(\ufeff]|--[^\n]*|/\*.*?\*/)*+(\w*)", re.DOTALL)
_ENDINGS = frozenset({"abort", "begin", "commit", "end", "rollback", "start"})
_CONTROL = _ENDINGS | {"prepare", "release", "savepoint"}
_QUERIES = frozenset({"insert", "replace", "update", "delete", "merge", "with", "select", "call"})
_CONTAINED = _QUERIES | {"release", "rollback", "savepoint"}
_TO_SAVEPOINT = re.compile(r"\brollback\s+(?:work\s+|transaction\s+)?to\b", re.IGNORECASE)


@lru_cache(maxsize=1024)
def verb(statement: str) -> str:
    """The first word of a statement, in lower case."""
    match = _FIRST_WORD.match(statement)
    return match[1].lower() if match else ""


def ends_transaction(statement: str) -> bool:
    if verb(statement) == "rollback":
        return not _TO_SAVEPOINT.search(statement)
    return verb(statement) in _ENDINGS


@lru_cache(maxsize=1024)
def leaves_trace(statement: str) -> bool:
    """Whether a statement may set something that later statements on its connection would feel."""
    return verb(statement) not in _CONTAINED or "set_config" in statement.lower()


def refuse_transaction_control(statement: str) -> None:
    """Staged writes share a transaction, so even a savepoint would reach other messages."""
    if verb(statement) in _CONTROL:
        raise TransactionEnded


def quoted(name: str) -> str:
    """A table's or column's name as SQL. A dot sets a schema apart."""
    return ".".join('"{}"'.format(part.replace('"', '""')) for part in name.split("."))
