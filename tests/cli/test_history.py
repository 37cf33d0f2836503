"""`semel rewind` and `semel erase`: what they print and ask, and real signals beside workers."""

import io
import os
import signal
import sys
from unittest.mock import Mock

import pytest

from semel import App, Context, Message, Reject
from semel.app import definition_of
from semel.messages.identity import record_key
from semel.runtime.services import Services
from tests.cli.test_operating import semel  # noqa: F401
from tests.faults.ledger import Ledger
from tests.operations.shop import Shop
from tests.waiting import eventually

# ruff: noqa: F811

ANN = "ann@example.com"


@pytest.fixture
def shop(make_trial, redis_url):
    return Shop(make_trial(redis_url))


@pytest.fixture
def typed(monkeypatch):
    """The command runs on a thread, where it could not set a handler for Ctrl-C."""
    monkeypatch.setattr("semel.cli.output.signal", Mock())
    return lambda text: monkeypatch.setattr(sys, "stdin", io.StringIO(text))


async def test_rewind_says_what_it_repeats_and_asks_first(shop, semel, typed):
    shop.error = None
    await shop.send("a", "b")
    command = "rewind", "book", "--to", "beginning"
    assert (await semel(*command, "--dry-run", "--json"))["messages"] == 2
    for answer, code in ("", 2), ("n\n", 1):
        typed(answer)
        asked = await semel(*command, code=code)
        assert "runs again for 2 done messages" in asked.err and "publishes again" in asked.err
        assert asked.out == ""
    assert await shop.fix() == ["a", "b"]

    typed("y\n")
    await semel("pause", "book")
    assert "stays paused until `semel resume book`" in (await semel(*command)).out
    await semel("resume", "book")
    assert await shop.fix() == ["a", "a", "b", "b"]


async def test_erase_asks_first_fails_while_text_remains_and_never_prints_it(shop, semel, typed):
    await shop.send(f"dead-{ANN}")
    shop.error = None
    await shop.send(f"done-{ANN}")
    await semel("erase", "--containing", "", "--yes", code=2)
    typed("n\n")
    asked = await semel("erase", "--containing", ANN, "--discard", code=1)
    assert "records of 1 finished message, and discard 1 unfinished message?" in asked.err

    typed(f"{ANN}\ny\n")
    printed = await semel("erase", "--containing", "-", code=1)
    assert "records of 1 finished message." in printed.out and "XDEL" in printed.out
    assert "remains in 1 message" in printed.err
    assert ANN not in printed.out + printed.err

    done = await semel("erase", "--containing", ANN, "--discard", "--yes", "--json")
    assert (done["erased"], done["discarded"], done["left"]) == (0, 1, [])
    assert "book: discarded by an erasure" in (await semel("inspect", f"dead-{ANN}")).out


async def test_erase_names_the_calls_and_timers_that_it_would_discard(
    make_trial, semel, typed, monkeypatch
):
    trial = make_trial()
    monkeypatch.setitem(sys.modules, "operated", Mock(app=trial.app))

    @trial.app.handler("orders")
    async def pay(order, ctx: Context):
        if order["is_late"]:
            ctx.publish("orders", order, id="reminder", delay=3600)
            return
        for name in "charge", f"mail {ANN}":
            await ctx.step(name, lambda key: 1)
        raise Reject("no")

    for is_late in False, True:
        await trial.app.publish("orders", {"email": ANN, "is_late": is_late}, id=f"m-{is_late}")
    await trial.drain(due_only=True)
    command = "erase", "--containing", ANN, "--discard"
    typed("n\n")
    for text in (
        (await semel(*command, "--dry-run")).out,
        (await semel(*command, code=1)).err,
        (await semel(*command, "--yes")).out,
    ):
        assert "m-False" in text and "charge, -" in text and "scheduled for 2" in text
        assert "calls were made or begun for 1 message" in text
        assert ANN not in text and "at least 0" not in text


async def test_erase_takes_no_misread_file_for_a_text_that_is_nowhere(shop, semel, typed):
    shop.error = None
    await shop.send(f"done-{ANN}")
    command = "erase", "--containing", "-", "--dry-run"
    typed(f"\ufeff{ANN}\r\n\r\n")
    assert "records of 1 finished message" in (await semel(*command)).out
    typed(f"bob@example.com\n{ANN}\n")
    assert "only the first line" in (await semel(*command, code=1)).err
    for data in ANN.encode("utf-16-le"), "José".encode("latin-1"):
        typed(data.decode(errors="surrogateescape"))
        assert "not UTF-8" in (await semel(*command, code=2)).err


def make_app(**urls):
    app = App("projection", **urls)

    @app.handler("events", order_by="key", concurrency=8)
    async def project(message: Message, ctx: Context):
        Ledger(os.environ["SEMEL_STORE"]).stage(ctx, message.id)

    return app


app = make_app()


@pytest.mark.slow
async def test_a_rewind_that_gets_sigkill_beside_busy_workers_repeats_each_message_once(
    processes, _redis_broker_url, store_url
):
    urls = {"SEMEL_BROKER": _redis_broker_url, "SEMEL_STORE": store_url, "SEMEL_APP": __name__}
    producer, ledger, sent = (
        make_app(broker=_redis_broker_url, store=store_url),
        Ledger(store_url),
        [],
    )
    await ledger.create(producer)

    async def send(count):
        async with producer:
            for number in range(len(sent), len(sent) + count):
                sent.append(await producer.publish("events", {"key": number % 50}, id=number))

    await send(3000)
    workers = [processes.semel("run", "--lease", 3, **urls) for _ in range(2)]
    await eventually(lambda: _has(ledger, 2000), 120)
    command = "rewind", "project", "--to", "beginning", "--yes"
    assert await processes.semel("pause", "project", **urls).exited() == 0
    await send(200)
    first = processes.semel(*command, **urls)
    await eventually(lambda: _has_forgotten_the_first(producer), 120)
    first.kill()
    assert first.returncode == -signal.SIGKILL
    before = await ledger.size()
    assert await processes.semel("resume", "project", **urls).exited() == 1
    assert await processes.semel(*command, **urls).exited() == 0
    assert await ledger.size() == before
    assert await processes.semel("resume", "project", **urls).exited() == 0

    await eventually(lambda: _has(ledger, before + len(sent)), 120)
    for worker in workers:
        worker.signal(signal.SIGTERM)
    assert await processes.semel("run", "--drain", "--lease", 3, **urls).exited() == 0
    rows = await ledger.rows()
    if store_url.startswith("postgres"):  # whose tables keep no order
        rows = await ledger.query("select id from ledger order by xmin::text::bigint")
    rebuilt = [int(row[0]) for row in rows][before:]
    assert sorted(rebuilt, key=lambda id: id % 50) == sorted(map(int, sent), key=lambda id: id % 50)


async def _has(ledger, rows):
    return await ledger.size() >= rows


async def _has_forgotten_the_first(app):
    async with Services(definition_of(app)) as services:
        return not await services.store.records.find([record_key("projection", "project", "0")])
