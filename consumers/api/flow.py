"""What a pause, a rate limit and a breaker allow. No I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import IntEnum

from msgspec.structs import replace

from semel.dedupe.model import FlowControl
from semel.errors import Duration, UsageError, seconds

BOOKING_AHEAD = 0.5
"""How many seconds ahead a turn may be taken. That is the most that a worker's death wastes."""

_RATE = re.compile(r"\s*(\d+(?:\.\d+)?)\s*(?:/\s*(\d*)\s*([smhd])\s*)?")
_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


@dataclass(frozen=True, init=False)
class Breaker:
    """Pause a handler after `failures` in a row, and after each `cooldown` let one message try."""

    failures: int
    cooldown: float

    def __init__(self, failures: int = 20, cooldown: Duration = 60) -> None:
        if not isinstance(failures, int) or failures < 1:
            raise UsageError(f"Breaker: failures={failures!r} is not a count. Give 1 or more.")
        vars(self).update(failures=failures, cooldown=seconds(cooldown, "Breaker(cooldown=)"))


class Flow(IntEnum):
    """How many messages a worker should take in."""

    NONE = 0
    TRICKLE = 1
    FULL = 2


def interval_of(rate: str | float) -> float:
    """The seconds between two runs. A bare number is so many a second."""
    match = _RATE.fullmatch(str(rate))
    if not match or not float(match[1]) or not int(match[2] or 1):
        raise UsageError(f'rate={rate!r} is not a rate. Write it as "50/s", "600/m" or "10/5h".')
    return seconds(int(match[2] or 1) * _UNITS[match[3] or "s"] / float(match[1]), "rate")


def flow_of(brake: FlowControl, breaker: Breaker | None, now: datetime) -> Flow:
    if brake.paused:
        return Flow.NONE
    if not (breaker and brake.open_until):
        return Flow.FULL
    return Flow.NONE if now < brake.open_until else Flow.TRICKLE


def take_trial(breaker: Breaker, brake: FlowControl, now: datetime) -> tuple[FlowControl, bool]:
    """Whether a message may run. The one that an open breaker lets try shuts the others out."""
    flow = flow_of(brake, breaker, now)
    if flow is Flow.TRICKLE:
        brake = replace(brake, open_until=now + timedelta(seconds=breaker.cooldown))
    return brake, flow is not Flow.NONE


def count_runs(
    breaker: Breaker, failed: Sequence[bool], brake: FlowControl, now: datetime
) -> tuple[FlowControl, list[bool]]:
    """For each run in turn, whether it leaves the breaker open."""
    failures, is_open = brake.failures, []
    for failure in failed:
        failures = failures + 1 if failure else 0
        is_open.append(failures >= breaker.failures)
    open_until = now + timedelta(seconds=breaker.cooldown) if is_open[-1] else None
    return replace(brake, failures=failures, open_until=open_until), is_open


def take_turns(
    interval: float, wanted: int, brake: FlowControl, now: datetime
) -> tuple[FlowControl, list[float]]:
    """Seconds until each of the next turns. Those within BOOKING_AHEAD are the caller's."""
    # The upper bound forgets turns that were spaced for a lower rate than today's.
    first = min(max(((brake.next_run or now) - now).total_seconds(), 0), BOOKING_AHEAD + interval)
    waits = [first + place * interval for place in range(wanted)]
    taken = sum(wait <= BOOKING_AHEAD for wait in waits)
    next_run = now + timedelta(seconds=first + taken * interval)
    return replace(brake, next_run=next_run), waits
