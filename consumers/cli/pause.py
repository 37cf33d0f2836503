"""`semel pause` and `semel resume`."""

from semel.cli.options import HandlerArgument
from semel.cli.output import say
from semel.cli.target import connected
from semel.operations import pausing
from semel.runtime.services import Services


@connected
async def pause(services: Services, handler: HandlerArgument) -> None:
    """Stop a handler on all workers. Its backlog stays in the broker."""
    if await pausing.pause(services, handler):
        say(f"Paused {handler}. Runs that have begun will finish.")
    else:
        say(f"{handler} was already paused.")


@connected
async def resume(services: Services, handler: HandlerArgument) -> None:
    """Let a paused handler run again, and close its breaker."""
    if await pausing.resume(services, handler):
        say(f"Resumed {handler}.")
    else:
        say(f"{handler} was not paused.")
