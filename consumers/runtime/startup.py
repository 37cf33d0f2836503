"""What must be so before a worker takes its first message."""

import logging
from collections.abc import Collection, Iterable

from semel.api.handler import Handler
from semel.errors import UsageError
from semel.runtime.deploys import Deploy
from semel.runtime.services import Services

log = logging.getLogger("semel")


async def set_up(services: Services, accepted: Collection[str] = ()) -> None:
    """Migrate the store, declare the queues, and have the store remember the handlers.

    `accepted` names the handlers whose changes an operator has found safe.
    """
    app = services.definition
    services.broker  # noqa: B018 (a wrong broker URL is refused before the store is touched)
    if not services.store.effects.dialect:
        refuse_sessions(app.handlers.values())
    store = await services.migrated_store()
    deploy = Deploy(app.handlers, await store.handlers.known())
    # Before declaring: a new name would get a new Redis group, which starts from the beginning.
    for refusal in deploy.refusals(accepted):
        raise UsageError(refusal)
    await services.declare()
    for warning in (*deploy.warnings(), *await queue_warnings(services)):
        log.warning("%s", warning)
    await store.handlers.remember(list(deploy.registrations()))


async def queue_warnings(services: Services) -> list[str]:
    subscriptions = [queue.subscription for queue in services.definition.queues()]
    return [line for one in subscriptions for line in await services.broker.warnings(one)]


def refuse_sessions(handlers: Iterable[Handler]) -> None:
    for handler in handlers:
        if handler.signature.session:
            raise UsageError(
                f"handler {handler.name!r} takes a SQLAlchemy session, and the store is Redis. "
                "Make the store the PostgreSQL or SQLite database that holds your tables."
            )
