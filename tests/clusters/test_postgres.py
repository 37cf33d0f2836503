"""Real workers and stores through failovers of PostgreSQL, silent connections and scarce ones."""

import asyncio
import itertools
import logging
import os
import resource
import socket
import time
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import asyncpg
import psycopg
import psycopg2
import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession

from semel.dedupe import store_for
from semel.dedupe.model import ClaimRefusal, Commit, Fenced, StoreOptions
from semel.dedupe.postgres import pools
from semel.drivers.reconnect import Reconnector
from semel.errors import Unavailable
from tests.conftest import _running
from tests.dedupe.cast import HOUR, Worker, cancel, fetch, request
from tests.servers.ports import LOOPBACK, reserved_port
from tests.servers.postgres_cluster import PostgresCluster
from tests.servers.server import PASSWORD, USER
from tests.waiting import eventually

LEASE = 2
TOPICS = "staged", "direct", "session", "ordered"
WAITING_FOR_STANDBY = "from pg_stat_activity where wait_event = 'SyncRep'"


@pytest.fixture(scope="module")
def _cluster():
    with _running(PostgresCluster()) as cluster:
        yield cluster


@pytest.fixture
async def cluster(_cluster):
    _cluster.heal()
    async with connected(_cluster.primary.shop_url) as connection:
        await connection.execute("drop schema if exists semel cascade; drop table if exists ledger")
    return _cluster


@pytest.fixture
async def connect():
    stores = []

    def connect(url, **options):
        stores.append(store_for(url, StoreOptions("shop", **{"lease": LEASE} | options)))
        return stores[-1]

    yield connect
    for store in stores:
        await store.close()


@asynccontextmanager
async def connected(url):
    connection = await asyncpg.connect(url)
    try:
        yield connection
    finally:
        connection.terminate()


def url_of(*ports):
    hosts = ",".join(f"{LOOPBACK}:{port}" for port in ports)
    return f"postgresql://{USER}:{PASSWORD}@{hosts}/shop"


@asynccontextmanager
async def busy(trial):
    """Keep each way of writing busy. Gives a function that waits until all of them go on."""
    sent, attempts, in_order, stop = [], set(), {}, asyncio.Event()

    @trial.app.handler("staged")
    async def staged(id, ctx):
        attempts.add(ctx.attempt)
        trial.book(ctx, id)

    @trial.app.handler("direct")
    async def direct(id, ctx):
        attempts.add(ctx.attempt)
        await ctx.db.execute("insert into ledger select $1 from pg_sleep(0.05)", id)

    @trial.app.handler("session")
    async def session(id, ctx, session: AsyncSession):
        attempts.add(ctx.attempt)
        await session.execute(text("insert into ledger values (:id)"), {"id": id})
        await asyncio.sleep(0.05)

    @trial.app.handler("ordered", order_by=lambda _: "key")
    async def ordered(id, ctx):
        in_order[id] = None
        await staged(id, ctx)

    async def produce():
        for batch in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            for topic in TOPICS:
                await trial.app.publish(topic, id := f"{batch:05}-{topic}", id=id)
                sent.append(id)
            await asyncio.sleep(0.1)

    def booked():
        return Reconnector("test's store").call(trial.ledger)

    async def goes_on():
        began, done = time.monotonic(), trial.tally()["done"]
        await eventually(lambda: trial.tally()["done"] > done + len(TOPICS))
        took, so_far = time.monotonic() - began, set(sent)

        async def has_caught_up():
            return set(await booked()) >= so_far

        await eventually(has_caught_up)
        return took

    async with trial.app, trial.running(lease=LEASE):
        trial.store = connection = store_for(trial.url, StoreOptions("shop", lease=LEASE))
        producer = asyncio.create_task(produce())
        try:
            await goes_on()
            yield goes_on
            stop.set()
            await producer

            async def is_booked():
                return set(await booked()) >= set(sent)

            await eventually(is_booked)
            assert (await booked(), await trial.dead_letters()) == (sorted(sent), [])
        finally:
            producer.cancel()
            await connection.close()
    assert (attempts, list(in_order)) == ({1}, sorted(in_order))


