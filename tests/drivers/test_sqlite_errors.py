"""What the store and the embedded broker make of SQLite's errors."""

import resource
import sqlite3
from contextlib import closing

import pytest

from semel import errors
from semel.brokers.contract import RawMessage
from semel.errors import Unavailable, UsageError
from tests.waiting import eventually


def meddle(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as connection:
        connection.execute(statement)


async def test_worker_outlasts_an_unknown_error_of_the_store(make_trial, tmp_path, caplog):
    trial = make_trial()

    @trial.app.handler("t")
    async def book(payload, ctx):
        trial.book(ctx, payload)

    async with trial.running():
        meddle(tmp_path / "store.db", "alter table semel_outbox rename to elsewhere")
        trial.worker.wake()
        await eventually(lambda: "no such table: semel_outbox" in caplog.text)
        meddle(tmp_path / "store.db", "alter table elsewhere rename to semel_outbox")
        await trial.app.publish("t", "after")
        await trial.settled(1)
    assert await trial.ledger() == ["after"]


async def test_an_unknown_error_of_the_broker_keeps_its_cause(make_trial, tmp_path):
    broker = make_trial().services.broker
    await broker.publish([])
    meddle(tmp_path / "broker.db", "drop table semel_queue_bindings")
    with pytest.raises(errors.UnknownError, match="no such table") as caught:
        await broker.publish([RawMessage("t", b"")])
    assert isinstance(caught.value.__cause__, sqlite3.OperationalError)


async def test_an_error_of_the_users_own_statement_is_the_drivers(make_trial, tmp_path):
    trial = make_trial()
    with pytest.raises(sqlite3.OperationalError, match="no such table"):
        await trial.app.execute("delete from absent")
    transaction = await trial.store.effects.begin()
    for statement in ("delete from absent", f"attach '{tmp_path}/absent/other.db' as other"):
        with pytest.raises(sqlite3.OperationalError):
            await transaction.execute(statement, ())
    await transaction.rollback()


async def test_a_damaged_file_is_named_with_the_remedy(make_trial, tmp_path):
    store = make_trial().store
    await store.migrate()
    await store.close()
    with (tmp_path / "store.db").open("r+b") as file:
        file.seek(100)
        file.write(b"\xff" * 3000)
    with pytest.raises(UsageError, match=r"store\.db: .*malformed.*intact"):
        await store.migrate()


async def test_running_out_of_file_descriptors_is_an_outage(make_trial):
    store = make_trial().store
    await store.migrate()
    await store.close()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        with pytest.raises(Unavailable, match="limit on open files"):
            await store.handlers.known()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert await store.handlers.known() == []
