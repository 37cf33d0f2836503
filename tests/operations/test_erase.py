"""After an erasure, a raw dump of the store has the text no more, and no copy takes effect."""

import asyncio
import base64
import gzip
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import asyncpg
import msgpack
import pytest
import redis

from semel import Context, Message, Reject, RetryLater, SemelError, Unavailable
from semel.brokers.contract import RawMessage
from semel.dedupe.model import ClaimRequest
from semel.messages.envelope import Envelope, encode_envelope
from semel.messages.identity import record_key
from semel.operations.erase import erase
from semel.operations.jsonable import as_json
from tests.dedupe.cast import Worker, reschedule
from tests.waiting import eventually

ANN = "ann_%@example.com"
BOB = "annxy@example.com"
"""What ANN matches as a LIKE pattern."""


async def dump(url):
    """All that the store holds, read without semel. Of SQLite, the very bytes of its files."""
    if url.startswith("sqlite"):
        path = Path(url.removeprefix("sqlite:///"))
        # Through a child, since closing a file here would drop this process's locks on it.
        cat = await asyncio.create_subprocess_exec(
            "cat", *path.parent.glob(f"{path.name}*"), stdout=asyncio.subprocess.PIPE
        )
        return (await cat.communicate())[0]
    if url.startswith("redis"):
        reads = {
            b"string": ["GET"],
            b"hash": ["HGETALL"],
            b"set": ["SMEMBERS"],
            b"list": ["LRANGE", 0, -1],
            b"zset": ["ZRANGE", 0, -1],
        }
        with redis.Redis.from_url(url) as client:
            commands = {key: reads[client.type(key)] for key in client.keys()}  # noqa: SIM118
            found = {key: client.execute_command(c[0], key, *c[1:]) for key, c in commands.items()}
        return repr(found).encode()
    connection = await asyncpg.connect(url)
    try:
        tables = await connection.fetch("select tablename from pg_tables where schemaname='semel'")
        return repr(
            [
                list(map(tuple, await connection.fetch(f"select * from semel.{name}")))
                for (name,) in tables
            ]
        ).encode()
    finally:
        await connection.close()


class Shop:
    """Its handler does what a message's headers say."""

    def __init__(self, trial, **options):
        self.trial, self.app = trial, trial.app
        self.ran, self.gate, self.is_fixed = [], asyncio.Event(), False

        @trial.app.handler("orders", **options)
        async def book(message: Message, ctx: Context):
            self.ran.append(message.id)
            do = {} if self.is_fixed else message.headers
            if "call" in do:
                await ctx.step("look up", lambda key: {"email": do["call"]}, input=do["call"])
            if "stumble" in do and self.ran.count(message.id) == 1:
                raise LookupError(do["stumble"])
            if "die" in do:
                raise Reject(do["die"])
            if "wait" in do:
                raise RetryLater(3600)
            if "hang" in do:
                await self.gate.wait()
            if "remind" in do:
                ctx.publish("orders", {"email": do["remind"]}, delay=3600)
            trial.book(ctx, str(do.get("as", "x")))

    async def send(self, *raws):
        assert not any(await self.trial.services.publish(raws))

    async def handle(self, *raws):
        await self.send(*raws)
        await self.trial.drain(due_only=True)


def order(id, body=b"{}", content_type=None, content_encoding=None, **headers):
    return RawMessage("orders", body, id, content_type, content_encoding, headers)


def finished_traces(who, n):
    return [
        order(f"signup-{who}"),
        order(f"call-{n}", call=who),
        order(f"stumble-{n}", stumble=who),
        order(f"discarded-{n}", die=who),
        order(f"unkeyed-{who}", b"{"),
        order(f"edited-{n}", json.dumps({"email": who}).encode() + b" " * 9000, die="no"),
    ]


async def leave_finished_traces(shop, who, n):
    await shop.handle(*finished_traces(who, n))
    await shop.app.dead_letters.edit(f"edited-{n}", {})
    await shop.app.dead_letters.discard(all=True)


async def test_done_records_lose_the_text_and_still_stop_copies(trial, store_url, caplog):
    shop = Shop(trial)
    await leave_finished_traces(shop, BOB, 0)
    await leave_finished_traces(shop, ANN, 1)
    [before] = await trial.store.records.find([_key(trial, "call-0")])

    assert (await shop.app.erase(ANN, dry_run=True)).erased == 4
    assert ANN.encode() in await dump(store_url)
    caplog.clear()
    caplog.set_level("DEBUG", "semel")
    done = await shop.app.erase(ANN.upper())
    assert (done.erased, done.discarded, done.left) == (4, 0, [])
    assert ANN not in (as_json(done) + caplog.text).lower()
    assert ANN.encode() not in await dump(store_url)
    assert await trial.store.records.find([before.key]) == [before]
    assert (await shop.app.erase(ANN)).erased == 0

    shop.ran.clear()
    await shop.handle(*finished_traces(ANN, 1)[:4])
    assert shop.ran == []
    assert ANN.encode() not in await dump(store_url)