@pytest.fixture
def trial_on(make_trial):
    def make(url, **options):
        trial = make_trial(store=url, **options)
        trial.url = url
        return trial

    return make


@pytest.mark.parametrize(
    "faults",
    [PostgresCluster.faults, pytest.param(PostgresCluster.faults * 3, marks=pytest.mark.slow)],
    ids=["short", "long"],
)
async def test_work_outlasts_failovers(faults, cluster, trial_on):
    async with busy(trial_on(cluster.url)) as goes_on:
        for fault in faults:
            await asyncio.to_thread(cluster.heal)
            await asyncio.to_thread(cluster.fail_over, fault)
            took = await goes_on()
            print(f"work went on {took:.2f} s after {fault}")
            assert took < 5


@pytest.mark.parametrize("fault", ["silence", pytest.param("planned", marks=pytest.mark.slow)])
async def test_work_follows_a_name_that_moves(fault, cluster, proxy, trial_on):
    name = proxy(cluster.primary.shop_url)
    async with busy(trial_on(name.url)) as goes_on:
        await asyncio.to_thread(cluster.fail_over, fault)
        name.point_at(cluster.primary.shop_url)
        took = await goes_on()
        print(f"work went on after {took:.2f} s")
        assert took < 5


@pytest.mark.slow
async def test_work_leaves_an_old_primary_that_stays_up_read_only(cluster, trial_on):
    """The test's own store only reads, as a dashboard does, and must follow too."""
    old = cluster.primary
    try:
        async with busy(trial_on(cluster.url)) as goes_on:
            await asyncio.to_thread(cluster.demote)
            assert await goes_on() < 5
    finally:
        old.kill()


@pytest.mark.parametrize("server", ["postgres", pytest.param("pgbouncer", marks=pytest.mark.slow)])
async def test_work_goes_on_when_all_connections_go_silent(
    server, request, proxy, trial_on, caplog
):
    caplog.set_level(logging.INFO, "semel")
    network = proxy(request.getfixturevalue(f"{server}_url"))
    async with busy(trial_on(network.url)) as goes_on:
        network.silence()
        await asyncio.sleep(0.2)  # for the outcomes that were on their way
        took = await goes_on()
        print(f"work went on after {took:.2f} s")
        assert took < 2 * LEASE
    assert "its connection has gone silent" in caplog.text


async def test_idle_connections_that_were_forgotten_cost_one_request(postgres_url, proxy, connect):
    network = proxy(postgres_url)
    store = connect(network.url, lease=1)
    await store.migrate()
    await asyncio.gather(*(store.now() for _ in range(20)), fetch(store, "select"))
    network.silence()
    with pytest.raises(Unavailable, match="gone silent"):
        await asyncio.wait_for(store.now(), 2)
    assert await store.now()
    assert await fetch(store, "select 1") == [(1,)]


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
async def test_a_transaction_that_goes_silent_within_a_statement_frees_its_locks(
    server, request, proxy, connect
):
    """The server's limit on idle transactions does not count that as idle."""
    url = request.getfixturevalue(f"{server}_url")
    network = proxy(url)
    database = connect(network.url, lease=1)._db
    with pytest.raises(Unavailable, match="gone silent"):
        async with database.transaction(setup="select pg_advisory_xact_lock(1)") as connection:
            await connection.execute("set local idle_in_transaction_session_timeout = 0")
            network.silence()
            await connection.execute("select")
    async with connected(url) as other:
        await other.execute("select pg_advisory_xact_lock(1)", timeout=5)


