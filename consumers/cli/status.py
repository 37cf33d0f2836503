"""The commands that show how an app is doing: `semel status`, `inspect`, `doctor` and `ui`."""

import asyncio
import os
from collections import Counter
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from semel.cli.dlq_reports import print_history, print_steps
from semel.cli.options import JsonOption, MessageArgument, TopicsOption, connected
from semel.cli.output import (
    fields,
    frames,
    local_time,
    note,
    paragraph,
    print_json,
    print_json_line,
    relative,
    say,
    table,
    when,
)
from semel.dashboard.access import Access
from semel.dashboard.monitor import Monitor
from semel.dedupe.model import GoneWorker, OutboxCounts
from semel.drivers.text import counted
from semel.errors import SemelError
from semel.operations import inspection
from semel.operations.claims import RunStatus
from semel.operations.doctor import examine
from semel.operations.inspection import MessageStatus
from semel.operations.rewind_progress import describe_unfinished
from semel.operations.status import (
    BLOCKED_KEYS,
    GONE_WORKERS,
    INTERVAL,
    BlockedKeyStatus,
    HandlerStatus,
    Holder,
    Rates,
    ScheduleStatus,
    Sighting,
    Status,
    Throughput,
    Watch,
    WorkerStatus,
)
from semel.operations.status import status as status_of
from semel.processes.program import cancel_on_sigterm
from semel.processes.serving import address_of, listening, require_extra
from semel.runtime.drain import describe_orphans
from semel.runtime.services import Services

WatchOption = Annotated[
    bool, typer.Option("--watch", "-w", help="Show it every 2 s, with the throughput.")
]

StackOption = Annotated[bool, typer.Option("--stack", help="Show where a running handler is.")]

Http = Annotated[
    str,
    typer.Option("--http", envvar="SEMEL_UI_HTTP", metavar="HOST:PORT", help="Where to listen."),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        envvar="SEMEL_UI_TOKEN",
        metavar="TEXT",
        help="What a visitor must give. Needed on any address but loopback.",
    ),
]
Names = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host",
        envvar="SEMEL_UI_ALLOW_HOST",
        metavar="NAME",
        help="A host name by which browsers reach it. Repeatable; needs a token.",
    ),
]


@connected
async def status(services: Services, watch: WatchOption = False, json: JsonOption = False) -> None:
    """Show each handler's messages, the outbox and the workers."""
    if watch:
        await _watch(Watch(services), json)
        return
    report = await status_of(services)
    if json:
        print_json(report)
    else:
        _print_status(report)
    if report.broker_error:
        note(f"Backlogs are unknown: {report.broker_error}")


async def _watch(watch: Watch, json: bool) -> None:
    cancel_on_sigterm()
    screen = nullcontext() if json else frames()
    with suppress(asyncio.CancelledError), screen as show:
        await watch.check()
        while True:
            seen = await watch.look()
            if show:
                show(partial(_print_sighting, seen))
            else:
                news = {"throughput": seen.throughput, "store_error": seen.store_error}
                print_json_line(vars(seen.status) | news if seen.status else news)
            await asyncio.sleep(INTERVAL)


def _print_sighting(seen: Sighting) -> None:
    if not seen.status:
        paragraph(f"{seen.store_error} Waiting for it.")
        return
    say(f"{seen.status.app} at {local_time(seen.status.time)}")
    if seen.status.broker_error:
        paragraph(f"Backlogs are unknown: {seen.status.broker_error}")
    say()
    _print_status(seen.status, seen.throughput)


