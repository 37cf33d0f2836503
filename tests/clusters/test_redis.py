"""Real workers and adapters through failovers of Redis with Sentinel, and of Redis Cluster."""

import asyncio
import itertools
import time
from contextlib import ExitStack, suppress

import pytest
from redis.crc import key_slot

from semel.brokers.contract import Backlog, Subscription
from semel.drivers.reconnect import Reconnector
from semel.drivers.redis_cluster import in_slot_of
from semel.errors import Unavailable, UsageError
from tests.brokers.conftest import connect  # noqa: F401
from tests.brokers.traffic import ORDERS, numbered, numbers, take
from tests.conftest import _running
from tests.servers.redis_cluster import RedisCluster, RedisSentinel
from tests.servers.server import PASSWORD
from tests.test_tls import certificates  # noqa: F401
from tests.waiting import eventually

# ruff: noqa: F811

LEASE = 2
STREAMS = "a", "b", "c"
"""Each is on another primary of the cluster."""


@pytest.fixture(scope="module")
def _started():
    with ExitStack() as stack:
        clusters = {}

        def start(kind):
            clusters[kind] = clusters.get(kind) or stack.enter_context(_running(kind()))
            clusters[kind].heal()
            for node in clusters[kind].nodes:
                if node.leads():
                    node.ask("FLUSHALL")
            return clusters[kind]

        yield start


@pytest.fixture
def sentinel(_started):
    return _started(RedisSentinel)


@pytest.fixture
def cluster(_started):
    return _started(RedisCluster)


def key_of(id):
    return int(id[:5]) % 5


async def survive(trial, servers, faults):
    """Keep a handler of three streams and an ordered one busy, and strike."""
    sent, attempts, ordered, stop = [], set(), {}, asyncio.Event()
    topics = [*STREAMS, "ordered", "ordered"]

    @trial.app.handler(*STREAMS)
    async def book(payload, ctx):
        attempts.add(ctx.attempt)
        trial.book(ctx, payload["id"])

    @trial.app.handler("ordered", order_by="key")
    async def in_order(payload, ctx):
        ordered[payload["id"]] = None
        await book(payload, ctx)

    async def publish(ids):
        pairs = zip(topics, ids, strict=True)
        sends = [
            trial.app.publish(topic, {"id": id, "key": key_of(id)}, id=id) for topic, id in pairs
        ]
        for answer in await asyncio.gather(*sends, return_exceptions=True):
            if isinstance(answer, Exception):
                raise answer

    async def produce():
        for batch in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            ids = [f"{batch:05}-{place}" for place in range(len(topics))]
            await Reconnector("producer's broker").call(lambda ids=ids: publish(ids))
            sent.extend(ids)
            await asyncio.sleep(0.05)

    async def goes_on():
        last = len(sent) + 2 * len(topics) - 1
        await eventually(lambda: producer.done() or (len(sent) > last and sent[last] in ordered))

    async def is_booked():
        return set(await Reconnector("test's store").call(trial.ledger)) >= set(sent)

    async with trial.app, trial.running(lease=LEASE):
        producer = asyncio.create_task(produce())
        for fault in faults:
            await asyncio.to_thread(servers.heal)
            await goes_on()
            await asyncio.to_thread(servers.fail_over, fault)
            began = time.monotonic()
            await goes_on()
            print(f"work went on {time.monotonic() - began:.2f} s after {fault}")
        stop.set()
        await producer
        await eventually(is_booked)
    assert await trial.ledger() == sent
    assert sorted(ordered, key=key_of) == sorted(sorted(ordered), key=key_of)
    assert (attempts, await trial.dead_letters()) == ({1}, [])


def briefly(url):
    """A producer has the default lease, and so would wait 15 s for a silent server."""
    return f"{url}&socket_timeout={LEASE}"


