"""A registered handler with its options checked, and the queue that feeds it."""

import inspect
import re
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from semel.api.hooks import Routers
from semel.api.policies import Batch, Breaker, Retry, interval_of
from semel.api.schedules import Schedule
from semel.api.signature import Signature, read_signature
from semel.brokers.contract import RawMessage, Subscription
from semel.brokers.topics import matches
from semel.errors import Duration, UsageError, seconds
from semel.messages.celery import task_of
from semel.messages.identity import by_content
from semel.messages.message import Message
from semel.messages.selectors import Pick, Selector, picker

if TYPE_CHECKING:
    from semel.api.celery_task import CeleryTask

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:-]{0,119}")
_PREFETCH_PER_RUN = 32
_PREFETCH_LIMIT = 65535
_DECODING = ("id", "content", "order_by", "decode", "when")
A_FUNCTION = "a function"


class Options(TypedDict, total=False):
    """What both `App` and `@app.handler` take."""

    id: Selector | None
    ttl: Duration | None
    retry: Retry
    timeout: Duration
    concurrency: int
    prefetch: int | None
    content: Selector | None
    on_conflict: Literal["dead-letter", "ignore"]
    decode: Callable[[Message], Any] | None
    when: Callable[[Message], object] | None
    queue: str | None
    start: Literal["beginning", "new"]
    order_by: Selector | None
    on_dead: Literal["hold", "skip"]
    rate: str | float | None
    breaker: Breaker | None
    batch: Batch | None


DEFAULT_TTL = 7 * 86400.0
"""Seconds. It also applies to the records of a handler that nobody knows any more."""
DEFAULTS: Options = {
    "id": None,
    "ttl": timedelta(seconds=DEFAULT_TTL),
    "retry": Retry(),
    "timeout": timedelta(minutes=5),
    "concurrency": 32,
    "prefetch": None,
    "content": None,
    "on_conflict": "dead-letter",
    "decode": None,
    "when": None,
    "queue": None,
    "start": "beginning",
    "order_by": None,
    "on_dead": "hold",
    "rate": None,
    "breaker": None,
    "batch": None,
}


@dataclass(frozen=True, slots=True)
class Handler:
    app: str
    name: str
    topics: tuple[str, ...]
    function: Callable[..., Any]
    signature: Signature
    id: Pick | None
    ttl: float | None
    retry: Retry
    timeout: float
    concurrency: int
    prefetch: int | None
    content: Pick | None
    on_conflict: Literal["dead-letter", "ignore"]
    decode: Callable[[Message], Any] | None
    when: Callable[[Message], object] | None
    queue: str
    foreign: bool
    start: Literal["beginning", "new"]
    order_by: Pick | None
    on_dead: Literal["hold", "skip"]
    rate: str | float | None
    interval: float
    """Seconds between two runs, on all workers together; zero for no limit."""
    breaker: Breaker | None
    batch: Batch | None
    fingerprints: Mapping[str, str]
    """The options that read a message before its claim, as text that deploys can compare."""
    schedule: Schedule | None = None
    """If set, its messages are ticks, which come by way of the store and from no broker."""
    routers: Routers = ()
    task: "CeleryTask | None" = None
    """If set, its messages are calls of this task, whose name is its one topic."""

    @property
    def least_window(self) -> int:
        """Enough messages for every run, and for the next to be claimed meanwhile."""
        return (self.concurrency + 2) * self.batch.size if self.batch else 2 * self.concurrency

    @property
    def window(self) -> int:
        """How many of its messages a process holds at once: enough for commits to be shared."""
        size = self.batch.size if self.batch else 1
        usual = min(self.concurrency * size * _PREFETCH_PER_RUN, max(1000, self.least_window))
        if self.interval:  # more than a second's worth would only wait here, not in the broker
            usual = min(usual, size * max(self.concurrency, round(1 / self.interval)))
        return min(self.prefetch or usual, _PREFETCH_LIMIT)


class Queue:
    """One subscription and its handlers: one, unless several name the same `queue`."""

    def __init__(self, handlers: list[Handler]) -> None:
        first = handlers[0]
        self._tasks = {one.task.name: one for one in handlers if one.task}
        self._others = [one for one in handlers if not one.task]
        # Celery's usual routing key is the queue's name.
        topics = [topic for one in handlers for topic in one.topics]
        topics += [first.queue] if self._tasks else []
        self.name = first.queue
        self.handlers = handlers
        self.is_in_broker = not first.schedule
        ordered = any(handler.order_by for handler in handlers)
        self.subscription = Subscription(
            *(first.queue, tuple(dict.fromkeys(topics)), first.foreign, first.start, ordered),
            celery=bool(self._tasks),
        )
        # A queue may have hundreds of tasks, and a worker must not hold messages for all of them.
        for_tasks = max((one.least_window for one in self._tasks.values()), default=0)
        self.least_window = for_tasks + sum(one.least_window for one in self._others)
        self.prefetch = max(handler.window for handler in handlers)
        self.names_in_store = (*(one.name for one in handlers), self.name, unread_name(self.name))
        """A dead letter that no handler takes is kept under the queue's own name."""
        self.reads_with_user_code = any(
            option.startswith(A_FUNCTION)
            for one in handlers
            for option in one.fingerprints.values()
        )
        self._by_topic = lru_cache(maxsize=4096)(self._subscribers)

    def name_for(self, raw: RawMessage) -> str:
        """Whose dead letter a message would be, before any `when` has seen it."""
        if self.is_lone(candidates := self.handlers_for(raw)):
            return candidates[0].name
        return self.name if self.subscription.foreign else self.handlers[0].name

    def handlers_for(self, raw: RawMessage) -> list[Handler]:
        """The candidates: the handler of its Celery task, and those of its topic."""
        subscribers = self._by_topic(raw.topic)
        task = self._tasks and self._tasks.get(task_of(raw))
        return [task, *subscribers] if task else subscribers

    def is_lone(self, candidates: list[Handler]) -> bool:
        """Beside tasks no other handler is, or its `when` would skip every unknown task."""
        return len(candidates) == 1 and (not self._tasks or candidates[0].task is not None)

    def _subscribers(self, topic: str) -> list[Handler]:
        return [one for one in self._others if any(matches(each, topic) for each in one.topics)]


