"""What a handler's transaction covers. The tests of one database share one worker."""

import asyncio

import pytest

from tests.django.conftest import project_on
from tests.waiting import eventually

SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("psycopg2", "pool", "pgbouncer")]


@pytest.fixture(scope="module", params=["sqlite", "psycopg", *SLOW])
def running(request, tmp_path_factory):
    with project_on(request.param, request, tmp_path_factory.mktemp("shop")) as project:
        asyncio.run(project.start())
        yield project


@pytest.fixture
def shop(running):
    before = len(running.worker.log)
    yield running
    print(running.worker.log[before:])


@pytest.fixture
def on_postgres(shop):
    if shop.is_sqlite:
        pytest.skip("SQLite has no connection to lose")
    return shop


async def test_orm_signals_ctx_and_outbox_commit_together_and_in_order(shop):
    tag, outcome = await shop.run("everything")
    assert outcome == "done"
    notes = await shop.settled(tag, 8)
    assert notes[:6] == ["staged 100%", "signal", "db", "copied", "nested", "last"]
    assert sorted(notes[6:]) == ["echo app", "echo ctx"]

    timer = "select 1 from semel_outbox where message_id = ?", f"timer-{tag}".encode()
    assert shop.query(*timer)
    assert await shop.outcome(await shop.send("cancel", tag=tag)) == "done"
    assert not shop.query(*timer)


async def test_rollback_of_a_nested_atomic_undoes_what_it_staged_and_published(shop):
    tag, outcome = await shop.run("undo_a_part")
    assert outcome == "done"
    await shop.settled(tag, 2)
    await shop.run("plain")
    assert shop.notes(tag) == ["before", "echo kept"]


async def test_on_commit_runs_after_the_commit_and_cannot_fail_the_message(shop):
    tag, outcome = await shop.run("callbacks")
    assert outcome == "done"
    assert await shop.settled(tag, 3) == ["orm", "callback", "echo callback"]
    assert f"message '{tag}': an on_commit callback failed" in shop.worker.log


@pytest.mark.parametrize(
    ("case", "error"),
    [
        ("everything_then_fail", "ValueError: too late"),
        ("set_rollback", "marked for rollback"),
        ("swallow_error", "marked for rollback"),
        ("break_foreign_key", "IntegrityError"),
        ("stage_nonsense", "nowhere"),
        ("commit_by_sql", "tried to end its transaction"),
        ("commit_by_driver", ""),
        ("roll_back_by_driver", "tried to end its transaction"),
        ("close_connection", "closed Django's connection"),
        ("leave_atomic_open", "left an atomic() block open"),
        ("write_to_other", "to database 'other' was refused"),
        ("write_in_thread", "from another thread was refused"),
        ("write_in_pool", "from another thread was refused"),
        ("write_in_step", "the ORM was used inside step 'call'"),
        ("await write_async", "from an async handler was refused"),
        ("retried -", "a wrapper ran the handler again"),
    ],
)
async def test_failed_attempt_leaves_nothing_and_names_its_cause(shop, case, error):
    tag, outcome = await shop.run(*reversed(case.split()))
    assert outcome != "done" and error in outcome
    assert (await shop.run("read_other"))[1] == "done"  # on a connection that is fit for use
    assert shop.notes(tag) == []
    assert not shop.query(
        "select 1 from semel_outbox where message_id = ?", f"timer-{tag}".encode()
    )


@pytest.mark.parametrize(
    ("case", "notes"),
    [
        ("allowed", ["other has 1"]),
        ("read_in_step", ["orm", "step saw orm"]),
        ("await read_async", ["echo 0"]),
        ("await allowed_async", ["async"]),
    ],
)
async def test_reads_and_allowed_writes_pass(shop, case, notes):
    tag, outcome = await shop.run(*reversed(case.split()))
    assert (outcome, await shop.settled(tag, len(notes))) == ("done", notes)


