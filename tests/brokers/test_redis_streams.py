"""What is particular to Redis Streams."""

import asyncio
import struct

import msgpack
import pytest
import redis
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack as structs
from msgspec.structs import replace

from semel.brokers.contract import Backlog, RawMessage, Subscription
from semel.brokers.redis_streams.entries import unpack, unpack_dead
from semel.drivers.redis import RedisServer
from semel.errors import Unavailable, UsageError
from tests.brokers.traffic import ORDERS, assert_silent, fill, numbered, numbers, take
from tests.servers import Redis
from tests.waiting import eventually

GROUP = ORDERS.queue
MARK = b"\x89BIN\r\n\x1a\n\x00\x01"


@pytest.fixture
def broker(connect, redis_url):
    return connect(redis_url)


@pytest.fixture
def client(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def arrival(broker, client):
    """`await arrival(name, value, ...)` is the message that such an entry becomes."""
    consumer = broker.consumer(ORDERS, "a", 10)

    async def arrival(*entry):
        entry_id = client.execute_command("XADD", "orders", "*", *entry)
        [delivery] = await take(consumer, 1, ack=True)
        assert delivery.raw.position == f"orders/{entry_id.decode()}"
        return replace(delivery.raw, position=None)

    return arrival


def frame(headers, body):
    """As FastStream writes it, with lengths in characters."""
    strings = [each for pair in headers.items() for each in pair]
    block = b"".join(struct.pack(">H", len(each)) + each.encode() for each in strings)
    return MARK + struct.pack(">IIH", 18, 20 + len(block), len(headers)) + block + body


def pend(client, consumer, count):
    """Leave entries pending, as a reader that died would."""
    client.xreadgroup(GROUP, consumer, {"orders": ">"}, count=count)


async def test_semel_writes_its_documented_layout(broker, client):
    await broker.publish([RawMessage("orders", b"{}", "1", "application/json", "gzip", {"a": 1})])
    await broker.publish([RawMessage("orders", b"", "2")])
    assert [fields for _, fields in client.xrange("orders")] == [
        {
            b"message_id": b"1",
            b"content_type": b"application/json",
            b"body": b"{}",
            b"headers": b'{"a":1,"content_encoding":"gzip"}',
        },
        {b"message_id": b"2", b"content_type": b"", b"body": b""},
    ]


async def test_a_flat_entry_keeps_every_byte(arrival):
    raw = await arrival("id", "7", b"\xff", b"\x00\xfe", "id", "8", "message_id", b"m\xff")
    assert (raw.flat, raw.message_id) == (True, "m\\xff")
    assert msgpack.unpackb(raw.body, object_pairs_hook=list) == [
        (b"id", b"7"),
        (b"\xff", b"\x00\xfe"),
        (b"id", b"8"),
        (b"message_id", b"m\xff"),
    ]
    assert (await arrival("message_id", "1", "body", "b", "extra", "e")).flat
    assert (await arrival("body", "b")).message_id is None


async def test_unreadable_headers_are_kept_as_bytes(arrival):
    for headers in (b"{broken", b"\xc1", b"\x01", b'{"n": 18446744073709551616}', b"\x91" * 5000):
        raw = await arrival("message_id", "1", "body", "b", "headers", headers)
        assert raw == RawMessage("orders", b"b", "1", headers={"headers": headers})


async def test_watermill_entries_are_unpacked(arrival):
    uuid = "_watermill_message_uuid"
    raw = await arrival(uuid, "u", "metadata", msgpack.packb({"k": "v"}), "payload", "{}")
    assert raw == RawMessage("orders", b"{}", headers={uuid: "u", "k": "v"})
    raw = await arrival(uuid, "u", "metadata", "", "payload", "")
    assert raw == RawMessage("orders", b"", headers={uuid: "u"})
    assert (await arrival(uuid, "u", "a", "1")).headers == {uuid: "u"}


async def test_faststream_frames_are_unpacked(arrival):
    for city in ("Bonn", "Köln 🌉"):
        headers = {"city": city, "content-type": "application/json", "message_id": "m"}
        raw = await arrival("__data__", frame(headers, b"{}"))
        assert raw == RawMessage("orders", b"{}", "m", "application/json", headers=headers)


async def test_a_malformed_frame_is_a_flat_entry(arrival):
    whole = frame({"a": "b"}, b"")
    for data in (MARK, whole[:-1], whole[:18] + b"\xff\xff" + whole[20:], b'{"data": 1}'):
        raw = await arrival("__data__", data)
        assert raw.flat
        assert msgpack.unpackb(raw.body) == {b"__data__": data}


NAMES = [b"message_id", b"body", b"headers", b"_watermill_message_uuid", b"payload", b"metadata"]
values = st.tuples(
    st.sampled_from([b"", b"{", b"\x81\xa1k", b"\x81", MARK, MARK + b"\0\0\0\x12\0\0\0"]),
    st.binary(max_size=24),
).map(b"".join)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data())
def test_any_entry_becomes_a_message_that_a_store_can_keep(data):
    names = data.draw(st.sampled_from([NAMES[:3], NAMES[3:], [b"__data__"], [b"topic", b"\xff"]]))
    entry = [each for name in names for each in (name, data.draw(values))]
    for read in (unpack, unpack_dead):
        stored = structs.encode(read("orders", b"1-1", entry))
        assert structs.decode(stored, type=RawMessage).position == "orders/1-1"