def unread_name(queue: str) -> str:
    """What the store keeps a queue's unread messages under. No handler can have this name."""
    return f"{queue} (unread)"


def build_handler(
    app: str,
    name: str,
    topics: tuple[str, ...],
    function: Callable[..., Any],
    options: Options,
    scope: Mapping[str, Any],
) -> Handler:
    """`options` has every key. Raises UsageError for what is wrong with them or the function."""
    check_name(name, 'Pass name="..."')
    ttl, rate, batch = options["ttl"], options["rate"], options["batch"]
    if batch and (prefetch := options["prefetch"]) and prefetch < batch.size:
        raise UsageError(
            f"prefetch={prefetch} would never fill a batch of {batch.size}. "
            "Raise prefetch, pass prefetch=None, or lower the size."
        )
    signature = read_signature(function, scope, is_batch=batch is not None)
    if signature.validator and not options["decode"]:
        signature.validator.check_buildable()
    return Handler(
        app=app,
        name=name,
        topics=tuple(dict.fromkeys(topics)),
        function=function,
        signature=signature,
        id=picker(options["id"], "id"),
        ttl=None if ttl is None else seconds(ttl, "ttl"),
        retry=options["retry"],
        timeout=seconds(options["timeout"], "timeout"),
        concurrency=options["concurrency"],
        prefetch=options["prefetch"],
        content=picker(options["content"], "content"),
        on_conflict=options["on_conflict"],
        decode=options["decode"],
        when=options["when"],
        queue=options["queue"] or f"{app}.{name}",
        foreign=options["queue"] is not None,
        start=options["start"],
        order_by=picker(options["order_by"], "order_by"),
        on_dead=options["on_dead"],
        rate=rate,
        interval=0 if rate is None else interval_of(rate),
        breaker=options["breaker"],
        batch=batch,
        fingerprints={
            name: _fingerprint(given) for name in _DECODING if (given := options.get(name))
        },
    )


def _fingerprint(option: object) -> str:
    """A function is known by the names and constants in it, which Python's version leaves alone."""
    if option is by_content:
        return "by_content"
    if not callable(option):
        return repr(option)
    function = inspect.unwrap(option)
    words: list[object] = [type(option).__qualname__]
    if code := getattr(function, "__code__", None):
        words = [*code.co_names, *_constants([*code.co_consts, *(function.__defaults__ or ())])]
        for cell in function.__closure__ or ():  # as in when=of_kind("paid")
            with suppress(ValueError):  # from a variable that is not yet assigned
                words += _constants([cell.cell_contents])
    return f"{A_FUNCTION} ({zlib.crc32(ascii(words).encode()):08x})"


def _constants(values: Iterable[object]) -> Iterator[object]:
    for one in values:
        if isinstance(one, str | int):
            yield one
        elif isinstance(one, tuple | frozenset):
            yield from sorted(_constants(one), key=repr)


def check_name(name: object, remedy: str) -> None:
    """Names become part of a queue's name, and RabbitMQ takes little else there."""
    if not (isinstance(name, str) and _NAME.fullmatch(name)):
        raise UsageError(
            f"{name!r} cannot be a name. {remedy} of up to 120 ASCII letters, digits and _ . : -"
        )


def check_options(
    options: Mapping[str, Any], others: Iterable[str] = (), known: Collection[str] = DEFAULTS
) -> None:
    """`others` are what the caller takes besides, to be named if an option is unknown."""
    for name, value in options.items():
        if name not in known:
            choices = ", ".join([*others, *known])
            raise UsageError(f"there is no option {name!r}. Choose from {choices}.")
        if inspect.iscoroutinefunction(value):
            raise UsageError(f"{name}= is async, and would not be awaited. Make it a plain def.")
        if name in _EXPECTED and not _EXPECTED[name][1](value):
            raise UsageError(f"{name}={value!r} is not valid. Give {_EXPECTED[name][0]}.")


def is_count(value: object) -> bool:
    return type(value) is int and value > 0


_FUNCTION = "a function of the Message", lambda value: value is None or callable(value)
_EXPECTED: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "retry": ("a Retry, such as Retry(attempts=3)", lambda value: isinstance(value, Retry)),
    "concurrency": ("a whole number above zero", is_count),
    "prefetch": ("a whole number above zero", lambda value: value is None or is_count(value)),
    "on_conflict": ('"dead-letter" or "ignore"', lambda value: value in ("dead-letter", "ignore")),
    "decode": _FUNCTION,
    "when": _FUNCTION,
    "queue": (
        "a queue's name",
        lambda value: value is None or (isinstance(value, str) and bool(value)),
    ),
    "start": ('"beginning" or "new"', lambda value: value in ("beginning", "new")),
    "on_dead": ('"hold" or "skip"', lambda value: value in ("hold", "skip")),
    "batch": ("a Batch, such as Batch(size=500)", lambda value: isinstance(value, Batch | None)),
    "breaker": (
        "a Breaker, such as Breaker(failures=20)",
        lambda value: isinstance(value, Breaker | None),
    ),
}
