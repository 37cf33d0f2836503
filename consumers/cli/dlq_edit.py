"""`semel dlq edit`."""

import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from semel.cli.dlq_options import IdArgument
from semel.cli.files import opened
from semel.cli.options import HandlerOption
from semel.cli.output import note, say
from semel.cli.target import connected
from semel.dedupe.model import Record
from semel.errors import SemelError, UsageError
from semel.operations.bodies import Body
from semel.operations.letters import save_edit
from semel.operations.selection import only_letter
from semel.runtime.services import Services


@connected
async def edit(
    services: Services,
    id: IdArgument,
    handler: HandlerOption = None,
    payload: Annotated[str | None, typer.Option(metavar="JSON", help="The new payload.")] = None,
    file: Annotated[
        str | None,
        typer.Option("--file", "-f", metavar="FILE", help="Holds the new payload; - is stdin."),
    ] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="The file is the body itself, not its JSON form.")
    ] = False,
) -> None:
    """Change a dead letter's payload, by default in $EDITOR."""
    if (payload is not None and file is not None) or (raw and file is None):
        raise UsageError("give either --payload or --file; --raw goes with --file.")
    letter = await only_letter(await services.migrated_store(), id, handler)
    body = Body(services.definition, letter)
    if payload is not None:
        await save_edit(services, letter, body.with_json(os.fsencode(payload)))
    elif file is not None:
        data = _read(file)
        await save_edit(
            services, letter, body.with_bytes(data) if raw else body.with_document(data)
        )
    elif not await _edit_by_hand(services, letter, body):
        say("Nothing was changed.")
        return
    say(f"Saved. To run it: semel dlq replay {letter.key.hex()}")


async def _edit_by_hand(services: Services, letter: Record, body: Body) -> bool:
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
            await save_edit(services, letter, body.with_document(after))
    except SemelError:
        note(f"Your text is in {path}, which --file takes.")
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
