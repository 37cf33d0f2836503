"""All that an `App` has been told, in the form that workers and commands read."""

import os
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from itertools import product
from typing import Any, Protocol

from semel.api.handler import Handler, Queue
from semel.api.hooks import Hook
from semel.api.unit_of_work import UnitOfWork
from semel.brokers.topics import overlap
from semel.dedupe.contract import Store
from semel.errors import UsageError
from semel.messages.limits import Limits

_EMBEDDED = {"broker": "sqlite:///.semel/broker.db", "store": "sqlite:///.semel/store.db"}


class Provider(Protocol):
    """Opens handlers' transactions on the user's own connections, in place of semel's pool."""

    async def run(
        self, handler: Handler, work: UnitOfWork, call: Callable[[], Awaitable[Any]]
    ) -> None:
        """Await `call`, the middleware and the handler. It may set `work.transaction` first."""


@dataclass
class Definition:
    name: str
    broker: str | None
    store: str | None
    exchange: str
    trim: float | None
    schema: str
    pool_size: int
    limits: Limits
    propagate: tuple[str, ...] = ()
    handlers: dict[str, Handler] = field(default_factory=dict)
    lifespans: list[Hook] = field(default_factory=list)
    """Their functions take no argument, and return a context manager."""
    middleware: list[Hook] = field(default_factory=list)
    on_dead: list[Hook] = field(default_factory=list)
    included: dict[object, str] = field(default_factory=dict)
    """Each router, and the module that included it."""
    provider: Callable[["Definition", Store], AbstractAsyncContextManager[Provider]] | None = None
    """Entered by each worker."""

    def add(self, handler: Handler) -> None:
        if namesake := self.handlers.get(handler.name):
            raise UsageError(
                f"that name is taken, in {namesake.function.__module__}. "
                'Rename the function, or pass name="...".'
            )
        for other in self.handlers.values():
            if other.queue == handler.queue and (fault := _clash(handler, other)):
                raise UsageError(f"it shares queue {other.queue!r} with {other.name!r}, {fault}")
        self.handlers[handler.name] = handler

    def handler(self, name: str) -> Handler:
        if name not in self.handlers:
            choices = ", ".join(self.handlers) or "none"
            raise UsageError(f"app {self.name!r} has no handler {name!r}. Choose from {choices}.")
        return self.handlers[name]

    def queues(self) -> list[Queue]:
        """Those that the broker has."""
        return [queue for queue in self.all_queues() if queue.is_in_broker]

    def all_queues(self) -> list[Queue]:
        """Also those of the schedules, which exist only as names in the store."""
        by_queue: dict[str, list[Handler]] = {}
        for handler in self.handlers.values():
            by_queue.setdefault(handler.queue, []).append(handler)
        return [Queue(handlers) for handlers in by_queue.values()]

    def url(self, role: str) -> str:
        """The URL of the "broker" or the "store". Both are embedded only if neither is set."""
        given = {
            "broker": self.broker or os.environ.get("SEMEL_BROKER"),
            "store": self.store or os.environ.get("SEMEL_STORE"),
        }
        if url := (given if any(given.values()) else _EMBEDDED)[role]:
            return url
        other = "store" if role == "broker" else "broker"
        raise UsageError(
            f"app {self.name!r} has a {other} URL but no {role} URL. "
            f"Set SEMEL_{role.upper()}, or pass App({role}=) or --{role}."
        )


def _clash(one: Handler, other: Handler) -> str | None:
    """Why a message of their queue could not be given to just one of the two."""
    if one.task and other.task:
        return (
            "which takes the same task. Keep one of them." if one.topics == other.topics else None
        )
    if one.task or other.task:
        plain = other if one.task else one
        return None if plain.when else f"and a task could match both. Give {plain.name!r} a when=."
    are_told_apart = one.when and other.when and one.when is not other.when
    if are_told_apart or not any(overlap(*pair) for pair in product(one.topics, other.topics)):
        return None
    return (
        "and a topic could match both. "
        "Give each a when= of its own, or give them separate topics or queues."
    )
