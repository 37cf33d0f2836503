"""The kind of each error of RabbitMQ and its client: an outage, configuration, or a message's."""

import binascii
import ssl
from asyncio import IncompleteReadError
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto
from traceback import walk_tb
from typing import NamedTuple

import aiormq.channel
import aiormq.connection
from aiormq.exceptions import (
    AMQPError,
    AuthenticationError,
    InvalidFrameError,
    ProbableAuthenticationError,
)
from pamqp.commands import Connection

from semel.drivers.text import describe
from semel.errors import Unavailable, UnknownError, UsageError

LOST = "the connection was lost"


class Kind(Enum):
    OUTAGE = auto()
    CONFIGURATION = auto()
    MESSAGE = auto()
    """In answer to a publish, a message's fault. In answer to anything else, configuration."""
    UNKNOWN = auto()


class Verdict(NamedTuple):
    kind: Kind
    remedy: str


def _configuration(remedy: str) -> Verdict:
    return Verdict(Kind.CONFIGURATION, remedy)


_OUTAGE = Verdict(Kind.OUTAGE, "Check that RabbitMQ is running, and read its log.")
_LIMIT = Verdict(Kind.OUTAGE, "Close other clients, or raise that limit.")
_UNKNOWN = Verdict(Kind.UNKNOWN, "Read RabbitMQ's log.")
_REJECTED = Verdict(Kind.MESSAGE, "Correct what it names, on the server or in the app.")
_GRANT = "Grant the user that permission."

REPLIES: dict[int, dict[str, Verdict]] = {
    311: {"": _REJECTED},  # CONTENT_TOO_LARGE
    312: {"": _REJECTED},  # NO_ROUTE
    313: {"": _REJECTED},  # NO_CONSUMERS
    320: {"": _OUTAGE},  # CONNECTION_FORCED: a shutdown, maintenance mode, or an operator
    402: {"": _configuration("Correct the URL's path.")},  # INVALID_PATH
    403: {  # ACCESS_REFUSED
        "Login was refused": _configuration("Check the user and password."),
        "reserved prefix": _configuration("Choose a name that does not start with 'amq.'."),
        "default exchange": _configuration("Give App(exchange=) the name of a topic exchange."),
        "internal exchange": _configuration("Give App(exchange=) one that is not internal."),
        "in exclusive use": _configuration("Stop the queue's exclusive consumer."),
        "access to topic": Verdict(Kind.MESSAGE, _GRANT),
        "": _configuration(_GRANT),
    },
    # NOT_FOUND: a queue's node is down, or it was deleted, which the next declare puts right.
    404: {"": _OUTAGE},
    405: {"": _configuration("Have the queue's owner declare it without exclusive.")},  # LOCKED
    406: {  # PRECONDITION_FAILED
        "inequivalent arg": _configuration(
            "Pass its name as queue= to use it as it is, or delete it."
        ),
        "queue limit": _configuration("Delete other queues, or raise that limit."),
        "timed out": _OUTAGE,  # consumer_timeout
        "due to a timeout": _OUTAGE,  # most nodes of the cluster are down
        "unknown delivery tag": _UNKNOWN,
        "": _REJECTED,
    },
    501: {"": _UNKNOWN},  # FRAME_ERROR
    502: {"": _UNKNOWN},  # SYNTAX_ERROR
    503: {  # COMMAND_INVALID
        "exchange type": _configuration("Enable the plugin of that type, or use a topic exchange."),
        "": _UNKNOWN,
    },
    504: {"": _UNKNOWN},  # CHANNEL_ERROR
    505: {"": _UNKNOWN},  # UNEXPECTED_FRAME
    506: {"": _OUTAGE},  # RESOURCE_ERROR
    530: {  # NOT_ALLOWED
        "is down": _OUTAGE,
        "is reached": _LIMIT,
        "has reached": _LIMIT,
        "not found": _configuration("Create the virtual host, or correct the URL's path."),
        "access to vhost": _configuration("Grant the user access to the virtual host."),
        "": _configuration(_REJECTED.remedy),
    },
    540: {"": _configuration("Use a classic or quorum queue, on RabbitMQ 3.10 or later.")},
    # INTERNAL_ERROR: with a reason, a queue has no leader or a virtual host is down. With none,
    # the channel has crashed.
    541: {" - ": _OUTAGE, "": _UNKNOWN},
}
"""By reply code. RabbitMQ gives one code several meanings, so the first phrase found decides."""

