"""The commands that change what the store remembers: `semel rewind` and `semel erase`."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout, suppress
from typing import Annotated

import typer

from semel.cli.options import ROWS, DryRunOption, HandlerArgument, JsonOption, YesOption, connected
from semel.cli.output import confirm, local_time, note, paragraph, print_json, progress, say, table
from semel.drivers.text import counted
from semel.errors import SemelError, UsageError
from semel.messages.search import SHORTEST
from semel.operations.erase import Erasure, Unerased
from semel.operations.erase import erase as erase_text
from semel.operations.rewind import Rewind
from semel.operations.rewind import rewind as rewind_handler
from semel.runtime.services import Services


@connected
async def rewind(
    services: Services,
    handler: HandlerArgument,
    to: Annotated[
        str,
        typer.Option(
            "--to",
            metavar="WHEN",
            help="`beginning`, an ISO time, or an age such as 15m, 2h or 7d.",
        ),
    ],
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Make a handler process its Redis streams again.

    Use it to rebuild a projection: messages that were done take effect again.
    """

    def ask(plan: Rewind) -> None:
        with redirect_stdout(sys.stderr):
            _print_rewind(plan, "This rewinds")
        confirm("Let these messages take effect again?")

    done = await rewind_handler(
        services, handler, to, dry_run=dry_run, confirm=None if yes else ask, phases=progress
    )
    if json:
        print_json(done)
        return
    _print_rewind(done, "Would rewind" if dry_run else "Rewound")
    if done.paused and not dry_run:
        paragraph(f"It stays paused until `semel resume {handler}`.")


def _print_rewind(one: Rewind, verb: str) -> None:
    paragraph(f"{verb} {one.handler} to {one.to}.")
    for sentence in one.consequences:
        paragraph(sentence, "- ")
    for warning in one.warnings:
        paragraph(warning, "Warning: ")


@connected
async def erase(
    services: Services,
    containing: Annotated[
        str,
        typer.Option(
            "--containing",
            metavar="TEXT",
            help="The text to look for, ignoring case, or - for a line of stdin.",
        ),
    ],
    discard: Annotated[
        bool,
        typer.Option(
            "--discard", help="Also discard matching messages that are unfinished, dead or unsent."
        ),
    ] = False,
    dry_run: DryRunOption = False,
    yes: YesOption = False,
    json: JsonOption = False,
) -> None:
    """Erase a person's data from the store."""

    def ask(plan: Erasure) -> None:
        with redirect_stdout(sys.stderr):
            _print_messages(plan.discards)
        confirm(f"{_summary(plan, 'Permanently remove', 'discard')}?")

    text = _text_of(containing)
    done = await erase_text(
        services,
        text,
        discard=discard,
        dry_run=dry_run,
        confirm=None if yes else ask,
        phases=progress,
    )
    if json:
        print_json(done)
    else:
        _print_erasure(done, dry_run)
    if done.left and not dry_run:
        remedy = "Erase again." if discard else "Pass --discard, or erase again once each has run."
        raise SemelError(f"the text remains in {counted(len(done.left), 'message')}. {remedy}")
    is_piped = containing == "-" and not sys.stdin.isatty()
    if is_piped and any(len(line.strip()) >= SHORTEST for line in sys.stdin):  # not just a "yes"
        raise SemelError("only the first line of stdin was looked for. Erase each text by itself.")


def _text_of(containing: str) -> str:
    """A misread text would match nothing, and that would pass for an erasure."""
    with suppress(UnicodeError):
        text = sys.stdin.readline() if containing == "-" else containing
        if b"\0" not in text.encode():
            return text.removeprefix("\ufeff")
    raise UsageError("the text to look for is not UTF-8. Save it as UTF-8.")


def _summary(one: Erasure, remove: str, discard: str) -> str:
    records = f"{remove} the text from the records of {counted(one.erased, 'finished message')}"
    whole = f", and {discard} {counted(one.discarded, 'unfinished message')}"
    return records + whole if one.discarded else records


def _print_messages(messages: Sequence[Unerased]) -> None:
    def row(one: Unerased) -> Sequence[object]:
        state = f"{one.state} for {local_time(one.due_at)}" if one.due_at else one.state
        return one.id, one.handler, state, one.message_id, ", ".join(one.steps) or None

    if messages:
        table(["id", "handler", "state", "message", "steps"], map(row, messages[:ROWS]))
    if callers := sum(bool(one.steps) for one in messages):
        paragraph(
            f"external calls were made or begun for {counted(callers, 'message')}: see STEPS. "
            "A discard does not undo those calls, and deletes their log.",
            "Warning: ",
        )


def _print_erasure(one: Erasure, dry_run: bool) -> None:
    verbs = ("Would remove", "discard") if dry_run else ("Removed", "discarded")
    say(f"{_summary(one, *verbs)}.")
    _print_messages(one.discards)
    if one.left:
        say("These messages may still run or be sent, so they stay as they are:")
        _print_messages(one.left)
    if one.in_streams:
        say("The broker holds the text in these stream entries, which XDEL removes:")
        table(["stream", "entry"], (at.rsplit("/", 1) for at in one.in_streams[:ROWS]))
    for sentence in one.elsewhere:
        paragraph(sentence)
    if max(len(one.left), len(one.discards), len(one.in_streams)) > ROWS:
        note(f"There are more than these {ROWS}. Pass --json to see all.")
