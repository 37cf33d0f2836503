import asyncio
import os
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress
from decimal import Decimal
from pathlib import Path
from uuid import uuid4

import pytest

from semel.dedupe.model import Commit, Filter, TransactionEnded
from semel.errors import Unavailable, UsageError
from tests.dedupe.cast import HOUR, Worker, cancel, fetch, find, key
from tests.waiting import eventually

ENDLESS = "with recursive n(i) as (select 1 union all select i + 1 from n) select count(*) from n"


@pytest.fixture
def store_url(sqlite_url):
    return sqlite_url


@pytest.fixture
def path(sqlite_url):
    return Path(sqlite_url.removeprefix("sqlite:///"))


@pytest.fixture
def outsider(path):
    """A connection of another program."""
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        yield connection


@pytest.fixture
async def commit(worker):
    return Commit(await worker.claim("m"), HOUR)


async def is_pending(task, seconds=0.3):
    return not (await asyncio.wait([task], timeout=seconds))[0]


async def test_question_marks_bind_in_order_and_rows_have_names(store):
    [row] = await fetch(store, "select ? as a, ? as b, '$1' as c", 1, 2)
    assert isinstance(row, sqlite3.Row)
    assert dict(row) == {"a": 1, "b": 2, "c": "$1"}


async def test_postgres_cast_is_refused_with_the_remedy(store):
    with pytest.raises(UsageError, match=r"cast\(\$1 as type\)"):
        await fetch(store, "select $1::text", 1)


async def test_uuid_binds_as_text_and_a_decimal_is_refused_with_a_remedy(store):
    id = uuid4()
    assert tuple((await fetch(store, "select $1", id))[0]) == (str(id),)
    with pytest.raises(UsageError, match=r"no exact decimals. Pass whole cents"):
        await fetch(store, "select $1", Decimal("1.10"))


async def test_values_that_do_not_bind_fail_alone(store, worker, ledger):
    values = [Decimal(1), object(), 2**63, "\ud800", 5]
    claims = await worker.claim_many(5)
    commits = [Commit(c, HOUR, [ledger.add("a", v)]) for c, v in zip(claims, values, strict=True)]
    assert list(map(bool, await store.effects.commit(commits))) == [True] * 4 + [False]
    assert await ledger.balances() == {"a": 5}


@pytest.mark.parametrize("clause", ["rollback", "fail"])
async def test_staged_conflict_clause_reaches_no_other_message(store, worker, ledger, clause):
    claims = await worker.claim_many(3)
    commits = [Commit(claim, HOUR, [ledger.add("a")]) for claim in claims]
    write = f"insert or {clause} into ledger values ('b', 1), ('a', 1)", ()
    commits[1] = Commit(claims[1], HOUR, [write, ledger.add("c")])
    first, failed, last = await store.effects.commit(commits)
    assert (first, type(failed), last) == (None, sqlite3.IntegrityError, None)
    assert await ledger.balances() == {"a": 2}


def with_block(connection):
    with connection:
        pass


