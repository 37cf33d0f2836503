"""The commands around a deploy: `semel setup`, `doctor` and `asyncapi`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from semel.app import definition_of
from semel.cli.options import JsonOption, Target, connected, creating, targeted
from semel.cli.output import note, paragraph, print_json, say
from semel.operations.asyncapi import document
from semel.operations.doctor import examine
from semel.runtime.services import Services
from semel.runtime.startup import set_up


@creating
async def setup(
    services: Services,
    sql: Annotated[
        bool, typer.Option("--sql", help="Only print the store's schema, without connecting.")
    ] = False,
    accept: Annotated[
        list[str] | None,
        typer.Option(
            "--accept",
            metavar="HANDLER",
            help="Accept a change to this handler's ids, queue or topics. Repeatable.",
        ),
    ] = None,
) -> None:
    """Create or migrate the store, and declare the queues.

    It is safe to repeat. `semel run` does the same when it starts.
    """
    if sql:
        if schema := services.store.schema():
            print(schema, end="")
        else:
            note("A Redis store has no schema, so there is nothing to apply.")
        return
    await set_up(services, [services.definition.handler(name).name for name in accept or ()])
    queues = ", ".join(queue.name for queue in services.definition.queues())
    say(f"The store is up to date. Queues: {queues or 'none'}.")


@connected
async def doctor(services: Services, json: JsonOption = False) -> None:
    """Check the servers and the app for unsafe settings.

    It prints each problem with its remedy, and exits 1 if there is any.
    """
    findings = await examine(services)
    if json:
        print_json(findings)
    elif not findings:
        say("No problems found.")
    else:
        for finding in findings:
            paragraph(finding, "- ")
    if findings:
        raise typer.Exit(1)


@targeted
def asyncapi(
    target: Target,
    api_version: Annotated[
        str, typer.Option("--api-version", metavar="TEXT", help="The document's info.version.")
    ] = "1.0.0",
) -> None:
    """Print an AsyncAPI 3 document of the topics and payloads."""
    with redirect_stdout(sys.stderr):  # what the app prints on import is no part of it
        app = definition_of(target.load())
    print_json(document(app, api_version))
