"""A handler whose messages are the calls of a Celery task."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from inspect import BoundArguments, Parameter
from typing import Any, Literal, TypedDict, cast

from semel.api.handler import DEFAULTS, Handler, Options, build_handler, check_options
from semel.api.policies import Breaker, Retry
from semel.api.signature import is_async_function, split_parameters
from semel.brokers.topics import has_wildcard
from semel.drivers.text import one_line
from semel.errors import Duration, NonRetryable, UsageError
from semel.messages import celery
from semel.messages.identity import by_content
from semel.messages.message import Message
from semel.messages.selectors import Selector
from semel.messages.validation import INVALID_REMEDY, Validator

_SELECTORS = ("id", "content")
"""Never inherited: an app's own are about other payloads than this task's arguments."""


class TaskOptions(TypedDict, total=False):
    """The options of a handler that Celery's protocol does not settle."""

    queue: str
    id: Selector | None
    ttl: Duration | None
    content: Selector | None
    on_conflict: Literal["dead-letter", "ignore"]
    retry: Retry
    timeout: Duration
    concurrency: int
    prefetch: int | None
    rate: str | float | None
    breaker: Breaker | None


class CeleryTask:
    """A task's name, and the parameters that its calls fill."""

    def __init__(self, name: str, parameters: list[Parameter]) -> None:
        self.name = name
        self.signature = inspect.Signature(parameters)
        self.validators = {
            one.name: _validator_for(one)
            for one in parameters
            if one.annotation not in (Parameter.empty, Any, object)
        }

    def payload_of(self, message: Message) -> dict[str, Any]:
        """The arguments by name, so that a call is the same however it passed them."""
        if (named_task := message.headers.get("task") or self.name) != self.name:
            raise NonRetryable(
                "no-handler",
                f"it calls task {one_line(repr(named_task), 200)}, which this handler took before "
                "a deploy. Run the earlier code, or send the task again.",
            )
        positional, named = celery.arguments_in(message)
        try:
            return self.signature.bind(*positional, **named).arguments
        except TypeError as error:
            raise NonRetryable(
                "invalid",
                f"the call does not fit the function: {one_line(str(error), 200)}. "
                "Correct its parameters, or edit the dead letter; then replay.",
            ) from None

    def validated(self, message: Message) -> dict[str, Any]:
        arguments = dict(message.payload)
        for name, validator in self.validators.items():
            default = self.signature.parameters[name].default
            if name not in arguments or (arguments[name] is None and default is None):
                continue  # `note: str = None` takes None, as its author means it to
            try:
                arguments[name] = celery.converted(arguments[name], validator, message.body)
            except ValueError as error:
                raise NonRetryable(
                    "invalid",
                    f"argument {name!r} is not a valid {validator.name}: "
                    f"{one_line(str(error), 600)}. {INVALID_REMEDY}",
                ) from None
        return arguments


def _validator_for(parameter: Parameter) -> Validator:
    annotation = parameter.annotation
    if parameter.kind is Parameter.VAR_POSITIONAL:
        annotation = tuple[annotation, ...]  # type: ignore[valid-type]
    elif parameter.kind is Parameter.VAR_KEYWORD:
        annotation = dict[str, annotation]  # type: ignore[valid-type]
    try:
        # Celery sends bytes as such, so a string in their place is a mistake and not base64.
        validator = Validator(annotation, as_sent=(bytes,))
        validator.check_buildable()
    except UsageError:
        raise UsageError(
            f"parameter {parameter.name!r} is annotated {inspect.formatannotation(annotation)}, "
            "which no message can hold. Use plain types, Decimal, UUID, datetime, a dataclass, "
            "or a msgspec or pydantic model."
        ) from None
    return validator


def build_task_handler(
    app: str,
    name: str,
    function: Callable[..., Any],
    task_name: str,
    defaults: Options,
    options: TaskOptions,
    scope: Mapping[str, Any],
) -> Handler:
    known = TaskOptions.__annotations__
    check_options(options, ("name",), known)
    queue = options.get("queue", defaults["queue"] or "celery")
    check_options({"queue": queue or ""})
    _check_task(task_name, function)
    sent, supplied = split_parameters(function, scope)
    task = CeleryTask(task_name, sent)
    inherited = {
        key: value for key, value in defaults.items() if key in known and key not in _SELECTORS
    }
    chosen = cast(Options, {**DEFAULTS, **inherited, **options, "queue": queue})
    handler = build_handler(app, name, (task_name,), _spreading(function, supplied), chosen, scope)
    fingerprints = {**handler.fingerprints, "task": repr(task_name), "decode": "arguments"}
    if handler.id is by_content:  # which hashes the parameters' names too
        fingerprints.setdefault("content", f"the arguments ({', '.join(one.name for one in sent)})")
    return replace(handler, task=task, decode=task.payload_of, fingerprints=fingerprints)


def _check_task(name: object, function: Callable[..., Any]) -> None:
    if not (isinstance(name, str) and name and name.isprintable()) or has_wildcard(name):
        raise UsageError(
            f"{one_line(repr(name), 80)} is not the name of a task. "
            'Give it in full, as Celery knows it: "shop.tasks.pay".'
        )
    if hasattr(function, "apply_async"):
        raise UsageError(
            "it is a Celery task, not a function. Put @app.celery_task below Celery's decorator."
        )
    if next(iter(inspect.signature(function).parameters), "") == "self":
        raise UsageError(
            "it takes self, as with bind=True. Remove that, and add `*, ctx` if it needs the "
            "task's id or attempt. For self.retry(), raise the error or RetryLater."
        )


def _spreading(function: Callable[..., Any], supplied: list[Parameter]) -> Callable[..., Any]:
    """The function as a handler: one that takes the arguments as its payload."""
    signature = inspect.signature(function)

    def bound(arguments: dict[str, Any]) -> BoundArguments:
        call = signature.bind_partial()
        call.arguments.update(arguments)
        call.apply_defaults()
        return call

    def plain(arguments: dict[str, Any], /, **given: Any) -> Any:
        call = bound(arguments | given)
        return function(*call.args, **call.kwargs)

    async def awaited(arguments: dict[str, Any], /, **given: Any) -> Any:
        call = bound(arguments | given)
        return await function(*call.args, **call.kwargs)

    handler: Any = wraps(function)(awaited if is_async_function(function) else plain)
    keywords = [one.replace(kind=Parameter.KEYWORD_ONLY) for one in supplied]
    handler.__signature__ = inspect.Signature(
        [Parameter("_arguments", Parameter.POSITIONAL_ONLY), *keywords]
    )
    return cast(Callable[..., Any], handler)
