"""Times as SQLite and Redis keep them: in whole microseconds, and since 1970 in UTC."""

from datetime import UTC, datetime, timedelta

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def time_of(instant: int) -> datetime:
    return _EPOCH + instant * _MICROSECOND


def instant_of(time: datetime | None) -> int | None:
    return None if time is None else (time - _EPOCH) // _MICROSECOND


def span_of(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)
