"""`semel outbox`."""

from typing import Annotated

import typer

from semel.cli.options import (
    AllOption,
    AllRowsOption,
    JsonOption,
    LimitOption,
    TopicOption,
    YesOption,
    connected,
    group,
    row_limit,
)
from semel.cli.output import confirm, note, print_list, relative, say
from semel.drivers.text import counted
from semel.errors import UsageError
from semel.operations import outbox as operations
from semel.runtime.services import Services

RefusedOption = Annotated[
    bool, typer.Option("--refused", help="Only messages that the broker has refused.")
]

outbox = group("List and discard messages that are not yet sent to the broker.")


@outbox.command("list")
@connected
async def list_outbox(
    services: Services,
    topic: TopicOption = None,
    refused: RefusedOption = False,
    limit: LimitOption = None,
    all: AllRowsOption = False,
    json: JsonOption = False,
) -> None:
    """List the messages that are not yet sent, oldest first."""
    store = await services.migrated_store()
    now = await store.now()
    await print_list(
        operations.listing(services, topic=topic, refused=refused),
        {
            "id": lambda one: one.id,
            "topic": lambda one: one.topic,
            "added": lambda one: relative(one.created_at, now),
            "due": lambda one: relative(one.due_at, now) if one.due_at else "behind",
            "refusals": lambda one: one.refusals,
            "message": lambda one: one.message_id,
            "key": lambda one: one.order_key,
            "error": lambda one: one.error,
        },
        limit=row_limit(limit, all, json),
        json=json,
        if_empty="No messages.",
    )


@outbox.command()
@connected
async def discard(
    services: Services,
    ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="ID", help="Message ids, or the ids that `outbox list` shows."),
    ] = None,
    topic: TopicOption = None,
    refused: RefusedOption = False,
    all: AllOption = False,
    yes: YesOption = False,
) -> None:
    """Delete messages from the outbox, so that they are never sent."""
    if not (ids or topic or refused or all):
        raise UsageError("nothing is chosen. Give ids, --topic, --refused or --all.")
    chosen = await operations.choose(services, ids or (), topic=topic, refused=refused)
    if chosen and not yes:
        confirm(f"Discard {counted(len(chosen), 'unsent message')} permanently?")
    discarded = await operations.discard(services, chosen)
    say(f"Discarded {counted(discarded, 'message')}.")
    if gone := len(chosen) - discarded:
        note(f"Skipped {gone:,}: they were sent or discarded in the meantime.")
