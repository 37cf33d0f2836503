"""`semel dlq`, with its commands `edit`, `export`, `import`, `replay` and `discard`."""

import fcntl
import itertools
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Annotated

import typer

from semel.cli.dlq_reports import (
    IdArgument,
    list_dead_letters,
    progress_through,
    selecting,
    show,
    summary,
)
from semel.cli.options import (
    AllOption,
    DryRunOption,
    HandlerOption,
    IfVersionOption,
    YesOption,
    connected,
    creating,
    group,
    opened,
    require_choice,
)
from semel.cli.output import confirm, note, note_skipped, progress, say
from semel.dedupe.model import Record
from semel.drivers.text import counted
from semel.errors import SemelError, UsageError
from semel.operations import dead_letters, queue_import, transfer
from semel.operations.bodies import Body
from semel.operations.dead_letters import save_edit
from semel.operations.replay import replay as replay_dead_letters
from semel.operations.selection import Selection, check_ids, count, only_dead_letter
from semel.runtime.services import Services

Output = Annotated[
    str,
    typer.Option("--output", "-o", metavar="FILE", help="The file to write, or - for stdout."),
]
File = Annotated[
    str | None, typer.Argument(metavar="FILE", help="A file from `dlq export`, or - for stdin.")
]
FromQueue = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Move the messages of this queue or stream into the store."),
]
ForHandler = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="With --from-queue: give the messages to this handler."),
]
AsTopic = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="With --from-queue: give the messages this topic."),
]

Rate = Annotated[
    str | None, typer.Option(metavar="N[/s|/m|/h]", help="Replay at most this many, such as 50/s.")
]
AsId = Annotated[
    str | None,
    typer.Option(
        metavar="ID", help="Run one `conflict` or `no-id` dead letter under this new message id."
    ),
]
Force = Annotated[
    bool, typer.Option("--force", help="Also replay `partial` and `expired` dead letters.")
]


@connected
async def edit(
    services: Services,
    id: IdArgument,
    handler: HandlerOption = None,
    payload: Annotated[str | None, typer.Option(metavar="JSON", help="The new payload.")] = None,
    file: Annotated[
        str | None,
        typer.Option(
            "--file", "-f", metavar="FILE", help="A file with the new payload, or - for stdin."
        ),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="With --file: store its bytes as the body, unconverted.")
    ] = False,
    if_version: IfVersionOption = None,
) -> None:
    """Change a dead letter's payload, by default in $EDITOR."""
    if (payload is not None and file is not None) or (raw and file is None):
        raise UsageError("give either --payload or --file, and --raw only with --file.")
    dead_letter = await only_dead_letter(await services.migrated_store(), id, handler, if_version)
    body = Body(services.definition, dead_letter)
    if payload is not None:
        await save_edit(services, dead_letter, body.with_json(os.fsencode(payload)))
    elif file is not None:
        data = _read(file)
        await save_edit(
            services, dead_letter, body.with_bytes(data) if raw else body.with_document(data)
        )
    elif not await _edit_by_hand(services, dead_letter, body):
        say("Nothing was changed.")
        return
    say(f"Saved. To run it: semel dlq replay {dead_letter.key.hex()}")


async def _edit_by_hand(services: Services, dead_letter: Record, body: Body) -> bool:
    before = body.document()
    suffix = ".json" if body.is_structured else ".txt"
    with tempfile.NamedTemporaryFile(prefix="semel-", suffix=suffix, delete=False) as draft:
        draft.write(before)
    path = Path(draft.name)
    try:
        _run_editor(path)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    after = _read(draft.name)
    if not before.endswith(b"\n"):  # editors end the last line unasked
        after = after.removesuffix(b"\n")
    try:
        if after != before:
            await save_edit(services, dead_letter, body.with_document(after))
    except SemelError:
        note(f"Your edit is kept in {path}. Pass it to --file to try again.")
        raise
    path.unlink()
    return after != before


def _run_editor(path: Path) -> None:
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR")
    if not editor and not sys.stdin.isatty():
        raise UsageError("there is no terminal to edit in. Pass --payload or --file.")
    try:
        subprocess.run([*shlex.split(editor or "vi"), path], check=True)
    except (OSError, ValueError, subprocess.CalledProcessError):
        raise SemelError(
            f"the editor {editor or 'vi'!r} failed, so nothing was changed. "
            "Set EDITOR, or pass --payload or --file."
        ) from None


def _read(name: str) -> bytes:
    with opened(name, "rb") as file:
        return file.read()


@selecting
async def export(
    services: Services, selection: Selection, output: Output = "-", all: AllOption = False
) -> None:
    """Write dead letters as JSON Lines, and keep them in the store."""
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


@creating
async def import_dead_letters(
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
            raise UsageError(
                "give either a FILE or --from-queue, and --handler or --topic only with "
                "--from-queue."
            )
    say(f"Added {counted(tally.count, 'dead letter')}, skipped {sum(tally.skipped.values()):,}.")
    note_skipped(tally.skipped)


@selecting
async def replay(
    services: Services,
    selection: Selection,
    all: AllOption = False,
    dry_run: DryRunOption = False,
    rate: Rate = None,
    as_id: AsId = None,
    force: Force = False,
    if_version: IfVersionOption = None,
) -> None:
    """Run dead letters again, with a new count of attempts."""
    selection = replace(selection, version=if_version)
    require_choice(selection, all)
    async with progress_through("Replaying", services, selection) as advance:
        in_doubt = selection.reason in (None, "step-unknown") and await count(
            await services.migrated_store(), replace(selection, reason="step-unknown", version=None)
        )
        tally = await replay_dead_letters(
            services,
            selection,
            force=force,
            as_id=as_id,
            rate=rate,
            dry_run=dry_run,
            progress=advance,
        )
    say(f"{'Would replay' if dry_run else 'Replayed'} {counted(tally.count, 'dead letter')}.")
    if in_doubt and tally.count:
        note(
            "A replay resolves no step, so a step-unknown message will die again unless its "
            "step's options have changed. Then see `semel steps list`."
        )
    note_skipped(tally.skipped)
    if tally.skipped and (selection.ids or as_id):
        raise typer.Exit(1)


@selecting
async def discard(
    services: Services,
    selection: Selection,
    all: AllOption = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    if_version: IfVersionOption = None,
) -> None:
    """Delete dead letters permanently."""
    selection = replace(selection, version=if_version)
    require_choice(selection, all)
    store = await services.migrated_store()
    await check_ids(store, selection)
    # Pinned, so that what dies while the question is open is not discarded unseen.
    selection = selection.pinned(await store.now())
    total = await count(store, selection)
    if dry_run:
        say(f"Would discard {counted(total, 'dead letter')}.")
        return
    if total and not yes:
        confirm(f"Discard {counted(total, 'dead letter')} permanently?")
    with progress("Discarding", total) as advance:
        discarded = await dead_letters.discard(services, selection, advance)
    say(f"Discarded {counted(discarded, 'dead letter')}.")


dlq = group("List, replay, edit and discard dead letters.")
for name, command in {
    "summary": summary,
    "list": list_dead_letters,
    "show": show,
    "replay": replay,
    "edit": edit,
    "export": export,
    "discard": discard,
    "import": import_dead_letters,
}.items():
    dlq.command(name)(command)