async def test_a_timeout_on_a_silent_connection_spends_no_attempt(postgres_url, proxy, make_trial):
    network, attempts = proxy(postgres_url), []
    trial = make_trial(store=network.url)

    @trial.app.handler("t", timeout=0.3)
    async def handle(payload, ctx):
        await ctx.db.execute("lock table ledger")  # which the silent session must be made to free
        attempts.append(ctx.attempt)
        if len(attempts) == 1:
            network.silence()
        await ctx.db.execute("insert into ledger values ('m')")

    await trial.app.publish("t", {}, id="m")
    await trial.drain(lease=LEASE)
    assert (set(attempts), await trial.ledger()) == ({1}, ["m"])


@pytest.mark.parametrize("server", ["postgres", "pgbouncer"])
async def test_a_slow_statement_is_not_taken_for_silence(server, request, connect):
    store = connect(request.getfixturevalue(f"{server}_url"), lease=0.5)
    await store.migrate()
    slow = "select 1 from pg_sleep(1)"
    both = await asyncio.gather(fetch(store, slow), store.effects.execute(slow, ()))
    assert both == [[(1,)], None]


async def test_nor_is_it_under_a_role_that_cannot_see_the_session(postgres_url, connect):
    await connect(postgres_url).migrate()
    store = connect(f"{postgres_url}?role=pg_read_all_data", lease=0.5)
    assert await fetch(store, "select 1 from pg_sleep(1)") == [(1,)]


async def test_the_primary_is_found_behind_hosts_that_are_down_silent_or_standbys(cluster, connect):
    with reserved_port() as down, socket.create_server((LOOPBACK, 0)) as listener:
        others = down, listener.getsockname()[1], cluster.standby.port
        await asyncio.wait_for(connect(url_of(*others, cluster.primary.port)).migrate(), LEASE)
        with pytest.raises(Unavailable) as caught:
            await connect(f"{url_of(*others)}?connect_timeout=1").now()
    assert f"{others[1]}: no answer in time" in str(caught.value)
    assert f"{others[2]}: it is a standby" in str(caught.value)
    assert f"{down}: " in str(caught.value)


@pytest.mark.parametrize("ending", ["cancel", "terminate", "give up"])
async def test_nothing_is_confirmed_that_the_synchronous_standby_lacks(ending, cluster, connect):
    store = connect(f"{cluster.url}?client_min_messages=error")
    await store.migrate()
    worker = await Worker(store).join()
    commit = Commit(await worker.claim("m"), HOUR)
    await asyncio.to_thread(cluster.lag)
    async with connected(cluster.primary.shop_url) as admin:

        async def waiting(count):
            async def is_so():
                return await admin.fetchval(f"select count(*) {WAITING_FOR_STANDBY}") == count

            await eventually(is_so)

        committing = asyncio.create_task(store.effects.commit([commit]))
        await waiting(1)
        if ending == "give up":
            assert await cancel(committing) is None
        else:
            await admin.execute(f"select pg_{ending}_backend(pid) {WAITING_FOR_STANDBY}")
            with pytest.raises(Unavailable):
                await committing
        await waiting(0)
        assert await admin.fetchval("select state from semel.records") == "done"

        # It shows, so each answer that lets a worker acknowledge must wait for the standby too.
        # A commit that is sent again is fenced, and its worker then claims again.
        assert list(map(type, await store.effects.commit([commit]))) == [Fenced]
        for ask in (lambda: worker.claim("m"), lambda: store.ordering.enqueue([request("m")])):
            asking = asyncio.create_task(ask())
            await waiting(1)
            assert await cancel(asking) is None
            await waiting(0)
    await asyncio.to_thread(cluster.heal)
    assert await worker.claim("m") is ClaimRefusal.DUPLICATE


