"""`semel steps`."""

import os
from typing import Annotated

import typer

from semel.cli.dlq_reports import result_of
from semel.cli.options import (
    AllRowsOption,
    HandlerOption,
    IfVersionOption,
    JsonOption,
    LimitOption,
    MessageArgument,
    TopicsOption,
    connected,
    group,
    row_limit,
)
from semel.cli.output import note, print_list, relative, say
from semel.errors import SemelError, UsageError
from semel.operations import steps as operations
from semel.operations.status import check_handler
from semel.operations.steps import Applied, Keep, NeverApplied, Verdict
from semel.runtime.services import Services

steps = group("List and resolve external calls whose outcome is in doubt.")


@steps.command("list")
@connected
async def list_steps(
    services: Services,
    message_id: Annotated[
        str | None,
        typer.Argument(metavar="MESSAGE_ID", help="List all steps of this message instead."),
    ] = None,
    handler: HandlerOption = None,
    topics: TopicsOption = None,
    limit: LimitOption = None,
    all: AllRowsOption = False,
    json: JsonOption = False,
) -> None:
    """List the steps in doubt, or all steps of one message."""
    store = await services.migrated_store()
    await check_handler(services, handler)
    now = await store.now()
    if message_id is None:
        found = operations.unresolved(services, handler)
    else:
        found = operations.of_message(services, message_id, handler, topics or ())
    await print_list(
        found,
        {
            "message": lambda one: one.message_id,
            "handler": lambda one: one.handler,
            "step": lambda one: one.name,
            "state": lambda one: one.state,
            "began": lambda one: relative(one.began_at, now),
            "version": lambda one: one.version,
            "key": lambda one: one.key,
            "result": result_of,
        },
        limit=row_limit(limit, all, json),
        json=json,
        if_empty="No unresolved steps." if message_id is None else "No steps.",
    )


@steps.command()
@connected
async def resolve(
    services: Services,
    message_id: MessageArgument,
    step: Annotated[str, typer.Argument(metavar="STEP", help="The step's name.")],
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="The call took effect, with this result.")
    ] = None,
    not_applied: Annotated[
        bool, typer.Option("--not-applied", help="The call had no effect: make it again.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="The logged call is right, though its input has changed.")
    ] = False,
    handler: HandlerOption = None,
    if_version: IfVersionOption = None,
) -> None:
    """Record the outcome of an external call, and replay its message."""
    if [result is not None, not_applied, keep].count(True) != 1:
        raise UsageError("give exactly one of --result JSON, --not-applied and --keep.")
    verdict: Verdict = Keep() if keep else NeverApplied()
    if result is not None:
        verdict = Applied(os.fsencode(result))
    tally = await operations.resolve(services, message_id, step, verdict, handler, if_version)
    if tally.skipped:
        [why] = tally.skipped
        raise SemelError(f"step {step!r} is resolved, but its message was not replayed: {why}")
    if tally.count:
        say(f"Resolved step {step} of {message_id}, and replayed the message.")
    else:
        say(f"Resolved step {step} of {message_id}. Someone else has replayed or discarded it.")
    if not tally.is_checked:
        note("The result could not be checked against returns= here. The worker will check it.")
    if tally.superseded:
        note(f"The call with the earlier input took effect too. Its key was {tally.superseded}.")
