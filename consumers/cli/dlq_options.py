"""The ids and filters by which the `dlq` commands choose dead letters."""

import inspect
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec

import typer

from semel.cli.options import HandlerOption
from semel.cli.target import connected
from semel.errors import UsageError
from semel.operations.selection import Selection
from semel.runtime.services import Services

P = ParamSpec("P")

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="Of a dead letter or a message.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Say how many, and change nothing.")]


def _selection(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Of dead letters or messages.")
    ] = None,
    handler: HandlerOption = None,
    topic: Annotated[str | None, typer.Option(metavar="NAME", help="Only on this topic.")] = None,
    reason: Annotated[str | None, typer.Option(metavar="NAME", help="Such as failed.")] = None,
    error: Annotated[str | None, typer.Option(metavar="TEXT", help="A part of the error.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Dead since this ISO time, or age: 2h.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Dead by this ISO time, or age: 7d.")
    ] = None,
    limit: Annotated[int | None, typer.Option(metavar="N", help="The first N only.")] = None,
) -> Selection:
    return Selection(ids or (), handler, topic, reason, error, since, until, limit)


def selecting(
    command: Callable[Concatenate[Services, Selection, P], Coroutine[Any, Any, None]],
) -> Callable[..., None]:
    """As `connected`, with the command's second parameter turned into ids and filters."""
    shared = inspect.signature(_selection).parameters
    first, _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    async def with_filters(services: Services, /, *args: Any, **given: Any) -> None:
        selection = _selection(**{name: given.pop(name) for name in shared})
        await command(services, selection, *args, **given)

    vars(with_filters)["__signature__"] = inspect.Signature([first, *shared.values(), *own])
    return connected(with_filters)


def refuse_accident(selection: Selection, all: bool) -> None:
    if selection.is_everything and not all:
        raise UsageError("nothing is chosen. Give ids, a filter such as --handler, or --all.")
