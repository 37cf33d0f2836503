"""Each error of PostgreSQL is an outage, a matter of configuration, or one message's."""

import asyncio
import re
import time
import uuid
from pathlib import Path

import asyncpg
import pytest

from semel import Retry
from semel.dedupe.model import Commit
from semel.dedupe.postgres.ordering import PostgresOrdering
from semel.errors import Unavailable, UsageError
from tests.dedupe import cast
from tests.dedupe.cast import HOUR, Worker, dead_letters, find
from tests.servers import Postgres
from tests.servers.server import PASSWORD, USER
from tests.waiting import eventually

also_pooled = pytest.mark.parametrize("store_url", ["postgres", "pgbouncer"], indirect=True)

APP = """
from semel import App

app = App("shop")

@app.handler("t")
async def book(payload, ctx):
    ctx.stage("select 1")
"""


@pytest.fixture
def store_url(request):
    return request.getfixturevalue(f"{getattr(request, 'param', 'postgres')}_url")


@pytest.fixture
async def admin(postgres, store_url):
    """A direct connection, made before any setting is changed."""
    connection = await asyncpg.connect(postgres.url, database=store_url.rpartition("/")[2])
    yield connection
    await connection.close()


@pytest.fixture
def configure(admin, store_url):
    database = store_url.rpartition("/")[2]
    return lambda setting: admin.execute(f"alter database {database} set {setting}")


@pytest.fixture
async def role(store, admin, store_url):
    """The name and URL of a role that has the documented rights, and no others."""
    name = f"role_{uuid.uuid4().hex}"
    await admin.execute(f"""
        create role {name} login password '{PASSWORD}';
        grant usage on schema semel to {name};
        grant select, insert, update, delete on all tables in schema semel to {name};
        grant usage, create on schema public to {name}""")
    return name, store_url.replace(f"//{USER}:", f"//{name}:")


def test_every_sqlstate_and_every_error_of_the_driver_has_a_kind():
    from semel.dedupe.postgres.faults import kind_of

    classes = [getattr(asyncpg.exceptions, name) for name in asyncpg.exceptions.__all__]
    errors = [one("words") for one in classes if issubclass(one, Exception)]
    program = Postgres.program() or Path()
    for listing in [
        *Path("/usr/share/postgresql").glob("*/errcodes.txt"),
        *program.parent.parent.glob("share/**/errcodes.txt"),
    ]:
        codes = re.findall(r"^(\w{5}) +E ", listing.read_text(), re.MULTILINE)
        assert len(codes) > 200
        errors += [asyncpg.PostgresError.new({"C": code, "M": "words"}) for code in codes]
    unlisted = {
        getattr(error, "sqlstate", None) or type(error).__name__
        for error in errors
        if not kind_of(error) and not isinstance(error, Warning)
    }
    bases = {"PostgresError", "FatalPostgresError", "UnknownPostgresError", "InternalClientError"}
    assert {one for one in unlisted if not re.match("0[012]", one)} == bases  # 0x are no errors


@pytest.mark.parametrize("setting", ["lock_timeout", "statement_timeout"])
async def test_worker_outlasts_a_lock_on_its_records(
    setting, store, store_url, admin, configure, processes, tmp_path
):
    await configure(f"{setting} = '1s'")
    (tmp_path / "shop.py").write_text(APP)
    urls = {"SEMEL_STORE": store_url, "SEMEL_BROKER": f"sqlite:///{tmp_path}/broker.db"}
    worker = processes.semel("run", "shop:app", **urls)
    await worker.logged("is running")
    async with admin.transaction():
        await admin.execute("lock semel.records")
        await worker.logged(f"canceling statement due to {setting.replace('_', ' ')}")
    await worker.logged("the store is back")
    assert worker.running and "Traceback" not in worker.log


