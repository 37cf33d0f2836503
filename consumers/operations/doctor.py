"""Settings and states that break a promise. Each finding is one line, with its remedy."""

import math
from collections.abc import Awaitable, Callable, Iterator
from datetime import timedelta

from semel.api.definition import Definition
from semel.api.policies import span_of
from semel.drivers.text import counted
from semel.errors import SemelError
from semel.operations.status import Status, blocked_loops, promptly, status
from semel.runtime.deploys import Deploy
from semel.runtime.services import Services
from semel.runtime.startup import queue_warnings


async def examine(services: Services) -> list[str]:
    """A server that cannot be asked is a finding too, and keeps no other from being found."""
    store, broker = services.store, services.broker

    async def check_work() -> list[str]:
        report = await status(services)
        return [*blocked_loops(report.workers), *_unattended(report)]

    async def check_deploy() -> list[str]:
        known = await (await services.migrated_store()).handlers.known()
        deploy = Deploy(services.definition.handlers, known)
        return [*deploy.refusals(), *deploy.warnings()]

    async def check_broker() -> list[str]:
        return await broker.diagnose() + await queue_warnings(services)

    findings = [
        *await _found(lambda: promptly("store", store.diagnose()), check_work, check_deploy),
        *await _found(lambda: promptly("broker", check_broker())),
        *_short_ttls(services.definition),
    ]
    return list(dict.fromkeys(findings))


async def _found(*checks: Callable[[], Awaitable[list[str]]]) -> list[str]:
    findings = []
    try:
        for check in checks:
            findings += await check()
    except SemelError as error:
        findings.append(str(error))
    return findings


def _short_ttls(app: Definition) -> Iterator[str]:
    for name, handler in app.handlers.items():
        span = span_of(handler.retry)
        if handler.ttl is not None and handler.ttl < span:
            yield (
                f"handler {name!r}: its ttl, {_span(handler.ttl)}, is shorter than its retries can "
                f"take, {_span(span)}, so a copy that comes that late would take effect again. "
                "Raise ttl=."
            )


def _unattended(report: Status) -> Iterator[str]:
    for one in report.handlers:
        left = (one.backlog or 0) + (one.unacknowledged or 0) + one.running + one.waiting
        if left and not one.workers and one.queue:
            gone = f"It has left the app: run `semel retire {one.name}`."
            remedy = "Start one with `semel run`." if one.in_app else gone
            yield f"handler {one.name!r} has {counted(left, 'message')} and no worker. {remedy}"
    outbox = report.outbox
    if outbox.size and not any(worker.live for worker in report.workers):
        held = counted(outbox.size, "message" if outbox.due else "pending timer")
        yield f"the outbox has {held} and no worker. Start one with `semel run`."
    if outbox.refused:
        yield (
            f"the broker does not take {counted(outbox.refused, 'message')} in the outbox. "
            "See `semel outbox list`."
        )


def _span(seconds: float) -> timedelta:
    return timedelta(seconds=math.ceil(min(seconds, 1e12)))
