"""`semel dlq export` and `import`."""

import fcntl
import itertools
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated

import typer

from semel.cli.dlq_options import progress_through, selecting
from semel.cli.files import opened
from semel.cli.output import note, note_skipped, progress, say
from semel.cli.target import connected
from semel.drivers.text import counted
from semel.errors import SemelError, UsageError
from semel.operations import queue_import, transfer
from semel.operations.selection import Selection, check_ids
from semel.runtime.services import Services

Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="FILE", help="The file to replace; - is stdout."),
]
Everything = Annotated[bool, typer.Option("--all", help="Every one, as with no filter.")]
File = Annotated[str | None, typer.Argument(metavar="FILE", help="An export; - is stdin.")]
FromQueue = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Empty this dead-letter queue or stream into the store."),
]
ForHandler = Annotated[
    str | None, typer.Option(metavar="NAME", help="File the queue's messages under this handler.")
]
AsTopic = Annotated[
    str | None, typer.Option(metavar="NAME", help="Give the queue's messages this topic.")
]


@selecting
async def export(
    services: Services, selection: Selection, output: Output = "-", all: Everything = False
) -> None:
    """Write dead letters as JSON Lines. They stay in the store."""
    # Before the file is emptied, so that a mistyped command spoils no earlier export.
    store = await services.migrated_store()
    await check_ids(store, selection)
    selection = selection.pinned(await store.now())
    with _replacing(output) as file:
        if file.isatty():  # a bar would be drawn over the lines
            written = await transfer.export(services, selection, file)
        else:
            async with progress_through("Exporting", services, selection) as advance:
                written = await transfer.export(services, selection, file, advance)
        with suppress(OSError):  # a pipe cannot be synced
            os.fsync(file.fileno())
    note(f"Exported {counted(written, 'dead letter')}.")


@contextmanager
def _replacing(name: str) -> Iterator[IO[bytes]]:
    """An earlier export may be the only copy of what was then discarded, so no line is lost."""
    path = Path(name)
    if name == "-" or (path.exists() and not path.is_file()) or name.startswith("/dev/"):
        with opened(name, "wb") as file:
            yield file
        return
    try:
        turn = path.open("ab")
    except OSError as error:
        raise UsageError(f"{name}: {error.strerror}. Name a writable file.") from None
    with turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # two exports to one file take turns
        backup = _backed_up(path) if path.stat().st_size else None
        try:
            with opened(name, "wb") as file:
                yield file
            if backup and _lines(backup) <= _lines(path):
                backup.unlink()
        finally:
            if backup and backup.exists():
                note(f"{name} held lines that this export lacks. Its old text is now in {backup}.")


def _backed_up(path: Path) -> Path:
    names = (Path(f"{path}.~{number}~") for number in itertools.count(1))
    backup = next(one for one in names if not one.exists())
    try:
        return Path(shutil.copy2(path, backup))
    except OSError as error:
        raise SemelError(
            f"{path} cannot be backed up: {error.strerror}. Name a new file."
        ) from None


def _lines(path: Path) -> set[int]:
    with path.open("rb") as file:
        return set(map(hash, file))


@connected
async def import_letters(
    services: Services,
    file: File = None,
    from_queue: FromQueue = None,
    handler: ForHandler = None,
    topic: AsTopic = None,
) -> None:
    """Add dead letters from an export, or from a broker's queue."""
    with progress("Importing") as advance:
        if from_queue and file is None:
            tally = await queue_import.take_over(
                services, from_queue, handler=handler, topic=topic, progress=advance
            )
        elif file and (from_queue, handler, topic) == (None, None, None):
            with opened(file, "rb") as lines:
                tally = await transfer.import_lines(services, lines, advance)
        else:
            raise UsageError("give a FILE alone, or --from-queue with any --handler and --topic.")
    say(f"Added {counted(tally.count, 'dead letter')}, skipped {sum(tally.skipped.values()):,}.")
    note_skipped(tally.skipped)
