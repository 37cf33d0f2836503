"""An error that no adapter's table knows is retried, unless it keeps striking one message."""

import pytest

from semel.drivers import reconnect
from tests.waiting import eventually

REFUSE = """
create function refuse() returns trigger language plpgsql as $$
begin
    if {condition} then raise exception 'not today' using errcode = 'ZZ123'; end if;
    return new;
end
$$;
create trigger refuse before insert or update on semel.{table}
for each row execute function refuse()
"""


@pytest.fixture
async def trial(make_trial, postgres_url, monkeypatch):
    trial = make_trial(store=postgres_url)
    await trial.store.migrate()

    @trial.app.handler("t")
    async def book(order, ctx):
        trial.book(ctx, ctx.message.id)
        if order.get("fails"):
            raise ValueError("unspeakable")

    return trial


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(reconnect, "_FIRST_PATIENCE", 0.2)


async def refuse(trial, condition, table="records"):
    await trial.app.execute(REFUSE.format(condition=condition, table=table))


async def send(trial, count=20):
    for n in range(count):
        await trial.app.publish("t", {}, id=f"m-{n:02}")
    return [f"m-{n:02}" for n in range(count)]


@pytest.mark.parametrize("state", ["running", "done"])
async def test_error_that_strikes_one_message_alone_makes_it_a_dead_letter(trial, impatient, state):
    await refuse(trial, f"new.message_id = 'm-07' and new.state = '{state}'")
    ids = await send(trial)
    async with trial.running():
        await trial.settled(len(ids))
        for _ in range(4):
            await trial.advance(60)
        await eventually(trial.dead_letters)

    assert await trial.ledger() == [id for id in ids if id != "m-07"]
    [dead_letter] = await trial.dead_letters()
    assert (dead_letter.message_id, dead_letter.reason) == ("m-07", "failed")
    assert "not today" in dead_letter.error


async def test_error_that_strikes_all_is_logged_in_full_and_outlasted(trial, caplog):
    await refuse(trial, "true")
    ids = await send(trial)
    async with trial.running():
        await eventually(lambda: "Waiting for it" in caplog.text)
        await trial.app.execute("drop function refuse cascade")
        await trial.settled(len(ids))

    assert await trial.ledger() == ids
    assert "Traceback" in caplog.text
    assert caplog.text.count("an error that semel does not know") == 1


async def test_error_text_that_the_store_refuses_does_not_lose_the_message(trial, impatient):
    await refuse(trial, "new.error like '%unspeakable%'")
    await trial.app.publish("t", {"fails": True}, id="m-1")
    await trial.drain()
    [dead_letter] = await trial.app.dead_letters.list()
    assert dead_letter.error.startswith("its error could not be stored")
    assert "unspeakable" in (await trial.app.dead_letters.show("m-1")).history[-1].error


async def test_unknown_error_of_a_heartbeat_does_not_end_the_worker(trial, caplog):
    await refuse(trial, "true", table="workers")
    ids = await send(trial, 2)
    async with trial.running(lease=1):
        await eventually(lambda: "not today" in caplog.text)
        await trial.app.execute("drop function refuse cascade")
        await trial.settled(len(ids))
    assert await trial.ledger() == ids


async def test_outbox_row_that_semel_did_not_write_holds_up_no_other(trial):
    await trial.app.execute(
        "insert into semel.outbox (app, topic, message_id, due_at, envelope)"
        " values ('shop', 't', 'by-hand', now(), '{}')"
    )
    async with trial.running():
        await trial.app.publish("t", {}, id="m-1")
        await trial.settled(1)

        async def is_refused():
            return (await trial.store.outbox.counts()).refused

        await eventually(is_refused)
    assert await trial.ledger() == ["m-1"]
