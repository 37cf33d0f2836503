"""Log lines: what the event stream is worth saying, and the two formats of `semel run`."""

import io
import logging
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Any, Literal, TypeAlias

import orjson

from semel.api.events import Events, Kind, MessageRef, handling
from semel.drivers.text import describe, frames_of, one_line, printable
from semel.errors import SemelError, UsageError
from semel.messages.outcomes import Dead, Outcome, Waiting

LogFormat: TypeAlias = Literal["text", "json"]

_LONGEST_FIELD = 300
_RECORD_ATTRIBUTES = {*vars(logging.LogRecord("", 0, "", 0, "", (), None)), "message", "asctime"}

announcing: ContextVar[MessageRef | None] = ContextVar("semel.announcing", default=None)
"""The message whose `on_dead` hooks are running in this task or thread."""

_stderr: logging.Handler | None = None
"""The handler of `semel run`."""


class _Logger(logging.getLoggerClass()):  # type: ignore[misc]
    """It outlasts an app's logging configuration that does not name it, whenever that is loaded."""

    def __setattr__(self, name: str, value: Any) -> None:
        # By default, dictConfig and fileConfig disable every logger that they do not name.
        is_swept = name == "disabled" and sys._getframe(1).f_globals["__name__"] == "logging.config"
        super().__setattr__(name, False if is_swept else value)

    def makeRecord(self, *args: Any) -> logging.LogRecord:
        # As `extra`, a name that the app's record factory has set would raise, and cost the line.
        *usual, extra, stack = args
        record: logging.LogRecord = super().makeRecord(*usual, None, stack)
        vars(record).update(_current_fields() | (extra or {}))
        return record

    def callHandlers(self, record: logging.LogRecord) -> None:
        if _stderr and self.propagate and not self.handlers and not _root_keeps(record):
            _stderr.handle(record)
            record._is_printed = True
        super().callHandlers(record)  # even with no handler: error trackers listen here


log = logging.getLogger("semel")
log.__class__ = _Logger

_LIBRARY_LEVELS = {
    # semel reports what these two would, in one line. At DEBUG they also print the password.
    "aio_pika": logging.CRITICAL,
    "aiormq": logging.CRITICAL,
    "asyncio": logging.WARNING,
    "redis": logging.WARNING,
    "watchfiles": logging.WARNING,
}


def log_events(events: Events) -> None:
    """Messages that go well are logged at DEBUG, so a healthy worker is quiet."""
    events.listen(_log_outcome, "settled")
    events.listen(_log_failed_batch, "narrowed")
    events.listen(_log_refusal, "relay-refused")


def _log_outcome(kind: Kind, ref: MessageRef, outcome: Outcome) -> None:
    match outcome:
        case Dead(reason, error, cause):
            trace = (type(cause), cause, frames_of(cause)) if cause else None
            log.error("dead letter, %s: %s", reason, error, exc_info=trace, extra=_fields_of(ref))
        case Waiting(delay, error, spent=True):
            log.warning("failed, next try in %.1f s: %s", delay, error, extra=_fields_of(ref))
        case Waiting(delay, error, deferred=True):
            until = f"for {delay:.1f} s" if delay else "until it may run"
            log.info("deferred %s: %s", until, error, extra=_fields_of(ref))
        case _ if log.isEnabledFor(logging.DEBUG):
            log.debug(outcome.name, extra=_fields_of(ref))


def _log_failed_batch(kind: Kind, ref: MessageRef, error: Exception) -> None:
    """Its parts may all succeed, and then nothing else tells of the error."""
    log.info("a batch was rolled back: %s", describe(error), extra=_fields_of(ref))


def _log_refusal(kind: Kind, ref: MessageRef, error: str) -> None:
    level = logging.WARNING if ref.attempt == 1 else logging.DEBUG
    log.log(level, "kept in the outbox: %s", error, extra=_fields_of(ref))


def _current_fields() -> dict[str, Any]:
    return _fields_of(handling.get() or announcing.get())


def _fields_of(ref: MessageRef | None) -> dict[str, Any]:
    """What a log line says of its message."""
    if not ref:
        return {}
    facts = {
        "handler": ref.handler,
        "topic": one_line(ref.topic, _LONGEST_FIELD),
        "message_id": one_line(ref.message_id or "", _LONGEST_FIELD),
        "attempt": ref.attempt,
    }
    fields = {name: value for name, value in facts.items() if value}
    for name, value in (ref.propagated or {}).items():
        is_taken = name in facts or name in _RECORD_ATTRIBUTES
        shown = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        fields[f"header_{name}" if is_taken else name] = (
            value if isinstance(value, int) else one_line(shown, _LONGEST_FIELD)
        )
    return fields


class LogFilter(logging.Filter):
    """For a logging handler of your own: gives each record the fields of the running message."""

    def filter(self, record: logging.LogRecord) -> bool:
        for name, value in _current_fields().items():
            vars(record).setdefault(name, value)
        return True


def quieten_libraries() -> None:
    for name, level in _LIBRARY_LEVELS.items():
        logging.getLogger(name).setLevel(level)


