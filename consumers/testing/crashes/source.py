"""Where an app comes from, so that another process can import it."""

import importlib
import importlib.util
import inspect
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from semel.app import App, definition_of
from semel.errors import UsageError
from semel.processes.loading import load_app


@dataclass(frozen=True)
class Imported:
    """An app that this process holds."""

    files: dict[str, str]
    """By module name: first the one that holds it, then those that register functions with it."""
    attribute: str
    handlers: frozenset[str]


def source_of(app: App | str) -> Imported | str:
    if isinstance(app, str):
        return app
    if not isinstance(app, App):
        raise UsageError(f'crashtest got a {type(app).__name__}. Pass an App, or "module:attr".')
    files = {
        name: file
        for name, module in list(sys.modules.items())
        if (file := getattr(module, "__dict__", {}).get("__file__"))
    }
    # A module is listed after those it imports, so the first holder is the one that made the app.
    holders = [
        (name, attribute)
        for name in sorted(files, key=lambda name: name == "__main__")
        for attribute, value in list(vars(sys.modules[name]).items())
        if value is app
    ]
    if not holders:
        raise UsageError(
            f"app {app.name!r} is in no module, so another process cannot import it. "
            "Make it at the top level of a file, not within a function."
        )
    holder, attribute = holders[0]
    needed = {name: files[name] for name in (holder, *_contributors(app)) if name in files}
    return Imported(needed, attribute, frozenset(definition_of(app).handlers))


def _contributors(app: App) -> list[str]:
    known = definition_of(app)
    lifespan = getattr(known.lifespan, "func", None)
    functions = [one.function for one in known.handlers.values()]
    functions += [*known.middleware, *known.on_dead]
    return [one.__module__ for one in (*functions, lifespan) if inspect.isfunction(one)]


def load_source(source: Imported | str) -> App:
    if isinstance(source, str):
        return load_app(source)
    holder, *_ = [_import(name, file) for name, file in source.files.items()]
    app = getattr(holder, source.attribute, None)
    if not (isinstance(app, App) and source.handlers == set(definition_of(app).handlers)):
        raise UsageError(
            f"importing {holder.__file__} afresh does not give the app with the same handlers. "
            "Make the app, and register them all, when a module is imported."
        )
    return app


def _import(name: str, file: str) -> ModuleType:
    """By name, where that finds the file. A script or a test module may have no such name."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec and spec.origin and Path(spec.origin).resolve() == Path(file).resolve():
        return importlib.import_module(name)
    name = "__crashtest_main__" if name == "__main__" else name
    spec = importlib.util.spec_from_file_location(name, file)
    if not (spec and spec.loader):
        raise UsageError(f"{file} cannot be imported. Keep the app in a .py file.")
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