@pytest.mark.parametrize(
    "faults",
    [("planned", "kill"), pytest.param(RedisSentinel.faults * 2, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
async def test_work_outlasts_sentinels_failovers(faults, sentinel, make_trial):
    await survive(make_trial(briefly(sentinel.url), sentinel.url_of(1)), sentinel, faults)


@pytest.mark.parametrize(
    "faults",
    [("reshard", "kill"), pytest.param(RedisCluster.faults * 2, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
async def test_work_outlasts_a_clusters_failovers(faults, cluster, make_trial):
    await survive(make_trial(briefly(cluster.url_of(cluster.primaries[:1]))), cluster, faults)


@pytest.mark.slow
async def test_no_publish_counts_on_a_primary_that_sentinels_are_replacing(sentinel, connect):
    broker, confirmed = connect(sentinel.url_of(0, wait_replicas=0)), {"0"}
    await broker.publish(numbered(1))  # so that the failover finds it connected to the old primary
    failover = asyncio.create_task(asyncio.to_thread(sentinel.fail_over, "planned"))
    for number in itertools.takewhile(lambda _: not failover.done(), itertools.count(1)):
        with suppress(Unavailable):
            await broker.publish(numbered(1, start=number))
            confirmed.add(str(number))
        await asyncio.sleep(0.001)
    await failover
    entries = sentinel.primary.ask("XRANGE", "orders", "-", "+")
    assert confirmed <= {fields["message_id"] for _, fields in entries}


async def test_work_goes_on_while_sentinels_are_silent(sentinel, connect):
    broker = connect(sentinel.url, lease=LEASE)
    sentinel.sentinels[0].pause()
    assert await broker.publish(numbered(1)) == [None]
    for each in sentinel.sentinels[1:]:
        each.pause()
    await asyncio.sleep(0.1)  # so that their last answers are too old
    assert await broker.publish(numbered(1)) == [None]


async def test_what_is_wrong_with_a_sentinel_url_is_named(sentinel, connect):
    one = f"redis://:{PASSWORD}@127.0.0.1:{sentinel.sentinels[0].port}"
    nodes = ",".join(f"127.0.0.1:{node.port}" for node in sentinel.nodes)
    for url, fault in [
        (sentinel.url.replace("/shop/", "/shoe/"), "No such master.*service's name"),
        (f"{sentinel.url}&sentinel_password=hunter2", "sentinel_password"),
        (f"{sentinel.url}&sentinel_password=", "sentinel_password"),
        (one, r"is a sentinel.*redis\+sentinel://"),
        (f"redis://:{PASSWORD}@{nodes}", r"Only a cluster.*redis\+sentinel://"),
    ]:
        with pytest.raises(UsageError, match=fault) as caught:
            await connect(url).declare(ORDERS)
        assert not any(secret in str(caught.value) for secret in (PASSWORD, "hunter2"))


@pytest.mark.slow
@pytest.mark.parametrize("password", [None, "another"])
async def test_sentinels_with_tls_and_a_password_of_their_own(password, certificates, make_trial):
    with _running(RedisSentinel(password, certificates)) as servers:
        trial = make_trial(briefly(servers.url), servers.url_of(1))
        await survive(trial, servers, ["planned" if password else "silence"])


@pytest.mark.slow
async def test_a_cluster_with_tls(certificates, make_trial):
    with _running(RedisCluster(certificates)) as servers:
        await survive(make_trial(briefly(servers.url)), servers, ["silence"])


async def test_doctor_says_what_a_failover_could_lose(sentinel, cluster, connect, make_trial):
    [commits] = await make_trial(store=sentinel.url_of(1, wait_replicas=0)).store.diagnose()
    assert "can lose the latest commits" in commits
    assert await make_trial(store=sentinel.url).store.diagnose() == []
    for url, count in [
        (sentinel.url_of(0, wait_replicas=0), 1),
        (sentinel.primary_url(0), 1),
        (cluster.url_of(cluster.nodes[:1], wait_replicas=0), 3),
        (cluster.url, 0),
    ]:
        findings = await connect(url).diagnose()
        assert [one.endswith("Put wait_replicas=1 in the URL.") for one in findings] == [1] * count
    [too_many] = await connect(sentinel.url_of(0, wait_replicas=3)).diagnose()
    assert "no write is confirmed" in too_many


async def test_a_cluster_is_refused_as_a_store(cluster, make_trial):
    for nodes in (cluster.nodes, cluster.nodes[:1]):
        with pytest.raises(UsageError, match=r"Redis Cluster cannot.*one primary"):
            await make_trial(store=cluster.url_of(nodes)).store.migrate()


async def test_a_cluster_answers_for_each_message_of_a_batch(cluster, connect):
    broker, subscription = connect(cluster.url), Subscription("group", STREAMS[:2])
    await broker.declare(subscription)
    for node in cluster.primaries:
        with suppress(Exception):  # all but one redirect
            node.ask("SET", "c", "text")
    batch = [numbered(1, STREAMS[number % 3], number)[0] for number in range(6)]
    answers = await broker.publish(batch)
    assert [one and "not a stream" in one.error for one in answers] == [None, None, True] * 2
    assert await broker.backlog(subscription) == Backlog(4, 0)
    taken = await take(broker.consumer(subscription, "reader", 10), 4, ack=True)
    assert sorted(numbers(taken)) == [0, 1, 3, 4]


@pytest.mark.parametrize("stream", ["orders", "{shop}.orders", "a{}b", "a}b", "a{b", "größe"])
def test_a_readers_lease_is_in_the_slot_of_its_stream(stream):
    names = [in_slot_of(stream, f"{stream}.#.reader.{group}") for group in ("g", "{g}")]
    assert [key_slot(name.encode()) for name in names] == [key_slot(stream.encode())] * 2
    assert len(set(names)) == 2


async def test_streams_on_several_primaries_are_rewound_and_trimmed_by_age(cluster, make_trial):
    trial = make_trial(cluster.url_of(cluster.primaries[:1]), trim=3600)

    @trial.app.handler(*STREAMS)
    async def project(payload, ctx):
        trial.book(ctx, ctx.message.id)

    for stream in STREAMS:
        await trial.app.publish(stream, {}, id=stream)
    await trial.drain()
    assert (await trial.app.rewind("project", to="1h")).messages == 3
    await trial.drain()
    assert await trial.ledger() == sorted(STREAMS * 2)
