"""Consumers for RabbitMQ and Redis Streams in which each message takes effect once."""

from semel.app import App
from semel.brakes import Breaker
from semel.context import Context, SyncContext
from semel.envelope import Failure
from semel.errors import (
    NotApplied,
    PublishError,
    Reject,
    RetryLater,
    SemelError,
    Unavailable,
    UsageError,
)
from semel.identity import by_content
from semel.letter import DeadLetter, DeadLetterDetail, DeadLetterGroup, LoggedStep, Tally
from semel.message import Message
from semel.operations.dead_letters import DeadLetters
from semel.retry import Retry
from semel.version import VERSION as __version__

__all__ = [
    "App",
    "Breaker",
    "Context",
    "DeadLetter",
    "DeadLetterDetail",
    "DeadLetterGroup",
    "DeadLetters",
    "Failure",
    "LoggedStep",
    "Message",
    "NotApplied",
    "PublishError",
    "Reject",
    "Retry",
    "RetryLater",
    "SemelError",
    "SyncContext",
    "Tally",
    "Unavailable",
    "UsageError",
    "__version__",
    "by_content",
]
