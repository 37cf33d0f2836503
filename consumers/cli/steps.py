"""`semel steps`."""

import os
from typing import Annotated

import typer

from semel.cli.dlq_reports import result_of
from semel.cli.options import AllOption, HandlerOption, JsonOption, LimitOption, TopicsOption
from semel.cli.output import ROWS, at_most, print_json_array, relative, say, table
from semel.cli.target import connected
from semel.errors import SemelError, UsageError
from semel.operations import steps as operations
from semel.operations.steps import Applied, Keep, NeverApplied, Verdict
from semel.runtime.services import Services

steps = typer.Typer(no_args_is_help=True, help="See and settle outside calls that are in doubt.")


@steps.command("list")
@connected
async def list_steps(
    services: Services,
    message_id: Annotated[str | None, typer.Argument(metavar="MESSAGE_ID")] = None,
    handler: HandlerOption = None,
    topics: TopicsOption = None,
    limit: LimitOption = None,
    all: AllOption = False,
    json: JsonOption = False,
) -> None:
    """List the steps that need an operator, or all those of one message."""
    if message_id is None:
        found = operations.unresolved(services, handler)
    else:
        found = operations.of_message(services, message_id, handler, topics or ())
    with at_most(limit or (None if all or json else ROWS), found) as shown:
        if json:
            await print_json_array(shown)
        elif listed := [step async for step in shown]:
            now = await services.store.now()
            rows = (
                (
                    *(one.message_id, one.handler, one.name, one.state),
                    *(relative(one.began_at, now), one.key, result_of(one)),
                )
                for one in listed
            )
            table(["message", "handler", "step", "state", "began", "key", "result"], rows)
        else:
            say("No unresolved steps." if message_id is None else "No steps.")


@steps.command()
@connected
async def resolve(
    services: Services,
    message_id: Annotated[str, typer.Argument(metavar="MESSAGE_ID")],
    step: Annotated[str, typer.Argument(metavar="STEP")],
    result: Annotated[
        str | None, typer.Option(metavar="JSON", help="The call took effect, with this result.")
    ] = None,
    not_applied: Annotated[
        bool, typer.Option("--not-applied", help="The call had no effect: make it again.")
    ] = False,
    keep: Annotated[
        bool, typer.Option("--keep", help="The logged call stands, though its input changed.")
    ] = False,
    handler: HandlerOption = None,
) -> None:
    """Say what became of an outside call, and replay its message."""
    verdicts: list[Verdict] = [] if result is None else [Applied(os.fsencode(result))]
    verdicts += [NeverApplied()] * not_applied
    verdicts += [Keep()] * keep
    if len(verdicts) != 1:
        raise UsageError("give exactly one of --result JSON, --not-applied and --keep.")
    tally = await operations.resolve(services, message_id, step, verdicts[0], handler)
    for why in tally.skipped:
        raise SemelError(f"step {step!r} is settled, but its message was not replayed: {why}")
    say(f"Settled step {step} of {message_id}, and replayed the message.")
