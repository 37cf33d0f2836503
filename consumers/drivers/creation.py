"""Telling a store or queue that is empty from one that was never there, as after a typo."""

from typing import Protocol, runtime_checkable

from semel.errors import UsageError


@runtime_checkable
class SelfCreating(Protocol):
    """A store or broker that sets itself up on first use."""

    def forbid_creation(self) -> None:
        """From now on, raise `never_set_up` instead, and leave nothing behind. No I/O."""


def never_set_up(name: str, fault: str) -> UsageError:
    return UsageError(
        f"{name} {fault}. Check the URL, App(schema=) and, for a relative path, the current "
        "directory. If it is new, run `semel setup` first."
    )
