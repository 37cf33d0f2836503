"""Print what a program can rely on in this semel, as JSON: names, signatures, commands and flags.

A type that is reached through an annotation is named by the way there, since its own name and
module are private.
"""

import inspect
import io
import json
import re
import sys
import typing
from contextlib import redirect_stdout, suppress
from typing import get_type_hints as hints

import semel
import semel.testing
from semel.cli import main

MADE_BY_SEMEL = {"Context", "SyncContext", "Message", "DeadLetter", "Result", "CrashReport"}
"""Their constructors are not public."""
PROTOCOLS = {"__aenter__", "__aexit__", "__enter__", "__exit__", "__bool__", "__iter__"}
EXPORTED = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (semel, semel.testing)
    for name in module.__all__
}


def of_value(path, value, way=()):
    yield path
    if inspect.isclass(value):
        yield from of_class(path, value, way)
    elif isinstance(value, property):
        yield from of_annotation(path, hints(value.fget).get("return"), way)
    elif inspect.isfunction(value):
        yield from of_function(path, value, way)


def of_class(path, cls, way):
    for base in cls.__mro__[1:]:
        if base.__module__ == "builtins" or base in EXPORTED.values():
            yield f"{path} is a {base.__name__}"
    if not way and cls.__name__ not in MADE_BY_SEMEL and inspect.isfunction(cls.__init__):
        yield from of_function(path, cls.__init__, (cls,))
    fields = hints(cls)
    for name in {*dir(cls), *fields} - {*dir(dict if typing.is_typeddict(cls) else Exception)}:
        if name in PROTOCOLS or not name.startswith("_"):
            yield from of_value(f"{path}.{name}", getattr(cls, name, None), (*way, cls))
            yield from of_annotation(f"{path}.{name}", fields.get(name), (*way, cls))


def of_function(path, function, way):
    annotations = hints(function)
    is_async = inspect.iscoroutinefunction(inspect.unwrap(function))
    yield f"{path}() is {'async' if is_async else 'not async'}"
    for place, (name, one) in enumerate(inspect.signature(function).parameters.items()):
        if one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            if typing.get_origin(annotations.get(name)) is typing.Unpack:
                [options] = typing.get_args(annotations[name])
                yield from (f"{path}({option}=)" for option in options.__annotations__)
            else:
                yield f"{path}() takes {one.kind.description} arguments"
            continue
        if one.kind is not one.POSITIONAL_ONLY:
            yield f"{path}({name}=)"
        if one.kind is not one.KEYWORD_ONLY:
            yield f"{path}({name}) is argument {place}"
        if one.default is one.empty:
            yield f"{path}({name}) is required"
        elif isinstance(one.default, int | float | str | tuple | None):
            yield f"{path}({name}) defaults to {one.default!r}"
    yield from of_annotation(f"{path}()", annotations.get("return"), way)


def of_annotation(path, annotation, way):
    for argument in typing.get_args(annotation):
        yield from of_annotation(path, argument, way)
    is_ours = inspect.isclass(annotation) and annotation.__module__.startswith("semel.")
    if is_ours and annotation not in way:
        yield from of_class(path, annotation, way or (None,))


def of_command(*words):
    sys.argv[1:] = [*words, "--help"]
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        main()
    command = " ".join(["semel", *words])
    yield command
    options, _, commands = output.getvalue().partition("\nOptions:")[2].partition("\nCommands")
    for option in re.split(r"\n  (?=-)", options)[1:]:
        flags = re.findall(r"(?<![\w-])--?[\w-]+", re.split(r"\s\s", option)[0])
        variables = re.findall(r"env\s+var:\s+(\w+)", option)
        yield from (f"{command} {flag}" for flag in flags)
        yield from (f"{command} {max(flags, key=len)} reads {name}" for name in variables)
    for word in re.findall(r"^  (\w\S*)", commands, re.MULTILINE):
        yield from of_command(*words, word)


if __name__ == "__main__":
    python = [fact for path, value in EXPORTED.items() for fact in of_value(path, value)]
    print(json.dumps(sorted({*python, *of_command()})))
