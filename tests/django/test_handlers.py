"""What a handler's transaction covers. The tests of one database share one worker."""

import asyncio

import pytest

from tests.django.conftest import project_on
from tests.waiting import eventually

OTHERS = "psycopg2", "pool", "binding", "pgbouncer"
SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in OTHERS]
BOOK = """
create function book(tag text) returns integer language sql
as $$ insert into shop_entry (tag, note) values (tag, 'function') returning 1 $$
"""


@pytest.fixture(scope="module", params=["sqlite", "psycopg", *SLOW])
def running(request, tmp_path_factory):
    with project_on(request.param, request, tmp_path_factory.mktemp("shop")) as project:
        asyncio.run(project.start())
        if not project.is_sqlite:
            project.query(BOOK)
        yield project


@pytest.fixture
def shop(running):
    before = len(running.worker.log)
    yield running
    print(running.worker.log[before:])


@pytest.fixture
def on_postgres(shop):
    if shop.is_sqlite:
        pytest.skip("it needs a server")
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
        ("await write_after_a_read", "from an async handler was refused"),
        ("await publish_in_own_atomic", "whose rollback could not undo that"),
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


@pytest.mark.parametrize(
    ("case", "error"),
    [
        ("await write_by_function", "from an async handler was refused"),
        ("await write_by_function_in_atomic", "from an async handler was refused"),
        ("await write_by_callproc", "from an async handler was refused"),
        ("await write_by_copy", "from an async handler was refused"),
        ("write_by_function_in_step", "the ORM was used inside step 'call'"),
    ],
)
async def test_write_that_no_statement_shows_is_refused_too(on_postgres, case, error):
    tag, outcome = await on_postgres.run(*reversed(case.split()))
    assert error in outcome and on_postgres.notes(tag) == []


async def test_functions_copy_and_decimals_work_in_the_transaction(on_postgres):
    tag, outcome = await on_postgres.run("call_functions")
    assert (outcome, on_postgres.notes(tag)) == ("done", ["readread", "function", "copied", "2.5"])


async def test_celery_task_sent_outside_a_step_is_warned_of_once(shop):
    assert (await shop.run("send_task"))[1] == "done"
    await shop.worker.logged("handler 'run' sends Celery task 'shop.mail'")
    assert shop.worker.log.count("sends Celery task") == 1


@pytest.fixture
def unpooled(on_postgres):
    if on_postgres.variables["DRIVER"] in ("pool", "pgbouncer"):
        pytest.skip("a pool keeps its sessions")
    return on_postgres


async def session_ended(shop, tag):
    [backend] = await shop.settled(tag, 1)
    await eventually(
        lambda: not shop.query(f"select 1 from pg_stat_activity where pid = {backend}")
    )


async def test_settings_and_locks_of_a_session_reach_no_other_message(unpooled):
    for case in ("set_tenant", "set_tenant_on_commit"):
        await session_ended(unpooled, await unpooled.send(case))
    assert "ValueError" in (await unpooled.run("fail_with_lock"))[1]
    await eventually(lambda: unpooled.query("select pg_try_advisory_xact_lock(7)") == [(True,)])


async def test_advisory_lock_around_an_atomic_block_is_held_until_the_commit(on_postgres):
    shop, is_free = on_postgres, "select pg_try_advisory_xact_lock(8)"
    await shop.reached(tag := await shop.send("lock_around_atomic"))
    before = shop.query(is_free)
    shop.release(tag)
    assert (await shop.outcome(tag), before) == ("done", [(False,)])
    await eventually(lambda: shop.query(is_free) == [(True,)])
    assert shop.notes(tag) == ["orm", "function"]


async def test_connection_of_an_on_dead_hook_is_closed(unpooled):
    await unpooled.producer.publish("run", {"case": "set_rollback", "tag": "none"}, id="hook")
    await session_ended(unpooled, "hook")


async def test_broken_connection_of_an_async_hook_is_replaced(on_postgres):
    shop, failing = on_postgres, {"case": "set_rollback", "tag": "none"}
    await shop.producer.publish("run", failing, id="cut")
    await shop.worker.logged("an on_dead hook failed")
    await shop.producer.publish("run", failing, id="after the cut")
    assert await shop.settled("async hook", 1) == ["orm"]


@pytest.mark.slow
async def test_runs_that_waited_for_a_connection_heed_the_rate_and_a_pause(on_postgres):
    shop, claimed = on_postgres, "select count(*) from semel_records where message_id = any(?)"
    async with shop.producer:
        hogs = [await shop.send("hang_once") for _ in range(3)]
        for tag in hogs:
            await shop.reached(tag)
        ids = [await shop.send("", "paced", "paced") for _ in range(6)]
        ids.append(held := await shop.send("plain"))
        await eventually(lambda: shop.query(claimed, [id.encode() for id in ids]) == [(7,)])
        assert await shop.manage("semel", "pause", "run").exited() == 0
        await shop.worker.logged("handler 'run' is paused")
        for tag in hogs:
            shop.release(tag)
        times = sorted(map(float, await shop.settled("paced", 6)))
        ran_while_paused = shop.notes(held)
        assert await shop.manage("semel", "resume", "run").exited() == 0
    assert (ran_while_paused, await shop.outcome(held)) == ([], "done")
    assert times[-1] - times[0] > 0.25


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


@pytest.mark.parametrize("project", ["psycopg"], indirect=True)
async def test_isolation_level_of_the_settings_holds(project):
    await project.start(OVERRIDE="DATABASES['default']['OPTIONS'] = {'isolation_level': 3}")
    tag, _ = await project.run("note_isolation")
    assert project.notes(tag) == ["repeatable read"]


@pytest.mark.slow
async def test_worker_outlasts_many_statements_that_are_cut_short(project):
    """The thread that is interrupted races the worker to close the connection."""
    await project.start()
    for _ in range(25):
        assert "ran past its timeout" in (await project.run("hang_in_query", "hurry"))[1]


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
