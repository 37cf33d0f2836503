"""`semel dlq`: its commands, and those of them that replay and discard dead letters."""

from typing import Annotated

import typer

from semel.cli.dlq_edit import edit
from semel.cli.dlq_options import progress_through, selecting
from semel.cli.dlq_reports import list_letters, show, summary
from semel.cli.dlq_transfer import export, import_letters
from semel.cli.options import AllOption, YesOption
from semel.cli.output import confirm, note_skipped, progress, say
from semel.cli.target import group
from semel.drivers.text import counted
from semel.errors import UsageError
from semel.operations import letters
from semel.operations.replay import replay as replay_letters
from semel.operations.selection import Selection, check_ids, count
from semel.runtime.services import Services

DryRun = Annotated[bool, typer.Option("--dry-run", help="Say how many, and change nothing.")]
Rate = Annotated[str | None, typer.Option(metavar="N[/s|/m|/h]", help="At most this fast.")]
AsId = Annotated[
    str | None,
    typer.Option(metavar="ID", help="Run one conflict or no-id letter under this message id."),
]
Force = Annotated[bool, typer.Option("--force", help="Replay partial letters too.")]


@selecting
async def replay(
    services: Services,
    selection: Selection,
    all: AllOption = False,
    dry_run: DryRun = False,
    rate: Rate = None,
    as_id: AsId = None,
    force: Force = False,
) -> None:
    """Have workers run dead letters again, with fresh attempts."""
    _refuse_accident(selection, all)
    async with progress_through("Replaying", services, selection) as advance:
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
    note_skipped(tally.skipped)
    if tally.skipped and (selection.ids or as_id):
        raise typer.Exit(1)


@selecting
async def discard(
    services: Services,
    selection: Selection,
    all: AllOption = False,
    dry_run: DryRun = False,
    yes: YesOption = False,
) -> None:
    """Delete dead letters for good."""
    _refuse_accident(selection, all)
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


def _refuse_accident(selection: Selection, all: bool) -> None:
    if selection.is_everything and not all:
        raise UsageError("nothing is chosen. Give ids, a filter such as --handler, or --all.")


dlq = group("See, replay, edit and discard dead letters.")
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
