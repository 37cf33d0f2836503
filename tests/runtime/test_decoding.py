import base64
import gzip
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, TypedDict

import msgpack
import msgspec
import orjson
import pydantic
import pytest

from semel import App, Message, by_content
from semel.app import definition_of
from semel.brokers.contract import RawMessage
from semel.errors import NonRetryable
from semel.messages.envelope import Envelope
from semel.messages.limits import Limits
from semel.runtime.decoding import DecodedMessage

ORDER = b'{"id": "o-1", "lines": [{"sku": 7}], "cents": 250}'
EVENT = {"specversion": "1.0", "source": "/shop", "id": "e-1", "type": "paid"}


def read(body=ORDER, annotation=Any, options=None, topic="t", **facts):
    async def handle(payload): ...

    handle.__annotations__ = {"payload": annotation}
    app = App("shop")
    app.handler("#", **options or {})(handle)
    raw = RawMessage(topic, body, **{"message_id": "m-1"} | facts)
    return DecodedMessage(definition_of(app).handlers["handle"], Envelope(raw), Limits())


def non_retryable(call):
    with pytest.raises(NonRetryable) as caught:
        call()
    return caught.value


@pytest.mark.parametrize(
    ("facts", "id"),
    [
        ({}, "m-1"),
        ({"message_id": " M-1 "}, " M-1 "),
        ({"message_id": "", "position": "t/1-0"}, "t/1-0"),
        ({"headers": {"id": "x", "correlation_id": "y"}}, "m-1"),
        ({"headers": {"id": "x", "task": "book"}}, "x"),
        ({"headers": {"_watermill_message_uuid": "w"}}, "w"),
        ({"headers": {"_watermill_message_uuid": ""}}, "m-1"),
        ({"headers": {"ce-source": "/shop", "ce-id": "e-1"}}, "m-1"),
        *(
            ({"headers": {prefix + name: EVENT[name] for name in EVENT}}, '["/shop","e-1"]')
            for prefix in ("ce-", "cloudEvents_", "cloudEvents:")
        ),
    ],
)
def test_producers_id_is_found_by_the_first_rule_that_gives_one(facts, id):
    assert read(**facts).identify().message_id == id


def test_no_id_is_invented():
    assert non_retryable(read(message_id=None).identify).reason == "no-id"


@pytest.mark.parametrize(
    ("selector", "id"),
    [
        ("id", "o-1"),
        ("lines.0.sku", "7"),
        (("id", "cents"), '["o-1","250"]'),
        (lambda message: f"{message.id}/{message.headers['n']}", "m-1/2"),
    ],
)
def test_selector_beats_the_producers_id(selector, id):
    assert read(options={"id": selector}, headers={"n": 2}).identify().message_id == id


@pytest.mark.parametrize(
    "selector",
    ["nothing", "id.upper", "lines", "lines.1", ("id", "nothing"), lambda m: 1 / 0]
    + [lambda m, value=value: value for value in ("", None, True, 1.5, (), ("a", ""))],
)
def test_selector_that_gives_no_id_never_falls_back(selector):
    error = non_retryable(read(options={"id": selector}).identify)
    assert (error.reason, "id=" in str(error)) == ("no-id", True)


def test_chosen_id_counts_per_topic_and_a_producers_does_not():
    def keys(**options):
        return {read(options=options, topic=topic).identify().key for topic in "ab"}

    assert (len(keys(id="id")), len(keys())) == (2, 1)


def test_id_by_content_ignores_form_and_what_content_leaves_out():
    def id_of(body, **options):
        return read(body, options={"id": by_content} | options).identify().message_id

    assert id_of(b'{"a": 1, "b": 2}') == id_of(b'{"b":2,"a":1}') != id_of(b'{"a": 1, "b": 3}')
    assert id_of(b'{"a": 1, "b": 2}', content="a") == id_of(b'{"a": 1, "b": 3}', content="a")


@dataclass
class Plain:
    cents: int


class Fast(msgspec.Struct):
    cents: int


