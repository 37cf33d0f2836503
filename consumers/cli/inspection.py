"""`semel inspect`."""

from datetime import datetime
from typing import Annotated

import typer

from semel.cli.dlq_reports import print_history, print_steps
from semel.cli.options import JsonOption, MessageArgument, TopicsOption, connected
from semel.cli.output import fields, note, paragraph, print_json, relative, say, when
from semel.cli.status import describe_holder
from semel.dedupe.model import ERASED
from semel.errors import SemelError
from semel.operations import inspection
from semel.operations.claims import RunStatus
from semel.operations.inspection import MessageStatus
from semel.runtime.services import Services

StackOption = Annotated[
    bool, typer.Option("--stack", help="Also show the stack of a running handler.")
]


@connected
async def inspect(
    services: Services,
    message_id: MessageArgument,
    topics: TopicsOption = None,
    stack: StackOption = False,
    json: JsonOption = False,
) -> None:
    """Show what happened to one message, in every handler."""
    statuses = await inspection.inspect(services, message_id, topics or (), stack=stack)
    seen = {status.handler for status in statuses}
    unseen = [name for name in services.definition.handlers if name not in seen]
    if json:
        print_json(statuses)
    elif statuses:
        now = await services.store.now()
        for status in statuses:
            _print_message(status, now)
            if stack and (status.claim or status.run):
                _print_stack(status.run, now)
            say()
        if unseen:
            paragraph(f"No record in: {', '.join(unseen)}.")
    blind = [name for name in inspection.unsearchable(services) if name not in seen]
    if blind and not topics:
        note(f"Pass --topic to look in {', '.join(blind)}, where ids are kept by topic.")
    if not statuses:
        raise SemelError(
            f"no handler has a record of {message_id!r}. Either it has not arrived, when= skipped "
            "it, it was a cancelled timer, its record has expired, or it has another id."
        )


def _print_message(status: MessageStatus, now: datetime) -> None:
    run = status.run
    state = f"{status.claim or status.state}" + (f" ({status.reason})" if status.reason else "")
    say(f"{status.handler}: {'discarded by an erasure' if status.reason == ERASED else state}")
    expiry = when(status.expires_at, now) or "never"
    facts = {
        "dead letter": status.id if status.state == "dead" else None,
        "topic": status.topic,
        "since": when(status.since, now),
        "attempts": status.attempts,
        "error": status.error,
        "worker": status.worker,
        "began": run and when(run.began_at, now),
        "deadline": run and when(run.deadline, now),
        "batch of": run.size if run and run.size > 1 else None,
        "replayed as": ", ".join(status.replayed_as) or None,
        "ordering key": status.order_key,
        "blocked by": describe_holder(status.held_by, now) if status.held_by else None,
        "next run": when(status.due_at, now),
        "expires": expiry if status.state == "done" else None,
    }
    fields(facts, "  ")
    print_history(status.history, tracebacks=False)
    print_steps(status.steps, now)


def _print_stack(run: RunStatus | None, now: datetime) -> None:
    say()
    if not (run and run.stack):
        say("No stack: no worker's last heartbeat shows this message inside its handler.")
        return
    say(f"Stack, {relative(run.seen_at, now)} (most recent call last)")
    for line in run.stack:
        say(f"  {line}")
