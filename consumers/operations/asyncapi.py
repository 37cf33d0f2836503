"""An app's topics and payload types as an AsyncAPI 3 document. No I/O."""

import inspect
import re
from itertools import count
from typing import Any, TypeAlias

from semel.api.definition import Definition
from semel.api.handler import Handler
from semel.drivers.text import describe
from semel.messages.codecs import JSON
from semel.messages.validation import Validator

Json: TypeAlias = dict[str, Any]

_WILDCARDS = {"*": "Any one word.", "#": "Any number of words, or none."}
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
        for topic in handler.topics:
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
        if handler.task:
            call = {"type": "array", "items": [{"type": "array"}, {"type": "object"}]}
            return {"name": "call", "summary": "A Celery task's args and kwargs.", "payload": call}
        validator = handler.signature.validator
        message: Json = {"name": validator.name if validator else "any", "payload": {}}
        if handler.decode:  # the annotation describes what that returns, and not the body
            message["x-semel-decoded"] = self._schema(validator)
        elif handler.signature.wanted in _NOT_DATA:
            message["contentType"], message["payload"] = _NOT_DATA[handler.signature.wanted]
        else:
            message["payload"] = self._schema(validator)
        if self._app.propagate:
            header = {"description": "Copied to each message that the handler publishes."}
            names = dict.fromkeys(self._app.propagate, header)
            message["headers"] = {"type": "object", "properties": names}
        return message

    def _schema(self, validator: Validator | None) -> Json:
        """If one of its types has the name of a different one, all of them get a suffix."""
        for number in count(1) if validator else ():
            assert validator
            suffix = f"-{number}" if number > 1 else ""
            try:
                schema, named = validator.json_schema(f"#/components/schemas/{{}}{suffix}")
            except Exception as error:  # the user's types, and their own schema hooks
                return {"description": f"{validator.name} has no JSON Schema: {describe(error)}"}
            named = {name + suffix: _in_draft_7(one) for name, one in named.items()}
            if all(self.schemas.get(name, one) == one for name, one in named.items()):
                self.schemas |= named
                return dict(_in_draft_7(schema))
        return {}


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
    keys = (f"{plain}-{number}" if number > 1 else plain for number in count(1))
    table[key := next(key for key in keys if key not in table)] = value
    return key


def _in_draft_7(schema: Any) -> Any:
    """msgspec and pydantic write JSON Schema 2020-12, and AsyncAPI's is an extension of draft 7."""
    if isinstance(schema, list):
        return list(map(_in_draft_7, schema))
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
            result[keyword] = {name: _in_draft_7(one) for name, one in value.items()}
        elif keyword in _SUBSCHEMAS:
            result[keyword] = _in_draft_7(value)
    return result


_SUBSCHEMAS = {"items", "additionalItems", "additionalProperties", "propertyNames", "contains"}
_SUBSCHEMAS |= {"allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
