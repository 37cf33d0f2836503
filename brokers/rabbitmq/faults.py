"""Which of RabbitMQ's complaints can pass, and which only the user can mend."""

import ssl
from asyncio import IncompleteReadError
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import walk_tb

from aiormq.exceptions import AMQPError, AuthenticationError, InvalidFrameError
from pamqp.commands import Connection

from semel.errors import Unavailable, UsageError

LOST = "the connection was lost"

# A server that is booting or stopping uses other codes or other words.
_REMEDIES = [
    ("ACCESS_REFUSED", "Login was refused", "Check the user and password."),
    ("ACCESS_REFUSED", "reserved prefix", "Choose a name that does not start with 'amq.'."),
    ("ACCESS_REFUSED", "default exchange", "Give App(exchange=) the name of a topic exchange."),
    ("ACCESS_REFUSED", "access to", "Grant the user that permission."),
    (
        "PRECONDITION_FAILED",
        "inequivalent arg",
        "Pass its name as queue= to use it as it is, or delete it.",
    ),
    ("NOT_ALLOWED", "not found", "Create the virtual host, or correct the URL's path."),
    ("NOT_ALLOWED", "access to vhost", "Grant the user access to the virtual host."),
]


class Closed(Exception):
    """The channel or its connection has ended. RabbitMQ's own reasons start with a `code`."""

    def __init__(self, reason: str, remedy: str | None = None) -> None:
        self.reason = " ".join(reason.split()).rstrip(".")
        self.code = self.reason.partition(" - ")[0]
        self.remedy = remedy or self._known_remedy()
        super().__init__(self.reason)

    def _known_remedy(self) -> str | None:
        if self.reason.endswith(("is down", "is reached")):
            return None
        found = (fix for code, mark, fix in _REMEDIES if code == self.code and mark in self.reason)
        return next(found, None)


def closed_by(error: BaseException | None) -> Closed:
    """What an error of the library says about the connection."""
    match error:
        case Closed():
            return error
        case AuthenticationError():
            return Closed(
                f"the server offers {error.args[0]}",
                "Set auth= in the URL to a mechanism that the server offers.",
            )
        case (ssl.SSLCertVerificationError() | FileNotFoundError() as cause) | AMQPError(
            __cause__=ssl.SSLCertVerificationError() as cause
        ):
            return Closed(str(cause), "Check the URL's host, and its cafile, certfile and keyfile.")
        case AMQPError(__cause__=IncompleteReadError()):
            return Closed(LOST)
        case InvalidFrameError() if refusal := _refusal_behind(error):
            return Closed(refusal.reply_text or LOST)
        case AMQPError(args=[*_, str(reason)]) | OSError(args=[*_, str(reason)]) if reason:
            return Closed(reason)
    return Closed(LOST)


@contextmanager
def faults(broker: str) -> Iterator[None]:
    """Turn `Closed` into `Unavailable` or `UsageError`."""
    try:
        yield
    except Closed as error:
        if error.remedy:
            raise UsageError(f"{broker} refused ({error}). {error.remedy}") from error
        state = "serves TLS on that port" if error.reason.startswith("[SSL") else "is running"
        raise Unavailable(
            f"{broker} is unavailable ({error}). Check that RabbitMQ {state}, and read its log."
        ) from error


def _refusal_behind(error: InvalidFrameError) -> Connection.Close | None:
    """aiormq reports a refused virtual host without the reason, which only its traceback has."""
    values = (each for frame, _ in walk_tb(error.__traceback__) for each in frame.f_locals.values())
    return next((each for each in values if isinstance(each, Connection.Close)), None)