def _key(trial, id):
    return record_key(trial.app.name, "book", id)


def unfinished_traces(who, n):
    plain = json.dumps({"email": who}).encode()
    event = {"specversion": "1.0", "id": f"e{n}", "source": "s"}
    event["data_base64"] = base64.b64encode(plain).decode()
    cloud = "application/cloudevents+json"
    return [
        order(f"escaped-{n}", plain.replace(b"@", rb"\u0040"), die="no"),
        order(f"gzip-{n}", gzip.compress(plain), None, "gzip", wait=1),
        order(f"msgpack-{n}", msgpack.packb([who]), "application/msgpack", die="no"),
        order(f"event-{n}", json.dumps(event).encode(), cloud, die="no"),
        order(f"header-{n}", wait=who),
        order(f"step-{n}", call=who, die="no"),
        order(f"broken-{n}", plain[:-1]),
        order(None, plain),
        order(f"remind-{n}", remind=who),
    ]


async def test_unfinished_messages_are_listed_untouched_or_discarded_whole(trial, store_url):
    shop = Shop(trial)
    await shop.handle(*unfinished_traces(ANN, 1), *unfinished_traces(BOB, 0))
    unread = encode_envelope(Envelope(order("u", ANN.encode())))
    await trial.store.ordering.enqueue([ClaimRequest(b"u" * 16, "q (unread)", "u", None, unread)])
    await Worker(trial.store).claim(f"orphan-{ANN}")

    async def read(left):
        keys = [bytes.fromhex(one.id) for one in left if one.state != "scheduled"]
        return await trial.store.records.find(keys)

    left = (await shop.app.erase(ANN, dry_run=True)).left
    before = await read(left)
    assert sorted(one.state for one in left) == [
        *["dead"] * 6,
        "running",
        "scheduled",
        *["waiting"] * 3,
    ]
    assert ANN not in as_json(left)
    assert set((await shop.app.erase(ANN)).left) == set(left)
    assert await read(left) == before

    done = await shop.app.erase(ANN, discard=True)
    assert (done.discarded, done.left, set(done.discards)) == (11, [], set(left))
    assert {(one.state, one.reason, one.envelope) for one in await read(left)} == {
        ("done", "erased", None)
    }
    assert b"ann_%" not in await dump(store_url)
    assert len((await shop.app.erase(BOB, dry_run=True)).left) == 9

    shop.ran.clear()
    await shop.handle(*[one for one in unfinished_traces(ANN, 1) if one.message_id])
    assert shop.ran == []
    assert b"ann_%" not in await dump(store_url)


async def test_discarding_from_the_middle_of_a_key_keeps_the_order_of_the_rest(trial, store_url):
    shop = Shop(trial, order_by="key")
    bodies = [{"key": "k", "email": ANN if id in "bde" else BOB} for id in "abcdef"]
    raws = [
        order(id, json.dumps(b).encode(), wait=1) for id, b in zip("abcdef", bodies, strict=True)
    ]
    await shop.handle(*raws, order("g", json.dumps({"key": ANN}).encode(), wait=1))
    assert (await shop.app.erase(ANN, discard=True)).discarded == 4
    assert ANN.encode() not in await dump(store_url)

    shop.is_fixed, shop.ran = True, []
    await trial.store.advance(3600)
    await trial.drain()
    assert shop.ran == [*"acf"]


async def test_a_running_message_that_is_discarded_commits_nothing(trial, store_url):
    shop = Shop(trial)
    await shop.send(order("m", call=ANN, hang=1))
    async with trial.running():
        await eventually(lambda: _has_result(trial))
        done = await shop.app.erase(ANN, discard=True)
        assert done.discarded == 1 and "erase again" in done.elsewhere[0]
        shop.gate.set()
    await trial.drain()
    assert (shop.ran, await trial.ledger(), await trial.dead_letters()) == (["m"], [], [])
    assert ANN.encode() not in await dump(store_url)


async def _has_result(trial):
    found = await trial.store.records.find([_key(trial, "m")])
    return any(step.result for one in found for step in one.steps)


async def test_what_has_expired_goes_too_with_the_steps_of_earlier_lives(trial, store_url):
    shop = Shop(trial, ttl=60)
    await shop.handle(order(f"signup-{ANN}"), order("m", call=ANN))
    await trial.store.advance(61)
    request = ClaimRequest(_key(trial, "m"), "book", "m", b"\1", b"")
    [claim] = await trial.store.records.claim(Worker(trial.store).claimant(), [request])
    await trial.store.records.reschedule([reschedule(claim, delay=3600)])
    await shop.app.erase(ANN)
    assert ANN.encode() not in await dump(store_url)


