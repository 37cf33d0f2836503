"""`semel inspect`."""

from datetime import datetime

from semel.cli.dlq_reports import print_history, print_steps
from semel.cli.options import JsonOption, MessageArgument, TopicsOption
from semel.cli.output import fields, note, paragraph, print_json, say, when
from semel.cli.status import describe_holder
from semel.cli.target import connected
from semel.errors import SemelError
from semel.operations import inspection
from semel.operations.inspection import Fate
from semel.runtime.services import Services


@connected
async def inspect(
    services: Services,
    message_id: MessageArgument,
    topics: TopicsOption = None,
    json: JsonOption = False,
) -> None:
    """Show what happened to a message, in every handler."""
    fates = await inspection.inspect(services, message_id, topics or ())
    seen = {fate.handler for fate in fates}
    unseen = [name for name in services.definition.handlers if name not in seen]
    if json:
        print_json(fates)
    elif fates:
        now = await services.store.now()
        for fate in fates:
            _print(fate, now)
            say()
        if unseen:
            paragraph(f"No record in: {', '.join(unseen)}.")
    blind = [name for name in inspection.unsearchable(services) if name not in seen]
    if blind and not topics:
        note(f"Pass --topic to look in {', '.join(blind)}, where ids are kept by topic.")
    if not fates:
        raise SemelError(
            f"no handler has a record of {message_id!r}. It has yet to arrive, was not wanted by "
            "when=, or has expired; or its id is another."
        )


def _print(fate: Fate, now: datetime) -> None:
    say(f"{fate.handler}: {fate.state}" + (f" ({fate.reason})" if fate.reason else ""))
    expiry = when(fate.expires_at, now) or "never"
    facts = {
        "dead letter": fate.id if fate.state == "dead" else None,
        "topic": fate.topic,
        "since": when(fate.since, now),
        "attempts": fate.attempts,
        "error": fate.error,
        "worker": fate.worker,
        "replayed as": ", ".join(fate.replayed_as) or None,
        "order key": fate.order_key,
        "held by": describe_holder(fate.held_by, now) if fate.held_by else None,
        "next run": when(fate.due_at, now),
        "expires": expiry if fate.state == "done" else None,
    }
    fields(facts, "  ")
    print_history(fate.history, tracebacks=False)
    print_steps(fate.steps, now)
