"""`semel inspect`."""

from datetime import datetime

from semel.cli.dlq_reports import print_history, print_steps
from semel.cli.options import JsonOption, MessageArgument, TopicsOption
from semel.cli.output import fields, note, paragraph, print_json, say, when
from semel.cli.status import describe_holder
from semel.cli.target import connected
from semel.errors import SemelError
from semel.operations import inspection
from semel.operations.inspection import MessageStatus
from semel.runtime.services import Services


@connected
async def inspect(
    services: Services,
    message_id: MessageArgument,
    topics: TopicsOption = None,
    json: JsonOption = False,
) -> None:
    """Show what happened to a message, in every handler."""
    message_statuses = await inspection.inspect(services, message_id, topics or ())
    seen = {message_status.handler for message_status in message_statuses}
    unseen = [name for name in services.definition.handlers if name not in seen]
    if json:
        print_json(message_statuses)
    elif message_statuses:
        now = await services.store.now()
        for message_status in message_statuses:
            _print(message_status, now)
            say()
        if unseen:
            paragraph(f"No record in: {', '.join(unseen)}.")
    blind = [name for name in inspection.unsearchable(services) if name not in seen]
    if blind and not topics:
        note(f"Pass --topic to look in {', '.join(blind)}, where ids are kept by topic.")
    if not message_statuses:
        raise SemelError(
            f"no handler has a record of {message_id!r}. It has yet to arrive, was not wanted by "
            "when=, or has expired; or its id is another."
        )


def _print(message_status: MessageStatus, now: datetime) -> None:
    say(
        f"{message_status.handler}: {message_status.state}"
        + (f" ({message_status.reason})" if message_status.reason else "")
    )
    expiry = when(message_status.expires_at, now) or "never"
    facts = {
        "dead letter": message_status.id if message_status.state == "dead" else None,
        "topic": message_status.topic,
        "since": when(message_status.since, now),
        "attempts": message_status.attempts,
        "error": message_status.error,
        "worker": message_status.worker,
        "replayed as": ", ".join(message_status.replayed_as) or None,
        "order key": message_status.order_key,
        "held by": describe_holder(message_status.held_by, now) if message_status.held_by else None,
        "next run": when(message_status.due_at, now),
        "expires": expiry if message_status.state == "done" else None,
    }
    fields(facts, "  ")
    print_history(message_status.history, tracebacks=False)
    print_steps(message_status.steps, now)