async def test_a_copy_of_a_message_with_a_new_id_is_still_a_duplicate(trial, store_url):
    shop = Shop(trial)
    rival = order(f"old-{ANN}", b"[2]")
    await shop.handle(order(f"old-{ANN}", b"[1]"))
    await shop.handle(rival)
    await shop.app.dead_letters.replay(reason="conflict", as_id=f"new-{ANN}")
    await trial.drain()
    await shop.app.erase(ANN)
    await shop.handle(rival)
    assert (len(shop.ran), await trial.dead_letters()) == (2, [])
    assert ANN.encode() not in await dump(store_url)


async def test_numbers_in_msgpack_tagged_bytes_and_what_decode_returns_are_searched(make_trial):
    shop = Shop(make_trial(), decode=lambda message: message.body[::-1])
    await shop.handle(
        order("number", msgpack.packb({"customer": 4711_0815}), die="no"),
        order(
            "kombu",
            json.dumps([{"__type__": "base64", "__value__": "YnkgS29tYnU="}]).encode(),
            die="no",
        ),
        order("reversed", ANN.encode()[::-1], die="no"),
    )
    for text, id in {"47110815": "number", "by kombu": "kombu", ANN: "reversed"}.items():
        assert [one.message_id for one in (await shop.app.erase(text, dry_run=True)).left] == [id]


@pytest.mark.parametrize("change", ["discard", "redact"])
async def test_an_erasure_that_is_cut_short_is_finished_by_the_next(
    make_trial, sqlite_url, change, monkeypatch
):
    shop = Shop(trial := make_trial())
    await shop.handle(order("a", wait=ANN), order(ANN, die="no"), order("c", call=ANN, wait=1))
    real = getattr(trial.store.contents, change)

    async def then_fail(*args):
        await real(*args)
        raise Unavailable("cut")

    monkeypatch.setattr(trial.store.contents, change, then_fail)
    with pytest.raises(Unavailable):
        await erase(trial.services, ANN, discard=True)
    assert (await shop.app.erase(ANN, discard=True)).left == []
    assert ANN.encode() not in await dump(sqlite_url)
    assert await trial.store.handlers.counts() == {}


async def test_free_pages_lose_the_text_where_sqlite_does_not_wipe_them(make_trial, sqlite_url):
    shop = Shop(make_trial())
    await shop.handle(order("a", remind=ANN * 1000))
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as relay:
        relay.executescript(
            "pragma secure_delete = off; delete from semel_outbox; pragma wal_checkpoint(truncate)"
        )
    assert ANN.encode() in await dump(sqlite_url)
    await shop.app.erase(ANN)
    assert ANN.encode() not in await dump(sqlite_url)


async def test_a_reader_that_keeps_the_old_pages_alive_is_no_success(
    make_trial, sqlite_url, monkeypatch
):
    shop = Shop(make_trial())
    await shop.handle(order(ANN))
    monkeypatch.setattr("semel.drivers.sqlite._PATIENCE", 0.2)
    with closing(sqlite3.connect(sqlite_url.removeprefix("sqlite:///"))) as reader:
        reader.executescript("begin; select * from ledger")
        with pytest.raises(SemelError, match="keeps deleted data in the write-ahead log"):
            await shop.app.erase(ANN)
        reader.rollback()
        await shop.app.erase(ANN)
        assert ANN.encode() not in await dump(sqlite_url)


async def test_the_report_says_what_the_broker_may_still_hold(make_trial, broker_url):
    shop = Shop(make_trial(broker_url))
    await shop.send(order("a", ANN.encode()), order("b", BOB.encode()))
    done = await shop.app.erase(ANN)
    if broker_url.startswith("redis"):
        with redis.Redis.from_url(broker_url) as client:
            assert done.in_streams == [f"orders/{client.xrange('orders')[0][0].decode()}"]
    else:
        assert "queues held at least 2 messages" in done.elsewhere[-1]


@pytest.mark.parametrize("begins_in", ["broker", "outbox"])
async def test_a_message_that_dies_behind_the_search_is_not_passed_over_in_silence(
    make_trial, broker_url, begins_in, monkeypatch
):
    shop = Shop(trial := make_trial(broker_url))
    if begins_in == "broker":
        await shop.send(order("a", die=ANN))
    else:
        await shop.handle(order("a", remind=ANN))
    sizes = trial.store.contents.sizes

    async def then_handle_it(cursor):
        answer = await sizes(cursor)
        await trial.store.advance(3600)
        await trial.drain()
        return answer

    monkeypatch.setattr(trial.store.contents, "sizes", then_handle_it)
    done = await erase(trial.services, ANN)
    if begins_in == "broker":
        assert ANN in (await shop.app.dead_letters.show("a")).error
        assert any("Erase again once" in sentence for sentence in done.elsewhere)
    else:
        assert [one.state for one in done.left] == ["scheduled"]
