"""`semel asyncapi`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from semel.app import definition_of
from semel.cli.options import Target, targeted
from semel.cli.output import print_json
from semel.operations.asyncapi import document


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
