"""The options that several commands share."""

from typing import Annotated

import typer

ROWS = 50
"""How many rows a table has, unless more are asked for."""

LimitOption = Annotated[
    int | None, typer.Option("--limit", metavar="N", min=1, help="The first N only.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")]
HandlerOption = Annotated[
    str | None, typer.Option("--handler", metavar="NAME", help="Only this handler's.")
]
TopicOption = Annotated[
    str | None, typer.Option("--topic", metavar="NAME", help="Only on this topic.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Every one, with no id or filter.")]
AllRowsOption = Annotated[bool, typer.Option("--all", help=f"Every row, not just {ROWS}.")]
TopicsOption = Annotated[
    list[str] | None,
    typer.Option("--topic", metavar="NAME", help="Its topic, for handlers with id= and wildcards."),
]
HandlerArgument = Annotated[str, typer.Argument(metavar="HANDLER", help="The handler's name.")]
MessageArgument = Annotated[
    str, typer.Argument(metavar="MESSAGE_ID", help="Of a message, or of its dead letter.")
]


def row_limit(limit: int | None, all: bool, json: bool) -> int | None:
    """How many rows a list has, given its three options."""
    return limit or (None if all or json else ROWS)
