"""An app's topics and payload types as an AsyncAPI 3 document. No I/O."""

import inspect
import re
from collections.abc import Iterator
from inspect import Parameter
from itertools import count
from typing import Any, TypeAlias

from semel.api.celery_task import CeleryTask
from semel.api.definition import Definition
from semel.api.handler import Handler
from semel.drivers.text import describe
from semel.messages.codecs import JSON
from semel.messages.validation import Validator

Json: TypeAlias = dict[str, Any]

_WILDCARDS = {"*": "Any one word.", "#": "Any number of words, or none."}
_SUBSCHEMAS = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains"}
_SUBSCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
_TAGGED: Json = {
    "description": "How Celery writes a Decimal, a UUID, a time or bytes.",
    "type": "object",
    "required": ["__type__", "__value__"],
}
_NOT_DATA: dict[str, tuple[str, Json]] = {
    "text": ("text/plain", {"type": "string"}),
    "bytes": ("application/octet-stream", {"type": "string", "format": "binary"}),
}


def document(app: Definition, version: str) -> Json:
    """It names no server, so it is the same everywhere, and safe to publish."""
    parts = _Parts(app)
    for handler in app.handlers.values():
        parts.add(handler)
    return {
        "asyncapi": "3.0.0",
        "info": {"title": app.name, "version": version},
        "defaultContentType": JSON,
        "channels": parts.channels,
        "operations": parts.operations,
        "components": {"schemas": parts.schemas},
    }


class _Parts:
    """A channel for each topic, and an operation for each handler of it."""

    def __init__(self, app: Definition) -> None:
        self._app = app
        self.channels: Json = {}
        self.operations: Json = {}
        self.schemas: Json = {}
        self._channel_keys: dict[str, str] = {}

    def add(self, handler: Handler) -> None:
        message = self._message(handler)
        # Celery's usual routing key is the queue's name.
        for topic in (handler.queue,) if handler.task else handler.topics:
            key = self._channel_for(handler, topic)
            messages = self.channels[key]["messages"]
            # A message must fit only one of its channel's, so handlers of one type share theirs.
            same = (name for name, other in messages.items() if other == message)
            name = next(same, None) or _put(messages, message["name"], message)
            operation = {
                "action": "receive",
                "channel": {"$ref": f"#/channels/{key}"},
                "messages": [{"$ref": f"#/channels/{key}/messages/{name}"}],
                **_about(handler),
            }
            suffix = f".{key}" if len(handler.topics) > 1 else ""
            _put(self.operations, handler.name + suffix, operation)

    def _channel_for(self, handler: Handler, topic: str) -> str:
        if topic not in self._channel_keys:
            channel: Json = {"title": topic, **_address(topic)}
            if handler.schedule:
                channel = {"address": None, "description": f"Ticks: {handler.schedule}."}
            name = f"{handler.name}.ticks" if handler.schedule else topic
            self._channel_keys[topic] = _put(self.channels, name, channel | {"messages": {}})
        return self._channel_keys[topic]

    def _message(self, handler: Handler) -> Json:
        if handler.schedule:
            return {"name": "tick", "payload": {"type": "string", "format": "date-time"}}
        validator = handler.signature.validator
        name = re.sub(r"\w+\.", "", validator.name) if validator else "any"  # a union's has modules
        message: Json = {"name": name, "payload": {}}
        copied = {"description": "Copied to each message that the handler publishes."}
        headers: Json = {"type": "object", "properties": dict.fromkeys(self._app.propagate, copied)}
        if task := handler.task:
            message = {"name": task.name, "payload": self._call_of(task)}
            headers["properties"] |= {"task": {"const": task.name}, "id": {"type": "string"}}
            headers["required"] = ["task", "id"]
        elif handler.decode:  # the annotation describes what that returns, and not the body
            message["x-semel-decoded"] = self._schema(validator)
        elif handler.signature.wanted in _NOT_DATA:
            message["contentType"], message["payload"] = _NOT_DATA[handler.signature.wanted]
        else:
            message["payload"] = self._schema(validator)
        return message | {"headers": headers} if headers["properties"] else message

    def _call_of(self, task: CeleryTask) -> Json:
        """The body in Celery's protocol 2: arguments by position, by name, and a workflow."""
        positional: Json = {"title": "args", "type": "array", "additionalItems": False}
        named: Json = {"title": "kwargs", "type": "object", "additionalProperties": False}
        for name, one in task.signature.parameters.items():
            schema = self._schema(task.validators.get(name), tagged=one.annotation is not str)
            if one.default is None and schema:
                schema = {"anyOf": [schema, {"type": "null"}]}
            if one.kind is Parameter.VAR_POSITIONAL:
                positional["additionalItems"] = schema.get("items", True)
            elif one.kind is Parameter.VAR_KEYWORD:
                named["additionalProperties"] = schema.get("additionalProperties", True)
            if one.kind in (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD):
                positional.setdefault("items", []).append({"allOf": [schema], "title": name})
            if one.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                named.setdefault("properties", {})[name] = schema
        if "items" not in positional:  # draft 7 has no empty list of them
            positional["items"] = positional.pop("additionalItems")
        workflow = {"title": "embed", "type": ["object", "null"]}
        return {"type": "array", "items": [positional, named, workflow], "minItems": 2}

    def _schema(self, validator: Validator | None, *, tagged: bool = False) -> Json:
        """If one of its types has the name of a different one, all of them get a suffix."""
        if not validator:
            return {}
        for suffix in _suffixes():
            try:
                schema, named = validator.json_schema(f"#/components/schemas/{{}}{suffix}")
            except Exception as error:  # the user's types, and their own schema hooks
                return {"description": f"{validator.name} has no JSON Schema: {describe(error)}"}
            named = {name + suffix: _in_draft_7(one, tagged) for name, one in named.items()}
            if all(self.schemas.get(name, one) == one for name, one in named.items()):
                break
        self.schemas |= named
        return dict(_in_draft_7(schema, tagged))


