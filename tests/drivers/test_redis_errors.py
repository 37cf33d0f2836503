"""What a worker and the commands make of a real Redis's errors, and of its URL's options."""

import asyncio
import re
from contextlib import ExitStack

import pytest
import redis

from semel import errors
from semel.brokers import broker_for
from semel.brokers.contract import BrokerOptions, RawMessage
from semel.errors import Unavailable, UsageError
from tests.brokers.traffic import ORDERS
from tests.cli.errands import REFERENCE
from tests.servers import Redis
from tests.servers.ports import LOOPBACK, reserved_port
from tests.test_tls import SecuredRedis, certificates  # noqa: F401
from tests.waiting import eventually

in_each_role = pytest.mark.parametrize("role", ["broker", "store"])


@pytest.fixture
def own_redis(private_server):
    """`own_redis()` gives the URL of a new server, and a client."""
    with ExitStack() as stack:

        def start():
            url = private_server(Redis()).url
            return url, stack.enter_context(redis.Redis.from_url(url, protocol=2))

        yield start


@pytest.fixture
def nowhere():
    with reserved_port() as port:
        yield LOOPBACK, port


def booking(trial):
    @trial.app.handler("t")
    async def book(payload, ctx):
        trial.book(ctx, payload)

    return trial


@in_each_role
async def test_worker_waits_while_redis_has_lost_its_primary(
    role, own_redis, nowhere, make_trial, caplog
):
    url, client = own_redis()
    trial = booking(make_trial(**{role: url}))
    client.config_set("replica-serve-stale-data", "no")
    async with trial.running():
        client.replicaof(*nowhere)
        await eventually(lambda: re.search(r"is unavailable \((MASTERDOWN|READONLY) ", caplog.text))
        client.replicaof("NO", "ONE")
        await trial.app.publish("t", "after")
        await trial.settled(1)
    assert await trial.ledger() == ["after"]


async def test_connections_to_a_demoted_primary_are_dropped(own_redis, nowhere, proxy, make_trial):
    (old_url, old), (new_url, new) = own_redis(), own_redis()
    address = proxy(old_url)
    trial = make_trial(address.url, address.url)
    old.set("which", "old")
    new.set("which", "new")

    @trial.app.handler("t")
    async def book(payload, ctx):
        trial.book(ctx, await ctx.db.fetchval("GET", "which"))

    async with trial.running():
        await trial.app.publish("t", {})
        await trial.settled(1)
        address.point_at(new_url)
        old.replicaof(*nowhere)
        new.xadd("t", {"message_id": "m", "body": "{}"})
        assert await eventually(lambda: new.lrange("ledger", 0, -1)) == [b"new"]


async def test_a_worker_gives_up_connections_that_went_silent(redis_url, proxy, make_trial):
    link = proxy(redis_url)
    trial = booking(make_trial(link.url, link.url))
    async with trial.running(lease=1):
        await trial.app.publish("t", "before")
        await trial.settled(1)
        link.silence()
        with redis.Redis.from_url(redis_url) as client:
            client.xadd("t", {"message_id": "m", "body": '"after"'})
            # Less than the default lease, which is the deadline if the worker's does not count.
            await eventually(lambda: client.llen("ledger") == 2, timeout=12)
    link.cut()


async def test_too_many_clients_is_an_outage_that_names_the_limit(own_redis):
    url, client = own_redis()
    broker = broker_for(url, BrokerOptions())
    client.config_set("maxclients", 1)
    with pytest.raises(Unavailable, match=r"max number of clients.*maxclients"):
        await broker.declare(ORDERS)
    client.config_set("maxclients", 10)
    await broker.declare(ORDERS)
    await broker.close()


async def test_a_right_that_a_script_lacks_is_a_configuration_error(own_redis, make_trial):
    url, client = own_redis()
    store = make_trial(store=url).store
    client.execute_command("ACL", "SETUSER", "default", "-time")
    with pytest.raises(UsageError, match="ACL"):
        await store.now()


async def test_an_error_of_semels_own_script_is_unknown_and_keeps_its_cause(redis_url, make_trial):
    store = make_trial(store=redis_url).store
    with redis.Redis.from_url(redis_url) as client:
        client.set("semel:shop.#.brakes", "not a hash")
    with pytest.raises(errors.UnknownError, match="WRONGTYPE") as caught:
        await store.flow_control.read()
    assert isinstance(caught.value.__cause__, redis.ResponseError)


async def test_an_error_of_a_handlers_own_read_is_its_messages(redis_url, make_trial):
    trial = make_trial(store=redis_url)
    await trial.app.execute("SET", "text", "x")

    @trial.app.handler("t")
    async def read(payload, ctx):
        await ctx.db.fetchval("HGET", "text", "field")

    await trial.deliver()
    [letter] = await trial.dead_letters()
    assert (letter.attempts, "WRONGTYPE" in letter.error) == (3, True)