@also_pooled
@pytest.mark.parametrize("way", ["next statement", "driver", "commit", "blocked loop"])
async def test_handler_that_idles_past_the_servers_limit_spends_attempts(
    way, store_url, admin, make_trial
):
    trial = make_trial(store=store_url, retry=Retry(2, first=0))

    @trial.app.handler("t")
    async def book(payload, ctx):
        await ctx.db.execute("insert into ledger values ('lost')")
        connection = await ctx.db.connection() if way == "driver" else ctx.db
        pid = await connection.fetchval(
            "select pg_backend_pid(), set_config('idle_in_transaction_session_timeout', '50', true)"
        )
        if way == "blocked loop":
            time.sleep(0.5)
            return
        ended = "select not exists (select from pg_stat_activity where pid = $1)"
        await eventually(lambda: admin.fetchval(ended, pid))
        if way != "commit":
            await connection.execute("select 1")

    await asyncio.wait_for(trial.deliver(), 30)
    [letter] = await trial.dead_letters()
    assert (letter.attempts, await trial.ledger()) == (2, [])
    assert "idle_in_transaction_session_timeout" in letter.error


@pytest.mark.parametrize("setting", ["statement_timeout", "transaction_timeout"])
async def test_handler_that_runs_past_the_servers_limit_spends_attempts(
    setting, store_url, admin, make_trial
):
    if not await admin.fetchval("select current_setting($1, true)", setting):
        pytest.skip(f"this PostgreSQL has no {setting}")
    trial = make_trial(store=store_url, retry=Retry(2, first=0))

    @trial.app.handler("t")
    async def book(payload, ctx):
        await ctx.db.execute(f"set local {setting} = 200; select pg_sleep(60)")

    await asyncio.wait_for(trial.deliver(), 30)
    [letter] = await trial.dead_letters()
    assert letter.attempts == 2 and f"server's {setting}" in letter.error


async def test_session_that_an_operator_ends_is_an_outage_in_the_servers_words(store, admin):
    transaction = await store.effects.begin()
    pid = await transaction.fetchval("select pg_backend_pid()", ())
    await admin.execute("select pg_terminate_backend($1, 30000)", pid)
    with pytest.raises(Unavailable, match="due to administrator command"):
        await transaction.execute("select 1", ())


async def test_handlers_lock_timeout_is_an_outage_that_it_may_catch(store, worker, ledger, admin):
    transaction = await store.effects.begin()
    await transaction.execute("savepoint s", ())
    async with admin.transaction():
        await admin.execute("lock ledger")
        with pytest.raises(asyncpg.LockNotAvailableError) as caught:
            await transaction.execute("lock ledger nowait", ())
    assert isinstance(caught.value, Unavailable)
    await transaction.execute("rollback to s", ())
    await transaction.commit(Commit(await worker.claim("m"), HOUR, [ledger.add("a")]))
    assert await ledger.balances() == {"a": 1}


async def test_fence_that_times_out_is_no_fault_of_the_handler(store, worker, admin):
    commit = Commit(await worker.claim("m"), HOUR)
    transaction = await store.effects.begin()
    await transaction.execute("set local statement_timeout = 200", ())
    async with admin.transaction():
        await admin.execute("lock semel.records")
        with pytest.raises(Unavailable, match="statement timeout"):
            await transaction.commit(commit)


async def test_unlisted_error_of_semels_own_statement_keeps_its_cause(worker, admin):
    await admin.execute("alter table semel.records add check (attempts < 0)")
    with pytest.raises(Unavailable, match="23514") as caught:
        await worker.claim("m")
    assert type(caught.value).__name__ == "UnknownError"
    assert isinstance(caught.value.__cause__, asyncpg.CheckViolationError)


async def test_dropped_schema_is_a_matter_of_configuration(store, worker, admin):
    await admin.execute("drop schema semel cascade")
    for request in (
        lambda: worker.claim("m"),
        lambda: store.workers.beat(worker.id),
        lambda: store.records.purge(1),
        lambda: store.outbox.take(1, 1),
        store.effects.begin,
    ):
        with pytest.raises(UsageError, match="semel setup"):
            await request()


@pytest.mark.parametrize("live", [False, True], ids=["staged", "live"])
async def test_right_that_semel_lacks_ends_the_worker_and_one_that_a_handler_lacks_does_not(
    live, role, admin, make_trial
):
    name, url = role
    await admin.execute("create table public.private (n integer)")
    trial = make_trial(store=url, retry=Retry(1))

    @trial.app.handler("t")
    async def book(payload, ctx):
        if live:
            await ctx.db.execute("select 1")
        if ctx.message.id == "private":
            ctx.stage("insert into private values (1)")
        ctx.publish("elsewhere", {})

    await trial.deliver("private")
    await admin.execute(f"revoke insert on semel.outbox from {name}")
    with pytest.raises(UsageError, match=r"permission denied for table outbox.*grant"):
        await trial.deliver("innocent")
    assert [letter.message_id for letter in await trial.dead_letters()] == ["private"]


