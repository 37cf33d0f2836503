"""What must be so before a worker takes its first message."""

from collections.abc import Iterable, Mapping
from itertools import product

from semel.brokers.topics import overlap
from semel.dedupe.model import Registration
from semel.errors import UsageError
from semel.handler import Handler
from semel.runtime.services import Services


async def set_up(services: Services) -> None:
    """Migrate the store, declare the queues, and have the store remember the handlers."""
    app = services.definition
    services.broker  # noqa: B018 (a wrong broker URL is refused before the store is touched)
    if not services.store.effects.dialect:
        refuse_sessions(app.handlers.values())
    store = await services.migrated_store()
    # Before declaring: a new name would get a new Redis group, which starts from the beginning.
    refuse_renames(app.handlers, await store.handlers.known())
    await services.declare()
    await store.handlers.remember(
        [
            Registration(one.name, one.topics, one.queue, one.foreign, one.ttl)
            for one in app.handlers.values()
        ]
    )


def refuse_sessions(handlers: Iterable[Handler]) -> None:
    for handler in handlers:
        if handler.signature.session:
            raise UsageError(
                f"handler {handler.name!r} takes a SQLAlchemy session, and the store is Redis. "
                "Make the store the PostgreSQL or SQLite database that holds your tables."
            )


def refuse_renames(handlers: Mapping[str, Handler], known: Iterable[Registration]) -> None:
    """Records are kept by handler name, so under a new name every old message would be new."""
    by_name = {registration.name: registration for registration in known}
    added = [handler for name, handler in handlers.items() if name not in by_name]
    gone = [registration for name, registration in by_name.items() if name not in handlers]
    for new, old in product(added, gone):
        if any(overlap(*topics) for topics in product(new.topics, old.topics)):
            raise UsageError(
                f"handler {new.name!r} is new on a topic of {old.name!r}, which has gone, and "
                f'would handle old messages again. If you renamed it, pass name="{old.name}"; '
                f"if not, run `semel retire {old.name}`."
            )
