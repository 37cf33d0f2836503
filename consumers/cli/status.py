"""`semel status`."""

import asyncio
from collections import Counter
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from semel.cli.options import JsonOption, connected
from semel.cli.output import (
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
from semel.dedupe.model import GoneWorker, OutboxCounts
from semel.drivers.text import counted
from semel.operations.rewind_progress import describe_unfinished
from semel.operations.status import (
    BLOCKED_KEYS,
    GONE_WORKERS,
    BlockedKeyStatus,
    HandlerStatus,
    Holder,
    ScheduleStatus,
    Status,
    WorkerStatus,
    blocked_loops,
)
from semel.operations.status import status as status_of
from semel.operations.watch import INTERVAL, Rates, Sighting, Throughput, Watch
from semel.processes.program import cancel_on_sigterm
from semel.runtime.drain import describe_orphans
from semel.runtime.services import Services

WatchOption = Annotated[
    bool, typer.Option("--watch", "-w", help="Refresh every 2 seconds, and show throughput.")
]


@connected
async def status(services: Services, watch: WatchOption = False, json: JsonOption = False) -> None:
    """Show backlogs, message counts, the outbox and the workers."""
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
        table(["blocked key", "handler", "waiting", "blocked by"], rows)
        if len(report.held_keys) == BLOCKED_KEYS:
            say(f"These are the {BLOCKED_KEYS} keys with the most waiting; there may be more.")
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
        if older := [one.id for one in report.workers if one.score.is_from_0_1]:
            paragraph(f"Still on semel 0.1.0: {', '.join(older)}.")
    else:
        say("No workers.")
    if report.gone_workers:
        say()
        rows = (_gone_row(one, report.time) for one in report.gone_workers)
        table(["gone worker", "host", "pid", "last heartbeat", "claims"], rows)
        if len(report.gone_workers) == GONE_WORKERS:
            say(f"These are the last {GONE_WORKERS} to die; there may be more.")
    for warning in blocked_loops(report.workers):
        paragraph(warning, "Warning: ")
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
        trial = f"next trial {relative(until, now) if until > now else 'now'}"
        controls.append(
            f"circuit breaker open after {counted(one.failures_in_a_row, 'failure')}, {trial}"
        )
    for other in one.stopped_by:
        why = "is paused" if other.reason == "paused" else "has an open circuit breaker"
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
