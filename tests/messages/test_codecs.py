import gzip
import tracemalloc
import zlib
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import msgpack
import msgspec
import pydantic
import pytest

from semel import UsageError
from semel.brokers.contract import RawMessage
from semel.errors import NonRetryable
from semel.messages import codecs
from semel.messages.limits import Limits
from semel.messages.outgoing import envelope_for

LIMITS = Limits()


def reason_of(call, *args):
    with pytest.raises(NonRetryable) as caught:
        call(*args)
    return caught.value.reason


@pytest.mark.parametrize(
    ("content_type", "wanted", "syntax"),
    [
        ("application/json", "any", "json"),
        ("Application/JSON; charset=latin-1", "data", "json"),
        ("text/json", "text", "json"),
        ("application/vnd.masstransit+json", "data", "json"),
        ("application/x-msgpack", "data", "msgpack"),
        ("application/vnd.thing+msgpack", "any", "msgpack"),
        ("application/json", "bytes", "bytes"),
        (None, "any", "json"),
        ("text/plain", "any", "text"),
        ("application/octet-stream", "any", "bytes"),
        (None, "text", "text"),
        ("application/octet-stream", "text", "text"),
        ("text/plain", "data", "json"),
        ("application/octet-stream", "data", "json"),
        ("text/csv", "data", "text"),
        ("application/x-python-serialize", "data", "bytes"),
    ],
)
def test_content_type_and_annotation_pick_one_parser(content_type, wanted, syntax):
    assert codecs.syntax_of(content_type, wanted) == syntax


@pytest.mark.parametrize(
    ("body", "syntax"),
    [
        (b'{"a":', "json"),
        (b"", "json"),
        (b"\xff\xfe\x00", "json"),
        (b"nan", "json"),
        (b"1e999", "json"),
        (b'"\xed\xa0\x80"', "json"),
        (b"9" * 5000, "json"),
        ('{"a": 1}'.encode("utf-16"), "json"),
        (b"", "msgpack"),
        (b"\xc1", "msgpack"),
        (b"\x01\x02", "msgpack"),
        (b"\x81\x90\x01", "msgpack"),
        (b"\xdd\xff\xff\xff\xff", "msgpack"),
        (b"\xff", "text"),
        (msgpack.packb({b"a": b"\xff"}), "fields"),
    ],
)
def test_body_that_its_parser_refuses_is_undecodable(body, syntax):
    assert reason_of(codecs.parse, body, syntax, LIMITS) == "undecodable"


def test_json_keeps_big_integers_exact_and_drops_a_bom():
    assert codecs.parse(b"\xef\xbb\xbf[18446744073709551617]", "json", LIMITS) == [2**64 + 1]


@pytest.mark.parametrize("syntax", ["json", "msgpack"])
def test_nesting_is_refused_from_one_level_past_the_limit(syntax):
    def nested(levels):
        if syntax == "json":
            return b"[" * levels + b"]" * levels
        return b"\x91" * (levels - 1) + b"\x90"

    assert isinstance(codecs.parse(nested(200), syntax, LIMITS), list)
    for levels in (201, 10_000):
        assert reason_of(codecs.parse, nested(levels), syntax, LIMITS) == "too-large"


def test_many_shallow_lists_are_not_deep():
    assert len(codecs.parse(b"[" + b"[]," * 999 + b"[]]", "json", LIMITS)) == 1000


@pytest.mark.parametrize(
    "raw",
    [
        RawMessage("t", gzip.compress(b"abcd"), content_encoding="gzip"),
        RawMessage("t", gzip.compress(b"ab") + gzip.compress(b"cd"), content_encoding="GZIP"),
        RawMessage("t", gzip.compress(b"abcd"), content_encoding="gzip, UTF-8"),
        RawMessage("t", zlib.compress(b"abcd"), content_encoding="deflate:UTF-8"),
        RawMessage("t", zlib.compress(b"abcd"), headers={"compression": "application/x-gzip"}),
        RawMessage("t", b"abcd", content_encoding="utf-8"),
    ],
)
def test_body_is_inflated_if_it_says_so(raw):
    assert codecs.inflate(raw, LIMITS) == b"abcd"


@pytest.mark.parametrize(
    "body", [b"plain", gzip.compress(b"abcd")[:-5], zlib.compress(b"") * 100_000], ids=len
)
def test_broken_compression_is_undecodable(body):
    assert reason_of(codecs.inflate, RawMessage("t", body, content_encoding="gzip"), LIMITS) == (
        "undecodable"
    )


def test_bomb_is_refused_without_being_unpacked():
    raw = RawMessage("t", gzip.compress(bytes(50_000_000), 1), content_encoding="gzip")
    tracemalloc.start()
    try:
        assert reason_of(codecs.inflate, raw, Limits(max_body=1_000_000)) == "too-large"
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_body_may_be_exactly_as_large_as_the_limit():
    limits = Limits(max_body=100)
    assert codecs.inflate(
        RawMessage("t", gzip.compress(bytes(100)), content_encoding="gzip"), limits
    )
    assert reason_of(codecs.inflate, RawMessage("t", bytes(101)), limits) == "too-large"


@dataclass
class Plain:
    amount: Decimal
    day: date


class Fast(msgspec.Struct):
    amount: Decimal
    day: date


class Model(pydantic.BaseModel):
    amount: Decimal
    day: date


@pytest.mark.parametrize("kind", [Plain, Fast, Model, dict])
@pytest.mark.parametrize("content_type", [None, "application/msgpack"])
def test_models_are_written_with_exact_amounts(kind, content_type):
    body, written = codecs.encode(kind(amount=Decimal("0.10"), day=date(2026, 1, 2)), content_type)
    payload = codecs.parse(body, codecs.syntax_of(written), LIMITS)
    assert payload == {"amount": "0.10", "day": "2026-01-02"}


def test_text_bytes_and_big_integers_are_written_as_they_are():
    assert codecs.encode("é", None) == ("é".encode(), "text/plain")
    assert codecs.encode("é", codecs.JSON) == ('"é"'.encode(), codecs.JSON)
    assert codecs.encode(b"\x00", None) == (b"\x00", "application/octet-stream")
    assert codecs.encode([2**70], None) == (b"[1180591620717411303424]", codecs.JSON)


def deep(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"payload": {"a": float("nan")}}, "NaN"),
        ({"payload": object()}, "cannot be written"),
        ({"payload": "\ud800"}, "cannot be written"),
        ({"payload": {}, "content_type": "application/xml"}, "pass bytes"),
        ({"payload": deep(201)}, "max_nesting"),
        ({"payload": bytes(16 * 2**20 + 1)}, "max_body"),
        ({"topic": ""}, "not a topic"),
        ({"topic": "a\nb"}, "not a topic"),
        ({"id": ""}, "not a message id"),
        ({"id": 1.5}, "not a message id"),
        ({"headers": {1: 2}}, "headers"),
        ({"headers": {"a": object()}}, "headers"),
        ({"headers": {"a": 2**63}}, "header 'a' cannot be sent"),
        ({"headers": {"a": deep(33)}}, "header 'a' cannot be sent"),
        ({"headers": {"a": "\ud800"}}, "header 'a' cannot be sent"),
        ({"if_unrouted": "lose"}, "if_unrouted"),
    ],
)
def test_what_cannot_be_published_is_refused_by_name(arguments, complaint):
    usual = {"topic": "t", "payload": {}, "id": "m", "headers": None, "content_type": None}
    with pytest.raises(UsageError, match=complaint):
        envelope_for(**usual | {"if_unrouted": "keep", "limits": LIMITS} | arguments)