async def test_ordered_batch_commits_all_but_its_bad_member(shop):
    async with shop.producer as producer:
        for number, note in enumerate([*"0123456", "bad"]):
            payload = {"tag": "batch", "note": note, "key": note == "bad"}
            await producer.publish("batch", payload | {"key": str(payload["key"])}, id=f"b{number}")
    assert "a bad member" in await shop.outcome("b7")
    assert await shop.settled("batch", 7) == list("0123456")


async def test_schedule_writes_through_the_orm(shop):
    assert await shop.settled("tick", 1)


async def test_timeout_ends_the_transaction_under_its_thread(shop):
    tags = [await shop.send(case, "hurry") for case in ("hang", "hang_in_query")]
    for tag in tags:
        assert "ran past its timeout" in await shop.outcome(tag)
    if not shop.is_sqlite:
        locks = (
            "select 1 from pg_locks join pg_database on oid = database "
            "where datname = current_database() and relation = 'shop_entry'::regclass"
        )
        await eventually(lambda: not shop.query(locks))
    assert (await shop.run("plain"))[1] == "done"
    shop.release(tags[0])
    await shop.reached(f"{tags[0]}.ended")
    assert [shop.notes(tag) for tag in tags] == [[], []]


async def test_abort_ends_the_transaction_under_its_thread(shop):
    tag, messages = await shop.send("hang"), shop.producer.messages

    async def is_seen_waiting():
        runs = [one.run for one in await messages.inspect(tag, stack=True) if one.run]
        return any("wait_for_test" in line for run in runs for line in run.stack or ())

    await eventually(is_seen_waiting, 90)
    assert [one.outcome for one in await messages.abort(tag, wait=60)] == ["aborted"]
    assert (await shop.run("plain"))[1] == "done"
    shop.release(tag)
    await shop.reached(f"{tag}.ended")
    assert shop.notes(tag) == []


@pytest.mark.slow
async def test_abort_ends_the_transaction_of_a_running_handler(shop):
    tag = await shop.send("hang")
    await shop.reached(tag)
    inspect = shop.manage("semel", "inspect", tag, "--stack")
    assert await inspect.exited() == 0 and "wait_for_test" in inspect.output
    assert await shop.manage("semel", "abort", tag, "--yes").exited() == 0
    assert await shop.outcome(tag) != "done"
    assert (await shop.run("plain"))[1] == "done"
    shop.release(tag)
    await shop.reached(f"{tag}.ended")
    assert shop.notes(tag) == []


@pytest.mark.slow
async def test_callback_that_outlasts_the_timeout_leaves_the_message_done(shop):
    tag, outcome = await shop.run("slow_callback", "hurry")
    await shop.worker.logged(f"message '{tag}': on_commit was cut short")
    shop.release(tag)
    assert (outcome, (await shop.run("plain"))[1], shop.notes(tag)) == ("done", "done", ["orm"])


@pytest.mark.parametrize("case", ["lose_connection", "deadlock"])
async def test_outage_within_a_handler_costs_no_attempt(on_postgres, case):
    tag, outcome = await on_postgres.run(case)
    assert (outcome, on_postgres.notes(tag)) == ("done", ["orm"])


async def test_connections_are_bounded_and_broken_ones_replaced(on_postgres):
    shop = on_postgres
    await shop.run("read_async", "await")
    shop.query(
        "select pg_terminate_backend(pid) from pg_stat_activity "
        "where datname = current_database() and application_name = '' and pid <> pg_backend_pid() "
        "and state = 'idle' and ?",
        shop.variables["DRIVER"] != "pgbouncer",
    )
    async with shop.producer:
        ids = [await shop.send("note_backend", tag="backend") for _ in range(20)]
        ids.append(await shop.send("read_async", "await"))
    assert {await shop.outcome(id) for id in ids} == {"done"}
    assert len(shop.notes("backend")) == 20
    if shop.variables["DRIVER"] != "pgbouncer":  # which spreads them over its own
        assert len(set(shop.notes("backend"))) <= 3
