import asyncio
from contextlib import suppress
from functools import partial

import asyncpg
import pytest

from semel.dedupe.model import ClaimRefusal, Commit, Fenced, TransactionEnded
from semel.dedupe.postgres.pipeline import Pipeline
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import HOUR, Worker, cancel, fetch, find, ids, outgoing
from tests.servers.server import PASSWORD
from tests.waiting import eventually

direct = pytest.mark.parametrize("store_url", ["postgres"], indirect=True)


@pytest.fixture(params=["postgres", "pgbouncer"])
def store_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
async def admin(store_url):
    connection = await asyncpg.connect(store_url, statement_cache_size=0)
    yield connection
    await connection.close()


@pytest.fixture
async def commit(worker):
    return Commit(await worker.claim("m"), HOUR)


async def until_blocked(admin, count=1):
    async def blocked():
        sql = """select count(*) from pg_locks where not granted
            and pid in (select pg_stat_get_backend_pid(id) from pg_stat_get_backend_idset() id)"""
        await admin.execute("select pg_stat_clear_snapshot()")
        return await admin.fetchval(sql) >= count

    await eventually(blocked)


async def test_swallowed_error_does_not_pass_for_a_commit(store, commit, ledger):
    transaction = await store.effects.begin()
    await transaction.execute(*ledger.add("a"))
    with pytest.raises(asyncpg.NotNullViolationError):
        await transaction.execute(*ledger.broken())
    with pytest.raises(UsageError, match="savepoint"):
        await transaction.commit(commit)
    await transaction.rollback()
    assert await ledger.balances() == {}
    assert (await find(store, "m")).state == "running"


@pytest.mark.parametrize("text", ["commit; begin", "commit and chain", "rollback and chain"])
async def test_handler_cannot_swap_its_transaction_for_another(store, commit, ledger, text):
    transaction = await store.effects.begin()
    await transaction.execute(*ledger.add("a"))
    with suppress(TransactionEnded):
        await transaction.connection().execute(text)
    with pytest.raises(TransactionEnded):
        await transaction.commit(commit)
    with pytest.raises(TransactionEnded):
        await transaction.rollback()
    assert await ledger.balances() == {}
    assert (await find(store, "m")).state == "running"


@pytest.mark.parametrize(
    "texts",
    [
        ["select 1; rollback; {write}"],
        ["select ';', $a$ ' $a$, E'\\''; /* ; */ ABORT; {write}"],
        ["rollback", "{write}"],
        ["commit", "{write}"],
        ["rollback and chain", "{write}", "commit"],
        ["{write}; close all; end"],
        ["prepare transaction 'x'", "{write}"],
    ],
    ids=lambda texts: texts[0][:20],
)
async def test_no_write_stays_when_a_handler_ends_its_transaction(store, ledger, texts):
    for raw in (False, True):
        transaction = await store.effects.begin()
        execute = transaction.connection().execute if raw else partial(transaction.execute, args=())
        for text in texts:
            with suppress(TransactionEnded, asyncpg.PostgresError):
                await execute(text.format(write="insert into ledger values ('a', 1)"))
        with pytest.raises(TransactionEnded):
            await transaction.rollback()
        assert await ledger.balances() == {}


async def test_words_that_only_look_like_a_commit_are_sent(store, commit, ledger):
    transaction = await store.effects.begin()
    await transaction.connection().execute("""
        savepoint s; rollback to s; -- ; commit
        do $$ begin perform 1; end $$;
        create function f() returns int begin atomic select 1; end;
        insert into ledger select '; rollback' as "; end", f()""")
    await transaction.commit(commit)
    assert await ledger.balances() == {"; rollback": 1}


async def test_drivers_own_transaction_block_is_a_savepoint(connect, commit, ledger):
    store = connect(pool_size=1)
    for ending in ("rollback", "commit"):
        transaction = await store.effects.begin()
        connection = transaction.connection()
        async with connection.transaction():
            await connection.execute("insert into ledger values ($1, 1)", ending)
        with pytest.raises(asyncpg.NotNullViolationError):
            async with connection.transaction():
                await connection.execute("insert into ledger values ('undone', 1)")
                await connection.execute(ledger.broken()[0])
        await (transaction.commit(commit) if ending == "commit" else transaction.rollback())
    assert await ledger.balances() == {"commit": 1}


@pytest.mark.parametrize("live", [False, True], ids=["staged", "live"])
@pytest.mark.parametrize(
    "setting",
    [
        "set search_path = nowhere",
        "select set_config('search_path', 'nowhere', false)",
        "create temporary table ledger (account text primary key, cents bigint)",
    ],
    ids=["set", "set_config", "temporary"],
)
async def test_handlers_setting_does_not_reach_other_messages(
    connect, worker, ledger, setting, live
):
    store = connect(pool_size=1)
    first, *others = await worker.claim_many(3)
    commits = [Commit(first, HOUR, [(setting, ())])]
    commits += [Commit(claim, HOUR, [ledger.add("a")]) for claim in others]
    if live:
        for commit in commits:
            await (await store.effects.begin()).commit(commit)
    else:
        assert await store.effects.commit(commits) == [None] * 3
    assert await ledger.balances() == {"a": 2}


