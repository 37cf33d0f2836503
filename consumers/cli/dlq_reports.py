"""`semel dlq summary`, `list` and `show`."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

from semel.cli.dlq_options import IdArgument, selecting
from semel.cli.options import AllOption, HandlerOption, JsonOption
from semel.cli.output import (
    ROWS,
    at_most,
    fields,
    local_time,
    note,
    paragraph,
    print_json,
    print_json_array,
    relative,
    say,
    table,
)
from semel.cli.target import connected
from semel.envelope import Failure
from semel.errors import UsageError
from semel.letter import DeadLetter, LoggedStep
from semel.operations import letters
from semel.operations.bodies import payload_lines
from semel.operations.jsonable import as_json
from semel.operations.selection import Selection, only_letter
from semel.runtime.services import Services
from semel.text import counted, one_line

_PAYLOAD_LINES = 200


@selecting
async def summary(
    services: Services, selection: Selection, all: AllOption = False, json: JsonOption = False
) -> None:
    """Count dead letters by handler, reason and error."""
    if selection.ids:
        raise UsageError("summary takes filters, not ids. See `semel dlq list ID`.")
    groups = await letters.summary(services, replace(selection, limit=None))
    shown = groups[: selection.limit or (None if all or json else ROWS)]
    if json:
        print_json(shown)
    elif groups:
        now = await services.store.now()
        rows = (
            (g.count, g.handler, g.reason, relative(g.first, now), relative(g.last, now), g.error)
            for g in shown
        )
        table(["count", "handler", "reason", "first", "last", "error"], rows)
        total = sum(group.count for group in groups)
        say(f"{counted(total, 'dead letter')} in {counted(len(groups), 'group')}.")
    else:
        say("No dead letters.")
    if len(shown) < len(groups):
        note(f"These are the largest {len(shown):,} groups. Pass --all for the rest.")


@selecting
async def list_letters(
    services: Services, selection: Selection, all: AllOption = False, json: JsonOption = False
) -> None:
    """List dead letters, oldest first."""
    limit = selection.limit or (None if all or json else ROWS)
    found = letters.listing(services, replace(selection, limit=limit and limit + 1))
    with at_most(limit, found) as shown:
        await (print_json_array(shown) if json else _letter_table(services, shown))


async def _letter_table(services: Services, found: AsyncIterator[DeadLetter]) -> None:
    listed = [letter async for letter in found]
    if not listed:
        say("No dead letters.")
        return
    now = await services.store.now()
    rows = (
        (
            *(one.id, one.handler, one.reason, one.attempts, relative(one.died_at, now)),
            *(one.message_id, one.topic, one_line(one.error, 200)),
        )
        for one in listed
    )
    table(["id", "handler", "reason", "tries", "died", "message", "topic", "error"], rows)


@connected
async def show(
    services: Services, id: IdArgument, handler: HandlerOption = None, json: JsonOption = False
) -> None:
    """Show a dead letter's message, failures and steps."""
    record = await only_letter(await services.migrated_store(), id, handler)
    letter = letters.detail(services.definition, record, exact=True)
    if json:
        print_json(letter)
        return
    now = await services.store.now()
    facts = {"id": letter.id, "message id": letter.message_id, "handler": letter.handler}
    facts |= {"topic": letter.topic, "reason": letter.reason, "error": letter.error}
    facts |= {"attempts": str(letter.attempts), "died": when(letter.died_at, now)}
    facts |= {"content type": letter.content_type, "encoding": letter.content_encoding}
    fields(facts | {"size": counted(len(letter.body), "byte")})
    if letter.headers:
        _heading("Headers")
        fields({name: _brief(value) for name, value in letter.headers.items()}, "  ")
    _heading("Payload")
    for number, line in enumerate(payload_lines(letter.payload)):
        if number == _PAYLOAD_LINES:
            say("  ... and more; --json has it whole.")
            break
        say(f"  {one_line(line)}")
    print_history(letter.history, tracebacks=True)
    print_steps(letter.steps, now)


def print_history(history: Sequence[Failure], *, tracebacks: bool) -> None:
    if history:
        _heading("Failures")
    for failure in history:
        attempt = f"attempt {failure.attempt}" if failure.attempt else "on arrival"
        say(f"  {local_time(failure.at)}, {attempt}")
        paragraph(failure.error, "    ")
        for line in (failure.traceback or "").splitlines() if tracebacks else ():
            say(f"      {line}")


def print_steps(steps: Sequence[LoggedStep], now: datetime) -> None:
    if steps:
        _heading("Steps")
        rows = ((s.name, s.state, relative(s.began_at, now), s.key, result_of(s)) for s in steps)
        table(["step", "state", "began", "key", "result"], rows)


def result_of(step: LoggedStep) -> str | None:
    return None if step.result is None and step.state != "done" else _brief(step.result)


def when(time: datetime | None, now: datetime) -> str | None:
    return f"{local_time(time)} ({relative(time, now)})" if time else None


def _heading(title: str) -> None:
    say()
    say(title)


def _brief(value: Any) -> str:
    return one_line(as_json(value), 200)
