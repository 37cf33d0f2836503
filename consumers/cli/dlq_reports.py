"""`semel dlq summary`, `list` and `show`, and the filters that all `dlq` commands take."""

import inspect
import sys
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from datetime import datetime
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec, TypeAlias

import typer

from semel.api.dead_letter import LoggedStep
from semel.cli.options import (
    AllRowsOption,
    ErrorOption,
    HandlerOption,
    JsonOption,
    LimitOption,
    SinceOption,
    TopicOption,
    UntilOption,
    case_hint,
    connected,
    row_limit,
)
from semel.cli.output import (
    fields,
    local_time,
    note,
    paragraph,
    print_json,
    print_list,
    progress,
    relative,
    say,
    table,
    when,
)
from semel.drivers.text import counted, one_line
from semel.messages.envelope import Failure
from semel.operations import dead_letters
from semel.operations.bodies import payload_lines
from semel.operations.groups import summary as summary_of
from semel.operations.jsonable import as_json
from semel.operations.selection import Progress, Selection, count, only_dead_letter
from semel.operations.status import check_handler
from semel.runtime.services import Services

P = ParamSpec("P")
_Command: TypeAlias = Callable[Concatenate[Services, Selection, P], Coroutine[Any, Any, None]]

IdArgument = Annotated[
    str, typer.Argument(metavar="ID", help="A message id or a dead letter's id.")
]

_PAYLOAD_LINES = 200


def _selection(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="ID", help="Message ids or dead letters' ids.")
    ] = None,
    handler: HandlerOption = None,
    topic: TopicOption = None,
    reason: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only with this reason, such as failed.")
    ] = None,
    error: ErrorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    group: Annotated[
        str | None, typer.Option(metavar="ID", help="Only in this group from `dlq summary`.")
    ] = None,
    limit: LimitOption = None,
) -> Selection:
    return Selection(ids or (), handler, topic, reason, error, since, until, limit, group)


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
    """Counting reads every dead letter, so it is done only if someone can see the bar."""
    is_seen = sys.stderr.isatty()
    total = await count(await services.migrated_store(), selection) if is_seen else None
    with progress(label, total) as advance:
        yield advance


@filtering
async def summary(
    services: Services, selection: Selection, all: AllRowsOption = False, json: JsonOption = False
) -> None:
    """Count dead letters by handler, reason and cause."""
    groups = await summary_of(services, replace(selection, limit=None))
    shown = groups[: row_limit(selection.limit, all, json)]
    if json:
        print_json(shown)
    elif groups:
        now = await services.store.now()
        rows = (
            (
                *(g.id, g.count, g.handler, g.reason),
                *(relative(g.first, now), relative(g.last, now), g.location, g.error),
            )
            for g in shown
        )
        table(["group", "count", "handler", "reason", "first", "last", "raised at", "error"], rows)
        total = sum(group.count for group in groups)
        say(f"{counted(total, 'dead letter')} in {counted(len(groups), 'group')}.")
    else:
        say(_none_for(selection))
    if len(shown) < len(groups):
        note(f"These are the largest {len(shown):,} groups. Raise --limit, or pass --all instead.")


@selecting
async def list_dead_letters(
    services: Services, selection: Selection, all: AllRowsOption = False, json: JsonOption = False
) -> None:
    """List dead letters, oldest first."""
    store = await services.migrated_store()
    now = await store.now()
    limit = row_limit(selection.limit, all, json)
    one_more = None if limit is None else limit + 1  # tells whether the list is cut
    await print_list(
        dead_letters.listing(services, replace(selection, limit=one_more)),
        {
            "id": lambda one: one.id,
            "handler": lambda one: one.handler,
            "reason": lambda one: one.reason,
            "tries": lambda one: one.attempts,
            "died": lambda one: relative(one.died_at, now),
            "message": lambda one: one.message_id,
            "topic": lambda one: one.topic,
            "error": lambda one: one_line(one.error, 200),
        },
        limit=limit,
        json=json,
        if_empty=_none_for(selection),
    )


def _none_for(selection: Selection) -> str:
    is_unfiltered = replace(selection, limit=None).is_everything
    return "No dead letters." if is_unfiltered else f"No dead letter matches.{case_hint(selection)}"


@connected
async def show(
    services: Services, id: IdArgument, handler: HandlerOption = None, json: JsonOption = False
) -> None:
    """Show a dead letter's message, failures and steps."""
    record = await only_dead_letter(await services.migrated_store(), id, handler)
    dead_letter = dead_letters.detail(services.definition, record, exact=True)
    if json:
        print_json(dead_letter)
        return
    now = await services.store.now()
    facts = {
        "id": dead_letter.id,
        "version": dead_letter.version,
        "message id": dead_letter.message_id,
        "handler": dead_letter.handler,
        "topic": dead_letter.topic,
        "reason": dead_letter.reason,
        "error": dead_letter.error,
        "attempts": dead_letter.attempts,
        "died": when(dead_letter.died_at, now),
        "content type": dead_letter.content_type,
        "encoding": dead_letter.content_encoding,
        "size": counted(len(dead_letter.body), "byte"),
    }
    fields(facts)
    if dead_letter.headers:
        _heading("Headers")
        fields({name: _brief(value) for name, value in dead_letter.headers.items()}, "  ")
    _heading("Payload")
    for number, line in enumerate(payload_lines(dead_letter.payload)):
        if number == _PAYLOAD_LINES:
            say("  ... and more. Pass --json to see all of it.")
            break
        say(f"  {one_line(line)}")
    print_history(dead_letter.history, tracebacks=True)
    print_steps(dead_letter.steps, now)


def print_history(history: Sequence[Failure], *, tracebacks: bool) -> None:
    if history:
        _heading("Failures")
    for failure in history:
        attempt = f"attempt {failure.attempt}" if failure.attempt else "on arrival"
        say(f"  {local_time(failure.at)}, {attempt}")
        paragraph(failure.error, "    ")
        if tracebacks and failure.traceback:
            for line in failure.traceback.splitlines():
                say(f"      {line}")


def print_steps(steps: Sequence[LoggedStep], now: datetime) -> None:
    if steps:
        _heading("Steps")
        rows = ((s.name, s.state, relative(s.began_at, now), s.key, result_of(s)) for s in steps)
        table(["step", "state", "began", "key", "result"], rows)


def result_of(step: LoggedStep) -> str | None:
    return None if step.result is None and step.state != "done" else _brief(step.result)


def _heading(title: str) -> None:
    say()
    say(title)


def _brief(value: Any) -> str:
    return one_line(as_json(value), 200)
