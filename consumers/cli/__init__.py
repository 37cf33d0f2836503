"""The `semel` command. Each command is a thin layer over the runtime or `semel.operations`."""

import asyncio
import io
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from semel.cli.crashtest import crashtest
from semel.cli.demo import demo
from semel.cli.deploy import asyncapi, doctor, setup
from semel.cli.dlq import dlq
from semel.cli.handlers import orphans, pause, resume, retire, unbind
from semel.cli.history import erase, rewind
from semel.cli.inspection import inspect
from semel.cli.messages import abort, list_messages, retry
from semel.cli.options import AppOption, BrokerOption, StoreOption, Target
from semel.cli.outbox import outbox
from semel.cli.publish import publish
from semel.cli.run import run
from semel.cli.status import status
from semel.cli.steps import steps
from semel.cli.ui import ui
from semel.drivers.text import describe
from semel.drivers.urls import redacted
from semel.drivers.version import VERSION
from semel.errors import SemelError, UsageError
from semel.monitoring.logs import quieten_libraries, report_end

_SECTIONS: dict[str, dict[str, Callable[..., None] | typer.Typer]] = {
    "to run an app": {"demo": demo, "setup": setup, "run": run, "publish": publish},
    "to check an app": {"crashtest": crashtest, "doctor": doctor, "asyncapi": asyncapi},
    "to monitor": {"status": status, "list": list_messages, "inspect": inspect, "ui": ui},
    "for failed messages": {"dlq": dlq, "steps": steps, "retry": retry, "abort": abort},
    "for handlers": {"pause": pause, "resume": resume, "retire": retire, "unbind": unbind},
    "for stored data": {"outbox": outbox, "orphans": orphans, "rewind": rewind, "erase": erase},
}
_COMPLETION = "install_completion", "show_completion"


class _Sectioned(TyperGroup):
    """Typer groups commands only in its boxed help, which is slow to load and hard to grep."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for title, names in _SECTIONS.items():
            rows = [(one.ljust(width), self.commands[one].get_short_help_str(80)) for one in names]
            with formatter.section(f"Commands {title}"):
                formatter.write_dl(rows)


cli = typer.Typer(
    cls=_Sectioned,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for section in _SECTIONS.values():
    for name, command in section.items():
        if isinstance(command, typer.Typer):
            cli.add_typer(command, name=name)
        else:
            cli.command(name)(command)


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
    """Run and operate message consumers in which each message takes effect once."""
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