def _print_status(report: Status, throughput: Throughput | None = None) -> None:
    rate = ["done/s"] if throughput else []
    headings = ["handler", *rate, "backlog", "running", "claimed", "orphaned", "waiting", "dead"]
    table(
        [*headings, "workers", "topics"], (_handler_row(one, throughput) for one in report.handlers)
    )
    if gone := [one.name for one in report.handlers if one.queue and not one.in_app]:
        paragraph(f"No longer in the app: {', '.join(gone)}. See `semel retire`.")
    for queue, readers in Counter(one.queue for one in report.handlers if one.queue).items():
        if readers > 1:
            paragraph(f"{readers} handlers share queue {queue!r}, so their backlogs may overlap.")
    for handler in report.handlers:
        if controls := _flow_control(handler, report.time):
            paragraph("; ".join(controls) + ".", f"{handler.name}: ")
        if handler.rewinding:
            paragraph(describe_unfinished(handler.name, handler.rewinding), "Warning: ")
        if handler.orphaned:
            paragraph(describe_orphans(handler.name, handler.orphaned), "Warning: ")
    if report.held_keys:
        say()
        rows = (_blocked_row(held, report.time) for held in report.held_keys)
        table(["blocked key", "handler", "behind", "held by"], rows)
        if len(report.held_keys) == BLOCKED_KEYS:
            say(f"These are the {BLOCKED_KEYS} longest; there may be more.")
    if report.schedules:
        say()
        rows = (_schedule_row(one, report.time) for one in report.schedules)
        table(["schedule", "last tick", "next tick", "when"], rows)
    say()
    _print_outbox(report.outbox, report.time)
    say()
    if report.workers:
        headings = ["worker", "host", "pid", "heartbeat", "claims", "handlers"]
        table(headings, map(_worker_row, report.workers))
    else:
        say("No workers.")
    if report.gone_workers:
        say()
        rows = (_gone_row(one, report.time) for one in report.gone_workers)
        table(["gone worker", "host", "pid", "last heartbeat", "held"], rows)
        if len(report.gone_workers) == GONE_WORKERS:
            say(f"These are the last {GONE_WORKERS} to die; there may be more.")
    for worker in report.workers:
        for role, stall in worker.score.stalls.items():
            waited = f"worker {worker.id} has waited {stall.seconds:.0f} s for the {role}"
            paragraph(f"{waited}: {stall.error}", "Warning: ")


def _print_outbox(outbox: OutboxCounts, now: datetime) -> None:
    more = "more than " * outbox.more_timers
    size = more + counted(outbox.size, "message")
    if outbox.oldest:
        behind = f", {outbox.behind:,} behind others of their keys" if outbox.behind else ""
        oldest = relative(outbox.oldest, now)
        say(f"Outbox: {size}, {outbox.refused:,} refused{behind}, the oldest from {oldest}.")
    else:
        say(f"Outbox: {size}, none due." if outbox.size else "Outbox: empty.")
    if outbox.timers:
        say(f"Timers: {more}{outbox.timers:,} pending.")


def _schedule_row(one: ScheduleStatus, now: datetime) -> tuple[object, ...]:
    ticks = (tick and relative(tick, now) for tick in (one.last_tick, one.next_tick))
    return one.handler, *ticks, one.schedule


def _handler_row(one: HandlerStatus, throughput: Throughput | None) -> tuple[object, ...]:
    claims = one.claims.running, one.claims.claimed, one.claims.orphaned
    counts = one.backlog, *claims, one.waiting, one.dead, one.workers
    rate = [_done(throughput[one.name])] if throughput else []
    return one.name, *rate, *counts, ", ".join(one.topics) or None


def _done(rates: Rates | None) -> float | None:
    return round(rates["done"], 1) if rates else None


def _flow_control(one: HandlerStatus, now: datetime) -> list[str]:
    controls = [f"paused, until `semel resume {one.name}`"] if one.paused else []
    if until := one.breaker_open_until:
        trial = f"a message may try {relative(until, now) if until > now else 'now'}"
        controls.append(f"breaker open after {counted(one.failures_in_a_row, 'failure')}, {trial}")
    for other in one.stopped_by:
        why = "is paused" if other.reason == "paused" else "has an open breaker"
        controls.append(f"stopped, as {other.handler} shares queue {one.queue} and {why}")
    if one.claims.aborting:
        controls.append(f"{counted(one.claims.aborting, 'message')} being aborted")
    if one.batch:
        controls.append(f"batches of up to {one.batch.size:,}, gathered for {one.batch.wait:g} s")
    unit = "" if "/" in str(one.rate) else "/s"
    return [*controls, f"limited to {one.rate}{unit}"] if one.rate else controls


