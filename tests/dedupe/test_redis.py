"""What only the Redis store has to get right. The other files here test the contract."""

import re
from pathlib import Path

import pytest
from msgspec.structs import replace
from redis.asyncio import Redis as Client
from redis.exceptions import ResponseError

from semel.brokers.topics import has_wildcard
from semel.dedupe.model import ClaimRefusal, Commit, Counts, Fenced, Filter, PartialCommit, Record
from semel.dedupe.redis.commands import READS, WRITES
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import (
    HOUR,
    Worker,
    dead_letters,
    find,
    ids,
    key,
    outgoing,
    request,
    reschedule,
)
from tests.servers import Redis
from tests.servers.ports import LOOPBACK, reserved_port
from tests.waiting import eventually

ROOT = Path(__file__).parents[2]

# One line for each way of using each command. The first word of a key is the type it must have.
ALLOWED = """
SET string v; set string v nx; SET string v XX KEEPTTL; SET string v ex 50 NX; SET string v PX 50000
SETEX string 50 v; PSETEX string 50000 v; MSET string 1 string:2 2; SETNX string v; APPEND string v
INCR string; DECR string; INCRBY string -5; DECRBY string 5; INCRBYFLOAT string 1e-3
SETBIT string 7 1; HSET hash f v g w; HSETNX hash f v; HINCRBY hash f 0; HINCRBYFLOAT hash f .5
HDEL hash f g; LPUSH list a b; RPUSH list a; LPOP list; RPOP list 2; LREM list -1 a; LTRIM list 0 -1
SADD set a b; SREM set a; ZADD zset 1 a -inf b; ZADD zset XX GT CH 1.5 a; ZINCRBY zset 2 a
ZREM zset a; ZREMRANGEBYRANK zset 0 -2; ZREMRANGEBYSCORE zset (1 +inf; XADD stream * f v
XADD stream MAXLEN ~ 9 * f v g w; XADD stream 9999999999999-1 f v; XDEL stream 1-1
XTRIM stream MINID 5; DEL hash list; UNLINK set; EXPIRE hash 50 NX; PEXPIRE list 50000
EXPIREAT set 9999999999; PEXPIREAT zset 1; PERSIST hash
"""
SEEDS = (
    "SET string 1; HSET hash f 1; RPUSH list a b; SADD set a; ZADD zset 1 a; XADD stream 1-1 f v"
)


def writes(text):
    commands = filter(None, map(str.split, re.split("[;\n]", text)))
    return [(name, tuple(args)) for name, *args in commands]


@pytest.fixture
def store_url(redis_url):
    return redis_url


@pytest.fixture
async def client(store_url):
    async with Client.from_url(store_url) as client:
        yield client


@pytest.fixture
async def own_server(private_server, connect):
    """`own_server(config)` gives a store on a server of this test's own, and a client for that."""
    clients = []

    def start(config=None, database=0):
        server = private_server(Redis(config))
        clients.append(Client.from_url(server.url))
        return connect(f"{server.url[:-1]}{database}"), clients[-1]

    yield start
    for client in clients:
        await client.aclose()


async def commit(store, claim, text, **fields):
    [error] = await store.effects.commit([Commit(claim, HOUR, writes(text), **fields)])
    return error


async def user_keys(client):
    return sorted(key for key in await client.keys() if not key.startswith(b"semel:"))


async def test_every_listed_write_runs_on_an_absent_key_and_on_its_type(store, worker):
    assert {name.upper() for name, _ in writes(ALLOWED)} == set(WRITES)
    clear = writes("DEL string hash list set zset stream")
    cases = [[*clear, *seeds, one] for one in writes(ALLOWED) for seeds in ([], writes(SEEDS))]
    claims = await worker.claim_many(len(cases))
    errors = await store.effects.commit(list(map(Commit, claims, [HOUR] * len(cases), cases)))
    assert [
        (case[-1], str(error)) for case, error in zip(cases, errors, strict=True) if error
    ] == []


