"""What a `Harness` gives back, in forms that are easy to assert on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any, Self

from semel.api.events import MessageRef
from semel.brokers.contract import RawMessage
from semel.messages import codecs
from semel.messages.limits import Limits
from semel.messages.message import Message
from semel.messages.outcomes import Dead, Outcome, OutcomeName, Waiting

_WORST_FIRST: tuple[OutcomeName, ...] = ("dead", "waiting", "done", "duplicate", "skipped")


@dataclass(frozen=True)
class Result:
    """How one turn of a message ended."""

    outcome: OutcomeName
    handler: str
    topic: str
    message_id: str | None
    attempt: int
    """1 on the first run; 0 if the message was not claimed."""
    reason: str | None = None
    """Of a dead letter."""
    error: str | None = None
    exception: BaseException | None = field(default=None, repr=False, compare=False)
    by_handler: Mapping[str, "Result"] = field(default_factory=dict, repr=False, compare=False)
    """From `deliver`: the result in each handler of the topic."""


def result_of(ref: MessageRef, outcome: Outcome) -> Result:
    about = ref.handler, ref.topic, ref.message_id, ref.attempt
    result = partial(Result, outcome.name, *about)
    match outcome:
        case Dead(reason, error, cause):
            return result(reason, error, cause)
        case Waiting(error=error, cause=cause):
            return result(None, error, cause)
    return result()


def first_turn(delivered: Result, since: Sequence[Result]) -> Result:
    """An ordered message is acknowledged before it runs. If it has run since, that result."""
    if (delivered.outcome, delivered.attempt) != ("waiting", 0):
        return delivered
    about = attrgetter("handler", "topic", "message_id")
    return next((one for one in since if one.attempt and about(one) == about(delivered)), delivered)


def worst_of(results: Sequence[Result]) -> Result:
    """One result for several handlers, so that a failure in any of them fails an assertion."""
    worst = min(results, key=lambda one: (_WORST_FIRST.index(one.outcome), one.handler))
    return replace(worst, by_handler={one.handler: one for one in results})


def message_of(raw: RawMessage, limits: Limits) -> Message:
    decode = partial(codecs.parse, raw.body, codecs.syntax_of(raw.content_type), limits)
    id = raw.message_id or ""
    return Message(id, raw.topic, raw.body, raw.headers, raw.content_type, decode)


class Row(tuple[Any, ...]):
    """A row that is the same on every store: a tuple, which can also be read by column name."""

    _names: list[str]

    @classmethod
    def of(cls, fetched: Any) -> Self:
        row = cls(fetched)
        row._names = list(fetched.keys())
        return row

    def keys(self) -> list[str]:
        return self._names

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return dict(zip(self._names, self, strict=True))[key]
        return super().__getitem__(key)
