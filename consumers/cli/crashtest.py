"""`semel crashtest`."""

import signal
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from semel.cli.options import JsonOption, Target, targeted
from semel.cli.output import note, print_json, progress, say, table
from semel.errors import UsageError, seconds


@targeted
def crashtest(
    target: Target,
    messages: Annotated[
        str,
        typer.Option(
            metavar="FILE", help="A file of JSON Lines with topic, id and payload, or - for stdin."
        ),
    ],
    observe: Annotated[
        str | None,
        typer.Option(
            metavar="MODULE:FUNCTION",
            help="A function that returns and clears the effects outside the store.",
        ),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A table, table.column or field not to compare. Repeatable."
        ),
    ] = None,
    scratch: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="A PostgreSQL or SQLite database. Each run gets a copy of it."
        ),
    ] = None,
    fixture: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A Django fixture that every run starts with. Repeatable."
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", help="The time limit for each message and all that it triggers."
        ),
    ] = 60,
    json: JsonOption = False,
) -> None:
    """Test that a crash at any point changes no result.

    It runs the messages undisturbed, then again with a SIGKILL at each boundary, such as before
    the commit or after a step, and compares the end states. Steps make their real calls.
    """
    # Late, so that no other command pays for importing the test kit.
    from semel.testing.crashes.inputs import raw_messages_in
    from semel.testing.crashes.trials import Plan, carry_out

    if target.broker or target.store:
        raise UsageError(
            "crashtest runs on a broker and a store of its own. "
            "Leave out --broker and --store; --scratch names a database to copy."
        )
    limit = seconds(timeout, "--timeout")
    script = raw_messages_in(messages)
    plan = Plan(target.reference, script, observe, ignore or (), scratch, limit, fixture or ())
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, so that the copies are dropped
        signal.signal(number, signal.default_int_handler)
    note("Steps make their real calls, in every run. Ctrl-C stops the test.")
    report = carry_out(plan, partial(progress, "Boundaries"))
    if json:
        print_json({"ok": report.ok, **asdict(report)})
    else:
        if report.trials:
            places = [(trial.verdict, trial.boundary) for trial in report.trials]
            table(
                ["verdict", "handler", "killed", "message"],
                [
                    (verdict, at.handler or "(outbox)", at.moment, at.message_id)
                    for verdict, at in places
                ],
            )
            say()
        print(report)
    raise typer.Exit(0 if report.ok else 1)
