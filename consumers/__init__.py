"""Consumers for RabbitMQ and Redis Streams in which each message takes effect once."""

from semel.api.context import BatchContext, Context, SyncBatchContext, SyncContext
from semel.api.dead_letter import (
    DeadLetter,
    DeadLetterDetail,
    DeadLetterGroup,
    LoggedStep,
    MessageStep,
    Tally,
)
from semel.api.policies import Batch, Breaker, Retry
from semel.api.router import Router
from semel.app import App
from semel.drivers.version import VERSION as __version__
from semel.errors import (
    NotApplied,
    PublishError,
    Reject,
    RetryLater,
    SemelError,
    StaleVersion,
    Unavailable,
    UsageError,
)
from semel.messages.envelope import Failure
from semel.messages.identity import by_content
from semel.messages.message import Message
from semel.monitoring.logs import LogFilter
from semel.operations.dead_letters import DeadLetters
from semel.operations.erase import Erasure, Unerased
from semel.operations.inspection import MessageStatus
from semel.operations.listing import UnfinishedMessage
from semel.operations.rewind import Rewind
from semel.operations.steering import AbortResult, Messages

__all__ = [
    "AbortResult",
    "App",
    "Batch",
    "BatchContext",
    "Breaker",
    "Context",
    "DeadLetter",
    "DeadLetterDetail",
    "DeadLetterGroup",
    "DeadLetters",
    "Erasure",
    "Failure",
    "LogFilter",
    "LoggedStep",
    "Message",
    "MessageStatus",
    "MessageStep",
    "Messages",
    "NotApplied",
    "PublishError",
    "Reject",
    "Retry",
    "RetryLater",
    "Rewind",
    "Router",
    "SemelError",
    "StaleVersion",
    "SyncBatchContext",
    "SyncContext",
    "Tally",
    "Unavailable",
    "Unerased",
    "UnfinishedMessage",
    "UsageError",
    "__version__",
    "by_content",
]