ENDINGS = {
    "commit": lambda c: c.commit(),
    "rollback": lambda c: c.rollback(),
    "close": lambda c: c.close(),
    "with": with_block,
    "isolation_level": lambda c: setattr(c, "isolation_level", None),
    "executescript": lambda c: c.executescript("select 1"),
    "cursor executescript": lambda c: c.cursor().executescript("select 1"),
    "cursor execute": lambda c: c.cursor().execute("\ufeff end transaction"),
    "or rollback": lambda c: c.execute("insert or rollback into ledger values ('a', 1)"),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_no_route_through_the_driver_ends_the_transaction(store, commit, ledger, ending):
    transaction = await store.effects.begin()
    connection = transaction.connection()
    insert = "insert into ledger values (?, 1)"
    connection.execute(insert, ("a",))
    with pytest.raises(TransactionEnded):
        ENDINGS[ending](connection)
    with pytest.raises(TransactionEnded):
        connection.execute(insert, ("after",))
    with pytest.raises(TransactionEnded):
        await transaction.commit(commit)
    with pytest.raises(TransactionEnded):
        await transaction.rollback()
    assert await ledger.balances() == {}


async def test_swallowed_error_undoes_only_its_statement(store, commit, ledger):
    transaction = await store.effects.begin()
    await transaction.execute(*ledger.add("a"))
    with pytest.raises(sqlite3.IntegrityError):
        await transaction.execute(*ledger.broken())
    await transaction.commit(commit)
    assert await ledger.balances() == {"a": 1}


async def test_handlers_settings_do_not_reach_other_messages(store, worker):
    with pytest.raises(UsageError, match=r"ctx\.db"):
        store.effects.check(("pragma recursive_triggers = on", ()))
    first, second = await worker.claim_many(2)
    transaction = await store.effects.begin()
    await transaction.execute("pragma recursive_triggers = on", ())
    await transaction.commit(Commit(first, HOUR))
    assert [tuple(row) for row in await fetch(store, "pragma recursive_triggers")] == [(0,)]
    transaction = await store.effects.begin()
    transaction.connection().row_factory = lambda cursor, row: {"changed": row}
    await transaction.commit(Commit(second, HOUR))
    assert isinstance((await fetch(store, "select 1"))[0], sqlite3.Row)


async def test_reads_need_no_write_lock(connect, worker, outsider):
    await worker.fail("dead")
    await worker.reschedule("waiting", delay=HOUR)
    await worker.finish("done")
    outsider.execute("begin immediate")
    store = connect()
    await store.migrate()
    assert len(await store.records.find([key("dead"), key("done")])) == 2
    assert len(await store.dead_letters.page(Filter(), None, 10)) == 1
    assert len(await store.dead_letters.summary(Filter())) == 1
    assert (await store.handlers.counts())["book"].waiting == 1
    assert await (await Worker(store).join()).take() == await store.outbox.take(10, 1) == []
    assert await store.records.purge(10) == (await store.outbox.counts()).size == 0


async def test_handlers_transaction_outwaits_a_write_that_makes_claims_unavailable(
    store, rival, commit, outsider
):
    outsider.execute("begin immediate")
    beginning = asyncio.create_task(store.effects.begin())
    with pytest.raises(Unavailable, match="long write"):
        await rival.claim("n")
    assert await is_pending(beginning)
    outsider.execute("commit")
    await (await beginning).commit(commit)
    assert (await find(store, "m")).state == "done"


async def test_wait_for_the_file_can_be_cancelled(store, worker, rival, outsider):
    outsider.execute("begin immediate")
    waits = [asyncio.create_task(store.effects.begin()) for _ in range(2)]
    assert await is_pending(waits[0])
    for task in reversed(waits):
        await cancel(task)
    outsider.execute("commit")
    await rival.finish("m")
    await worker.finish("n")


async def test_writers_of_one_process_go_first_come_first_served(store, worker):
    async def write(number):
        await (worker.claim(str(number)) if number % 2 else fetch(store, "select 1"))
        order.append(number)

    order = []
    await asyncio.gather(*map(write, range(20)))
    assert order == list(range(20))


async def test_rollback_stops_a_statement_that_was_cancelled(store, worker, ledger):
    transaction = await store.effects.begin()
    await transaction.execute(*ledger.add("a"))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(transaction.fetch(ENDLESS, ()), 0.1)
    await transaction.rollback()
    assert await ledger.balances() == {}


async def test_timed_out_thread_that_keeps_writing_has_no_effect(store, ledger):
    def write(connection):
        with suppress(sqlite3.ProgrammingError):
            while True:
                connection.execute("insert into ledger values (?, 1)", (uuid4().hex,))
                writing.set()

    for _ in range(20):
        writing = threading.Event()
        transaction = await store.effects.begin()
        thread = asyncio.create_task(asyncio.to_thread(write, transaction.connection()))
        await eventually(writing.is_set)
        await transaction.rollback()
        await thread
    assert await ledger.balances() == {}


HOG = """
import asyncio, sys
from semel.dedupe import store_for
from semel.dedupe.model import StoreOptions

async def hold(store):
    while True:
        transaction = await store.effects.begin()
        print(flush=True)
        await asyncio.sleep(0.05)
        await transaction.rollback()

async def main():
    store = store_for(sys.argv[1], StoreOptions("shop"))
    await asyncio.gather(hold(store), hold(store))

asyncio.run(main())
"""


async def test_two_processes_that_write_all_the_time_both_progress(store_url, worker):
    def turns_of_the_other():
        return len(hog.stdout.read() or b"")

    async def write(prefix):
        nonlocal ours, theirs
        while ours < 30 or theirs < 5:
            await worker.claim(f"{prefix}{ours}")
            ours, theirs = ours + 1, theirs + turns_of_the_other()

    ours = theirs = 0
    with subprocess.Popen([sys.executable, "-c", HOG, store_url], stdout=subprocess.PIPE) as hog:
        try:
            os.set_blocking(hog.stdout.fileno(), False)
            await eventually(turns_of_the_other)
            await asyncio.gather(*map(write, "abcd"))
            assert hog.poll() is None
        finally:
            hog.kill()


async def test_file_is_put_into_wal_beside_a_writer(connect, outsider):
    outsider.execute("create table theirs (a)")
    outsider.execute("begin immediate")
    migrating = asyncio.create_task(connect().migrate())
    assert await is_pending(migrating)
    outsider.execute("commit")
    await migrating
    outsider.execute("select * from semel_records")
    assert outsider.execute("pragma journal_mode").fetchone() == ("wal",)


async def test_every_name_of_the_file_sees_the_same_workers(connect, worker, path):
    path.with_name("link.db").symlink_to(path)
    linked = connect(f"sqlite:///{path.with_name('link.db')}")
    assert [member.id for member in await linked.workers.members()] == [worker.id]


@pytest.mark.parametrize("name", ["folder", "text", "text/below.db"])
async def test_file_that_cannot_be_a_store_is_the_users_mistake(connect, tmp_path, name):
    (tmp_path / "folder").mkdir()
    (tmp_path / "text").write_text("not a database\n" * 100)
    store = connect(f"sqlite:///{tmp_path / name}")
    for call in (store.migrate, store.diagnose, store.effects.begin, store.effects.begin):
        with pytest.raises(UsageError, match=name):
            await call()
    assert (tmp_path / "text").read_text() == "not a database\n" * 100


async def test_full_disk_is_an_outage_even_if_the_handler_hides_it(store, commit, ledger):
    transaction = await store.effects.begin()
    await transaction.execute("pragma max_page_count = 1", ())
    with pytest.raises(Unavailable, match="disk"):
        await transaction.execute("insert into ledger values (zeroblob(1000000), 1)", ())
    with pytest.raises(Unavailable):
        await transaction.commit(commit)
    with pytest.raises(Unavailable):
        await transaction.rollback()
