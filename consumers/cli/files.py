"""The files that a command is given by name."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Literal

from semel.errors import SemelError, UsageError


@contextmanager
def opened(name: str, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
    """`-` is stdin or stdout. A file that cannot be opened is wrong use; a later fault is not."""
    standard, verb, kind = (0, "read", "readable") if mode == "rb" else (1, "written", "writable")
    try:
        file = open(standard if name == "-" else name, mode, closefd=name != "-")  # noqa: SIM115
    except OSError as error:
        raise UsageError(f"{name}: {error.strerror}. Name a {kind} file.") from None
    try:
        with file:
            yield file
    except BrokenPipeError:  # as from `| head`, which is no fault
        raise
    except OSError as error:
        raise SemelError(
            f"{name} could not be {verb} to its end: {error.strerror}. Mend that, and try again."
        ) from None
