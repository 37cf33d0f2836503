"""`semel retire`."""

from typing import Annotated

import typer

from semel.cli.options import HandlerArgument
from semel.cli.output import say
from semel.cli.target import connected
from semel.operations import retirement
from semel.runtime.services import Services
from semel.text import counted


@connected
async def retire(
    services: Services,
    handler: HandlerArgument,
    force: Annotated[
        bool,
        typer.Option("--force", help="Drop its backlog, and keep stored messages as dead letters."),
    ] = False,
) -> None:
    """Forget a handler that has left the app, and remove its queue."""
    done = await retirement.retire(services, handler, force=force)
    say(f"Retired {handler}.")
    if done.queue_removed:
        say(f"Removed queue {done.queue}, with {counted(done.dropped, 'message')}.")
    else:
        say(f"Kept queue {done.queue}, which is not this handler's alone.")
    if done.dead:
        say(f"Kept {counted(done.dead, 'dead letter')}: see `semel dlq list`.")
