"""`semel setup`."""

from typing import Annotated

import typer

from semel.cli.output import note, say
from semel.cli.target import connected
from semel.runtime.services import Services
from semel.runtime.startup import set_up


@connected
async def setup(
    services: Services,
    sql: Annotated[
        bool, typer.Option("--sql", help="Print the store's schema instead. Connects to nothing.")
    ] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(
            "--accept",
            metavar="HANDLER",
            help="Accept a change to its ids, queue or topics that `run` refuses. Repeatable.",
        ),
    ] = None,
) -> None:
    """Create or migrate the store, and declare the queues. `run` does this too."""
    if sql:
        if schema := services.store.schema():
            print(schema, end="")
        else:
            note("A Redis store has no schema, so there is nothing to apply.")
        return
    await set_up(services, [services.definition.handler(name).name for name in accept or ()])
    queues = ", ".join(queue.name for queue in services.definition.queues())
    say(f"The store is up to date. Queues: {queues or 'none'}.")
