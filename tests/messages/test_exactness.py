"""Numbers and text reach a handler, and leave it, as their producer wrote them."""

import json
import math
import sqlite3
from contextlib import closing
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal, TypedDict

import msgpack
import msgspec
import orjson
import pydantic
import pytest

from semel import App, Message, Reject, Retry, by_content
from semel.testing import Harness
from tests.runtime.test_decoding import EVENT, non_retryable, read
from tests.trial import Trial

LONG, NEIGHBOUR = "1.234567890123456789", "1.234567890123456788"
AMOUNTS = [LONG, "10.10", "10.0", "-12345678901234567.89", "1.000000000000000001", "1E+3", "0.1"]
CUT = "thanks \ud83d"
CLOUD_EVENT = "application/cloudevents+json"


@dataclass
class Plain:
    amount: Decimal


class Fast(msgspec.Struct):
    amount: Decimal | None


class Typed(TypedDict):
    amount: Decimal


class Model(pydantic.BaseModel):
    amount: Decimal


class Strict(pydantic.BaseModel, strict=True):
    amount: Decimal


class Validated(pydantic.BaseModel):
    amount: Annotated[Decimal, pydantic.WithJsonSchema({"type": "number"})]

    @pydantic.field_validator("amount", mode="before")
    @classmethod
    def from_text(cls, value):
        return Decimal(str(value))


class Replaced(pydantic.BaseModel):
    amount: Annotated[Decimal, pydantic.PlainValidator(lambda value: Decimal(str(value)))]


class Aliased(pydantic.BaseModel, populate_by_name=True):
    amount: Decimal = pydantic.Field(alias="Amount")


KINDS = [Plain, Fast, Typed, Model, Strict, Validated, Replaced, Aliased]
ROUTES = {
    "whole body": ('{"amount": %s}', None, None),
    "beside a cut emoji": ('{"amount": %s, "note": "\\ud83d"}', None, None),
    "beside a NaN": ('{"score": NaN, "amount": %s}', None, None),
    "part": ('{"message": {"amount": %s}}', lambda m: m.payload["message"], None),
    "rebuilt": ('{"x": [%s]}', lambda m: {"amount": m.payload["x"][0]}, None),
    "cloud event": ('{"data": {"amount": %s}, "data_base64": null}', None, CLOUD_EVENT),
    "part of an event": ('{"data": [{"amount": %s}]}', lambda m: m.payload[0], CLOUD_EVENT),
}


def amount_of(argument):
    argument = argument.payload if isinstance(argument, Message) else argument
    return argument["amount"] if isinstance(argument, dict) else argument.amount


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_decimal_field_gets_the_digits_that_were_sent(kind, route):
    form, decode, content_type = ROUTES[route]
    for amount in AMOUNTS:
        body = (form % amount).encode()
        decoded = read(body, kind, {"decode": decode}, content_type=content_type)
        assert str(amount_of(decoded.argument())) == amount


@pytest.mark.parametrize("kind", [Plain, Model])
@pytest.mark.parametrize(
    ("body", "options", "facts"),
    [
        (msgpack.packb({b"amount": LONG.encode()}), {}, {"flat": True}),
        (
            msgpack.packb({b"data": b'{"amount": %s}' % LONG.encode()}),
            {"decode": lambda m: json.loads(m.payload["data"])},
            {"flat": True},
        ),
        (msgpack.packb({"amount": LONG}), {}, {"content_type": "application/msgpack"}),
    ],
    ids=["stream field", "JSON in a stream field", "msgpack"],
)
def test_other_formats_keep_the_digits_too(kind, body, options, facts):
    assert str(read(body, kind, options, **facts).argument().amount) == LONG


@pytest.mark.parametrize("kind", [Plain, Model, dict, Any, Message])
@pytest.mark.parametrize("convert", [Decimal, lambda number: Decimal(str(number))])
@pytest.mark.parametrize("amount", [LONG, "-19.99"])
def test_a_decimal_that_decode_makes_of_a_float_is_the_number_sent(kind, convert, amount):
    options = {"decode": lambda m: {"amount": convert(m.payload["x"])}}
    assert str(amount_of(read(b'{"x": %s}' % amount.encode(), kind, options).argument())) == amount


class Unwrapping(pydantic.BaseModel):
    amount: Decimal

    @pydantic.model_validator(mode="before")
    @classmethod
    def unwrap(cls, value):
        return {"amount": value["x"]}


