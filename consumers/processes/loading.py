"""Finding a user's object by `module:attribute`."""

import importlib
import sys
import traceback
from functools import reduce
from pathlib import Path
from typing import Any

from semel.app import App
from semel.drivers.text import describe
from semel.errors import SemelError, UsageError

DJANGO_APP = "semel.django.worker:app"
"""That of the Django project whose settings the environment names."""


def load_app(reference: str) -> App:
    """`billing:app`; or `billing`, or `billing.py`, if its app is called `app`."""
    found = load(reference if ":" in reference else f"{reference}:app", "--app")
    if not isinstance(found, App):
        raise UsageError(
            f"--app {reference}: that is a {type(found).__name__}, not a semel App. "
            "Name the App, as in billing:app."
        )
    return found


def load(reference: str, option: str) -> Any:
    """Import from the current directory, as `python -m` would."""
    subject = f"{option} {reference}"
    name, attribute = module_name(reference), reference.partition(":")[2]
    if not attribute or not all(name.split(".")) or "/" in name:
        raise UsageError(f"{subject}: not a module and a name in it. Write it as billing:app.")
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        module = importlib.import_module(name)
    except SemelError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"{subject}: there is no module {name!r} here. "
                "Run semel from the folder that holds it."
            ) from None
        raise UsageError(
            f"{subject}: importing it raised {describe(error)}{_place_of(error)}. "
            f'Run python -c "import {name}" for the traceback.'
        ) from None
    try:
        return reduce(getattr, attribute.split("."), module)
    except AttributeError:
        raise UsageError(
            f"{subject}: module {name!r} has no {attribute!r}. Give its name after the colon."
        ) from None


def module_name(reference: str) -> str:
    return ".".join(Path(reference.partition(":")[0].removesuffix(".py")).parts)


def _place_of(error: BaseException) -> str:
    if isinstance(error, SyntaxError):  # its text already says where
        return ""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f" at {frame.filename}:{frame.lineno}"