def configure_logging(format: LogFormat, level: str = "INFO") -> None:
    """Send all logging to stderr. A handler's own lines get its name, message id and attempt."""
    global _stderr
    if _stderr:
        logging.root.removeHandler(_stderr)
    stream = _stderr = logging.StreamHandler(sys.stderr)
    stream.addFilter(_is_unprinted)
    stream.setFormatter(_Json() if format == "json" else _Text())
    logging.root.addHandler(stream)  # beside those of Django's LOGGING, under manage.py
    logging.root.setLevel(level.upper())
    log.setLevel(level.upper())  # the app may give the root logger another
    if logging.lastResort:
        logging.lastResort.addFilter(lambda record: not hasattr(record, "_is_printed"))
    logging.captureWarnings(True)
    quieten_libraries()
    if format == "json":
        sys.stderr = io.TextIOWrapper(
            io.BufferedWriter(_Stray(stream)), "utf-8", "backslashreplace", line_buffering=True
        )
        sys.excepthook = lambda kind, error, trace: log_uncaught(error)
        threading.excepthook = lambda details: log_uncaught(details.exc_value)


def _root_keeps(record: logging.LogRecord) -> bool:
    """Whether the root logger has a place for the whole log. One for errors only sends alerts."""
    return any(
        each is _stderr or (each.level <= logging.INFO and _takes(each, record))
        for each in logging.root.handlers
        if not isinstance(each, logging.NullHandler)
    )


def _is_unprinted(record: logging.LogRecord) -> bool:
    """Whether no handler of the app writes this record to the console."""
    console = sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__
    logger: logging.Logger | None = logging.getLogger(record.name)
    while logger:
        for each in logger.handlers:
            is_console = each is not _stderr and getattr(each, "stream", False) in console
            if is_console and _takes(each, record):
                return False
        logger = logger.parent
    return True


def _takes(handler: logging.Handler, record: logging.LogRecord) -> bool:
    return record.levelno >= handler.level and bool(handler.filter(record))


def report_end(error: Exception | None) -> int:
    """Say why a command ends, if it failed. Returns 0 when done, 1 when failed, 2 on wrong use."""
    if not error:
        return 0
    if not isinstance(error, SemelError):
        log_uncaught(error)
    elif _stderr and isinstance(_stderr.formatter, _Json):
        log.error("%s", error)
    else:
        print(f"semel: {printable(str(error))}", file=sys.stderr)
    return 2 if isinstance(error, UsageError) else 1


def log_uncaught(error: BaseException | None) -> None:
    if error and not isinstance(error, SystemExit):
        log.error("failed: %s", describe(error), exc_info=error)


class _Stray(io.RawIOBase):
    """Turns whatever else is written to `sys.stderr` into log entries."""

    def __init__(self, stream: logging.Handler) -> None:
        self._stream = stream

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return 2

    def write(self, data: Any) -> int:
        if text := bytes(data).decode(errors="backslashreplace").rstrip():
            # Not through a logger, one of whose handlers may itself write to `sys.stderr`.
            self._stream.emit(logging.LogRecord("stderr", logging.WARNING, "", 0, text, (), None))
        return len(data)


class _Format(logging.Formatter):
    def facts(self, record: logging.LogRecord) -> dict[str, Any]:
        """Those of the running message, and whatever `extra=` or a filter has added."""
        return _current_fields() | {
            str(name): value
            for name, value in vars(record).items()
            if name not in _RECORD_ATTRIBUTES and not str(name).startswith("_")
        }

    def traceback(self, record: logging.LogRecord) -> list[str]:
        text = self.formatException(record.exc_info) if record.exc_info else ""
        return [printable(line) for line in text.splitlines()]


class _Text(_Format):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created).astimezone().isoformat(" ", "seconds")
        facts = " ".join(f"{name}={_repr(value)}" for name, value in self.facts(record).items())
        line = f"{time} {record.levelname:<7} [{record.process}] {record.getMessage()}"
        # Tracebacks are indented, so that no text within one can pass for a log line.
        return "\n    ".join([printable(f"{line}  {facts}".rstrip()), *self.traceback(record)])


class _Json(_Format):
    def format(self, record: logging.LogRecord) -> str:
        entry: dict[str, object] = {
            "time": datetime.fromtimestamp(record.created, UTC),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage().encode(errors="backslashreplace").decode(),
        }
        for name, value in self.facts(record).items():
            is_taken = name in entry or name == "traceback"
            entry[printable(f"extra_{name}" if is_taken else name)] = _as_json(value)
        if lines := self.traceback(record):
            entry["traceback"] = "\n".join(lines)
        return orjson.dumps(entry).decode()


def _as_json(value: object) -> object:
    """No field may cost its line: not a cycle, a huge integer or a lone surrogate."""
    try:
        return orjson.Fragment(orjson.dumps(value, str, orjson.OPT_NON_STR_KEYS))
    except TypeError:
        return printable(_repr(value))


def _repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return f"<{type(value).__name__}>"