async def test_no_listed_write_fails_halfway_over_the_type_of_a_key(store, worker):
    types = ["string", "hash", "list", "set", "zset", "stream"]
    cases = [
        [("DEL", tuple(types)), *writes(SEEDS), (name, (other, *args[1:]))]
        for name, args in writes(ALLOWED)
        for other in types
    ]
    claims = await worker.claim_many(len(cases))
    errors = await store.effects.commit(list(map(Commit, claims, [HOUR] * len(cases), cases)))
    assert {type(error) for error in errors} == {type(None), ResponseError}


@pytest.mark.parametrize(
    ("write", "complaint"),
    [
        (("FLUSHALL", ()), "cannot be staged.*HINCRBY"),
        (("insert into ledger values ($1)", (1,)), "cannot be staged"),
        (("SET k v", ()), "then its arguments"),
        (("GET", ("k",)), "cannot be staged"),
        (("DEL", ()), "Give it: key"),
        (("HSET", ("k", "f", "v", "odd")), r"key \(field value\)"),
        (("INCRBY", ("k", 1.5)), "key integer"),
        (("INCRBY", ("k", "007")), "key integer"),
        (("INCRBY", ("k", "1\n")), "key integer"),
        (("HINCRBY", ("k", "f 1")), "key field integer"),
        (("INCRBYFLOAT", ("k", float("nan"))), "key number"),
        (("SET", ("k", "v", "EX", 0)), "EX positive"),
        (("SET", ("k", "v", "NX", "XX")), "NX|XX"),
        (("ZADD", ("k", "member", 1)), "score member"),
        (("XADD", ("k", "f", "v")), "field value"),
        (("SET", ("k", None)), "NoneType. Pass str"),
        (("SET", ("k", True)), "bool. Pass str"),
        (("SET", ("k", "\ud800")), "surrogates"),
        (("SADD", ("k", *range(8000))), "in parts"),
        (("SET", ("semel:anything", 1)), "semel's own"),
        (("DEL", ("k", b"semel:shop.#.dead")), "semel's own"),
        (("MSET", ("k", 1, "semel:k", 2)), "semel's own"),
    ],
)
async def test_bad_write_is_refused_in_one_line_and_fails_only_its_message(
    store, worker, client, write, complaint
):
    with pytest.raises(UsageError, match=complaint) as refusal:
        store.effects.check(write)
    assert "\n" not in str(refusal.value)
    bad, good = await worker.claim_many(2)
    first, second = await store.effects.commit(
        [Commit(bad, HOUR, [*writes("INCR bad"), write]), Commit(good, HOUR, writes("INCR good"))]
    )
    assert (type(first), second) == (UsageError, None)
    assert await user_keys(client) == [b"good"]


async def test_arguments_arrive_exactly(store, worker, client):
    values = ("", "a b", "semel:x", "grüß", b"\xff\0", 2**70, 0.1 + 0.2, *range(3990))
    staged = [("RPUSH", (b"\xff key", *values)), ("INCRBY", ("n", 2**63 - 1))]
    await worker.finish("m", writes=staged)
    expected = [one if isinstance(one, bytes) else str(one).encode() for one in values]
    assert await client.lrange(b"\xff key", 0, -1) == expected
    assert await client.get("n") == b"%d" % (2**63 - 1)


@pytest.mark.parametrize(
    "text",
    [
        "INCR n; INCR taken",
        "SADD new a; RPUSH new a",
        "SET taken v; HSET taken f v",
        "SET taken v NX; APPEND taken v",
        "MSET a 1 b 2; SADD b x",
    ],
)
async def test_wrong_type_is_a_plain_error_with_nothing_applied(store, worker, client, text):
    await client.hset("taken", "f", 1)
    claim = await worker.claim("m")
    error = await commit(store, claim, text, outgoing=[outgoing("out")])
    assert isinstance(error, ResponseError)
    assert "WRONGTYPE" in str(error)
    assert await user_keys(client) == [b"taken"]
    assert await client.hgetall("taken") == {b"f": b"1"}
    assert (await store.outbox.counts()).size == 0
    assert await store.records.reschedule([reschedule(claim)]) == [True]