_CODES: dict[type[BaseException], int] = {
    ProbableAuthenticationError: 403,
    **{error: code for code, error in aiormq.channel.EXCEPTION_MAPPING.items()},
    **{error: code for code, error in aiormq.connection.EXCEPTION_MAPPING.items()},
}
_TLS_FILES = _configuration("Check the URL's host, and its cafile, certfile and keyfile.")
_NO_TLS = _configuration("Check that RabbitMQ serves TLS on that port.")


class Closed(Exception):
    """The channel or its connection has ended. `code` is the reply code, if RabbitMQ gave one."""

    def __init__(self, reason: str, verdict: Verdict = _OUTAGE, code: int | None = None) -> None:
        self.reason = " ".join(reason.split()).rstrip(".")
        self.kind, self.remedy = verdict
        self.code = code
        super().__init__(self.reason)

    def reworded(self, reason: str) -> "Closed":
        closed = Closed(reason, Verdict(self.kind, self.remedy), self.code)
        closed.__cause__ = self.__cause__
        return closed


def closed_by(error: BaseException | None, *, connecting: bool = False) -> Closed:
    """What an error of the library says about the connection. It becomes the `__cause__`."""
    if isinstance(error, Closed):
        return error
    closed = (connecting and _refused_handshake(error)) or _translated(error)
    closed.__cause__ = error
    return closed


@contextmanager
def faults(broker: str) -> Iterator[None]:
    """Turn `Closed` into the error of its kind."""
    try:
        yield
    except Closed as error:
        details, cause = f"({error}). {error.remedy}", error.__cause__ or error
        if error.kind is Kind.OUTAGE:
            raise Unavailable(f"{broker} is unavailable {details}") from cause
        if error.kind is Kind.UNKNOWN:
            raise UnknownError(f"{broker} failed unexpectedly {details}") from cause
        raise UsageError(f"{broker} refused {details}") from cause


def _translated(error: BaseException | None) -> Closed:
    match error:
        case AMQPError(args=[str(text)]) if type(error) in _CODES:
            return _reply(_CODES[type(error)], text)
        case AMQPError(__cause__=IncompleteReadError()):
            return Closed(LOST)
        case OSError(__cause__=OSError(), args=[*_, str(text)]) if text:
            return Closed(text)  # aiormq's wrapper of a socket's error, whose number is no code
        case AMQPError(args=[int(code), str(text)]):
            return _reply(code, text)
        case InvalidFrameError() if refusal := _refusal_behind(error):
            return _reply(refusal.reply_code or 0, refusal.reply_text or "")
        case OSError(args=[*_, str(text)]) if text:
            return Closed(text)
        case OSError() | RuntimeError() | StopAsyncIteration():
            return Closed(LOST)  # each is how some layer reports the use of a closed connection
        case Exception() if type(error) is not Exception:  # aiormq's stand-in for no reason
            return Closed(describe(error), _UNKNOWN)
    return Closed(LOST)


def _reply(code: int, text: str) -> Closed:
    verdicts = (verdict for phrase, verdict in REPLIES.get(code, {}).items() if phrase in text)
    return Closed(text or f"reply code {code}", next(verdicts, _UNKNOWN), code)


def _refused_handshake(error: BaseException | None) -> Closed | None:
    """Only while connecting do these show a mistake. Later, a TLS error is a broken connection."""
    if isinstance(error, AuthenticationError):
        remedy = "Set auth= in the URL to a mechanism that the server offers."
        return Closed(f"the server offers {error.args[0]}", _configuration(remedy))
    match error:
        case AMQPError(__cause__=ssl.SSLError() as tls) | (ssl.SSLError() as tls):
            reason = getattr(tls, "reason", None) or ""
            if tls.errno != ssl.SSL_ERROR_SSL and tls is not error:
                return None  # the peer hung up
            if reason.endswith(("INTERNAL_ERROR", "EOF_WHILE_READING", "CLOSE_NOTIFY")):
                return None
            is_plain = reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")
            return Closed(str(tls), _NO_TLS if is_plain else _TLS_FILES)
        case FileNotFoundError() | PermissionError() | IsADirectoryError() | binascii.Error():
            return Closed(str(error), _TLS_FILES)
    return None


def _refusal_behind(error: InvalidFrameError) -> Connection.Close | None:
    """aiormq reports a refused virtual host without the reason, which only its traceback has."""
    values = (each for frame, _ in walk_tb(error.__traceback__) for each in frame.f_locals.values())
    return next((each for each in values if isinstance(each, Connection.Close)), None)
