"""`semel dlq`: its commands, and those of them that replay, discard and move dead letters."""

import os
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import IO, Annotated, Literal

import typer

from semel.cli.dlq_edit import edit
from semel.cli.dlq_options import DryRunOption, refuse_accident, selecting
from semel.cli.dlq_reports import list_letters, show, summary
from semel.cli.options import AllOption, YesOption
from semel.cli.output import confirm, note, progress, say
from semel.cli.target import connected
from semel.errors import SemelError, UsageError
from semel.letter import Tally
from semel.operations import letters, salvage, transfer
from semel.operations.replay import replay as replay_letters
from semel.operations.selection import Progress, Selection, check_ids, count
from semel.runtime.services import Services
from semel.text import counted


@selecting
async def replay(
    services: Services,
    selection: Selection,
    all: AllOption = False,
    dry_run: DryRunOption = False,
    rate: Annotated[
        str | None, typer.Option(metavar="N[/s|/m|/h]", help="At most this fast.")
    ] = None,
    as_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Run one conflict or no-id letter under this message id."),
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replay partial letters too.")] = False,
) -> None:
    """Have workers run dead letters again, with fresh attempts."""
    refuse_accident(selection, all)
    async with _progress("Replaying", services, selection) as advance:
        tally = await replay_letters(
            services,
            selection,
            force=force,
            as_id=as_id,
            rate=rate,
            dry_run=dry_run,
            progress=advance,
        )
    say(f"{'Would replay' if dry_run else 'Replayed'} {counted(tally.count, 'dead letter')}.")
    _note_skipped(tally)
    if tally.skipped and (selection.ids or as_id):
        raise typer.Exit(1)


@selecting
async def discard(
    services: Services,
    selection: Selection,
    all: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
) -> None:
    """Delete dead letters for good."""
    refuse_accident(selection, all)
    store = await services.migrated_store()
    await check_ids(store, selection)
    # Pinned, so that what dies while the question is open is not discarded unseen.
    selection = selection.pinned(await store.now())
    total = await count(store, selection)
    if dry_run:
        say(f"Would discard {counted(total, 'dead letter')}.")
        return
    if total and not yes:
        confirm(f"Discard {counted(total, 'dead letter')} for good?")
    with progress("Discarding", total) as advance:
        discarded = await letters.discard(services, selection, advance)
    say(f"Discarded {counted(discarded, 'dead letter')}.")


@selecting
async def export(
    services: Services,
    selection: Selection,
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="Where to write; - is stdout.")
    ] = "-",
    all: Annotated[bool, typer.Option("--all", help="Every one, as with no filter.")] = False,
) -> None:
    """Write dead letters as JSON Lines. They stay in the store."""
    # Before the file is emptied, so that a mistyped command spoils no earlier export.
    store = await services.migrated_store()
    await check_ids(store, selection)
    selection = selection.pinned(await store.now())
    with _opened(output, "wb") as file:
        if file.isatty():  # a bar would be drawn over the lines
            written = await transfer.export(services, selection, file)
        else:
            async with _progress("Exporting", services, selection) as advance:
                written = await transfer.export(services, selection, file, advance)
        with suppress(OSError):  # a pipe cannot be synced
            os.fsync(file.fileno())
    note(f"Exported {counted(written, 'dead letter')}.")


@connected
async def import_letters(
    services: Services,
    file: Annotated[
        str | None, typer.Argument(metavar="FILE", help="An export; - is stdin.")
    ] = None,
    from_queue: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Empty this dead-letter queue or stream into the store."),
    ] = None,
    handler: Annotated[
        str | None, typer.Option(metavar="NAME", help="File the queue's messages under this one.")
    ] = None,
    topic: Annotated[
        str | None, typer.Option(metavar="NAME", help="Give the queue's messages this topic.")
    ] = None,
) -> None:
    """Add dead letters from an export, or from a broker's dead-letter queue."""
    with progress("Importing") as advance:
        if from_queue and file is None:
            tally = await salvage.take_over(
                services, from_queue, handler=handler, topic=topic, progress=advance
            )
        elif file and (from_queue, handler, topic) == (None, None, None):
            with _opened(file, "rb") as lines:
                tally = await transfer.import_lines(services, lines, advance)
        else:
            raise UsageError("give a FILE alone, or --from-queue with any --handler and --topic.")
    say(f"Added {counted(tally.count, 'dead letter')}, skipped {sum(tally.skipped.values()):,}.")
    _note_skipped(tally)


@asynccontextmanager
async def _progress(
    label: str, services: Services, selection: Selection
) -> AsyncIterator[Progress]:
    is_seen = sys.stderr.isatty()
    total = await count(await services.migrated_store(), selection) if is_seen else None
    with progress(label, total) as advance:
        yield advance


def _note_skipped(tally: Tally) -> None:
    for why, number in tally.skipped.items():
        note(f"Skipped {number:,}: {why}")


@contextmanager
def _opened(name: str, mode: Literal["rb", "wb"]) -> Iterator[IO[bytes]]:
    try:
        if name == "-":
            yield sys.stdin.buffer if mode == "rb" else sys.stdout.buffer
        else:
            with Path(name).open(mode) as file:
                yield file
    except BrokenPipeError:
        raise
    except OSError as error:
        verb = "read" if mode == "rb" else "written"
        raise SemelError(f"{name!r} cannot be {verb}: {error.strerror}. Name another.") from None


dlq = typer.Typer(no_args_is_help=True, help="See, replay, edit and discard dead letters.")
for name, command in {
    "summary": summary,
    "list": list_letters,
    "show": show,
    "replay": replay,
    "edit": edit,
    "export": export,
    "discard": discard,
    "import": import_letters,
}.items():
    dlq.command(name)(command)