async def test_message_may_change_the_type_of_a_key(store, worker, client):
    await client.hset("k", "f", 1)
    text = "SET k 1; INCR k; DEL k; SET k v XX; SREM k a; RPUSH k a"
    assert await commit(store, await worker.claim("m"), text) is None
    assert await client.lrange("k", 0, -1) == [b"a"]


async def test_failure_of_the_first_command_is_a_plain_error(store, worker, client):
    await client.set("text", "no number")
    error = await commit(store, await worker.claim("m"), "INCR text; INCR n")
    assert isinstance(error, ResponseError)
    assert "not an integer" in str(error)
    assert await user_keys(client) == [b"text"]
    assert (await find(store, "m")).state == "running"


async def test_failure_after_a_write_makes_a_partial_dead_letter(store, worker, client):
    await client.set("text", "no number")
    claim, neighbour = await worker.claim_many(2)
    staged = writes("INCR a; SADD b x; INCR text; INCR never")
    broken = Commit(claim, HOUR, staged, [outgoing("out")], "orders", b"\xc4\0whole")
    error, none = await store.effects.commit([broken, Commit(neighbour, HOUR, writes("INCR c"))])
    assert (type(error), none) == (PartialCommit, None)
    assert re.match(r"INCR text failed \(.*not an integer.*2 of 4 .*: INCR a, SADD b\.", str(error))
    dead_letter = await find(store, "m0")
    assert (dead_letter.state, dead_letter.reason, dead_letter.topic) == (
        "dead",
        "partial",
        "orders",
    )
    assert (dead_letter.attempts, dead_letter.error, dead_letter.envelope) == (
        1,
        str(error),
        b"\xc4\0whole",
    )
    assert ids(await dead_letters(store, reason="partial")) == ["m0"]
    assert (await store.outbox.counts()).size == 0
    [again] = await store.effects.commit([broken])
    assert isinstance(again, Fenced)
    assert await user_keys(client) == [b"a", b"b", b"c", b"text"]
    assert await client.get("a") == b"1"


async def test_partial_dead_letter_keeps_its_envelope_and_a_short_readable_error(
    store, worker, client
):
    await client.set(b"\xff\n", "no number")
    await worker.reschedule("m", attempts=3)
    [claim] = await worker.take()
    staged = [("INCR", ("ü" * 1000,))] * 1000 + [("INCR", (b"\xff\n",))]
    await store.effects.commit([Commit(claim, HOUR, staged, envelope=b"other")])
    dead_letter = await find(store, "m")
    assert (dead_letter.reason, dead_letter.attempts, dead_letter.envelope) == (
        "partial",
        4,
        b"\xc4\0stored",
    )
    assert dead_letter.error.isprintable()
    assert len(dead_letter.error) < 3000


async def test_handlers_transaction_reads_now_and_writes_at_the_commit(store, worker, client):
    await client.hset("h", "f", 1)
    transaction = await store.effects.begin()
    await transaction.apply(writes("RPUSH log first"))
    assert await transaction.fetchval("hget", ["h", "f"]) == b"1"
    assert await transaction.fetchval("EXISTS", ["log"]) == 0
    assert await transaction.fetchval("HGETALL", ["h"]) == [b"f", b"1"]
    assert await transaction.fetch("HGET", ["h", "f"]) == [b"1"]
    assert await transaction.fetch("GET", ["absent"]) == []
    assert await transaction.connection().hgetall("h") == {b"f": b"1"}
    for attempt in (transaction.execute, transaction.executemany, transaction.fetch):
        with pytest.raises(UsageError, match=r"ctx\.stage"):
            await attempt("DEL", ["h"])
    await transaction.commit(Commit(await worker.claim("m"), HOUR, writes("RPUSH log second")))
    assert await client.lrange("log", 0, -1) == [b"first", b"second"]


async def test_server_agrees_that_the_listed_reads_only_read(client):
    described = await client.execute_command(b"COMMAND", "INFO", *READS)
    assert [name for name, _, flags, *_ in described if "readonly" not in str(flags)] == []


def test_docs_list_every_command():
    section = (ROOT / "docs/stores.md").read_text().partition("\n## Redis\n")[2]
    assert {*WRITES, *READS} <= set(re.findall(r"[A-Z]+", section))


