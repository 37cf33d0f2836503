"""When a schedule ticks, and which ticks it owes after downtime. No I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, tzinfo
from itertools import takewhile
from typing import Literal, TypeAlias, get_args
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from semel.errors import Duration, UsageError, seconds
from semel.messages.message import Message

CatchUp: TypeAlias = Literal["latest", "all", "none"]

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_SHORTEST = 0.1
_FIELDS = 'Write minute, hour, day, month and weekday, such as "0 3 * * *" for 03:00 each day'


@dataclass(frozen=True, slots=True)
class Schedule:
    """Its times are all in UTC, since two times in one zone compare by their wall clocks."""

    when: str | timedelta
    zone: tzinfo
    catch_up: CatchUp

    def __str__(self) -> str:
        """Stored, and compared between deploys: a schedule whose text changes starts anew."""
        if isinstance(self.when, str):
            return f"{self.when} ({self.zone})"
        return f"every {self.when.total_seconds():.15g} s"

    def ticks_after(self, start: datetime) -> Iterator[datetime]:
        if isinstance(self.when, timedelta):
            tick = start - (start - _EPOCH) % self.when
            while True:
                yield (tick := tick + self.when)
        for local in CronSim(self.when, start.astimezone(self.zone)):
            # In the hour that repeats, the library also gives times from its first pass.
            if (tick := local.astimezone(UTC)) > start:
                yield (start := tick)

    def next_after(self, start: datetime) -> datetime:
        return next(self.ticks_after(start))

    def owed(self, first: datetime, now: datetime, missed_before: datetime) -> datetime | None:
        """The tick to run next, given the `first` that has come and not run. None skips to now."""
        if first >= missed_before or self.catch_up == "all":
            return first
        newest = self._newest(first, now)
        return newest if self.catch_up == "latest" or newest >= missed_before else None

    def _newest(self, first: datetime, now: datetime) -> datetime:
        """Looks back ever further, so that a long downtime is not walked tick by tick."""
        span = timedelta(seconds=1)
        while True:
            start = max(now - span, first)
            recent = list(takewhile(lambda tick: tick <= now, self.ticks_after(start)))
            if recent or start == first:
                return max(recent, default=first)
            span *= 2

    def tick_in(self, message: Message) -> datetime:
        """What the handler is given."""
        return datetime.fromisoformat(message.payload).astimezone(self.zone)


def schedule_of(
    cron: str | None, every: Duration | None, tz: str | tzinfo, catch_up: CatchUp
) -> Schedule:
    """Raises UsageError for what is wrong with the arguments of `app.schedule`."""
    if (cron is None) == (every is None):
        raise UsageError('give a cron expression, such as "0 3 * * *", or every=, but not both.')
    if catch_up not in get_args(CatchUp):
        raise UsageError(f'catch_up={catch_up!r} is not valid. Give "latest", "all" or "none".')
    if every is None:
        return Schedule(_checked(cron), _zone(tz), catch_up)
    if isinstance(every, bool):
        raise UsageError(f"every={every} is not a duration. Give seconds or a timedelta.")
    if (interval := seconds(every, "every")) < _SHORTEST:
        raise UsageError(f"every={every!r} is too short to keep. Give {_SHORTEST} s or more.")
    return Schedule(timedelta(seconds=interval), _zone(tz), catch_up)


def _checked(cron: object) -> str:
    # Cron programs disagree on whether a sixth field is the first or the last.
    if not isinstance(cron, str) or len(cron.split()) != 5:
        raise UsageError(
            f"{cron!r} is not a cron expression of five fields. {_FIELDS}; or pass every=."
        )
    try:
        next(CronSim(cron, datetime.now(UTC)))
    except (CronSimError, StopIteration) as error:
        fault = str(error).lower() or "no date matches it"
        raise UsageError(f"cron expression {cron!r} is not valid: {fault}. {_FIELDS}.") from None
    return " ".join(cron.upper().split())


def _zone(tz: object) -> tzinfo:
    if tz in ("UTC", UTC):
        return UTC
    try:
        return tz if isinstance(tz, ZoneInfo) and tz.key else ZoneInfo(str(tz))
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UsageError(
            f'tz={tz!r} is not a known time zone. Give a name such as "Europe/Berlin", and '
            "install tzdata if this system has no time zones."
        ) from None
