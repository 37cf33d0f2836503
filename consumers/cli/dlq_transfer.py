"""`semel dlq export` and `import`."""

import os
from contextlib import suppress
from typing import Annotated

import typer

from semel.cli.dlq_options import progress_through, selecting
from semel.cli.files import opened
from semel.cli.output import note, note_skipped, progress, say
from semel.cli.target import connected
from semel.errors import UsageError
from semel.operations import salvage, transfer
from semel.operations.selection import Selection, check_ids
from semel.runtime.services import Services
from semel.text import counted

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
    with opened(output, "wb") as file:
        if file.isatty():  # a bar would be drawn over the lines
            written = await transfer.export(services, selection, file)
        else:
            async with progress_through("Exporting", services, selection) as advance:
                written = await transfer.export(services, selection, file, advance)
        with suppress(OSError):  # a pipe cannot be synced
            os.fsync(file.fileno())
    note(f"Exported {counted(written, 'dead letter')}.")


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
            tally = await salvage.take_over(
                services, from_queue, handler=handler, topic=topic, progress=advance
            )
        elif file and (from_queue, handler, topic) == (None, None, None):
            with opened(file, "rb") as lines:
                tally = await transfer.import_lines(services, lines, advance)
        else:
            raise UsageError("give a FILE alone, or --from-queue with any --handler and --topic.")
    say(f"Added {counted(tally.count, 'dead letter')}, skipped {sum(tally.skipped.values()):,}.")
    note_skipped(tally.skipped)
