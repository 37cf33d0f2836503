"""A handler whose messages are the ticks of a schedule."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, TypedDict, cast

from semel.api.handler import DEFAULTS, Handler, Options, build_handler, check_options
from semel.api.policies import Breaker, Retry
from semel.api.schedules import Schedule
from semel.errors import Duration, UsageError

_EXAMPLE = "Write it as `async def job(tick: datetime, ctx: Context)`."


class ScheduleOptions(TypedDict, total=False):
    """The options of a handler that do not concern a broker or a message's content."""

    ttl: Duration | None
    retry: Retry
    timeout: Duration
    concurrency: int
    rate: str | float | None
    breaker: Breaker | None


def build_scheduled_handler(
    app: str,
    name: str,
    function: Callable[..., Any],
    schedule: Schedule,
    overlap: bool,
    defaults: Options,
    options: ScheduleOptions,
    scope: Mapping[str, Any],
) -> Handler:
    known = ScheduleOptions.__annotations__
    check_options(options, ("every", "tz", "catch_up", "overlap", "name"), known)
    if not isinstance(overlap, bool):
        raise UsageError(f"overlap={overlap!r} is not valid. Give True or False.")
    if next(iter(inspect.signature(function).parameters), "ctx") in ("ctx", "context"):
        raise UsageError(f"its first parameter must take the time of the tick. {_EXAMPLE}")
    inherited = {option: value for option, value in defaults.items() if option in known}
    # As someone else's queue, it is never declared, unbound or removed, by this release or 0.1.0.
    queue = f"{app}.{name}:ticks"
    own: Options = {
        "queue": queue,
        "decode": schedule.tick_in,
        "content": lambda message: message.id,
        "order_by": None if overlap else lambda message: "ticks",
        "on_dead": "skip",
    }
    chosen = cast(Options, {**DEFAULTS, **inherited, **options, **own})
    handler = build_handler(app, name, (queue,), function, chosen, scope)
    if validator := handler.signature.validator:
        try:
            validator.convert(datetime.now(UTC), b"", None)
        except ValueError:
            raise UsageError(
                f"its first parameter is annotated {validator.name}, and gets the time of the "
                f"tick. {_EXAMPLE}"
            ) from None
    return replace(handler, schedule=schedule, fingerprints={})