def _about(handler: Handler) -> Json:
    about: Json = {"title": handler.name}
    if inspect.isroutine(handler.function) and (text := inspect.getdoc(handler.function)):
        about["description"] = text
    if handler.schedule:
        about["x-semel-schedule"] = str(handler.schedule)
    else:
        about["x-semel-queue"] = handler.queue
    if handler.batch:
        about["x-semel-batch"] = {"size": handler.batch.size}
    return about


def _address(topic: str) -> Json:
    """AsyncAPI has parameters for wildcards, and no other way to write `{`, `}`, `?` or `#`."""
    words, parameters = topic.split("."), dict[str, Json]()
    for place, word in enumerate(words):
        if word in _WILDCARDS or re.search("[{}?#]", word):
            name = f"word{place + 1}"
            meaning = _WILDCARDS.get(word)
            parameters[name] = {"description": meaning} if meaning else {"enum": [word]}
            words[place] = f"{{{name}}}"
    return {"address": ".".join(words)} | ({"parameters": parameters} if parameters else {})


def _put(table: Json, name: str, value: Json) -> str:
    """Add the value under a free key that is like `name`, and needs no escape in a `$ref`."""
    plain = re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)
    key = next(plain + suffix for suffix in _suffixes() if plain + suffix not in table)
    table[key] = value
    return key


def _suffixes() -> Iterator[str]:
    yield ""
    yield from (f"-{number}" for number in count(2))


def _in_draft_7(schema: Any, tagged: bool) -> Any:
    """msgspec and pydantic write JSON Schema 2020-12, and AsyncAPI's is an extension of draft 7.

    With `tagged`, one of Celery's tagged values may stand wherever a string may.
    """
    if isinstance(schema, list):
        return [_in_draft_7(one, tagged) for one in schema]
    if not isinstance(schema, dict):
        return schema
    result = dict(schema)
    result.pop("discriminator", None)  # OpenAPI's kind; each choice has its tag as a constant too
    if "prefixItems" in result:
        result["additionalItems"] = result.get("items", True)
        result["items"] = result.pop("prefixItems")
    if result.get("format") == "decimal":  # semel reads a number exactly too
        result["type"] = ["string", "number"]
    for keyword, value in result.items():
        if keyword in ("properties", "patternProperties"):
            result[keyword] = {name: _in_draft_7(one, tagged) for name, one in value.items()}
        elif keyword in _SUBSCHEMAS:
            result[keyword] = _in_draft_7(value, tagged)
    return {"anyOf": [result, _TAGGED]} if tagged and schema.get("type") == "string" else result