@pytest.mark.parametrize("live", [False, True], ids=["staged", "live"])
async def test_handler_may_take_a_role_that_cannot_touch_records(connect, worker, ledger, live):
    store = connect(pool_size=1)
    first, second = await worker.claim_many(2)
    for commit in (
        Commit(first, HOUR, [("set role pg_monitor", ())], [outgoing("out")]),
        Commit(second, HOUR, [ledger.add("a")]),
    ):
        if live:
            await (await store.effects.begin()).commit(commit)
        else:
            assert await store.effects.commit([commit]) == [None]
    assert await ledger.balances() == {"a": 1}


async def test_check_of_deferred_constraints_leaves_immediate_ones_immediate(store, worker):
    tables = """
        create table a (id integer unique deferrable initially deferred);
        create table b (id integer unique deferrable initially immediate)"""
    await store.effects.execute(tables, ())
    first, second = await worker.claim_many(2)
    writes = [("insert into b values (1), (1)", ()), ("delete from b", ())]
    answers = await store.effects.commit([Commit(first, HOUR), Commit(second, HOUR, writes)])
    assert [type(answer) for answer in answers] == [type(None), asyncpg.UniqueViolationError]


async def test_deadlock_between_two_groups_fails_no_message(worker, rival, ledger, admin):
    async def commit(owner, first, second):
        claims = await owner.claim_many(3, prefix=first)
        writes = (
            ledger.add(first),
            ("select pg_advisory_xact_lock_shared(1)", ()),
            ledger.add(second),
        )
        commits = [Commit(c, HOUR, [write]) for c, write in zip(claims, writes, strict=True)]
        return await owner.store.effects.commit(commits)

    async with admin.transaction():
        await admin.execute("select pg_advisory_xact_lock(1)")
        both = asyncio.gather(commit(worker, "a", "b"), commit(rival, "b", "a"))
        await until_blocked(admin, 2)
    assert await both == [[None] * 3] * 2
    assert await ledger.balances() == {"a": 2, "b": 2}


async def test_deadlock_in_a_live_transaction_is_an_outage(store, worker, ledger):
    async def finish(transaction, claim, account):
        try:
            await transaction.commit(Commit(claim, HOUR, [ledger.add(account)]))
        finally:
            await transaction.rollback()

    claims = await worker.claim_many(2)
    transactions = [await store.effects.begin() for _ in claims]
    for transaction, account in zip(transactions, "ab", strict=True):
        await transaction.execute(*ledger.add(account))
    ends = await asyncio.gather(*map(finish, transactions, claims, "ba"), return_exceptions=True)
    assert {type(end) for end in ends} == {type(None), Unavailable}
    assert await ledger.balances() == {"a": 1, "b": 1}


async def test_reaped_workers_open_transaction_blocks_no_more(connect, worker, ledger, admin):
    process = "a host's very long näme " * 5
    stopped = await Worker(connect(process=process), process, lease=0.05).join()
    claim = await stopped.claim("m")
    transaction = await stopped.store.effects.begin()
    await transaction.execute(*ledger.add("a", 100))
    blocked = asyncio.create_task(worker.finish("n", writes=[ledger.add("a")]))
    await until_blocked(admin)
    await eventually(lambda: worker.store.workers.reap(1))
    await blocked
    with pytest.raises(Unavailable):
        await transaction.commit(Commit(claim, HOUR))
    assert await ledger.balances() == {"a": 1}


@direct
async def test_login_that_has_taken_a_role_ends_a_reaped_workers_transaction(
    store, store_url, connect, admin
):
    await admin.execute("""
        grant usage on schema semel to pg_read_all_settings;
        grant all on all tables in schema semel to pg_read_all_settings""")
    url = f"{store_url}?role=pg_read_all_settings"
    stopped = await Worker(connect(url, process="stopped"), "stopped", lease=0.05).join()
    transaction = await stopped.store.effects.begin()
    await transaction.execute("select pg_advisory_xact_lock(1)", ())
    reaper = connect(url)
    await eventually(lambda: reaper.workers.reap(1))
    await eventually(lambda: admin.fetchval("select pg_try_advisory_xact_lock(1)"))
    with suppress(Unavailable):
        await transaction.rollback()


async def test_worker_stalled_within_its_shared_commit_loses_its_locks_after_a_lease(
    connect, store, commit, ledger, monkeypatch
):
    flush, stalled = Pipeline._flush, asyncio.Event()

    async def stall_after_the_write(pipeline):
        has_write = any(b"locked" in request for request in pipeline._requests)
        await flush(pipeline)
        if has_write:
            stalled.set()
            await asyncio.Event().wait()

    monkeypatch.setattr(Pipeline, "_flush", stall_after_the_write)
    # A statement that must first be prepared makes a gap before the fence.
    writes = [ledger.add("locked"), ("select $1::integer", (1,))]
    committing = asyncio.create_task(
        connect(lease=2).effects.commit([Commit(commit.claim, None, writes)])
    )
    await stalled.wait()
    await store.effects.execute(*ledger.add("locked"))
    assert await ledger.balances() == {"locked": 1}
    await cancel(committing)


