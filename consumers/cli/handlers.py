"""The commands that act on a handler: `semel pause`, `resume`, `orphans`, `retire` and `unbind`."""

from typing import Annotated

import typer

from semel.cli.options import HandlerArgument, JsonOption, connected
from semel.cli.output import local_time, print_json, say, table
from semel.drivers.text import counted
from semel.operations import handlers
from semel.runtime.services import Services


@connected
async def pause(services: Services, handler: HandlerArgument) -> None:
    """Stop a handler on all workers. Its backlog stays in the broker."""
    if await handlers.pause(services, handler):
        say(f"Paused {handler}. Runs that have begun will finish.")
        if others := handlers.sharing_queue(services, handler):
            say(f"That also stops the queue that it shares with {', '.join(others)}.")
    else:
        say(f"{handler} was already paused.")


@connected
async def resume(services: Services, handler: HandlerArgument) -> None:
    """Let a paused handler run again, and close its breaker."""
    if await handlers.resume(services, handler):
        say(f"Resumed {handler}.")
    else:
        say(f"{handler} was not paused.")


@connected
async def orphans(
    services: Services,
    handler: HandlerArgument,
    dismiss: Annotated[
        bool, typer.Option("--dismiss", help="Stop reporting them. They have taken no effect.")
    ] = False,
    json: JsonOption = False,
) -> None:
    """List the messages that were claimed, and that no worker has."""
    found = await handlers.orphans(services, handler, dismiss=dismiss)
    if json:
        print_json(found)
    elif found:
        rows = ((one.message_id, one.claimed_at and local_time(one.claimed_at)) for one in found)
        table(["message", "claimed"], rows)
        remedy = "Dismissed." if dismiss else "Have these messages sent again, or pass --dismiss."
        say(f"{counted(len(found), 'orphaned claim')}. {remedy}")
        if aborted := sum(one.aborted for one in found):
            say(f"{aborted:,} of them were aborted. Once dismissed, they run if they come again.")
    else:
        say("No orphaned claims.")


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
    done = await handlers.retire(services, handler, force=force)
    say(f"Retired {handler}.")
    if done.queue_removed:
        say(f"Removed queue {done.queue}, with {counted(done.dropped, 'message')}.")
    elif not done.was_schedule:
        say(f"Kept queue {done.queue}, which is not this handler's alone.")
    if done.dead:
        say(f"Kept {counted(done.dead, 'dead letter')}: see `semel dlq list`.")


@connected
async def unbind(
    services: Services,
    handler: HandlerArgument,
    force: Annotated[
        bool, typer.Option("--force", help="Drop the messages that only they hold.")
    ] = False,
) -> None:
    """Remove the bindings and queues that a handler no longer reads."""
    removed = await handlers.unbind(services, handler, force=force)
    for queue, topic in removed:
        say(f"Topic {topic} no longer feeds queue {queue}.")
    if not removed:
        say(f"Handler {handler} reads all that is bound for it.")
