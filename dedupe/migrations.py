"""Versioned formats. A store lists the migrations it has had, and the oldest semel each allows."""

from collections.abc import Mapping
from pathlib import Path

from semel.drivers.version import VERSION
from semel.errors import UsageError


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
