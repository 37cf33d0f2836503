"""`semel doctor`."""

import typer

from semel.cli.options import JsonOption
from semel.cli.output import paragraph, print_json, say
from semel.cli.target import connected
from semel.operations.doctor import examine
from semel.runtime.services import Services


@connected
async def doctor(services: Services, json: JsonOption = False) -> None:
    """Name the settings that would break a promise. Exits 1 if there are any."""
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
