"""A stored message's body as an operator reads and writes it. No I/O."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgpack
import msgspec
import orjson
from msgspec.structs import replace

from semel.api.definition import Definition
from semel.api.handler import Handler
from semel.brokers.contract import RawMessage
from semel.dedupe.model import Record
from semel.drivers.text import describe
from semel.errors import NonRetryable, UsageError
from semel.messages import codecs
from semel.messages.envelope import Envelope, decode_envelope
from semel.messages.limits import Limits
from semel.messages.validation import INVALID_REMEDY
from semel.operations.jsonable import as_json, decode_exactly, readable
from semel.runtime.decoding import DecodedMessage

_STRUCTURED = ("json", "msgpack", "fields")
_HEX_ROW = 16


class Body:
    """Its *document* is JSON where the body has a structure, and else the inflated body itself."""

    def __init__(self, app: Definition, dead_letter: Record) -> None:
        self.envelope = decode_envelope(dead_letter.envelope or b"")
        self._raw = self.envelope.raw
        self._limits = app.limits
        self._handler = app.handlers.get(dead_letter.handler)
        self._syntax = _syntax(self._raw, self._handler)
        self.is_structured = self._syntax in _STRUCTURED

    def payload(self, *, exact: bool = False) -> Any:
        """Decoded if it can be, else its text, else its bytes.

        `exact` is for printing: JSON's decimals are then `msgspec.Raw`, not floats. JSON that
        only a lenient parser takes, as with NaN, is then its text.
        """
        data = self._inflated()
        with suppress(NonRetryable, msgspec.DecodeError):
            if self.is_structured:
                # At the default nesting, which is as deep as JSON can be written.
                payload = codecs.parse(data, self._syntax, Limits())
                if exact and self._syntax == "json":
                    return decode_exactly(codecs.text_of(data))
                return payload
        return readable(data)

    def document(self) -> bytes:
        """Raises UsageError if a text editor could not keep the body intact."""
        data = self._inflated()
        if self._syntax in ("msgpack", "fields"):
            if document := self._json_form(data):
                return document
        elif isinstance(readable(data), str):
            return _indented(data) if self.is_structured else data
        raise UsageError(
            "the body holds binary data, which an editor would spoil. "
            "Pass --payload, or --file with --raw."
        )

    def with_document(self, document: bytes) -> Envelope:
        if not self.is_structured:
            return self.with_bytes(document)
        payload = _read_json(document, self._limits)
        if self._syntax == "json":  # as written, so that a decimal never passes through a float
            text = codecs.text_of(document).strip()
            with suppress(msgspec.DecodeError):  # NaN, or a cut emoji, which workers do take
                text = msgspec.json.format(text, indent=-1)
            return self.with_bytes(text.encode())
        try:
            packed = msgpack.packb(_as_fields(document) if self._raw.flat else payload)
        except (OverflowError, ValueError) as error:
            raise _refusal(f"it cannot be written as msgpack ({describe(error)}).") from None
        return self.with_bytes(packed)

    def with_json(self, json: bytes) -> Envelope:
        """Where the body is plain text, a JSON string gives that text."""
        payload = _read_json(json, self._limits)
        is_text = isinstance(payload, str) and not self.is_structured
        return self.with_document(payload.encode() if is_text else json)

    def with_payload(self, payload: Any) -> Envelope:
        """Bytes are taken as the body itself."""
        if self._syntax == "msgpack" or isinstance(payload, bytes):
            return self.with_bytes(codecs.encode(payload, self._raw.content_type)[0])
        return self.with_json(codecs.encode(payload, codecs.JSON)[0])

    def with_bytes(self, body: bytes) -> Envelope:
        """Raises UsageError unless the dead letter's handler could be given the result."""
        raw = replace(self._raw, body=self._deflated(body))
        envelope = replace(self.envelope, raw=raw)
        try:
            if self._handler:
                DecodedMessage(self._handler, envelope, self._limits).argument()
            else:
                codecs.parse(codecs.inflate(raw, self._limits), self._syntax, self._limits)
        except NonRetryable as non_retryable:
            fault = str(non_retryable).replace(INVALID_REMEDY, "Correct the new payload.")
            raise _refusal(fault) from None
        return envelope

    def _json_form(self, packed: bytes) -> bytes | None:
        """None unless reading it back gives the same payload."""
        try:
            payload = codecs.parse(packed, self._syntax, self._limits)
            json = msgspec.json.encode(payload)
            return _indented(json) if msgspec.json.decode(json) == payload else None
        except (NonRetryable, TypeError, ValueError):
            return None

    def _inflated(self) -> bytes:
        try:
            return codecs.inflate(self._raw, self._limits)
        except NonRetryable:
            return self._raw.body

    def _deflated(self, body: bytes) -> bytes:
        """Compressed if the headers say so, since an edit leaves those as they are."""
        if not codecs.is_compressed(self._raw):
            return body
        is_zlib = "deflate" in (self._raw.content_encoding or "").lower()
        return zlib.compress(body) if is_zlib else gzip.compress(body, mtime=0)


def payload_lines(payload: Any) -> Iterator[str]:
    """A payload for reading, never for editing. Bytes become a hex dump."""
    if isinstance(payload, bytes):
        for offset in range(0, len(payload), _HEX_ROW):
            row = payload[offset : offset + _HEX_ROW]
            characters = "".join(chr(byte) if 32 <= byte < 127 else "." for byte in row)
            yield f"{offset:06x}  {row.hex(' '):<{3 * _HEX_ROW}} {characters}"
    elif isinstance(payload, str):
        yield from payload.split("\n")
    else:
        yield from as_json(payload, orjson.OPT_INDENT_2).split("\n")


def _syntax(raw: RawMessage, handler: Handler | None) -> codecs.Syntax:
    if raw.flat:
        return "fields"
    if handler and handler.decode and not raw.content_type:
        return "bytes"  # only that function knows what it is
    wanted = handler.signature.wanted if handler and not handler.decode else "any"
    return codecs.syntax_of(raw.content_type, wanted)


def _indented(json: bytes) -> bytes:
    """What is not JSON stays as it is, for the operator to fix."""
    try:
        return msgspec.json.format(json) + b"\n"
    except (msgspec.DecodeError, RecursionError):
        return json


def _read_json(document: bytes, limits: Limits) -> Any:
    try:
        return codecs.parse(document, "json", limits)
    except NonRetryable as non_retryable:
        fault = non_retryable.__context__ if non_retryable.reason == "undecodable" else None
        raise _refusal(
            f"it is not JSON ({fault}). Correct it." if fault else str(non_retryable)
        ) from None


def _as_fields(document: bytes) -> dict[bytes, bytes]:
    payload = decode_exactly(codecs.text_of(document))
    if not (isinstance(payload, dict) and payload):
        raise _refusal("a stream entry is made of fields. Give a JSON object that has some.")
    return {
        name.encode(): value.encode() if isinstance(value, str) else msgspec.json.encode(value)
        for name, value in payload.items()
    }


def _refusal(fault: str) -> UsageError:
    return UsageError(f"the edit was not saved: {fault}")
