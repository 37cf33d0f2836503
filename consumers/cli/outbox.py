"""`semel outbox`."""

from typing import Annotated

import typer

from semel.cli.options import AllOption, JsonOption, LimitOption, YesOption
from semel.cli.output import ROWS, at_most, confirm, print_json_array, relative, say, table
from semel.cli.target import connected
from semel.errors import UsageError
from semel.operations import outbox as operations
from semel.runtime.services import Services
from semel.text import counted

TopicOption = Annotated[
    str | None, typer.Option("--topic", metavar="NAME", help="Only on this topic.")
]
RefusedOption = Annotated[
    bool, typer.Option("--refused", help="Only those that the broker has refused.")
]

outbox = typer.Typer(no_args_is_help=True, help="See and discard messages that are not yet sent.")


@outbox.command("list")
@connected
async def list_outbox(
    services: Services,
    topic: TopicOption = None,
    refused: RefusedOption = False,
    limit: LimitOption = None,
    all: AllOption = False,
    json: JsonOption = False,
) -> None:
    """List the messages that have yet to reach the broker, oldest first."""
    found = operations.listing(services, topic=topic, refused=refused)
    with at_most(limit or (None if all or json else ROWS), found) as shown:
        if json:
            await print_json_array(shown)
        elif listed := [one async for one in shown]:
            now = await services.store.now()
            rows = (
                (
                    *(one.id, one.topic, relative(one.created_at, now), relative(one.due_at, now)),
                    *(one.refusals, one.message_id, one.error),
                )
                for one in listed
            )
            table(["id", "topic", "added", "due", "refusals", "message", "error"], rows)
        else:
            say("No messages.")


@outbox.command()
@connected
async def discard(
    services: Services,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="As listed, or message ids.")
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
        confirm(f"Discard {counted(len(chosen), 'unsent message')} for good?")
    say(f"Discarded {counted(await operations.discard(services, chosen), 'message')}.")