class Model(pydantic.BaseModel):
    cents: int


class Typed(TypedDict):
    cents: int


@pytest.mark.parametrize("kind", [Plain, Fast, Model, Typed])
@pytest.mark.parametrize(
    ("encode", "facts"),
    [
        (orjson.dumps, {}),
        (msgpack.packb, {"content_type": "application/msgpack"}),
        (lambda row: msgpack.packb({b"cents": str(row["cents"]).encode()}), {"flat": True}),
    ],
    ids=["json", "msgpack", "stream fields"],
)
def test_payload_is_checked_against_its_annotation_and_a_misfit_names_the_field(
    kind, encode, facts
):
    assert read(encode({"cents": 250}), kind, **facts).argument() == kind(cents=250)
    error = non_retryable(read(encode({"cents": "many"}), kind, **facts).argument)
    assert (error.reason, "$.cents" in str(error)) == ("invalid", True)


def test_json_number_reaches_a_decimal_exactly():
    amount = "12345678901234567.89"
    assert read(f'{{"a": {amount}}}'.encode(), dict[str, Decimal]).argument()["a"] == Decimal(
        amount
    )


def test_text_bytes_and_message_handlers_get_what_they_ask_for():
    assert read(b"\xef\xbb\xbfnot json", str).argument() == "not json"
    assert read(b"\xff{", bytes, content_type="application/json").argument() == b"\xff{"
    assert non_retryable(read(b"[1]", dict).argument).reason == "invalid"
    message = read(gzip.compress(b"[1]"), Message, content_encoding="gzip").argument()
    assert (message.topic, message.body, message.payload) == ("t", b"[1]", [1])


def test_decode_runs_before_the_id_and_may_read_what_semel_cannot():
    options = {"decode": lambda m: {"cents": int(m.body.decode("utf-16"))}, "id": "cents"}
    decoded = read("250".encode("utf-16"), Plain, options)
    assert (decoded.identify().message_id, decoded.argument()) == ("250", Plain(250))


@pytest.mark.parametrize("kind", [Plain, Model])
def test_decode_may_return_the_model_itself(kind):
    decoded = read(ORDER, kind, {"decode": lambda m: kind(cents=m.payload["cents"]), "id": "cents"})
    assert (decoded.identify().message_id, decoded.argument()) == ("250", kind(cents=250))


def test_decode_that_fails_makes_the_message_undecodable():
    assert (
        non_retryable(read(options={"decode": lambda m: m.payload[5]}).identify).reason
        == "undecodable"
    )


def test_when_can_skip_a_body_that_would_not_decode():
    assert not read(b"\xff", options={"when": lambda m: "type" in m.headers}).is_wanted()
    assert non_retryable(read(b"\xff", options={"when": lambda m: m.payload}).is_wanted).reason == (
        "undecodable"
    )


@pytest.mark.parametrize(
    ("data", "payload"),
    [
        ({"data": {"cents": 2**70}}, {"cents": 2**70}),
        ({"data": "a"}, "a"),
        ({"data": "<a/>", "datacontenttype": "text/xml"}, "<a/>"),
        ({"data_base64": base64.b64encode(b"\xff").decode()}, b"\xff"),
        ({"data_base64": "WzFd", "datacontenttype": "application/json"}, [1]),
        ({}, None),
    ],
)
def test_structured_cloud_event_gives_its_data_and_its_attributes_as_headers(data, payload):
    body = msgspec.json.encode(EVENT | data)
    decoded = read(body, content_type="application/cloudevents+json; charset=utf-8")
    assert decoded.identify().message_id == '["/shop","e-1"]'
    assert (decoded.argument(), decoded.message.headers["ce-type"]) == (payload, "paid")


@pytest.mark.parametrize("body", [b"[]", b"5", b'["a"]', b'{"data_base64": "!"}', b"{"])
def test_broken_cloud_event_is_undecodable(body):
    error = non_retryable(
        lambda: read(body, content_type="application/cloudevents+json").identify()
    )
    assert error.reason == "undecodable"
