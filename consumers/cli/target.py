"""Which app, broker and store a command is about: three options that every command takes."""

import inspect
import os
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import wraps
from typing import Annotated, Any, Concatenate, ParamSpec

import typer

from semel.api.definition import Definition
from semel.app import App, definition_of
from semel.drivers.sqlite import path_of
from semel.errors import UsageError
from semel.processes.loading import load_app
from semel.processes.program import run_loop
from semel.runtime.services import Services

P = ParamSpec("P")

_CREATING = {"setup", "import_letters"}
"""Any other command would take a mistyped store for an empty one, and report good news."""

AppOption = Annotated[
    str | None,
    typer.Option("--app", "-A", metavar="MODULE:ATTR", help="The app. Default: $SEMEL_APP."),
]
BrokerOption = Annotated[
    str | None, typer.Option("--broker", metavar="URL", help="Overrides the app's broker.")
]
StoreOption = Annotated[
    str | None, typer.Option("--store", metavar="URL", help="Overrides the app's store.")
]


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
    command: Callable[Concatenate[Services, P], Coroutine[Any, Any, None]],
) -> Callable[..., None]:
    """As `targeted`, for an async command that takes the app's broker and store."""

    async def with_services(target: Target, *args: Any, **given: Any) -> None:
        app = definition_of(target.load())
        create = command.__name__ in _CREATING or _is_begun_here(app)
        async with Services(app, create=create) as services:
            await command(services, *args, **given)

    @wraps(command)
    def in_loop(target: Target, /, *args: Any, **given: Any) -> None:
        run_loop(with_services(target, *args, **given))

    return targeted(in_loop)


def _is_begun_here(app: Definition) -> bool:
    """Publishing makes only the default broker's file, and the store beside it is then no typo."""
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