async def test_a_new_group_starts_at_the_beginning_unless_told_otherwise(broker):
    assert await broker.publish(numbered(2)) == [None, None]
    late = Subscription("shop.late", ("orders",), start="new")
    await broker.declare(late)
    await broker.publish(numbered(1, start=2))
    assert await broker.backlog(late) == Backlog(1, 0)
    assert numbers(await take(broker.consumer(ORDERS, "a", 5), 3)) == [0, 1, 2]
    assert numbers(await take(broker.consumer(late, "a", 5), 1)) == [2]


async def test_a_lost_read_is_recovered_and_what_is_held_is_not_repeated(connect, redis_url, proxy):
    link = proxy(redis_url)
    broker = connect(link.url, lease=3600)
    await fill(broker, 2)
    consumer = broker.consumer(ORDERS, "a", 10)
    await take(consumer, 2)
    await broker.publish(numbered(2, start=2))
    link.lose_reply(b"XREADGROUP")
    with pytest.raises(Unavailable):
        await consumer.receive()
    assert numbers(await take(consumer, 2)) == [2, 3]
    await assert_silent(consumer, 0.8)


async def test_a_lost_reply_sends_nothing_twice(connect, redis_url, proxy, client):
    link = proxy(redis_url)
    broker = connect(link.url + "?protocol=3&retry_on_timeout=yes")
    await broker.declare(ORDERS)
    link.lose_reply(b"XADD")
    with pytest.raises(Unavailable):
        await broker.publish(numbered(1))
    assert client.xlen("orders") == 1
    consumer = broker.consumer(ORDERS, "a", 1)
    held = await take(consumer, 1)
    link.lose_reply(b"XACK")
    with pytest.raises(Unavailable):
        await consumer.ack(held)
    await consumer.ack(held)
    await broker.publish(numbered(1, start=1))
    assert numbers(await take(consumer, 1)) == [1]


async def test_entries_trimmed_while_pending_are_reported(connect, redis_url, client, caplog):
    broker = connect(redis_url, lease=0.2)
    await fill(broker, 5)
    pend(client, "dead", 5)
    client.xtrim("orders", maxlen=1, approximate=False)
    assert numbers(await take(broker.consumer(ORDERS, "a", 10), 1)) == [4]
    assert "'orders' lost 4 entries" in caplog.text
    client.xtrim("orders", maxlen=0, approximate=False)
    await eventually(lambda: "lost 1 entries" in caplog.text)
    assert {each.name for each in caplog.records} == {"semel"}