@pytest.mark.slow
@pytest.mark.parametrize("driver", [psycopg, psycopg2], ids=["psycopg", "psycopg2"])
async def test_guest_does_not_count_a_commit_that_the_standby_lacks(driver, cluster, connect):
    store = connect(cluster.url)
    await store.migrate()
    worker, guest = await Worker(store).join(), store.effects.guest()
    commit = Commit(await worker.claim("m"), HOUR)
    await asyncio.to_thread(cluster.lag)
    quiet = "-c client_min_messages=error"
    with closing(driver.connect(cluster.primary.shop_url, options=quiet)) as own:
        guest.enter(own)
        committing = asyncio.create_task(asyncio.to_thread(guest.finish, own, commit))
        async with connected(cluster.primary.shop_url) as admin:
            await eventually(
                lambda: admin.fetchval(f"select pg_cancel_backend(pid) {WAITING_FOR_STANDBY}")
            )
        with pytest.raises(Unavailable):
            await committing


async def test_doctor_says_what_a_failover_could_lose(cluster, connect):
    async def says(url, words):
        async def is_so():
            return [words in one for one in await connect(url).diagnose()] == [True]

        await eventually(is_so)

    assert await connect(cluster.url).diagnose() == []
    await says(f"{cluster.url}?synchronous_commit=local", "?synchronous_commit=on")
    await says(cluster.standby.shop_url, "is a standby")
    cluster.primary.set("synchronous_standby_names", "")
    await says(cluster.url, "asynchronous, so a failover can lose")
    await says(f"{cluster.url}?role=pg_read_all_data", "asynchronous, so a failover can lose")
    cluster.primary.set("synchronous_standby_names", "absent")
    await says(cluster.url, "every commit waits")


async def test_an_idle_store_gives_its_connections_back(postgres_url, connect, monkeypatch):
    monkeypatch.setattr(pools, "_TICK", 0.05)
    monkeypatch.setattr(pools, "_SPARE_IDLES", 0.5)
    store = connect(postgres_url, pool_size=5)
    await store.migrate()
    await asyncio.gather(*(fetch(store, "select pg_sleep(0.1)") for _ in range(15)))
    mine = "application_name like 'semel %' and datname = current_database()"
    async with connected(postgres_url) as admin:

        async def holds(*counts):
            held = await admin.fetchval(f"select count(*) from pg_stat_activity where {mine}")
            return held in counts

        assert await holds(*range(3, 5 + 2))
        await eventually(lambda: holds(2))


async def test_a_new_connection_need_not_look_up_types(postgres_url, connect, monkeypatch):
    monkeypatch.delattr(asyncpg.Connection, "_introspect_types")
    store = connect(postgres_url)
    await store.migrate()
    worker = await Worker(store).join()
    await worker.finish("done")
    assert (await worker.fail("dead")).state == "dead"


async def test_a_connection_limit_slows_work_and_is_named_once(
    postgres, postgres_url, connect, caplog
):
    database = urlsplit(postgres_url).path[1:]
    postgres.execute(f"create role {database} login password '{PASSWORD}' connection limit 3")
    postgres.execute(f"alter database {database} owner to {database}")
    store = connect(postgres_url.replace(USER, database, 1))
    await store.migrate()
    await crowd(store)
    [warning] = caplog.messages
    assert "max_connections" in warning


async def test_so_does_a_limit_of_open_files(postgres_url, connect, caplog):
    store = connect(postgres_url)
    await store.migrate()
    await fetch(store, "select")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    free = [os.open(os.devnull, os.O_RDONLY) for _ in range(3)]
    for descriptor in free:
        os.close(descriptor)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(free) + 1, limits[1]))
    try:
        await crowd(store)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    [warning] = caplog.messages
    assert "ulimit -n" in warning


async def crowd(store):
    """Want more connections than there are, for handlers and for semel's own statements."""
    handlers = [fetch(store, "select 1 from pg_sleep(0.01)") for _ in range(30)]
    answers = await asyncio.gather(*handlers, *(store.now() for _ in range(30)))
    assert answers[:30] == [[(1,)]] * 30
