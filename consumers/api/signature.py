"""What a handler function asks for: which payload, and whether a context or a session."""

import inspect
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from inspect import Parameter
from itertools import filterfalse
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from semel.api.reruns import watch_wrapped
from semel.errors import UsageError
from semel.messages.codecs import Wanted
from semel.messages.message import Message
from semel.messages.validation import Validator

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_EXAMPLE = "Write it as `async def handle(payload, ctx: Context)`; ctx is optional."
_UNTYPED = (Any, object, inspect.Parameter.empty)
_CONTEXTS = {
    (True, False): ["Context"],
    (False, False): ["SyncContext"],
    (True, True): ["BatchContext"],
    (False, True): ["SyncBatchContext", "BatchContext"],
}
"""How ctx may be annotated, by whether the handler is async and whether it takes batches."""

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


@dataclass(frozen=True)
class Signature:
    is_async: bool
    wants_message: bool
    wanted: Wanted
    validator: Validator | None
    context: str | None
    """The name of the parameter that takes the context."""
    session: SessionParameter | None
    is_wrapped: bool


def read_signature(
    function: Callable[..., Any], scope: Mapping[str, Any], *, is_batch: bool = False
) -> Signature:
    """`scope` holds the local names that a postponed annotation may refer to."""
    is_async = is_async_function(function)
    payload, *others = inspect.signature(function).parameters.values() or [None]
    if payload is None or payload.kind not in _POSITIONAL or _context_class(payload):
        raise UsageError(f"its first parameter must take the payload. {_EXAMPLE}")
    annotation = _resolve(payload, function, scope)
    if is_batch:
        annotation = _member_of(annotation, payload.name)
    session = _session_parameter(others, lambda one: _resolve(one, function, scope), is_async)
    context = _context_parameter(others, session, _CONTEXTS[is_async, is_batch])
    is_wrapped = bool(context or session) and watch_decorators(function, is_async)
    if annotation in (Message, *_UNTYPED):
        return Signature(is_async, annotation is Message, "any", None, context, session, is_wrapped)
    wanted: Wanted = "bytes" if annotation is bytes else "text" if annotation is str else "data"
    return Signature(is_async, False, wanted, Validator(annotation), context, session, is_wrapped)


def is_async_function(function: Callable[..., Any]) -> bool:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise UsageError(f"it is a generator, so calling it would run nothing. {_EXAMPLE}")
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def split_parameters(
    function: Callable[..., Any], scope: Mapping[str, Any]
) -> tuple[list[Parameter], list[Parameter]]:
    """A task's parameters: those that a call fills, with resolved annotations, and semel's own."""
    parameters = inspect.signature(function).parameters.values()
    resolve = partial(_resolve, function=function, scope=scope)
    session = _session_parameter(parameters, resolve, is_async_function(function))
    sent, supplied = [], []
    for one in parameters:
        if _context_class(one) or (session and session.name == one.name):
            supplied.append(one)
        # Not by the name `context`, which is a common one for a task's own argument.
        elif one.name == "ctx" and re.search("Context|Any|_empty", str(one.annotation)):
            supplied.append(one.replace(annotation=Any))
        else:
            sent.append(one.replace(annotation=resolve(one)))
    return sent, supplied


def _member_of(annotation: Any, parameter: str) -> Any:
    """The type of one message, from that of a batch."""
    if annotation in _UNTYPED:
        return Any
    if (get_origin(annotation) or annotation) in (list, Sequence, Collection, Iterable):
        return next(iter(get_args(annotation)), Any)
    name = "..." if get_origin(annotation) else getattr(annotation, "__name__", "...")
    raise UsageError(f"with batch=, it is given a list. Annotate {parameter!r} as list[{name}].")


def watch_decorators(function: Callable[..., Any], is_async: bool) -> bool:
    """For a handler that can write. Refuses those that are unsafe, and says if any is left."""
    # `functools.wraps` passes tenacity's attribute on. Others show only when they retry.
    if hasattr(function, "retry_with"):
        raise UsageError(
            "it is wrapped in a retry, which would keep the writes of its failed tries. "
            "Remove the decorator, and pass retry=."
        )
    if not is_async and inspect.iscoroutinefunction(inspect.unwrap(function)):
        raise UsageError("it is async, and a decorator's wrapper is not. Make the wrapper async.")
    return watch_wrapped(function)


def _context_parameter(
    parameters: list[Any], session: SessionParameter | None, expected: list[str]
) -> str | None:
    context = None
    for parameter in parameters:
        declared = _context_class(parameter)
        untyped = _annotation_text(parameter) in ("_empty", "Any")
        required = parameter.default is parameter.empty and parameter.kind not in _VARIADIC
        if declared and declared not in expected:
            lacks_batch = "Batch" in declared and "Batch" not in expected[0]
            raise UsageError(
                f"parameter {parameter.name!r} is annotated {declared}, and this kind of "
                f"function gets a {expected[0]}. "
                f"Change the annotation{', or pass batch=Batch()' if lacks_batch else ''}."
            )
        if context is None and (declared or (untyped and parameter.name in ("ctx", "context"))):
            context = parameter.name
        elif required and not (session and session.name == parameter.name):
            raise UsageError(f"semel has nothing to pass as {parameter.name!r}. {_EXAMPLE}")
    return context


def _context_class(parameter: inspect.Parameter) -> str | None:
    # By name, so that the class may be imported for type checking only.
    name = _annotation_text(parameter).partition("[")[0].rpartition(".")[2]
    return name if any(name in names for names in _CONTEXTS.values()) else None


def _annotation_text(parameter: inspect.Parameter) -> str:
    annotation = parameter.annotation
    return annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")


def _resolve(parameter: inspect.Parameter, function: Any, scope: Mapping[str, Any]) -> Any:
    holder = SimpleNamespace(__annotations__={"payload": parameter.annotation})
    module = getattr(inspect.unwrap(function), "__globals__", {})
    try:
        return get_type_hints(holder, module, dict(scope), include_extras=True)["payload"]
    except NameError as error:
        raise UsageError(
            f"the annotation of {parameter.name!r} cannot be resolved ({error}). "
            "Define or import that type above the handler, and not for type checking only."
        ) from None


def _session_parameter(
    parameters: Iterable[Any], resolve: Callable[[Parameter], Any], is_async: bool
) -> SessionParameter | None:
    """Found without importing SQLAlchemy. `resolve` evaluates a parameter's annotation."""
    expected = "AsyncSession" if is_async else "Session"
    for parameter in filterfalse(_context_class, parameters):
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
