"""What commands are given: the app, broker and store, the options that they share, and files."""

import inspect
import os
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, wraps
from typing import IO, Annotated, Any, Concatenate, Literal, ParamSpec

import typer

from semel.api.definition import Definition
from semel.app import App, definition_of
from semel.errors import SemelError, UsageError
from semel.operations.selection import Selection
from semel.processes.loading import load_app
from semel.processes.program import run_loop
from semel.runtime.services import Services

ROWS = 50
"""How many rows a table has, unless more are asked for."""

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]
DryRunOption = Annotated[
    bool, typer.Option("--dry-run", help="Show what would happen, and change nothing.")
]
AllOption = Annotated[bool, typer.Option("--all", help="Select everything, with no id or filter.")]
AllRowsOption = Annotated[
    bool, typer.Option("--all", help=f"Show every row, not only the first {ROWS}.")
]
LimitOption = Annotated[
    int | None, typer.Option("--limit", metavar="N", min=1, help="Only the first N.")
]
HandlerOption = Annotated[
    str | None, typer.Option("--handler", metavar="NAME", help="Only for this handler.")
]
TopicOption = Annotated[
    str | None, typer.Option("--topic", metavar="NAME", help="Only on this topic.")
]
ErrorOption = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="Only if the last error contains this. Case matters."),
]
SinceOption = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN", help="Only if it entered its state after this ISO time or age, such as 2h."
    ),
]
UntilOption = Annotated[
    str | None,
    typer.Option(
        metavar="WHEN", help="Only if it entered its state before this ISO time or age, such as 7d."
    ),
]
TOPIC_OF_ID = "The message's topic. Needed for a handler with both id= and a wildcard topic."
TopicsOption = Annotated[
    list[str] | None, typer.Option("--topic", metavar="NAME", help=f"{TOPIC_OF_ID} Repeatable.")
]
IfVersionOption = Annotated[
    str | None,
    typer.Option(
        metavar="VERSION",
        help="Only if the dead letter still has this version, from `dlq show` or `steps list`.",
    ),
]
HandlerArgument = Annotated[str, typer.Argument(metavar="HANDLER", help="The handler's name.")]
MessageArgument = Annotated[
    str, typer.Argument(metavar="MESSAGE_ID", help="A message id or a dead letter's id.")
]

P = ParamSpec("P")

AppOption = Annotated[
    str | None,
    typer.Option(
        "--app",
        "-A",
        metavar="MODULE:ATTR",
        help="The app, such as billing:app. Default: $SEMEL_APP.",
    ),
]
BrokerOption = Annotated[
    str | None,
    typer.Option("--broker", metavar="URL", help="Use this broker instead of the app's."),
]
StoreOption = Annotated[
    str | None, typer.Option("--store", metavar="URL", help="Use this store instead of the app's.")
]


def row_limit(limit: int | None, all: bool, json: bool) -> int | None:
    """How many rows a list has, given its three options."""
    return limit or (None if all or json else ROWS)


def require_choice(selection: Selection, all: bool) -> None:
    if selection.is_everything and not all:
        raise UsageError("nothing is chosen. Give ids, a filter such as --handler, or --all.")


def case_hint(selection: Selection) -> str:
    """To follow the news that nothing matches."""
    return " --error is case-sensitive." if selection.error else ""


@dataclass(frozen=True)
class Target:
    app: str | None
    broker: str | None
    store: str | None

    @property
    def names_app(self) -> bool:
        return bool(self.app or os.environ.get("SEMEL_APP"))

    @property
    def reference(self) -> str:
        if reference := self.app or os.environ.get("SEMEL_APP"):
            return reference
        raise UsageError("no app is named. Pass --app module:attribute, or set SEMEL_APP.")

    def load(self) -> App:
        return self.redirect(load_app(self.reference))

    def redirect(self, app: App) -> App:
        definition = definition_of(app)
        definition.broker = self.broker or definition.broker
        definition.store = self.store or definition.store
        return app


def _options(
    *,
    context: typer.Context,
    app: AppOption = None,
    broker: BrokerOption = None,
    store: StoreOption = None,
) -> Target:
    """They may stand after any word of a command. The innermost wins."""
    outer: Target = context.obj
    return Target(app or outer.app, broker or outer.broker, store or outer.store)


def targeted(command: Callable[Concatenate[Target, P], None]) -> Callable[..., None]:
    """Turn a command's first parameter into the three options."""
    shared = inspect.signature(_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @wraps(command)
    def with_options(*args: Any, **given: Any) -> None:
        command(_options(**{name: given.pop(name) for name in shared}), *args, **given)

    parameters = [*own, *shared.values()]
    vars(with_options)["__signature__"] = inspect.Signature(parameters)
    with_options.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_options


def connected(
    command: Callable[Concatenate[Services, P], Coroutine[Any, Any, None]], *, create: bool = False
) -> Callable[..., None]:
    """As `targeted`, for an async command that takes the app's broker and store.

    The store must exist, or the command would take a mistyped one for empty, and report good news.
    """

    async def with_services(target: Target, *args: Any, **given: Any) -> None:
        app = definition_of(target.load())
        async with Services(app, create=create or _has_default_broker(app)) as services:
            await command(services, *args, **given)

    @wraps(command)
    def in_loop(target: Target, /, *args: Any, **given: Any) -> None:
        run_loop(with_services(target, *args, **given))

    return targeted(in_loop)


creating = partial(connected, create=True)
"""As `connected`, for a command that creates the store if there is none."""


def _has_default_broker(app: Definition) -> bool:
    """Publishing makes only the default broker's file, and the store beside it is then no typo."""
    from semel.drivers.sqlite import path_of  # only now, so that `semel --help` loads no driver

    given = app.broker, app.store, os.environ.get("SEMEL_BROKER"), os.environ.get("SEMEL_STORE")
    return not any(given) and path_of(app.url("broker")).exists()


def group(help: str) -> typer.Typer:
    """A command that has commands of its own, and hands the three options on to them."""
    commands = typer.Typer(no_args_is_help=True, help=help)

    @commands.callback()
    def hand_on(
        context: typer.Context,
        app: AppOption = None,
        broker: BrokerOption = None,
        store: StoreOption = None,
    ) -> None:
        context.obj = _options(context=context, app=app, broker=broker, store=store)

    return commands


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
            f"{name} could not be {verb} completely: {error.strerror}. Fix that, and try again."
        ) from None
