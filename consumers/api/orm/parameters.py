"""Finding the handler's parameter that asks for a SQLAlchemy session, without importing that."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from inspect import Parameter
from typing import TYPE_CHECKING, Any, get_args

from semel.errors import UsageError

if TYPE_CHECKING:
    from semel.api.unit_of_work import Orm, UnitOfWork

_MODULES = {"AsyncSession": "sqlalchemy.ext.asyncio", "Session": "sqlalchemy.orm"}


@dataclass(frozen=True)
class SessionParameter:
    name: str
    join: Callable[["UnitOfWork"], "Orm"]

    def open(self, work: "UnitOfWork") -> Any:
        work.orm = work.orm or self.join(work)
        return work.orm.session


def session_parameter(
    parameters: Iterable[Any], resolve: Callable[[Parameter], Any], is_async: bool
) -> SessionParameter | None:
    """`resolve` evaluates a parameter's annotation."""
    expected = "AsyncSession" if is_async else "Session"
    for parameter in parameters:
        annotation = _annotation(parameter, resolve)
        for kind in (annotation, *get_args(annotation)):  # also within Annotated and `| None`
            if (declared := _session_class(kind)) == expected:
                from semel.api.orm.sessions import Joined

                return SessionParameter(parameter.name, partial(Joined, kind=kind))
            if declared:
                raise UsageError(
                    f"parameter {parameter.name!r} is annotated {declared}, and this kind of "
                    f"function gets {_MODULES[expected]}.{expected}. Change the annotation."
                )
    return None


def _annotation(parameter: Parameter, resolve: Callable[[Parameter], Any]) -> Any:
    try:
        return resolve(parameter)
    except (UsageError, AttributeError, TypeError, SyntaxError):
        # Imported for type checking only, or not meant for semel.
        name = parameter.annotation
        if str(name) in _MODULES and parameter.default is parameter.empty:
            return getattr(import_module(_MODULES[name]), name)
        return None


def _session_class(kind: object) -> str | None:
    """The name of the SQLAlchemy session class that `kind` is or derives from."""
    for base in getattr(kind, "__mro__", ()):
        if base.__name__ in _MODULES and base.__module__.startswith("sqlalchemy."):
            return str(base.__name__)
    return None