async def test_a_large_prefetch_is_reclaimed_renewed_and_released(connect, redis_url, client):
    """More ids than Lua's `unpack` takes."""
    broker = connect(redis_url, lease=1)
    await fill(broker, 9000)
    pend(client, "a", 9000)
    consumer = broker.consumer(ORDERS, "a", 9001)
    assert numbers(await take(consumer, 9000)) == list(range(9000))
    await assert_silent(consumer, 1)
    await consumer.close()
    assert len(client.xpending_range("orders", GROUP, "-", "+", 9000, idle=10**9)) == 9000


async def test_a_consumer_does_not_take_back_what_another_reclaimed(connect, redis_url, client):
    broker = connect(redis_url, lease=0.3)
    await fill(broker, 2)
    await take(broker.consumer(ORDERS, "a", 2), 2)
    (taken, _), (kept, _) = client.xrange("orders")
    client.xclaim("orders", GROUP, "b", 0, [taken])
    client.xclaim("orders", GROUP, "a", 0, [kept], idle=10**9)
    await eventually(lambda: not client.xpending_range("orders", GROUP, "-", "+", 2, idle=10**9))
    assert client.xpending_range("orders", GROUP, taken, taken, 1)[0]["consumer"] == b"b"


async def test_only_consumers_with_nothing_pending_are_tidied_away(connect, redis_url, client):
    def members():
        return {each["name"] for each in client.xinfo_consumers("orders", GROUP)}

    broker = connect(redis_url, lease=0.3)
    await fill(broker, 2)
    consumer = broker.consumer(ORDERS, "a", 1)
    held = await take(consumer, 1)
    pend(client, "owes", 1)
    client.xgroup_createconsumer("orders", GROUP, "gone")
    await eventually(lambda: members() == {b"a", b"owes"})
    await consumer.ack(held)
    await consumer.close()
    assert members() == {b"owes"}
    assert client.xpending("orders", GROUP)["pending"] == 1


async def test_trim_keeps_what_any_group_still_needs(connect, redis_url, client):
    broker = connect(redis_url, lease=0.3, trim=0)
    audit = Subscription("shop.audit", ("orders",))
    await broker.declare(audit)
    await fill(broker, 5)
    booker, auditor = broker.consumer(ORDERS, "a", 5), broker.consumer(audit, "a", 5)
    await take(booker, 5, ack=True)
    await booker.close()
    assert client.xlen("orders") == 5
    held = await take(auditor, 5)
    await auditor.ack(held[:2] + held[3:])
    await eventually(lambda: client.xlen("orders") == 3)
    await auditor.ack(held)
    await eventually(lambda: client.xlen("orders") == 0)


async def test_trim_keeps_young_entries_and_old_ones_that_are_still_needed(
    connect, redis_url, client
):
    broker = connect(redis_url, trim=3600)
    now = client.time()[0]
    for age in 9000, 7200, 3700, 3000:
        client.xadd("orders", {"age": age}, id=f"{(now - age) * 1000}-0")

    async def ages_left(read, acknowledged):
        consumer = broker.consumer(ORDERS, "a", 4)
        await consumer.ack((await take(consumer, read))[:acknowledged])
        await consumer.close()
        return [int(fields[b"age"]) for _, fields in client.xrange("orders")]

    assert await ages_left(4, acknowledged=1) == [7200, 3700, 3000]
    assert await ages_left(3, acknowledged=3) == [3000]


async def test_nothing_is_trimmed_unasked(broker, client):
    await fill(broker, 2)
    await take(broker.consumer(ORDERS, "a", 5), 2, ack=True)
    await broker.close()
    assert client.xlen("orders") == 2


async def test_backlog_is_right_where_lag_is_not(broker, client):
    await fill(broker, 8)
    client.xtrim("orders", maxlen=3, approximate=False)
    assert await broker.backlog(ORDERS) == Backlog(3, 0)
    client.xdel("orders", client.xrange("orders")[1][0])
    assert await broker.backlog(ORDERS) == Backlog(2, 0)
    client.xtrim("orders", maxlen=0, approximate=False)
    assert await broker.backlog(ORDERS) == Backlog(0, 0)


