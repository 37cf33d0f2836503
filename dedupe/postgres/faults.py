"""The kind of each error of PostgreSQL and its driver, and what semel raises for it. No I/O."""

import errno
import re
import ssl
from enum import Enum, auto

import asyncpg

from semel.errors import SemelError, Unavailable, UnknownError, UsageError


class Kind(Enum):
    OUTAGE = auto()
    CONFIGURATION = auto()
    MESSAGE = auto()
    LIMIT = auto()
    """The message's if its handler exceeds it, and an outage if a statement of semel does."""


class ReadOnly(Exception):
    """One of several hosts takes no writes."""


class PoolerBusy(Exception):
    """A login was accepted, but its first statement not answered, as when a pooler is full."""


class NoPrimary(Exception):
    def __init__(self, errors: dict[str, Exception]) -> None:
        self.errors = errors
        """By host."""


class TooManyConnections(Unavailable):
    remedy = ""


# The SQLSTATEs of semel's own functions.
COMMIT_REFUSED = "SE001"
FENCED = "SE002"

_LIMITS = {
    "25P03": "idle_in_transaction_session_timeout",
    "25P04": "transaction_timeout",
    "53400": "temp_file_limit",
    "57014": "statement_timeout",
}
_BY_SQLSTATE = {
    # A whole SQLSTATE comes before its class, which is its first two characters.
    **dict.fromkeys(_LIMITS, Kind.LIMIT),
    "08": Kind.OUTAGE,  # connection
    "25006": Kind.OUTAGE,  # read-only server
    "40": Kind.OUTAGE,  # deadlock, serialization failure
    "53": Kind.OUTAGE,  # disk, memory, connections
    "55P03": Kind.OUTAGE,  # lock_timeout
    "57": Kind.OUTAGE,  # shutdown, start-up, idle_session_timeout
    "58000": Kind.OUTAGE,  # the operating system
    "58030": Kind.OUTAGE,  # I/O
    "72": Kind.OUTAGE,  # snapshot too old
    "28": Kind.CONFIGURATION,  # password, pg_hba.conf
    "3D": Kind.CONFIGURATION,  # no such database
    "3F": Kind.CONFIGURATION,  # no such schema
    "42501": Kind.CONFIGURATION,  # missing right
    "42703": Kind.CONFIGURATION,  # no such column
    "42883": Kind.CONFIGURATION,  # no such function
    "42P01": Kind.CONFIGURATION,  # no such table
    "F0": Kind.CONFIGURATION,  # the server's own files
    "40002": Kind.MESSAGE,  # constraint
    **dict.fromkeys(("20", "21", "22", "23", "27", "44", "54"), Kind.MESSAGE),  # values
    **dict.fromkeys(("03", "0A", "0L", "0P", "10", "2B", "42", "55"), Kind.MESSAGE),  # statements
    **dict.fromkeys(("0B", "24", "25", "26", "2D", "34", "3B"), Kind.MESSAGE),  # their order
    **dict.fromkeys(("09", "0F", "0Z", "2F", "38", "39", "HV", "P0"), Kind.MESSAGE),  # functions
    **dict.fromkeys(("58", "XX"), Kind.MESSAGE),  # a missing file, a damaged row
    "SE": Kind.MESSAGE,  # raised by semel's own functions
}
_BY_CLASS = {
    # The most specific class decides, and before any SQLSTATE.
    OSError: Kind.OUTAGE,  # timeouts too
    ReadOnly: Kind.OUTAGE,
    PoolerBusy: Kind.OUTAGE,
    asyncpg.InvalidCachedStatementError: Kind.OUTAGE,  # a plan made stale by DDL
    asyncpg.OutdatedSchemaCacheError: Kind.OUTAGE,
    asyncpg.ProtocolError: Kind.OUTAGE,
    asyncpg.TargetServerAttributeNotMatched: Kind.OUTAGE,
    asyncpg.ClientConfigurationError: Kind.CONFIGURATION,
    asyncpg.InterfaceError: Kind.MESSAGE,  # misuse, or a value that cannot be encoded
}
_BAD_SETTING = ("22", "42", "55P02")
"""At login, these can come only from the settings in the URL."""

# PgBouncer has one SQLSTATE for all its errors, so only their words tell them apart.
_POOLER = "08P01"
_POOLER_REFUSES = re.compile(
    "authentication failed|no such (database|user)|does not exist|unsupported startup|SSL required"
)
_POOLER_LIMITS = {"idle transaction timeout": "idle_transaction_timeout"}


