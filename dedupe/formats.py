"""How stores keep ids, text and times, and how a store's format is brought up to date."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import overload

from semel.drivers.version import VERSION
from semel.errors import UsageError

# A database would refuse some text: NUL, and surrogates that have no pair.


@overload
def id_bytes(message_id: str) -> bytes: ...
@overload
def id_bytes(message_id: None) -> None: ...
def id_bytes(message_id: str | None) -> bytes | None:
    """An id must come back exactly, so it is kept as bytes."""
    return None if message_id is None else message_id.encode(errors="surrogatepass")


def id_text(stored: bytes | None) -> str | None:
    return None if stored is None else stored.decode(errors="surrogatepass")


def storable(text: str | None) -> str | None:
    """An error or a topic is there to be read, so it is kept with such characters escaped."""
    return text and text.encode(errors="backslashreplace").decode().replace("\0", r"\x00")


# SQLite and Redis keep times in whole microseconds, and since 1970 in UTC.

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def time_of(instant: int) -> datetime:
    return _EPOCH + instant * _MICROSECOND


def instant_of(time: datetime | None) -> int | None:
    return None if time is None else (time - _EPOCH) // _MICROSECOND


def span_of(seconds: float | None) -> int | None:
    return None if seconds is None else round(seconds * 1e6)


# A store lists the migrations it has had, and the oldest semel that each allows.


def scripts_in(folder: Path) -> dict[int, str]:
    """The migrations `0001_name.sql`, `0002_name.sql`, ... by number. Each lists itself."""
    paths = sorted(folder.glob("[0-9]*_*.*"))
    return {int(path.name.partition("_")[0]): path.read_text(encoding="utf-8") for path in paths}


def pending(store: str, applied: Mapping[int, str], scripts: Mapping[int, str]) -> list[str]:
    """The scripts yet to run, given the oldest semel that each applied migration allows."""
    oldest = max(applied.values(), key=_release, default=VERSION)
    if _release(oldest) > _release(VERSION):
        raise UsageError(
            f"{store} has a format that needs semel {oldest} or later, and this is {VERSION}. "
            "Upgrade semel."
        )
    return [script for number, script in scripts.items() if number not in applied]


def listing(scripts: Mapping[int, str]) -> str:
    """The scripts as one text, in which a team can find those that it has yet to apply."""
    return "\n".join(f"-- Migration {number}\n\n{script}" for number, script in scripts.items())


def _release(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:3])
