"""Telling a store or queue that is empty from one that was never there, as after a typo."""

from semel.errors import UsageError


def never_set_up(name: str, fault: str) -> UsageError:
    return UsageError(
        f"{name} {fault}. Check the URL, App(schema=) and, for a relative path, the current "
        "directory. If it is new, run `semel setup` first."
    )
