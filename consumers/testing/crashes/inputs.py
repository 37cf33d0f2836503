"""What a crash test is given: an app that another process can import, and its messages."""

import importlib
import importlib.util
import inspect
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import msgspec

from semel.app import App, definition_of
from semel.brokers.contract import RawMessage
from semel.drivers.text import one_line
from semel.errors import SemelError, UsageError
from semel.messages import codecs
from semel.messages.json_file import JsonFile
from semel.messages.limits import Limits
from semel.processes.loading import DJANGO_APP, load_app
from semel.testing.scratch_worker import raw_message_for

_FORM = 'Write each message as {"topic": "orders.paid", "id": "m-1", "payload": {...}}.'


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
    if definition_of(app).provider:
        return DJANGO_APP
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
    functions = [one.function for one in known.handlers.values()]
    functions += [hook.written for hook in (*known.middleware, *known.on_dead, *known.lifespans)]
    modules = [one.__module__ for one in functions if inspect.isfunction(one)]
    return [*modules, *known.included.values()]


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


class _Entry(msgspec.Struct, forbid_unknown_fields=True):
    topic: str
    payload: Any
    id: str | int | msgspec.UnsetType | None = msgspec.UNSET
    headers: dict[str, Any] | None = None
    content_type: str | None = None
    before_timers: bool = False


class Script(dict[str, RawMessage]):
    """The messages, each by a name for where it stands."""

    def __init__(self) -> None:
        self.before_timers: set[str] = set()
        """Those that are sent while the timers of earlier ones are still pending."""
        self.source = "messages"

    def check_not_empty(self) -> None:
        if not self:
            raise UsageError(f"{self.source}: there are no messages. {_FORM}")


def raw_messages_in(
    messages: Iterable[Mapping[str, Any]] | str | os.PathLike[str],
) -> Script:
    script = Script()
    entries: Iterable[tuple[str, object]]
    if isinstance(messages, str | os.PathLike):
        script.source, entries = os.fspath(messages), _read(os.fspath(messages))
    elif isinstance(messages, Mapping):
        raise UsageError("messages is a single dict. Pass a list of them.")
    else:
        entries = ((f"messages[{index}]", entry) for index, entry in enumerate(messages))
    for number, (place, entry) in enumerate(entries, 1):
        script[place], is_early = _raw(entry, place, f"message-{number}")
        if is_early:
            script.before_timers.add(place)
    return script


def _read(path: str) -> Iterator[tuple[str, bytes]]:
    longest = Limits().max_body
    try:
        with io.FileIO(0 if path == "-" else path, closefd=path != "-") as stream:
            file = JsonFile(stream, path, None, longest)
            yield from ((f"{path}, {file.unit} {number}", line) for number, line in file)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}. Name a JSON Lines file of messages.") from None
    except SemelError as error:
        fault, _, _ = str(error).rpartition(". ")  # its remedy is for `semel publish`
        raise UsageError(f"{fault}. {_FORM}") from None


def _decoded(line: bytes) -> _Entry:
    entry = msgspec.convert(codecs.from_json(line), _Entry)
    if not entry.content_type:  # as written, so that a decimal never passes through a float
        entry.payload, entry.content_type = codecs.members(line)["payload"], codecs.JSON
    return entry


def _raw(given: object, place: str, default_id: str) -> tuple[RawMessage, bool]:
    try:
        entry = _decoded(given) if isinstance(given, bytes) else msgspec.convert(given, _Entry)
        id = default_id if entry.id is msgspec.UNSET else entry.id
        raw = raw_message_for(entry.topic, entry.payload, id, entry.headers, entry.content_type)
        return raw, entry.before_timers
    except UnicodeDecodeError:
        raise UsageError(f"{place}: the text is not UTF-8. Save it as UTF-8.") from None
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise UsageError(f"{place}: {one_line(str(error), 200)}. {_FORM}") from None
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
