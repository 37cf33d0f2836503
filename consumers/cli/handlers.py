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
    """Pause a handler on all workers.

    Its backlog stays in the broker until `semel resume`.
    """
    if await handlers.pause(services, handler):
        say(f"Paused {handler}. Messages that are already running will finish.")
        if others := handlers.sharing_queue(services, handler):
            say(f"That also stops the queue that it shares with {', '.join(others)}.")
    else:
        say(f"{handler} was already paused.")


@connected
async def resume(services: Services, handler: HandlerArgument) -> None:
    """Resume a paused handler, and close its circuit breaker."""
    if await handlers.resume(services, handler):
        say(f"Resumed {handler}.")
    else:
        say(f"{handler} was not paused.")


@connected
async def orphans(
    services: Services,
    handler: HandlerArgument,
    dismiss: Annotated[
        bool,
        typer.Option(
            "--dismiss", help="Stop reporting these messages. They still run if sent again."
        ),
    ] = False,
    json: JsonOption = False,
) -> None:
    """List claimed messages that no live worker has.

    They have taken no effect, and the store has no copy of them. After a crash, they are listed
    until the broker delivers them again.
    """
    found = await handlers.orphans(services, handler, dismiss=dismiss)
    if json:
        print_json(found)
    elif found:
        rows = ((one.message_id, one.claimed_at and local_time(one.claimed_at)) for one in found)
        table(["message", "claimed"], rows)
        remedy = "Dismissed." if dismiss else "Publish these messages again, or pass --dismiss."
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
        typer.Option(
            "--force", help="Delete its backlog, and keep its stored messages as dead letters."
        ),
    ] = False,
) -> None:
    """Deregister a handler that was removed, and delete its queue."""
    done = await handlers.retire(services, handler, force=force)
    say(f"Retired {handler}.")
    if done.queue_removed:
        say(f"Removed queue {done.queue}, with {counted(done.dropped, 'message')}.")
    elif not done.was_schedule:
        say(f"Kept queue {done.queue}, which another handler reads or someone else declared.")
    if done.dead:
        say(f"Kept {counted(done.dead, 'dead letter')}: see `semel dlq list`.")


@connected
async def unbind(
    services: Services,
    handler: HandlerArgument,
    force: Annotated[
        bool, typer.Option("--force", help="Remove them even if that deletes messages.")
    ] = False,
) -> None:
    """Remove the bindings and queues that a handler no longer reads."""
    removed = await handlers.unbind(services, handler, force=force)
    for queue, topic in removed:
        say(f"Topic {topic} no longer feeds queue {queue}.")
    if not removed:
        say(f"Handler {handler} has no unused bindings or queues.")
