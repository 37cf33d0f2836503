"""What can be told from the text of a user's SQL, on PostgreSQL and SQLite alike. No I/O."""

import re
from functools import lru_cache

from semel.dedupe.model import TransactionEnded

# Comments, strings, quoted names and function bodies: a semicolon in these ends no statement.
QUOTED = re.compile(
    r"""--[^\n]*|/\*.*?\*/|\be'(?:[^'\\]|\\.|'')*+'|'[^']*'|"[^"]*\""""
    r"|(?<![\w$])(\$(?!\d)\w*\$).*?\1|\bbegin\s+atomic\b.*?;\s*end\b",
    re.DOTALL | re.IGNORECASE,
)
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


def statements_in(text: str) -> list[str]:
    """Each without its comments, and with "" for its strings and quoted names."""
    return QUOTED.sub(lambda found: " " if found[0][0] in "-/" else '""', text).split(";")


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