async def test_login_that_worked_is_given_time_and_then_costs_no_message(
    role, admin, connect, store, monkeypatch
):
    name, url = role
    worker = await Worker(connect(url)).join()
    await admin.execute(f"alter role {name} password 'changed'")
    with pytest.raises(Unavailable, match="password authentication failed") as passing:
        await worker.store.effects.begin()
    assert "unavailable" not in str(passing.value)

    async def refusal():
        with pytest.raises((Unavailable, UsageError)) as caught:
            await worker.store.effects.begin()
        return isinstance(caught.value, UsageError)

    monkeypatch.setattr("semel.dedupe.postgres.database._REFUSALS_PASS", 1)
    await eventually(refusal)
    with pytest.raises(UsageError, match="password"):  # on a connection that is still open
        await worker.fail("m")
    assert await find(store, "m") is None


@also_pooled
async def test_unknown_database_is_refused_behind_a_pooler_too(store_url, connect):
    with pytest.raises(UsageError, match="does not exist"):
        await connect(store_url + "_typo").migrate()


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
async def test_database_holds_any_error_or_is_refused_at_start_up(
    encoding, postgres, store_url, admin, connect
):
    url = f"{store_url}_2"
    name = url.rpartition("/")[2]
    await admin.execute(f"create database {name} encoding '{encoding}' template template0")
    store = connect(url)
    try:
        if encoding == "LATIN1":
            with pytest.raises(UsageError, match=r"LATIN1.*UTF8"):
                await store.migrate()
            assert "LATIN1" in (await store.diagnose())[0]
        else:
            await store.migrate()
            await (await Worker(store).join()).fail("m", error="no 🍕" * 500)
            assert [letter.error for letter in await dead_letters(store)] == ["no 🍕" * 500]
    finally:
        postgres.drop(url)


async def test_roles_isolation_and_search_path_fail_no_request(store, connect, admin, configure):
    await configure("default_transaction_isolation = serializable")
    await configure("search_path = ''")
    worker = await Worker(connect()).join()
    async with admin.transaction():
        await admin.execute("update semel.workers set pid = 1")
        beat = asyncio.create_task(worker.store.workers.beat(worker.id))
        await eventually(lambda: admin.fetchval("select count(*) from pg_locks where not granted"))
    assert await beat
    await worker.finish("m")


async def test_workers_that_start_together_take_turns_past_a_lock_timeout(connect, configure):
    await configure("lock_timeout = 50")
    slow = """do $$ begin
        assert current_setting('lock_timeout') = '50ms'; perform pg_sleep(0.4);
    end $$"""
    await asyncio.gather(*(connect().effects.execute(slow, ()) for _ in range(2)))


async def test_wait_for_a_pooled_connection_ends(store, admin, monkeypatch):
    from semel.dedupe.postgres import database

    async with admin.transaction():
        await admin.execute("lock semel.workers")
        holders = asyncio.gather(*(store.workers.members() for _ in range(4)))
        waiting = "select count(*) = 4 from pg_locks where not granted"
        await eventually(lambda: admin.fetchval(waiting))
        monkeypatch.setitem(database._DEADLINES, "control", 0.1)
        with pytest.raises(Unavailable, match="no answer in time"):
            await store.now()
    await holders


async def test_worker_that_stalls_with_the_ordering_lock_meets_an_outage(
    store, connect, monkeypatch
):
    async def lock_and_stall(*args):
        await lock(*args)
        await asyncio.sleep(0.6)

    await store.ordering.enqueue([cast.request("m", ordering_key="a")])
    [claim] = await (await Worker(store).join()).take()
    lock = PostgresOrdering.lock
    monkeypatch.setattr(PostgresOrdering, "lock", lock_and_stall)
    transaction = await connect(lease=0.3).effects.begin()
    with pytest.raises(Unavailable):
        await transaction.commit(Commit(claim, HOUR))
    with pytest.raises(Unavailable):
        await transaction.rollback()
