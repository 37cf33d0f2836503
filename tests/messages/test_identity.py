import json
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from uuid import UUID

import msgpack
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from semel.brokers.contract import RawMessage
from semel.messages import codecs, identity
from semel.messages.envelope import (
    Envelope,
    decode_envelope,
    encode_envelope,
    failures_in,
    with_failure,
)
from semel.messages.limits import Limits

MSGPACK_SUITE = Path(__file__).parents[3] / "shared/data/msgpack-test-suite.json"


def hash_of(body, syntax="json", topic="t"):
    return identity.content_hash(topic, codecs.parse(body, syntax, Limits()))


def test_keys_hashes_and_derived_ids_never_change():
    record = identity.record_key("billing", "book", "m-1")
    content = {"b": [1.0, 0.5, None, True, "é", b"\0"], "a": 2**64, "c": {1: 2, "x": -3}}
    input = identity.input_hash({"cents": 250})
    assert {
        "record": record.hex(),
        "scoped": identity.record_key("billing", "book", "m-1", "orders.paid").hex(),
        "loose": identity.unkeyed_key("billing", "book", "m-1", "orders.paid", b"{").hex(),
        "content": identity.content_hash("orders.paid", content).hex(),
        "selection": identity.selection_hash("orders.paid", content).hex(),
        "input": input.hex(),
        "outgoing": identity.outgoing_id(record, "receipts.due", 0),
        "key": identity.idempotency_key(record, "charge", input),
    } == {
        "record": "bed5eafe658bce6ca740b352fc1f88d8",
        "scoped": "429f6f3b8eaf330dedc8dad893a82eb8",
        "loose": "86fb0b58d9ccc4cfd9fa03d5ce692848",
        "content": "011b6f8a528d0ceee046a8c2c2c04e4a96",
        "selection": "021b6f8a528d0ceee046a8c2c2c04e4a96",
        "input": "019baf601d488ad678ad5ffc8e84e4e46c",
        "outgoing": "32d0f22c-1164-475e-963c-1cf1d6883ea1",
        "key": "3437783d-8dd8-43b8-af52-7904a6ec47e7",
    }


def test_key_of_a_queues_dead_letter_is_the_same_for_a_redelivery():
    def key(**headers):
        return identity.unrouted_key("a", "q", "m", RawMessage("t", b"{", headers=headers)).hex()

    assert key() == identity.unkeyed_key("a", "q", "m", "t", b"{").hex()
    again = {"id": "m", "task": "pay", "x-delivery-count": 2}
    assert key(task="pay", id="m") == key(**again) == "004763f53cea01815f96f4fac297a446"


def test_stored_envelopes_never_change():
    envelope = Envelope(
        RawMessage("t", b"\xff", "m", "a/b", "gzip", {"h": 1}, "t/1-0", True), "n", True
    )
    stored = {
        "parcel": {
            "topic": "t",
            "body": b"\xff",
            "message_id": "m",
            "content_type": "a/b",
            "content_encoding": "gzip",
            "headers": {"h": 1},
            "position": "t/1-0",
            "flat": True,
        },
        "assigned_id": "n",
        "drop_if_unrouted": True,
    }
    assert msgpack.unpackb(encode_envelope(envelope)) == stored
    assert decode_envelope(msgpack.packb(stored | {"from_a_later_release": 1})) == envelope


def test_long_history_keeps_its_beginning_and_its_end():
    history = None
    for attempt in range(1, 101):
        history = with_failure(history, attempt, "no", ValueError("x" * 100_000))
    assert [one.attempt for one in failures_in(history)] == [*range(1, 6), *range(86, 101)]
    assert len(history) < 150_000


def test_parts_of_a_key_cannot_run_into_each_other():
    assert identity.record_key("a", "bc", "d") != identity.record_key("ab", "c", "d")


def test_messages_without_any_id_never_share_a_dead_letter():
    assert len({identity.unkeyed_key("a", "h", None, "t", b"{}") for _ in range(3)}) == 3


def test_idempotency_key_is_a_version_4_uuid():
    assert UUID(identity.idempotency_key(b"r", "s", b"i")).version == 4


def test_key_order_spacing_and_format_make_no_conflict():
    packed = hash_of(msgpack.packb({"b": [2], "a": 1}), "msgpack")
    assert hash_of(b'{"a":1,"b":[2]}') == hash_of(b'{ "b": [2.0],\n "a": 1e0 }') == packed


def test_what_only_looks_alike_is_a_conflict():
    bodies = [b"1", b"true", b'"1"', b"[1]", b"0", b"false", b"null", b"[]", b"{}", b'""']
    bodies += [b"18446744073709551616", b"18446744073709551617"]
    assert len({*map(hash_of, bodies), hash_of(b"1", topic="u")}) == len(bodies) + 1


def test_model_and_set_hash_as_their_plain_values():
    @dataclass
    class Order:
        cents: int
        tags: set

    plain = {"tags": ["a", "b", "c"], "cents": 5}
    assert identity.input_hash(Order(5, {"c", "a", "b"})) == identity.input_hash(plain)


def test_pydantic_model_hashes_as_its_plain_values_with_its_sets_in_order():
    class Order(pydantic.BaseModel):
        tags: set[str]
        shop: pydantic.HttpUrl

    dead_letters = "abcdefghijklmnop"
    order = Order(tags=set(dead_letters), shop="https://shop.example/")
    plain = {"tags": list(dead_letters), "shop": "https://shop.example/"}
    assert identity.input_hash(order) == identity.input_hash(plain)


def test_set_that_has_no_order_is_refused():
    with pytest.raises(TypeError):
        identity.input_hash({"colours": set(Enum("Colour", "red green"))})


@pytest.mark.skipif(not MSGPACK_SUITE.exists(), reason="the msgpack test suite is not at hand")
def test_every_encoding_of_a_msgpack_value_hashes_alike():
    cases = [case for group in json.loads(MSGPACK_SUITE.read_text()).values() for case in group]
    meanings = {}
    for case in cases:
        bodies = [bytes.fromhex(text.replace("-", "")) for text in case.pop("msgpack")]
        [digest] = {hash_of(body, "msgpack") for body in bodies}
        assert meanings.setdefault(digest, case) == case
    assert len(meanings) > 70


leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False)
leaves |= st.sampled_from([0, 1, 1.0, "", "1", b"", b"1"]) | st.text(max_size=2)
keys = st.sampled_from(["a", "b", "c", 2, 3, b"a"])
payloads = st.recursive(
    leaves, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner), max_leaves=5
)


def meaning(value):
    """Equal for equal payloads. Python's own equality would take True for 1."""
    if isinstance(value, dict):
        return frozenset((key, meaning(item)) for key, item in value.items())
    if isinstance(value, list):
        return ("list", *map(meaning, value))
    return ("bool", value) if isinstance(value, bool) else value


def respelled(value):
    if isinstance(value, dict):
        return {key: respelled(value[key]) for key in reversed(value)}
    if isinstance(value, list):
        return [respelled(item) for item in value]
    return float(value) if type(value) is int and abs(value) < 2**53 else value


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(payloads, payloads)
def test_equal_payloads_hash_alike_and_others_differently(one, other):
    digest = identity.content_hash("t", one)
    assert digest == identity.content_hash("t", respelled(one))
    assert (digest == identity.content_hash("t", other)) == (meaning(one) == meaning(other))