async def test_command_outside_a_message_leaves_no_trace_on_a_connection(store, client):
    await store.effects.execute("SELECT", [0])
    await store.effects.execute("set", ["k", 1])
    assert await client.get("k") == b"1"


async def test_sql_outside_a_message_is_refused_as_no_command(store):
    with pytest.raises(UsageError, match="the store is Redis, which refused 'create table"):
        await store.effects.execute("create table ledger (entry text)", [])


async def test_producer_has_no_transaction_to_join(store):
    with pytest.raises(UsageError, match="without tx="):
        store.outbox.addition(outgoing("out"))


async def test_server_drops_a_done_record_and_its_steps_by_itself(store, worker, client):
    claim = await worker.claim("m")
    await store.steps.open(claim, "charge", b"input", "key")
    assert len(await client.keys(f"*{claim.key.hex()}")) == 2
    await store.effects.commit([Commit(claim, 0.05)])

    async def is_gone():
        return not await client.keys(f"*{claim.key.hex()}")

    await eventually(is_gone)


async def test_late_step_result_expires_with_its_record(store, worker, client):
    claim = await worker.claim("m")
    step, _ = await store.steps.open(claim, "charge", b"input", "key")
    await store.steps.abandon(claim, "charge", clear=True)
    await store.effects.commit([Commit(claim, HOUR)])
    await store.steps.finish(claim, step, b"late")
    record, body = await client.keys(f"*{claim.key.hex()}")
    assert await client.pexpiretime(record) == await client.pexpiretime(body) > 0


async def test_finished_work_leaves_no_keys_that_grow(store, worker, rival, client):
    await rival.claim_many(5)
    await rival.die()
    commits = [Commit(one, 0, outgoing=[outgoing("out")]) for one in await worker.claim_many(5)]
    await store.effects.commit(commits)
    await store.outbox.remove([one.id for one in await store.outbox.take(10, HOUR)])
    await worker.take()
    names = {name.decode().partition(".#.")[2] for name in await client.keys()}
    assert names == {
        "migrations",
        "workers",
        "indexed",
        "owners:book",
        "outbox:serial",
        "outbox:mark",
    }
    assert await client.smembers("semel:shop.#.owners:book") == {worker.id.encode()}


@pytest.mark.parametrize("kind", ["record", "body"])
async def test_key_deleted_by_hand_stops_no_worker(store, worker, rival, client, kind):
    await worker.reschedule("handed")
    await rival.take()
    await rival.die()
    for id in ("waiting", "kept"):
        await worker.reschedule(id)
    await client.delete(*(f"semel:shop.#.{kind}:{key(id).hex()}" for id in ("handed", "waiting")))
    assert ids(await worker.take(book=1)) == ["kept"]
    assert await store.handlers.counts() == {"book": Counts(running=1)}


async def test_index_entry_of_a_deleted_record_does_not_run_its_successor_again(worker, client):
    await worker.reschedule("m")
    await client.delete(f"semel:shop.#.record:{key('m').hex()}")
    await worker.finish("m")
    assert await worker.take() == []


async def test_dead_letter_deleted_by_hand_hides_no_other(store, worker, client):
    await store.ordering.enqueue(
        [request(id, ordering_key=id) for id in ("gone", "reborn", "kept")]
    )
    await store.records.reschedule(
        [reschedule(one, reason="failed", error="e") for one in await worker.take()]
    )
    await client.delete(*(f"semel:shop.#.record:{key(id).hex()}" for id in ("gone", "reborn")))
    await worker.finish("reborn")
    assert ids(await dead_letters(store)) == ["kept"]
    assert [blocked_key.first.message_id for blocked_key in await store.ordering.blocked(9)] == [
        "kept"
    ]


async def test_outbox_message_deleted_by_hand_stops_no_relay(store, worker, client):
    await worker.finish("m", outgoing=[outgoing("gone"), outgoing("kept")])
    await client.delete(min(await client.keys("semel:shop.#.message:*")))
    assert ids(await store.outbox.page(0, 1)) == ["kept"]
    assert ids(await store.outbox.take(9, HOUR)) == ["kept"]
    assert (await store.outbox.counts()).size == 1