@pytest.mark.parametrize(
    ("kind", "decode"),
    [
        (Unwrapping, None),
        (Model, lambda m: Model(amount=m.payload["x"])),
        (Plain, lambda m: Plain(Decimal(str(m.payload["x"])))),
        (Message, lambda m: Plain(Decimal(str(m.payload["x"])))),
    ],
)
def test_rounding_that_cannot_be_undone_is_refused(kind, decode):
    error = non_retryable(read(b'{"x": %s}' % LONG.encode(), kind, {"decode": decode}).argument)
    assert (error.reason, LONG in str(error)) == ("invalid", True)
    read(b'{"x": 19.989999999999998}', kind, {"decode": decode}).argument()  # a float, in full


class Fee(pydantic.BaseModel, strict=True):
    type: Literal["fee"]
    value: Decimal


class Rate(pydantic.BaseModel, strict=True):
    type: Literal["rate"]
    value: float


class Invoice(pydantic.BaseModel, strict=True):
    day: date
    lines: list[Annotated[Fee | Rate, pydantic.Field(discriminator="type")]]
    extra: dict
    parts: list["Invoice"] = []


def test_each_number_of_a_nested_model_keeps_its_own_digits_and_type():
    lines = [("fee", LONG), ("rate", LONG), ("fee", NEIGHBOUR)]
    listed = ",".join(f'{{"type": "{type}", "value": {value}}}' for type, value in lines)
    inner = f'"day": "2026-01-02", "extra": {{"a": 10.10}}, "lines": [{listed}]'
    [invoice] = read(f'{{{inner}, "parts": [{{{inner}}}]}}'.encode(), Invoice).argument().parts
    assert [line.value for line in invoice.lines] == [
        Decimal(LONG),
        float(LONG),
        Decimal(NEIGHBOUR),
    ]
    assert (invoice.day, invoice.extra) == (date(2026, 1, 2), {"a": 10.1})


def test_a_validator_that_needs_a_float_gets_one_unless_that_would_round():
    class Halved(pydantic.BaseModel):
        amount: Annotated[Decimal, pydantic.BeforeValidator(lambda value: value / 2)]

    assert read(b'{"amount": 10.50}', Halved).argument().amount == Decimal("5.25")
    assert (
        non_retryable(read(b'{"amount": %s}' % LONG.encode(), Halved).argument).reason == "invalid"
    )


@pytest.mark.parametrize("kind", [Any, dict])
def test_a_payloads_fractions_are_real_floats(kind):
    payload = read(b'{"a": 10.10, "b": %s}' % LONG.encode(), kind).argument()
    assert {type(number) for number in payload.values()} == {float}
    assert orjson.dumps(payload) == msgspec.json.encode(payload)
    with closing(sqlite3.connect(":memory:")) as db:
        assert db.execute("select :a, :b", payload).fetchone() == (10.1, float(LONG))


def test_digits_are_kept_while_their_float_lives_and_no_longer():
    from semel.messages import codecs, numerals

    kept = codecs.from_json(LONG.encode())
    for _ in range(20):
        codecs.from_json(b"[%s0]" % (b"10.10," * 1000))
    assert numerals.written(kept) == LONG
    assert len(numerals._written) < 10_000


class Loose(pydantic.BaseModel):
    data: dict[str, Any]


@dataclass
class LoosePlain:
    data: dict = field(default_factory=dict)


@pytest.mark.parametrize("kind", [Any, dict, Message, Loose, LoosePlain])
async def test_a_payload_that_is_passed_on_is_published_as_it_came(kind):
    app = App("shop")

    @app.handler("in")
    async def forward(payload: kind, ctx):
        ctx.publish("out", payload.payload if kind is Message else payload)

    bodies = [
        b'{"data":{"a":%s,"b":[-%s]}}' % (LONG.encode(), LONG.encode()),
        b'{"data":{"a":"\\ud83d"}}',
    ]
    if kind is not Loose:
        bodies.append(b'{"data":{"a":10.10,"b":NaN,"c":-Infinity,"\\udc00":%d}}' % 2**70)
    async with Harness(app) as t:
        for body in bodies:
            assert (await t.deliver("in", body, content_type="application/json")).outcome == "done"
        assert [
            json.loads(one.body, parse_float=str, parse_constant=str) for one in t.published()
        ] == [json.loads(body, parse_float=str, parse_constant=str) for body in bodies]


