"""The `semel` command. Each command is a thin layer over the runtime or `semel.operations`."""

import asyncio
import io
import os
import sys
from contextlib import suppress
from typing import Annotated

import typer

from semel.cli.asyncapi import asyncapi
from semel.cli.crashtest import crashtest
from semel.cli.demo import demo
from semel.cli.dlq import dlq
from semel.cli.handlers import orphans, pause, resume, retire, unbind
from semel.cli.history import erase, rewind
from semel.cli.messages import abort, list_messages, retry
from semel.cli.options import AppOption, BrokerOption, StoreOption, Target
from semel.cli.outbox import outbox
from semel.cli.publish import publish
from semel.cli.run import run, setup
from semel.cli.status import doctor, inspect, status, ui
from semel.cli.steps import steps
from semel.drivers.text import describe
from semel.drivers.urls import redacted
from semel.drivers.version import VERSION
from semel.errors import SemelError, UsageError
from semel.monitoring.logs import quieten_libraries, report_end

cli = typer.Typer(
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
_COMPLETION = "install_completion", "show_completion"
_BUILDING = demo, setup, run, publish, crashtest, asyncapi
_OPERATING = status, inspect, ui, doctor, pause, resume, orphans, retire, unbind
for command in (*_BUILDING, *_OPERATING, rewind, erase):
    cli.command()(command)
for name, command in {"list": list_messages, "retry": retry, "abort": abort}.items():
    cli.command(name)(command)
for name, group in {"dlq": dlq, "steps": steps, "outbox": outbox}.items():
    cli.add_typer(group, name=name)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"semel {VERSION}", flush=True)
        raise typer.Exit


@cli.callback()
def semel(
    context: typer.Context,
    app: AppOption = None,
    broker: BrokerOption = None,
    store: StoreOption = None,
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Run and operate consumers in which each message takes effect once."""
    context.obj = Target(app, broker, store)
    context.call_on_close(lambda: print(end="", flush=True))  # while a fault can still be reported


def main(arguments: list[str] | None = None, program: str = "semel") -> None:
    """Exit with 0 when done, 1 when failed, 2 on wrong use."""
    _open_standard_streams()
    quieten_libraries()
    if isinstance(sys.stdout, io.TextIOWrapper):  # as stderr does, where the locale is not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    command = typer.main.get_command(cli)
    if program != "semel":  # for `manage.py semel`, they would install a script that cannot work
        command.params = [one for one in command.params if one.name not in _COMPLETION]
    try:
        sys.exit(command(arguments, prog_name=program, standalone_mode=False))
    except SemelError as error:
        sys.exit(report_end(error))
    except typer.TyperException as error:
        sys.exit(_report_wrong_use(error))
    except (typer.Abort, asyncio.CancelledError):
        sys.exit(report_end(SemelError("interrupted.")))
    except OSError as error:  # such as a full disk
        with suppress(OSError):
            sys.stdout.close()  # or Python would fail again on what is unwritten, as it exits
        sys.exit(report_end(SemelError(f"cut short: {describe(error)}. Fix that, and try again.")))


def _open_standard_streams() -> None:
    """Put /dev/null in place of a closed one, or the next file or socket would take its number.

    What is printed would then go into that file, and libuv aborts rather than close it.
    """
    while (number := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(number, True)
        name, mode = [("stdin", "r"), ("stdout", "w"), ("stderr", "w")][number]
        setattr(sys, name, os.fdopen(number, mode, errors="backslashreplace", closefd=False))
    os.close(number)


def _report_wrong_use(error: typer.TyperException) -> int:
    text, context = error.format_message(), getattr(error, "ctx", None)
    if context and text == context.get_help():  # a group of commands, with none of them named
        print(text, file=sys.stderr)
        return error.exit_code
    text = " ".join(map(redacted, text.split()))  # it may quote a misplaced URL
    stop = "" if text.endswith((".", "?")) else "."
    command = context.command_path if context else "semel"
    return report_end(UsageError(f"{text}{stop} See `{command} --help`."))
