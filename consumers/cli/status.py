"""`semel status`."""

import asyncio
from contextlib import nullcontext, suppress
from datetime import datetime
from functools import partial
from typing import Annotated

import typer

from semel.cli.options import JsonOption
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
)
from semel.cli.target import connected
from semel.drivers.text import counted
from semel.operations.status import (
    HELD_KEYS,
    BlockedKeyStatus,
    HandlerStatus,
    Holder,
    Status,
    WorkerStatus,
)
from semel.operations.status import status as status_of
from semel.operations.watching import INTERVAL, Rates, Sighting, Throughput, Watch
from semel.processes.program import cancel_on_sigterm
from semel.runtime.services import Services

WatchOption = Annotated[
    bool, typer.Option("--watch", "-w", help="Show it every 2 s, with the throughput.")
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
        _print(report)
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
    _print(seen.status, seen.throughput)


def _print(report: Status, throughput: Throughput | None = None) -> None:
    rate = ["done/s"] if throughput else []
    headings = ["handler", *rate, "backlog", "running", "waiting", "dead", "workers", "topics"]
    table(headings, (_handler_row(one, throughput) for one in report.handlers))
    if gone := [one.name for one in report.handlers if one.queue and not one.in_app]:
        paragraph(f"No longer in the app: {', '.join(gone)}. See `semel retire`.")
    for handler in report.handlers:
        if brakes := _brakes(handler, report.time):
            paragraph("; ".join(brakes) + ".", f"{handler.name}: ")
    if report.held_keys:
        say()
        rows = (_held_row(held, report.time) for held in report.held_keys)
        table(["held key", "handler", "behind", "held by"], rows)
        if len(report.held_keys) == HELD_KEYS:
            say(f"These are the {HELD_KEYS} longest; there may be more.")
    say()
    outbox = report.outbox
    if outbox.oldest:
        size, oldest = counted(outbox.size, "message"), relative(outbox.oldest, report.time)
        say(f"Outbox: {size}, {outbox.refused:,} refused, the oldest from {oldest}.")
    else:
        say("Outbox: empty.")
    say()
    if report.workers:
        table(["worker", "host", "pid", "heartbeat", "handlers"], map(_worker_row, report.workers))
    else:
        say("No workers.")


def _handler_row(one: HandlerStatus, throughput: Throughput | None) -> tuple[object, ...]:
    counts = one.backlog, one.running, one.waiting, one.dead, one.workers
    rate = [_done(throughput[one.name])] if throughput else []
    return one.name, *rate, *counts, ", ".join(one.topics) or None


def _done(rates: Rates | None) -> float | None:
    return round(rates["done"], 1) if rates else None


def _brakes(one: HandlerStatus, now: datetime) -> list[str]:
    brakes = [f"paused, until `semel resume {one.name}`"] if one.paused else []
    if until := one.breaker_open_until:
        trial = f"a message may try {relative(until, now) if until > now else 'now'}"
        brakes.append(f"breaker open after {counted(one.failures_in_a_row, 'failure')}, {trial}")
    return [*brakes, f"limited to {one.rate}"] if one.rate else brakes


def _held_row(held: BlockedKeyStatus, now: datetime) -> tuple[object, ...]:
    return held.key, held.handler, held.behind, describe_holder(held.held_by, now)


def describe_holder(holder: Holder, now: datetime) -> str:
    state = f"dead letter {holder.id}" if holder.state == "dead" else holder.state
    due = f", due {relative(holder.due_at, now)}" if holder.due_at else ""
    error = f": {holder.error}" if holder.error else ""
    return f"message {holder.message_id}, {state}{due}{error}"


def _worker_row(one: WorkerStatus) -> tuple[object, ...]:
    heartbeat = f"{one.heartbeat_age:.0f}s ago{'' if one.live else ', overdue'}"
    return one.id, one.host, one.pid, heartbeat, ", ".join(one.handlers) or None