async def test_names_cannot_reach_the_keys_of_another_app_or_a_stream(connect, client):
    names = [("a", "b:c"), ("a:b", "c"), ("a", "b%3Ac"), ("a", "*"), ("a", "b.#.dead")]
    stores = [connect(app=app, schema=schema) for schema, app in names]
    for store in stores:
        await store.migrate()
        await (await Worker(store).join()).finish("m")
    await stores[3].advance(HOUR)
    assert [bool(await find(store, "m")) for store in stores] == [True, True, True, False, True]
    assert all(has_wildcard(name.decode()) for name in await client.keys())


@pytest.mark.parametrize(("count", "size"), [(1300, 10), (7, 700_000)])
async def test_batch_too_large_for_one_script_is_whole(store, worker, client, count, size):
    await client.config_resetstat()
    envelope = b"\xff" * size
    requests = [request(f"m{number}", envelope=envelope) for number in range(count)]
    claims = await store.records.claim(worker.claimant(), requests)
    assert (await client.info("commandstats"))["cmdstat_evalsha"]["calls"] >= 3
    assert all(
        await store.records.reschedule([reschedule(claim, envelope=envelope) for claim in claims])
    )
    assert ids(await store.records.find([claim.key for claim in claims])) == ids(requests)
    taken = await worker.take(book=count - 1)
    assert len({claim.key for claim in taken}) == len(taken) == count - 1
    await worker.die()
    taken = await worker.take(book=count + 1)
    assert sorted(ids(taken)) == sorted(ids(requests))
    commits = [Commit(one, HOUR, writes("INCR n"), [outgoing("o" * size)]) for one in taken]
    assert not any(await store.effects.commit(commits))
    assert int(await client.get("n")) == len(await store.outbox.page(0, 2000)) == count
    assert len(await store.outbox.take(2000, HOUR)) == count


async def test_dead_letters_are_found_across_the_stretches_of_a_scan(store):
    time = await store.now()
    added = [
        Record(key(n), "book", str(n), b"\1", 1, "dead", time, reason="failed", error=f"e{n % 2}")
        for n in range(2500)
    ]
    await store.dead_letters.add([replace(one, cause=one.error) for one in added])
    groups = await store.dead_letters.summary(Filter())
    assert sorted((group.error, group.count) for group in groups) == [("e0", 1250), ("e1", 1250)]
    odd = sorted(added[1::2], key=lambda dead_letter: dead_letter.key)
    page = await store.dead_letters.page(Filter(error="1"), odd[9], 1100)
    assert ids(page) == ids(odd[10:1110])


async def test_scripts_are_sent_again_when_the_server_has_forgotten_them(worker, client):
    await worker.finish("m")
    await client.script_flush()
    assert await worker.claim("m") is ClaimRefusal.DUPLICATE


async def test_full_server_is_an_outage_that_never_strikes_mid_message(own_server):
    store, client = own_server()
    worker = await Worker(store).join()
    await worker.finish("sent", outgoing=[outgoing("out")])
    dead_letter = await worker.fail("dead")
    filling, refused = await worker.claim_many(2)
    await client.config_set("maxmemory", (await client.info())["used_memory"] + 2_000_000)
    assert await commit(store, filling, f"SETBIT big {8 * 20_000_000} 1; INCR n") is None
    with pytest.raises(Unavailable, match="memory"):
        await commit(store, refused, "DEL n; INCR m")
    assert await user_keys(client) == [b"big", b"n"]

    assert await store.workers.beat(worker.id)
    assert await store.handlers.counts() == {"book": Counts(running=1, dead=1)}
    assert await store.dead_letters.discard([dead_letter], 0) == 1
    assert await store.outbox.remove([one.id for one in await store.outbox.take(9, HOUR)]) == 1
    await client.delete("big")
    await client.config_set("maxmemory", 0)
    assert await commit(store, refused, "INCR m") is None


