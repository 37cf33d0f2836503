"""The commands for messages that are neither done nor dead: `semel list`, `retry` and `abort`."""

from datetime import datetime
from typing import Annotated

import typer

from semel.cli.options import (
    TOPIC_OF_ID,
    AllOption,
    AllRowsOption,
    DryRunOption,
    ErrorOption,
    HandlerOption,
    JsonOption,
    LimitOption,
    SinceOption,
    TopicOption,
    UntilOption,
    YesOption,
    case_hint,
    connected,
    require_choice,
    row_limit,
)
from semel.cli.output import (
    confirm,
    note,
    note_skipped,
    print_json,
    print_list,
    progress,
    relative,
    say,
)
from semel.drivers.text import counted, one_line
from semel.errors import seconds
from semel.operations import steering
from semel.operations.listing import UnfinishedMessage, listing
from semel.operations.selection import Selection
from semel.operations.status import blocked_loops, workers
from semel.operations.steering import AbortOutcome, AbortResult
from semel.runtime.services import Services

_IDS = typer.Argument(metavar="ID", help="Message ids, or the ids that `semel list` shows.")
Ids = Annotated[list[str] | None, _IDS]
State = Annotated[
    str | None, typer.Option(metavar="waiting|running|scheduled", help="Only in this state.")
]
TopicOfId = Annotated[str | None, typer.Option("--topic", metavar="NAME", help=TOPIC_OF_ID)]
Wait = Annotated[
    float,
    typer.Option(
        metavar="SECONDS", help="How long to wait for workers to interrupt their handlers."
    ),
]

_OUTCOMES: dict[AbortOutcome, str] = {
    "aborted": "is aborted. Its dead letter is {id}.",
    "aborting": "cannot commit any more. It becomes a dead letter once its worker has stopped it.",
    "behind": "will not run. It becomes a dead letter once it is first in its ordering key.",
    "done": "was not aborted: it has been committed.",
    "dead": "was not aborted: it had become a dead letter.",
    "unread": "was not aborted: it is not decoded yet. Try again with its message id.",
}


@connected
async def list_messages(
    services: Services,
    ids: Ids = None,
    state: State = None,
    handler: HandlerOption = None,
    topic: TopicOption = None,
    error: ErrorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: LimitOption = None,
    all: AllRowsOption = False,
    json: JsonOption = False,
) -> None:
    """List the messages that are running, waiting or scheduled."""
    now = await (await services.migrated_store()).now()
    limit = row_limit(limit, all, json)
    one_more = None if limit is None else limit + 1  # tells whether the list is cut
    selection = Selection(ids or (), handler, topic, None, error, since, until, one_more)
    hint = case_hint(selection)
    await print_list(
        listing(services, selection, state),
        {
            "message": lambda one: one.message_id or one.id,
            "handler": lambda one: one.handler,
            "state": lambda one: one.claim or one.state,
            "tries": lambda one: one.attempts,
            "since": lambda one: one.since and relative(one.since, now),
            "next": lambda one: _next(one, now),
            "topic": lambda one: one.topic,
            "error": lambda one: one.error and one_line(one.error, 200),
        },
        limit=limit,
        json=json,
        if_empty=f"No such messages in the store.{hint} `semel status` shows the broker's backlog.",
    )


def _next(message: UnfinishedMessage, now: datetime) -> str | None:
    if message.deadline:
        return f"timeout {relative(message.deadline, now)}"
    if message.due_at:
        return f"due {relative(message.due_at, now)}"
    return f"behind others of key {message.order_key}" if message.state == "waiting" else None


@connected
async def retry(
    services: Services,
    ids: Ids = None,
    handler: HandlerOption = None,
    topic: TopicOption = None,
    error: ErrorOption = None,
    since: SinceOption = None,
    until: UntilOption = None,
    limit: LimitOption = None,
    all: AllOption = False,
    dry_run: DryRunOption = False,
    json: JsonOption = False,
) -> None:
    """Retry waiting messages now, without their delay."""
    selection = Selection(ids or (), handler, topic, None, error, since, until, limit)
    require_choice(selection, all)
    with progress("Retrying") as advance:
        tally = await steering.retry(services, selection, dry_run=dry_run, progress=advance)
    if json:
        print_json(tally)
    else:
        say(f"{'Would make' if dry_run else 'Made'} {counted(tally.count, 'message')} due now.")
    note_skipped(tally.skipped)
    controls, _ = await services.store.flow_control.read()
    for name, control in controls.items():
        if handler in (None, name) and (control.paused or control.open_until):
            note(f"{name} is paused, or its circuit breaker is open. See `semel resume {name}`.")
    if tally.skipped:
        raise typer.Exit(1)


@connected
async def abort(
    services: Services,
    ids: Annotated[list[str], _IDS],
    handler: HandlerOption = None,
    topic: TopicOfId = None,
    wait: Wait = steering.PATIENCE,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Stop running or waiting messages, and make them dead letters."""
    patience = seconds(wait, "--wait", zero=True)
    results = await steering.abort(services, Selection(ids, handler, topic), dry_run=True)
    if not dry_run:
        if (unfinished := list(filter(_would_change, results))) and not yes:
            for one in unfinished:
                note(f"{_name(one)} is {one.was}.{_consequences(one)}")
            confirm(f"Abort {counted(len(unfinished), 'message')}?")
        # By their own ids, so that nothing is aborted which has arrived since the question.
        chosen = Selection([one.id for one in results])
        results = await steering.abort(services, chosen, wait=patience)
    if json:
        print_json(results)
    for one in () if json else results:
        is_foreseen = dry_run and _would_change(one)
        text = f"is {one.was}, and would be aborted." if is_foreseen else _OUTCOMES[one.outcome]
        say(f"{_name(one)} {text.format(id=one.id)}{_consequences(one)}")
    handlers = {one.handler for one in results}
    for warning in blocked_loops(w for w in await workers(services) if handlers & {*w.handlers}):
        note(f"Warning: {warning}")
    if not all(one.is_stopped for one in results):
        raise typer.Exit(1)


def _would_change(result: AbortResult) -> bool:
    return result.is_stopped and result.was != "dead"


def _name(result: AbortResult) -> str:
    return f"{result.handler}: message {result.message_id or result.id}"


def _consequences(result: AbortResult) -> str:
    steps = (
        f" Step {name!r} is in doubt: see `semel steps list`." for name in result.steps_in_doubt
    )
    blocked = f" It blocks ordering key {result.blocks_key} until it is replayed or discarded."
    return "".join(steps) + (blocked if result.blocks_key else "")