async def test_an_entry_that_redis_refuses_for_an_unknown_cause_affects_no_other(redis_url):
    with redis.Redis.from_url(redis_url) as client:
        client.xadd("full", {"a": 1}, id=f"{2**64 - 1}-{2**64 - 1}")
    broker = broker_for(redis_url, BrokerOptions())
    refusal, taken = await broker.publish([RawMessage("full", b"", "1"), RawMessage("t", b"", "2")])
    await broker.close()
    assert ("exhausted" in refusal.error, taken) == (True, None)


async def test_a_wait_for_a_free_connection_ends(redis_url, make_trial):
    trial = make_trial(store=f"{redis_url}?max_connections=1&timeout=0.05")
    transaction = await trial.store.effects.begin()
    await transaction.fetchval("GET", ["k"])
    hog = asyncio.create_task(transaction.connection().blpop("never"))
    await asyncio.sleep(0)
    with pytest.raises(Unavailable, match="No connection available"):
        await transaction.fetchval("GET", ["k"])
    await trial.store.now()  # semel's own requests have another pool
    hog.cancel()


@pytest.mark.parametrize(
    ("role", "handlers", "options"),
    [("both", 200, ""), ("broker", 5, "?max_connections=2"), ("neither", 200, "")],
)
async def test_handlers_may_outnumber_connections(role, handlers, options, redis_url, make_trial):
    roles = {"both": ["broker", "store"], "broker": ["broker"], "neither": []}[role]
    trial = make_trial(**dict.fromkeys(roles, redis_url + options), prefetch=2)

    async def book(payload, ctx):
        trial.book(ctx, payload)

    for number in range(handlers):
        order = {"order_by": lambda message: "key"} if number % 4 == 3 else {}
        trial.app.handler(f"t{number}", name=f"h{number}", **order)(book)
    topics = [*[f"t{number}" for number in range(handlers)], *["t0", "t3"] * 5]
    async with trial.running():
        await asyncio.gather(*[trial.app.publish(topic, topic) for topic in topics])
        await trial.settled(len(topics))
    assert await trial.ledger() == sorted(topics)


async def test_options_of_celery_and_of_hosted_servers_work(
    certificates,  # noqa: F811
    private_server,
    make_trial,
):
    server = private_server(SecuredRedis(certificates))
    good, unchecked = server.tls_url("ca.pem"), server.tls_url("other-ca.pem")
    for number, url in enumerate(
        [
            f"{good}&ssl_cert_reqs=CERT_REQUIRED&ssl=true&connect_timeout=9&heartbeat=0&family=0",
            f"{unchecked}&ssl_cert_reqs=CERT_NONE&ssl_check_hostname=false&retry_on_timeout=True",
            f"{good.replace('rediss:', 'redis:')}&tls=true&ssl_cert_reqs=optional",
            f"{server.url}?health_check_interval=2&client_name=shop&socket_keepalive=True&db=0",
        ]
    ):
        trial = booking(make_trial(url, url))
        await trial.app.publish("t", str(number))
        await trial.drain()
    assert await trial.ledger() == ["0", "1", "2", "3"]
    for url, fault in [
        (f"{unchecked}&ssl_cert_reqs=CERT_REQUIRED", "certificate verify failed"),
        (server.tls_url("server.key"), "no certificate"),
        (server.tls_url(""), "Is a directory"),
    ]:
        with pytest.raises(UsageError, match=f"{fault}.*ssl_ca_certs"):
            await make_trial(url).app.publish("t", {})


async def test_a_socket_timeout_shorter_than_a_blocking_read_is_no_outage(redis_url):
    broker = broker_for(f"{redis_url}?socket_timeout=0.45", BrokerOptions())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(broker.consumer(ORDERS, "a", 1).receive(), 0.7)
    await broker.close()


@pytest.mark.parametrize(
    ("scheme", "option"),
    [
        ("redis", "visibility_timeout=60"),
        ("redis", "retry=3"),
        ("redis", "wait_replicas=-1"),
        ("redis", "wait_replicas="),
        ("redis", "sentinel_password=x"),
        ("redis", "credential_provider=my.Provider"),
        ("redis", "ssl_cert_reqs=CERT_REQUIRED"),
        ("redis", "socket_timeout=soon"),
        ("redis", "socket_timeout=0"),
        ("redis", "max_connections=-1"),
        ("redis", "encoding=klingon"),
        ("rediss", "ssl_cert_reqs=maybe"),
        ("rediss", "ssl=false"),
    ],
)
def test_any_other_option_is_named(scheme, option):
    name = option.partition("=")[0]
    with pytest.raises(UsageError, match=rf"""['"]{name}['"].*Correct the URL"""):
        broker_for(f"{scheme}://{LOOPBACK}/0?{option}", BrokerOptions())


async def test_a_wrong_option_ends_a_command_with_one_line(processes, redis_url):
    url = f"{redis_url.replace('redis:', 'rediss:')}?ssl_cert_reqs=maybe"
    worker = processes.semel("run", REFERENCE, SEMEL_BROKER=url, SEMEL_STORE=redis_url)
    assert await worker.exited() == 2
    [line] = worker.log.splitlines()
    assert "'ssl_cert_reqs'" in line
