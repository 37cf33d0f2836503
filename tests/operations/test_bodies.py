import gzip
import zlib
from dataclasses import dataclass
from decimal import Decimal

import msgpack
import pytest

from semel import UsageError
from semel.app import definition_of
from semel.brokers.contract import RawMessage
from semel.operations.bodies import Body
from tests.operations.shop import dead_letter, send

MSGPACK = "application/msgpack"


@dataclass
class Order:
    amount: Decimal


def body_of(shop, data, **fields):
    return Body(definition_of(shop.app), dead_letter(RawMessage("orders", data, "m", **fields)))


@pytest.mark.parametrize(
    ("data", "fields"),
    [
        (b'{"n": "1"}', {}),
        (b'\xef\xbb\xbf{"n": "1"}', {}),
        (msgpack.packb({"n": "1"}), {"content_type": MSGPACK}),
        (gzip.compress(b'{"n": "1"}'), {"content_encoding": "gzip"}),
        (zlib.compress(b'{"n": "1"}'), {"content_encoding": "deflate"}),
        (b'{"n": "1"}', {"content_encoding": "gzip"}),
        (msgpack.packb({b"n": b"1"}), {"flat": True}),
    ],
    ids=["json", "bom", "msgpack", "gzip", "deflate", "falsely gzip", "flat"],
)
async def test_every_encoding_is_edited_as_json(local_shop, data, fields):
    body = body_of(local_shop, data, **fields)
    assert body.payload() == {"n": "1"}
    edited = body.with_document(body.document().replace(b"1", b"2").replace(b"\n", b"\r\n"))
    store = await local_shop.services.migrated_store()
    await store.dead_letters.add([dead_letter(edited.raw)])
    await local_shop.dead_letters.replay("m")
    await local_shop.fix()
    assert local_shop.payloads == [{"n": "2"}]


async def test_number_in_a_stream_field_stays_as_it_is_written(local_shop):
    body = body_of(local_shop, msgpack.packb({b"amount": b"1"}), flat=True)
    edited = body.with_json(b'{"amount": 10.10, "parts": [0.1000000000000000055]}')
    fields = {b"amount": b"10.10", b"parts": b"[0.1000000000000000055]"}
    assert msgpack.unpackb(edited.raw.body) == fields


@pytest.mark.parametrize("odd", ["NaN", "-Infinity", r'"\ud83d"'])
async def test_json_that_only_a_lenient_parser_takes_is_shown_and_edited(local_shop, odd):
    text = f'{{"odd": {odd}, "amount": 10.10}}'
    body = body_of(local_shop, text.encode())
    assert body.payload(exact=True) == text
    edited = body.with_document(body.document().replace(b"10.10", b"20.20") + b"\n")
    assert edited.raw.body.decode() == text.replace("10.10", "20.20")


async def test_text_is_edited_as_it_is(local_shop):
    body = body_of(local_shop, "grüß".encode(), content_type="text/plain")
    assert body.document() == "grüß".encode()
    assert body.with_json(b'"a\\nb"').raw.body == b"a\nb"


@pytest.mark.parametrize("payload", [{"key": b"\xff"}, {1: "one"}, [float("nan")]])
async def test_what_json_would_spoil_is_kept_from_the_editor(local_shop, payload):
    body = body_of(local_shop, msgpack.packb(payload), content_type=MSGPACK)
    with pytest.raises(UsageError, match="--raw"):
        body.document()
    assert msgpack.unpackb(body.with_payload({"key": b"\0"}).raw.body) == {"key": b"\0"}


async def test_edit_keeps_the_message_a_duplicate_of_its_original(shop):
    await shop.send("m")
    await shop.dead_letters.edit("m", {"order": "corrected"})
    await shop.dead_letters.replay("m")
    await shop.fix()
    await shop.send("m")
    assert shop.payloads == [{"order": "corrected"}]
    assert await shop.dead() == []


async def test_edit_that_the_handler_could_not_take_changes_nothing(make_trial):
    trial = make_trial(max_body=100)
    amounts = []

    @trial.app.handler("orders")
    async def book(order: Order):
        amounts.append(order.amount)

    await send(trial, RawMessage("orders", b'{"amount": "?"}', "m"))
    before = await trial.dead_letters()
    for payload, fault in [(b"{", "not JSON"), ({}, "amount"), ({"amount": "1" * 99}, "max_body")]:
        with pytest.raises(UsageError, match=f"not saved.*{fault}"):
            await trial.app.dead_letters.edit("m", payload)
    assert await trial.dead_letters() == before

    exact = Body(definition_of(trial.app), before[0]).with_json(b'{"amount": 0.10000000000000001}')
    await trial.app.dead_letters.edit("m", exact.raw.body)
    await trial.app.dead_letters.replay("m")
    await trial.drain()
    assert amounts == [Decimal("0.10000000000000001")]