def _blocked_row(held: BlockedKeyStatus, now: datetime) -> tuple[object, ...]:
    return held.key, held.handler, held.behind, describe_holder(held.held_by, now)


def describe_holder(holder: Holder, now: datetime) -> str:
    state = f"dead letter {holder.id}" if holder.state == "dead" else holder.state
    due = f", due {relative(holder.due_at, now)}" if holder.due_at else ""
    error = f": {holder.error}" if holder.error else ""
    return f"message {holder.message_id}, {state}{due}{error}"


def _worker_row(one: WorkerStatus) -> tuple[object, ...]:
    warnings = {"live": "", "late": f", {one.missed_heartbeats} missed", "overdue": ", overdue"}
    heartbeat, claims = f"{one.heartbeat_age:.0f}s ago{warnings[one.state]}", sum(one.held.values())
    return one.id, one.host, one.pid, heartbeat, claims, ", ".join(one.handlers) or None


def _gone_row(one: GoneWorker, now: datetime) -> tuple[object, ...]:
    held = ", ".join(f"{count:,} of {handler}" for handler, count in sorted(one.held.items()))
    return one.id, one.host, one.pid, when(one.seen_at, now), held or "nothing"


@connected
async def inspect(
    services: Services,
    message_id: MessageArgument,
    topics: TopicsOption = None,
    stack: StackOption = False,
    json: JsonOption = False,
) -> None:
    """Show what happened to a message, in every handler."""
    message_statuses = await inspection.inspect(services, message_id, topics or (), stack=stack)
    seen = {message_status.handler for message_status in message_statuses}
    unseen = [name for name in services.definition.handlers if name not in seen]
    if json:
        print_json(message_statuses)
    elif message_statuses:
        now = await services.store.now()
        for message_status in message_statuses:
            _print_message(message_status, now)
            if stack and (message_status.claim or message_status.run):
                _print_stack(message_status.run, now)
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


def _print_message(message_status: MessageStatus, now: datetime) -> None:
    run = message_status.run
    say(
        f"{message_status.handler}: {message_status.claim or message_status.state}"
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
        "began": run and when(run.began_at, now),
        "deadline": run and when(run.deadline, now),
        "batch of": run.size if run and run.size > 1 else None,
        "replayed as": ", ".join(message_status.replayed_as) or None,
        "order key": message_status.order_key,
        "held by": describe_holder(message_status.held_by, now) if message_status.held_by else None,
        "next run": when(message_status.due_at, now),
        "expires": expiry if message_status.state == "done" else None,
    }
    fields(facts, "  ")
    print_history(message_status.history, tracebacks=False)
    print_steps(message_status.steps, now)


def _print_stack(run: RunStatus | None, now: datetime) -> None:
    say()
    if not (run and run.stack):
        say("No stack: no worker's last heartbeat shows it in the handler's code.")
        return
    say(f"Stack, {relative(run.seen_at, now)} (most recent call last)")
    for line in run.stack:
        say(f"  {line}")


@connected
async def doctor(services: Services, json: JsonOption = False) -> None:
    """Name the settings that would break a promise. Exits 1 if there are any."""
    findings = await examine(services)
    if json:
        print_json(findings)
    elif not findings:
        say("No problems found.")
    else:
        for finding in findings:
            paragraph(finding, "- ")
    if findings:
        raise typer.Exit(1)


@connected
async def ui(
    services: Services, http: Http = "127.0.0.1:7363", token: Token = None, names: Names = None
) -> None:
    """Serve the dashboard."""
    address = address_of(http)
    # Typer takes an empty variable for an unset one, and a failed `$(...)` would open the door.
    token = os.environ.get("SEMEL_UI_TOKEN") if token is None else token
    access = Access(address.host, token, names or ())
    require_extra("the dashboard", "dashboard", "aiohttp")
    from semel.dashboard.server import application

    cancel_on_sigterm()
    monitor = Monitor(services)
    with suppress(asyncio.CancelledError):
        await monitor.start()
        async with listening(application(services, monitor, access), address) as bound:
            note(f"The dashboard of {services.definition.name} is at http://{bound}/")
            await monitor.run()
