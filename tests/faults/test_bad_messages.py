"""What other producers may send. Nothing is lost, and the next message is handled."""

import gzip
import time

import msgpack
import pika
import redis

from semel.brokers.contract import RawMessage
from semel.messages.envelope import decode_envelope
from tests.faults.app import Order
from tests.faults.shop import each_broker_and_store, on

_JSON = "application/json"
_TOPIC = "orders.staged"


def publish_with_pika(url, *bodies, **properties):
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        for body in bodies:
            channel.basic_publish("semel", _TOPIC, body, pika.BasicProperties(**properties))


def add_entries(url, *entries):
    with redis.Redis.from_url(url) as client:
        for fields in entries:
            client.xadd(_TOPIC, fields)


def body_of(dead_letter):
    return decode_envelope(dead_letter.envelope).raw.body


@each_broker_and_store
async def test_unreadable_bodies_become_dead_letters_with_their_bytes(shop):
    bomb = gzip.compress(b" " * 2**26, compresslevel=1)
    bad = [
        ("undecodable", RawMessage(_TOPIC, b'{"a":', "cut short", _JSON)),
        ("undecodable", RawMessage(_TOPIC, b"", "empty", _JSON)),
        ("undecodable", RawMessage(_TOPIC, b"\xff\xfe\x00", "not text", _JSON)),
        ("undecodable", RawMessage(_TOPIC, b'{"id": "x"}', "mislabelled", "application/msgpack")),
        ("invalid", RawMessage(_TOPIC, b'{"id": "x"}', "a picture", "image/png")),
        ("too-large", RawMessage(_TOPIC, bomb, "bomb", _JSON, "gzip")),
        ("too-large", RawMessage(_TOPIC, b"[" * 10_000 + b"]" * 10_000, "deep", _JSON)),
    ]
    await shop.services.publish([raw for _, raw in bad])
    await shop.send(Order("next"))
    await shop.drain()

    assert await shop.booked() == ["next"]
    dead_letters = {one.message_id: (one.reason, body_of(one)) for one in await shop.dead_letters()}
    assert dead_letters == {raw.message_id: (reason, raw.body) for reason, raw in bad}


@on(("rabbitmq", "sqlite"))
async def test_timestamp_in_microseconds_does_not_stop_the_queue(shop, broker_url):
    microseconds = time.time_ns() // 1000
    publish_with_pika(broker_url, b'{"id": "a"}', message_id="a", timestamp=microseconds)
    await shop.send(Order("next"))
    await shop.drain()

    await shop.assert_booked_once(Order("a"), Order("next"))


@on(("rabbitmq", "postgres"), ("rabbitmq", "redis"), ("rabbitmq", "sqlite"))
async def test_messages_without_an_id_are_each_a_dead_letter_on_rabbitmq(shop, broker_url):
    bodies = [b'{"id": "a"}', b'{"id": "a"}', b'{"id": "b"}']
    publish_with_pika(broker_url, *bodies)
    await shop.drain()

    dead_letters = sorted(
        (dead_letter.reason, body_of(dead_letter)) for dead_letter in await shop.dead_letters()
    )
    assert dead_letters == [("no-id", body) for body in bodies]
    assert await shop.booked() == []


@on(("redis", "postgres"))
async def test_entries_without_an_id_are_told_apart_by_their_entry_ids(shop, broker_url):
    add_entries(broker_url, {"id": "a"}, {"id": "a"}, {"id": "b"})
    await shop.drain()

    assert await shop.booked() == ["a", "a", "b"]


@on(("redis", "postgres"), ("redis", "redis"), ("redis", "sqlite"))
async def test_binary_field_names_and_values_never_crash_a_worker(shop, broker_url):
    unreadable = [{b"\xff\x00": b"a"}, {b"id": b"\xff\xfe"}]
    binary_id = {b"message_id": b"\xff\x00", b"body": b'{"id": "a"}'}
    add_entries(broker_url, *unreadable, binary_id, {"id": "next"})
    await shop.drain()

    assert await shop.booked() == ["a", "next"]
    dead_letters = await shop.dead_letters()
    assert [dead_letter.reason for dead_letter in dead_letters] == ["undecodable"] * 2
    assert {body_of(dead_letter) for dead_letter in dead_letters} == set(
        map(msgpack.packb, unreadable)
    )


@on(("redis", "sqlite"))
async def test_backlog_from_before_the_first_start_is_all_handled(shop, broker_url):
    with redis.Redis.from_url(broker_url) as client:
        client.flushdb()  # no group and no stream: as if the app had never been set up
    orders = [Order(f"o-{n}") for n in range(200)]
    add_entries(broker_url, *({"id": order.id} for order in orders))
    await shop.drain()

    await shop.assert_booked_once(*orders)