async def test_claim_waits_for_a_commit_that_is_still_landing(store, worker, commit, admin):
    await worker.die()
    heir = await Worker(store).join()
    async with admin.transaction():
        await admin.execute("update semel.records set state = 'done', owner = null, token = null")
        asking = asyncio.gather(heir.claim("m"), store.effects.commit([commit]))
        await until_blocked(admin, 2)
    seen, [answer] = await asking
    assert (seen, type(answer)) == (ClaimRefusal.DUPLICATE, Fenced)


async def test_take_spares_a_record_that_a_newcomer_took_during_it(worker, rival, admin):
    await rival.reschedule("m")
    await rival.take()
    await rival.die()
    # Whoever reads the workers now waits for a lock, with a snapshot already taken.
    await admin.execute("""
        alter table semel.workers rename to members;
        create view semel.workers as
        select * from semel.members where (select pg_advisory_xact_lock_shared(1)) is not null""")
    async with admin.transaction():
        await admin.execute("select pg_advisory_xact_lock(1)")
        taking = asyncio.create_task(worker.take())
        await until_blocked(admin)
        await admin.execute("""
            insert into semel.members
            select 'newcomer', app, process, session, host, pid, handlers, lease, seen_at, score
            from semel.members;
            update semel.records set owner = 'newcomer', token = 1""")
    assert await taking == []


async def test_claims_and_shared_commits_go_on_while_live_transactions_queue(connect, ledger):
    store = connect(pool_size=1)
    worker = await Worker(store).join()
    transaction = await store.effects.begin()
    queued = asyncio.create_task(store.effects.begin())
    await worker.finish("m", writes=[ledger.add("a")])
    assert not queued.done()
    await transaction.rollback()
    await (await queued).rollback()


@direct
async def test_plan_made_stale_by_ddl_is_not_the_messages_fault(connect, ledger):
    store = connect(pool_size=1)
    await fetch(store, "select * from ledger")
    await store.effects.execute("alter table ledger add note text", ())
    with suppress(Unavailable):
        await fetch(store, "select * from ledger")
    assert await fetch(store, "select * from ledger") == []


async def test_two_queries_at_once_are_the_handlers_fault(store):
    transaction = await store.effects.begin()
    queries = (transaction.fetchval("select 1", ()) for _ in range(2))
    first, second = await asyncio.gather(*queries, return_exceptions=True)
    assert (first, type(second)) == (1, asyncpg.InterfaceError)
    await transaction.rollback()


async def test_cancelled_statement_is_stopped_and_its_locks_are_freed(store, worker, ledger):
    transaction = await store.effects.begin()
    await transaction.execute(*ledger.add("a", 100))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(transaction.execute("select pg_sleep(3600)", ()), 0.2)
    await transaction.rollback()
    await worker.finish("m", writes=[ledger.add("a")])
    assert await ledger.balances() == {"a": 1}


@direct
async def test_server_that_takes_no_writes_is_unavailable(store_url, connect, commit, admin):
    database = store_url.rpartition("/")[2]
    await admin.execute(f"alter database {database} set default_transaction_read_only = on")
    with pytest.raises(Unavailable, match="takes writes"):
        await connect().effects.commit([commit])


@direct
async def test_unknown_database_is_the_users_mistake(store_url, connect):
    with pytest.raises(UsageError, match="does not exist") as refusal:
        await connect(store_url + "_typo").migrate()
    assert PASSWORD not in str(refusal.value)


async def test_wrong_password_is_the_users_mistake(store_url, connect):
    with pytest.raises(UsageError, match="password"):
        await connect(store_url.replace(PASSWORD, "hunter2")).migrate()


@direct
async def test_user_who_may_not_create_tables_is_told_what_to_do(store_url, connect):
    with pytest.raises(UsageError, match="semel setup"):
        await connect(f"{store_url}?role=pg_monitor").migrate()


@direct
async def test_diagnose_names_a_setting_that_loses_commits(store_url, connect):
    [finding] = await connect(f"{store_url}?synchronous_commit=off").diagnose()
    assert "Set synchronous_commit = on" in finding


async def test_url_may_carry_the_usual_pgbouncer_advice(store_url, store, connect):
    assert await connect(f"{store_url}?statement_cache_size=0").workers.members() == []


@direct
async def test_relay_that_lost_its_connection_looks_again(store, store_url, connect, proxy):
    network = proxy(store_url)
    outbox = connect(network.url).outbox
    await outbox.added()
    network.down()
    with pytest.raises(Unavailable):
        for _ in range(2):
            await outbox.added()
    network.up()
    await outbox.added()


async def test_look_at_what_came_due_lately_leaves_the_rest_to_a_full_one(store, worker):
    await worker.reschedule("old")
    await store.advance(60)
    await worker.reschedule("new")
    assert ids(await store.records.take(worker.claimant(), {"book": 9}, since=30)) == ["new"]
    assert ids(await worker.take()) == ["old"]