async def test_read_only_server_is_an_outage(own_server):
    store, client = own_server()
    worker = await Worker(store).join()
    claim = await worker.claim("m")
    _, other = own_server()
    await other.config_set("repl-diskless-sync-delay", 600)
    await client.replicaof(LOOPBACK, (await other.info())["tcp_port"])
    with pytest.raises(Unavailable):
        await commit(store, claim, "INCR n")
    with pytest.raises(Unavailable):
        await worker.claim("other")
    await client.replicaof("NO", "ONE")
    await client.config_set("min-replicas-to-write", 1)
    with pytest.raises(Unavailable):
        await commit(store, claim, "INCR n")
    await client.config_set("min-replicas-to-write", 0)
    assert await commit(store, claim, "INCR n") is None
    assert await client.get("n") == b"1"


@pytest.mark.parametrize("database", [0, 1])
async def test_cluster_is_refused(own_server, database):
    with reserved_port() as bus:
        store, _ = own_server({"cluster-enabled": "yes", "cluster-port": bus}, database)
    # Valkey 9 lets a cluster have several databases, and says that this one is not among them.
    complaint = "Cluster.*one primary" + "|no such database" * database
    with pytest.raises(UsageError, match=complaint):
        await store.migrate()


async def test_eviction_is_refused_and_lax_persistence_is_named(own_server):
    store, client = own_server({"maxmemory-policy": "volatile-lru", "appendfsync": "everysec"})
    with pytest.raises(UsageError, match=r"volatile-lru.*Set maxmemory-policy noeviction"):
        await store.migrate()
    assert await client.keys() == []
    eviction, fsync = await store.diagnose()
    assert "volatile-lru" in eviction
    assert "Set appendfsync always" in fsync
    await client.config_set("appendonly", "no")
    assert "Set appendonly yes" in (await store.diagnose())[1]


async def test_diagnose_works_where_config_is_forbidden(own_server):
    store, client = own_server({"appendonly": "no"})
    await client.execute_command("ACL", "SETUSER", "default", "-config")
    [finding] = await store.diagnose()
    assert "appendonly is off" in finding


async def test_acl_never_stops_a_commit_halfway(own_server):
    store, client = own_server()
    await client.execute_command("ACL", "SETUSER", "default", "resetkeys", "~semel:*", "~mine:*")
    await store.migrate()
    worker = await Worker(store).join()
    claim = await worker.claim("m")
    assert "denied" in str(await commit(store, claim, "INCR mine:n; INCR theirs:n"))
    assert await client.get("mine:n") is None
    await client.execute_command("ACL", "SETUSER", "default", "-pexpireat")
    with pytest.raises(UsageError, match="may not run PEXPIREAT"):
        await store.migrate()


async def test_timer_that_the_release_has_discarded_is_cleared_from_the_indexes(
    store, worker, client
):
    await worker.finish("m", outgoing=[outgoing(str(number), HOUR) for number in range(9)])
    member = f"{4:018}"
    await client.delete(f"semel:shop.#.message:{member}")
    for index in "outbox", "outbox:due":
        await client.zrem(f"semel:shop.#.{index}", member)
    assert await store.outbox.take(9, HOUR) == []
    await worker.finish("n", outgoing=[outgoing("plain"), outgoing("last", HOUR)])
    [plain] = await store.outbox.find("plain")
    counts = await store.outbox.counts()
    assert (counts.size, counts.timers, counts.oldest) == (10, 9, plain.created_at)


async def test_unresolved_steps_are_found_without_reading_other_dead_letters(store, worker, client):
    async def reads_to_find(*expected):
        await client.config_resetstat()
        assert ids(await store.dead_letters.unresolved(None, None, 10)) == list(expected)
        return (await client.info("commandstats"))["cmdstat_get"]["calls"]

    await worker.fail("changed", reason="step-changed")
    await store.dead_letters.add(
        [Record(key(n), "book", str(n), b"\1", 1, "dead", None) for n in range(1500)]
    )
    assert await reads_to_find("changed") < 10
    await client.delete(*await client.keys("*unresolved*"))  # as if 0.1.0 had stored them all
    assert await reads_to_find("changed") > 1500
    assert await reads_to_find("changed") < 10