async def test_what_would_take_a_long_fraction_as_a_float_refuses_it():
    app = App("shop", retry=Retry(1))

    @app.handler("packed")
    async def pack(payload, ctx):
        ctx.publish("out", payload, content_type="application/msgpack")

    @app.handler("keyed")
    async def key(payload, ctx):
        await ctx.step("charge", lambda key: None, input=payload)

    @app.handler("hashed", id=by_content)
    async def hashed(payload): ...

    async with Harness(app) as t:
        for topic in ("packed", "keyed", "hashed"):
            for amount in (LONG, "1.000000000000000001"):
                result = await t.deliver(topic, f"[{amount}]".encode(), content_type="text/json")
                assert (result.outcome, amount in result.error) == ("dead", True)
            held = b"[10.10, 0.10000000000000001]"
            assert (await t.deliver(topic, held, content_type="text/json")).outcome == "done"


@pytest.mark.parametrize("kind", [Plain, Strict])
async def test_a_steps_result_keeps_its_digits(kind):
    app, results = App("shop"), []

    @app.handler("t")
    async def charge(payload, ctx):
        results.append(await ctx.step("charge", lambda key: payload, returns=kind))

    async with Harness(app) as t:
        await t.deliver("t", b'{"amount": %s}' % LONG.encode(), content_type="text/json")
    assert [str(result.amount) for result in results] == [LONG]


def test_a_long_fraction_hashes_as_it_always_has():
    def content(amount):
        return read(b'{"amount": %s}' % amount.encode()).identify().content

    assert content(LONG) == content(repr(float(LONG)))


@dataclass
class Note:
    preview: str
    day: date
    score: float = 0


class StrictNote(pydantic.BaseModel, strict=True):
    preview: str
    day: date
    score: float = 0


@pytest.mark.parametrize("kind", [Note, StrictNote])
def test_a_cut_emoji_and_a_nan_reach_a_typed_handler_which_is_as_strict_as_ever(kind):
    note = {"preview": CUT, "day": "2026-01-02", "score": math.inf, "more": math.nan}
    got = read(json.dumps(note).encode(), kind).argument()
    assert (got.preview, got.day, got.score) == (CUT, date(2026, 1, 2), math.inf)
    error = non_retryable(read(json.dumps(note | {"score": "1"}).encode(), kind).argument)
    assert (error.reason, "$.score" in str(error)) == ("invalid", True)


@pytest.mark.parametrize("kind", [Any, dict])
def test_a_cut_emoji_in_msgpack_is_the_same_text(kind):
    body = msgpack.packb({"preview": CUT}, unicode_errors="surrogatepass")
    decoded = read(body, kind, content_type="application/msgpack")
    assert decoded.argument() == {"preview": CUT}
    assert (
        decoded.identify().content == read(json.dumps({"preview": CUT}).encode()).identify().content
    )


def test_texts_that_differ_in_a_lone_surrogate_are_different_contents():
    texts = ["\ud83d", "\ud83e", "\ufffd", "?", "\\ud83d", ""]
    bodies = [json.dumps({text: [text, 2**70]}).encode() for text in texts]
    assert len({read(body).identify().content for body in bodies}) == len(texts)


@pytest.mark.parametrize(
    ("members", "payload"),
    [
        ({"data": {"a": 1}, "data_base64": None, "datacontenttype": None, "time": None}, {"a": 1}),
        ({"data": {"a": 1}, "data_base64": ""}, {"a": 1}),
        ({"data": None, "data_base64": "/w=="}, b"\xff"),
        ({"data": None, "data_base64": None}, None),
        ({"data": {"a": CUT}, "subject": CUT}, {"a": CUT}),
        ({"data": CUT, "datacontenttype": "text/plain"}, CUT),
    ],
)
def test_a_cloud_event_may_have_null_members_and_cut_text(members, payload):
    decoded = read(json.dumps(EVENT | members).encode(), content_type=CLOUD_EVENT)
    assert (decoded.identify().message_id, decoded.argument()) == ('["/shop","e-1"]', payload)


async def test_a_cut_emoji_survives_as_an_id_an_ordering_key_and_a_dead_letter(
    store_url, tmp_path, caplog
):
    caplog.set_level("CRITICAL", "semel")  # pytest-xdist cannot report a lone surrogate
    seen = []
    async with (trial := Trial(f"sqlite:///{tmp_path}/queue.db", store_url)).services, trial.app:

        @trial.app.handler("t", id="preview", order_by="preview")
        async def note(payload: dict, ctx):
            seen.append(payload["preview"])
            if len(seen) == 1:
                raise Reject(f"cannot show {payload['preview']}")

        body = json.dumps({"preview": CUT}).encode()
        for id in "ab":
            await trial.app.publish("t", body, id=id, content_type="application/json")
        await trial.drain()
        await trial.replay()
        await trial.drain()
    assert seen == [CUT, CUT]
    assert trial.tally() == {"rejected": 1, "duplicate": 1, "done": 1}
