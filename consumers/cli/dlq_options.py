"""The ids and filters by which the `dlq` commands choose dead letters."""

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec, TypeAlias

import typer

from semel.cli.options import HandlerOption, LimitOption, TopicOption
from semel.cli.output import progress
from semel.cli.target import connected
from semel.operations.selection import Progress, Selection, count
from semel.operations.status import check_handler
from semel.runtime.services import Services

P = ParamSpec("P")
_Command: TypeAlias = Callable[Concatenate[Services, Selection, P], Coroutine[Any, Any, None]]

IdArgument = Annotated[str, typer.Argument(metavar="ID", help="Of a dead letter or a message.")]


def _selection(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Of dead letters or messages.")
    ] = None,
    handler: HandlerOption = None,
    topic: TopicOption = None,
    reason: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only for this reason, such as failed.")
    ] = None,
    error: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Only with this text in the error.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Dead since this ISO time, or age: 2h.")
    ] = None,
    until: Annotated[
        str | None, typer.Option(metavar="WHEN", help="Dead by this ISO time, or age: 7d.")
    ] = None,
    limit: LimitOption = None,
) -> Selection:
    return Selection(ids or (), handler, topic, reason, error, since, until, limit)


_IDS, *_FILTERS = inspect.signature(_selection).parameters.values()


def selecting(command: _Command[P]) -> Callable[..., None]:
    """As `connected`, with the command's second parameter turned into ids and filters."""
    return _taking([_IDS, *_FILTERS], command)


def filtering(command: _Command[P]) -> Callable[..., None]:
    """As `selecting`, without the ids."""
    return _taking(_FILTERS, command)


def _taking(shared: list[inspect.Parameter], command: _Command[P]) -> Callable[..., None]:
    first, _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    async def with_selection(services: Services, /, *args: Any, **given: Any) -> None:
        selection = _selection(**{each.name: given.pop(each.name) for each in shared})
        await check_handler(services, selection.handler)
        await command(services, selection, *args, **given)

    vars(with_selection)["__signature__"] = inspect.Signature([first, *shared, *own])
    return connected(with_selection)


@asynccontextmanager
async def progress_through(
    label: str, services: Services, selection: Selection
) -> AsyncIterator[Progress]:
    """Counting reads every letter, so it is done only if someone can see the bar."""
    is_seen = sys.stderr.isatty()
    total = await count(await services.migrated_store(), selection) if is_seen else None
    with progress(label, total) as advance:
        yield advance