def sqlstate(error: BaseException) -> str:
    """Also of the errors of psycopg and psycopg2."""
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def kind_of(error: BaseException) -> Kind | None:
    """None for an error that the tables do not list."""
    for base in type(error).__mro__:
        if base in _BY_CLASS:
            return _BY_CLASS[base]
    code = sqlstate(error)
    if code == _POOLER and _words(error) in _POOLER_LIMITS:
        return Kind.LIMIT
    return _BY_SQLSTATE.get(code) or _BY_SQLSTATE.get(code[:2])


def own_fault(store: str, error: Exception) -> SemelError:
    """What to raise for the error of one of semel's own statements."""
    match kind_of(error):
        case Kind.OUTAGE | Kind.LIMIT:
            return Unavailable(
                f"{store} is unavailable ({_words(error)}). "
                "Check that PostgreSQL is running and takes writes."
            )
        case Kind.CONFIGURATION:
            return UsageError(
                f"{store}: {_words(error)}. Run `semel setup` as a user who may create tables, "
                "and grant this one the use of semel's schema and its tables."
            )
    return UnknownError(
        f"{store} gave an unexpected error ({sqlstate(error) or type(error).__name__}: "
        f"{_words(error)}). See PostgreSQL's log."
    )


def is_unreachable(error: Exception) -> bool:
    """Whether a login has failed with no sign of life from the server."""
    return isinstance(error, OSError) and not _scarcity(error)


def login_fault(
    store: str, failure: NoPrimary, tls_remedy: str | None, *, has_worked: bool
) -> SemelError:
    """What to raise for a connection that did not open. A Unix socket has no `tls_remedy`."""
    faults = [_host_fault(store, error, tls_remedy) for error in failure.errors.values()]
    refusals = [fault for fault in faults if isinstance(fault, UsageError)]
    # A standby that refuses the login must not end a worker while the primary is away.
    if refusals and (len(refusals) == len(faults) or not has_worked):
        return refusals[0]
    for fault in faults:
        if len(faults) == 1 or isinstance(fault, TooManyConnections):
            return fault
    each = "; ".join(f"{host}: {_words(error)}" for host, error in sorted(failure.errors.items()))
    return own_fault(store, ConnectionError(each))


def _host_fault(store: str, error: Exception, tls_remedy: str | None) -> SemelError:
    words, code = _words(error), sqlstate(error)
    if remedy := _scarcity(error):
        fault = TooManyConnections(f"{store} is unavailable ({words}). {remedy}")
        fault.remedy = remedy
        return fault
    if tls_remedy and _is_of_tls(error):
        return UsageError(f"{store}: {words}. {tls_remedy}")
    if (
        kind_of(error) is Kind.CONFIGURATION
        or code.startswith(_BAD_SETTING)
        or isinstance(error, ValueError | OverflowError)
        or (code == _POOLER and _POOLER_REFUSES.search(words))
    ):
        return UsageError(
            f"{store}: {words}. Check the URL's user, password, database and options."
        )
    return own_fault(store, error)


def exceeded(error: BaseException) -> str:
    """The text for a handler's error of the kind `LIMIT`."""
    setting = _LIMITS.get(sqlstate(error)) or _POOLER_LIMITS[_words(error)]
    return (
        f"{_words(error)}. Keep the handler within the server's {setting}, or raise that setting."
    )


def _scarcity(error: Exception) -> str | None:
    """The limit that has refused a connection, and the remedy."""
    if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
        return "This process has reached its limit of open files. Raise `ulimit -n`."
    if sqlstate(error) == "53300":
        return (
            "The server has reached max_connections, or the connection limit of this role or "
            "database. Raise that, lower App(pool_size=), or use PgBouncer."
        )
    if sqlstate(error) == _POOLER and "no more connections allowed" in _words(error):
        return "The pooler has reached max_client_conn. Raise that, or lower App(pool_size=)."
    return None


def _is_of_tls(error: Exception) -> bool:
    if isinstance(error, ssl.SSLEOFError | ssl.SSLSyscallError | ssl.SSLZeroReturnError):
        return False  # the connection was cut
    unreadable = FileNotFoundError | IsADirectoryError
    # The driver has no class for a server that offers no TLS.
    return isinstance(error, ssl.SSLError | unreadable) or "rejected SSL upgrade" in str(error)


def _words(error: BaseException) -> str:
    silence = "no answer in time" if isinstance(error, TimeoutError) else type(error).__name__
    return str(error).partition("\n")[0] or silence