async def test_deleting_the_stream_under_a_blocked_read_is_an_outage(broker, client):
    consumer = broker.consumer(ORDERS, "a", 5)
    waiting = asyncio.create_task(consumer.receive())
    await eventually(lambda: client.exists("orders") and client.info()["blocked_clients"])
    client.delete("orders")
    with pytest.raises(Unavailable):
        await waiting
    await broker.publish(numbered(1))
    assert numbers(await take(consumer, 1)) == [0]


async def test_an_import_restores_the_first_topic(broker, client):
    client.xadd("dead", {"message_id": "1", "body": "b", "topic": "orders"})
    client.xadd("dead", {"message_id": "2", "body": "b", "headers": '{"stream": "refunds"}'})
    client.xadd("dead", {"stream": "orders", "a": "1"})
    client.xadd("dead", {"a": "1"})
    raw_messages = [each.raw for each in await take(broker.importer("dead"), 4, ack=True)]
    assert [each.topic for each in raw_messages] == ["orders", "refunds", "orders", "dead"]
    assert raw_messages[0].body == b"b"
    assert msgpack.unpackb(raw_messages[2].body) == {b"stream": b"orders", b"a": b"1"}
    assert client.xlen("dead") == 0


async def test_wildcards_and_other_key_types_are_named(broker, client):
    for topic in ("orders.*", "#"):
        with pytest.raises(UsageError, match="wildcard"):
            await broker.declare(Subscription("g", ("orders", topic)))
        [refusal] = await broker.publish(numbered(1, topic))
        assert "wildcard" in refusal.error
    assert client.keys() == []
    client.set("text", "x")
    with pytest.raises(UsageError, match="'text' is not a stream"):
        await broker.declare(Subscription("g", ("text",)))
    with pytest.raises(UsageError, match="'text' is not a stream"):
        await broker.importer("text").receive()
    refusal, taken = await broker.publish(numbered(1, "text") + numbered(1))
    assert "'text' is not a stream" in refusal.error
    assert taken is None


async def test_a_careless_server_is_diagnosed_without_config(connect, private_server):
    careless = {"appendonly": "no", "maxmemory-policy": "allkeys-lru"}
    server = private_server(Redis(careless))
    with redis.Redis.from_url(server.url) as client:
        rules = ("on", ">swordfish", "~orders", "+@all", "-config")
        client.execute_command("ACL", "SETUSER", "app", *rules)
    broker = connect(server.url.replace("//", "//app:swordfish@"))
    eviction, persistence = await broker.diagnose()
    assert "noeviction" in eviction
    assert "appendonly yes" in persistence
    refusal, taken = await broker.publish(numbered(1, "secret") + numbered(1))
    assert "ACL" in refusal.error
    assert taken is None
    with pytest.raises(UsageError, match="password") as caught:
        await connect(server.url.replace("//", "//app:swordfish2@")).publish(numbered(1))
    assert "swordfish" not in eviction + refusal.error + str(caught.value)


async def test_a_full_server_takes_no_messages_but_can_be_drained(connect, private_server):
    server = private_server(Redis())
    broker = connect(server.url, trim=0)
    await fill(broker, 3)
    with redis.Redis.from_url(server.url) as client:
        pend(client, "a", 1)
        client.config_set("maxmemory", 1)
        with pytest.raises(Unavailable, match="maxmemory"):
            await broker.publish(numbered(1))
        await take(broker.consumer(ORDERS, "a", 5), 3, ack=True)
        await broker.close()
        assert client.xlen("orders") == 0


async def test_cancellation_is_kept_at_whichever_moment_of_a_call_it_comes(redis_url):
    server = RedisServer("broker", redis_url)

    async def call_for_ever():
        while True:
            with server.faults():
                await server.client.ping()

    for turns in range(200):
        task = asyncio.create_task(call_for_ever())
        for _ in range(turns % 40):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task], timeout=10)
        assert task.cancelled()
    await server.close()
