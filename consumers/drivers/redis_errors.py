"""The kind of each error of Redis and redis-py: an outage, the configuration's, or a request's."""

import re
import ssl
from typing import NamedTuple

from redis import exceptions

from semel.errors import SemelError, Unavailable, UsageError


class Kind(NamedTuple):
    raised_as: type[SemelError] | None
    remedy: str = ""

    @property
    def is_outage(self) -> bool:
        return self.raised_as is Unavailable


class TooFewReplicas(exceptions.RedisError):
    """WAIT fell short. The write stays on the primary, so it is as if its reply had been lost."""


REQUEST = Kind(None)
"""Its sender's to judge. If that is semel, and it did not expect the error, it is unknown."""
OUTAGE = Kind(Unavailable, "Check that Redis is running and takes writes.")
CROWDED = Kind(Unavailable, "Raise Redis's maxclients, or lower max_connections in the URL.")
ACCESS = Kind(UsageError, "Check the user, password and ACL.")
TLS = Kind(UsageError, "Check the URL's host, port, ssl_ca_certs, ssl_certfile and ssl_keyfile.")
_CLUSTER = Kind(
    UsageError,
    "Redis Cluster can be a broker, on database 0, but not a store, which needs one primary.",
)
_FEATURE = Kind(UsageError, "Use Redis 7 or later, with streams and scripts allowed.")

BY_REPLY = {
    "BUSY": OUTAGE,
    "CLUSTERDOWN": OUTAGE,
    "IOERR": OUTAGE,
    "LOADING": OUTAGE,
    "MASTERDOWN": OUTAGE,
    "MISCONF": OUTAGE,
    "NOMASTERLINK": OUTAGE,
    "NOREPLICAS": OUTAGE,
    "OOM": OUTAGE,
    "READONLY": OUTAGE,
    "REDIRECT": OUTAGE,
    "TRYAGAIN": OUTAGE,
    "UNBLOCKED": OUTAGE,
    "ERR WAIT cannot be used with replica": OUTAGE,
    "ERR max number of clients": CROWDED,
    "DENIED": Kind(UsageError, "Give Redis a password, and put it in the URL."),
    "NOAUTH": ACCESS,
    "NOPERM": ACCESS,
    "WRONGPASS": ACCESS,
    "ERR ACL failure in script": ACCESS,
    "ERR The user executing the script": ACCESS,
    "ERR DB index is out of range": Kind(UsageError, "It has no such database. End the URL in /0."),
    "ERR Client names cannot": Kind(UsageError, "Correct client_name in the URL."),
    "ASK": _CLUSTER,
    "CROSSSLOT": _CLUSTER,
    "MOVED": _CLUSTER,
    "ERR SELECT is not allowed in cluster mode": _CLUSTER,
    "ERR This instance has cluster support disabled": Kind(
        UsageError, "Only a cluster has several hosts. Name one, or use redis+sentinel://."
    ),
    "ERR No such master": Kind(UsageError, "Correct the service's name in the URL."),
    "NOPROTO": _FEATURE,
    "ERR Error compiling script": _FEATURE,
    "ERR syntax error": _FEATURE,
    "ERR unknown command": _FEATURE,
    "ERR unknown subcommand": _FEATURE,
    "BUSYGROUP": REQUEST,
    "BUSYKEY": REQUEST,
    "EXECABORT": REQUEST,
    "INVALIDOBJ": REQUEST,
    "NOGROUP": REQUEST,
    "NOSCRIPT": REQUEST,
    "NOTBUSY": REQUEST,
    "UNKILLABLE": REQUEST,
    "WRONGTYPE": REQUEST,
    "ERR no such key": REQUEST,
    "ERR The XGROUP subcommand requires the key to exist": REQUEST,
}
"""By how the server's reply begins. ERR says nothing by itself, so its next words count too."""

BY_CLASS: dict[type[Exception], Kind] = {
    OSError: OUTAGE,
    exceptions.ConnectionError: OUTAGE,
    exceptions.TimeoutError: Kind(
        Unavailable, "Check that Redis is running. If it is only slow, raise socket_timeout."
    ),
    TooFewReplicas: Kind(Unavailable, "Check the replicas, or lower wait_replicas in the URL."),
    exceptions.InvalidResponse: OUTAGE,  # as from a proxy that has no Redis behind it yet
    exceptions.AuthenticationError: ACCESS,
    exceptions.AuthenticationWrongNumberOfArgsError: ACCESS,
    exceptions.AuthorizationError: ACCESS,
    exceptions.DataError: REQUEST,
}
"""For an error that is no reply, or a reply that is not listed. The nearest base class counts."""

_BEGINNING = re.compile(f"({'|'.join(BY_REPLY)})\\b")
# Redis 6 puts this before the error of a command that a script ran.
_SCRIPT = re.compile(r"^ERR Error running script \(.*?\): (@user_script: ?\d+: )+-?")
_TLS_REFUSAL = re.compile("CERTIFICATE|UNKNOWN_CA|WRONG_VERSION_NUMBER")


def kind_of(error: BaseException) -> Kind | None:
    if code := code_of(error):
        return BY_REPLY[code]
    if isinstance(error, exceptions.ConnectionError) and _is_misaddressed(error.__cause__):
        return TLS
    return next((BY_CLASS[base] for base in type(error).__mro__ if base in BY_CLASS), None)


def code_of(error: BaseException) -> str | None:
    """The error's key in `BY_REPLY`."""
    if not isinstance(error, exceptions.RedisError):
        return None
    found = _BEGINNING.match(_SCRIPT.sub("", words_of(error)))
    return found[1] if found else None


def words_of(error: BaseException) -> str:
    """What the server said. redis-py takes the first word off the replies that it knows."""
    text, code = " ".join(str(error).split()).rstrip("."), getattr(error, "status_code", None)
    if code and not text.startswith(f"{code} "):
        return f"{code} {text}"
    return text or type(error).__name__


def _is_misaddressed(cause: BaseException | None) -> bool:
    """redis-py reports whatever stops it from connecting as a `ConnectionError`."""
    if isinstance(cause, ssl.SSLError):
        return bool(_TLS_REFUSAL.search(getattr(cause, "reason", None) or ""))
    return isinstance(cause, FileNotFoundError | UnicodeError)
