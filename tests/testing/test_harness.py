import asyncio
import os
import sqlite3
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import pytest

from semel import App, Breaker, NotApplied, Reject, Retry, RetryLater, SemelError, UsageError
from semel.testing import Harness
from tests.waiting import eventually

ORDER = {"id": "o-1", "cents": 250}


@dataclass
class Order:
    id: str
    cents: int


def billing(**options):
    app = App("billing", **options)

    @app.lifespan
    async def lifespan(app):
        await app.execute("create table if not exists ledger (order_id text, cents integer)")
        yield "real"

    @app.handler("orders.paid")
    async def book(order: Order, ctx):
        ctx.stage("insert into ledger values ($1, $2)", order.id, order.cents)
        ctx.publish("receipts.due", {"order": order.id, "by": ctx.state}, headers={"lang": "la"})

    return app


def failing(error, **options):
    """An app whose handler raises on its first run only."""
    app, runs = App("shaky", **options), []

    @app.handler("jobs")
    async def work(job, ctx):
        runs.append(ctx.attempt)
        if len(runs) == 1:
            raise error

    return app, runs


def outcomes(results):
    return [result.outcome for result in results]


@pytest.mark.parametrize("store_url", ["postgres", "sqlite"], indirect=True)
async def test_a_message_takes_effect_once_and_its_effects_can_be_read(store_url):
    async with Harness(billing(), store=store_url) as t:
        first = await t.deliver("orders.paid", ORDER, id="m-1")
        [receipt] = t.published("receipts.due")
        again = await t.deliver("orders.paid", ORDER, id="m-1")

        assert (first.outcome, first.handler, first.message_id) == ("done", "book", "m-1")
        assert again.outcome == "duplicate"
        assert receipt.payload == {"order": "o-1", "by": "real"}
        assert receipt.headers == {"lang": "la"}
        assert t.published() == t.published("receipts.*") == [receipt]
        [row] = await t.fetch("select * from ledger where cents = $1", 250)
        assert row == ("o-1", 250)
        assert (row["cents"], dict(row)) == (250, {"order_id": "o-1", "cents": 250})


async def test_a_redis_store_can_be_given(redis_url):
    app = App("counter")

    @app.handler("hits")
    async def count(hit, ctx):
        if ctx.attempt == 1:
            raise OSError
        ctx.stage("INCR", "hits")

    async with Harness(app, store=redis_url) as t:
        assert (await t.deliver("hits", {})).outcome == "waiting"
        await t.advance(1)
        assert outcomes(await t.drain()) == ["done"]
        assert await t.fetchval("GET", "hits") == b"1"


@pytest.mark.parametrize("state", ["fake", None])
async def test_state_replaces_what_the_lifespan_yields_and_its_tables_still_exist(state):
    async with Harness(billing(), state=state) as t:
        await t.execute("insert into ledger values ($1, $2)", "o-0", 50)
        await t.deliver("orders.paid", ORDER)

        assert t.published()[0].payload["by"] == state
        assert await t.fetchval("select sum(cents) from ledger") == 300


async def test_the_apps_own_broker_and_store_are_untouched_and_then_restored(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMEL_STORE", "sqlite:///named.db")
    monkeypatch.delenv("SEMEL_BROKER", raising=False)
    app = billing(broker=f"sqlite:///{tmp_path}/broker.db", store=f"sqlite:///{tmp_path}/store.db")

    async with app:
        await app.execute("create table mine (n integer)")
        async with Harness(app) as t:
            scratch = os.environ["SEMEL_STORE"].removeprefix("sqlite:///")
            await app.publish("orders.paid", ORDER)
            assert outcomes(await t.drain()) == ["done"]
            with closing(sqlite3.connect(scratch)) as own:
                assert own.execute("select cents from ledger").fetchall() == [(250,)]
        await app.execute("insert into mine values (1)")

    with closing(sqlite3.connect(tmp_path / "store.db")) as real:
        assert real.execute("select name from sqlite_master").fetchall() == [("mine",)]
    assert not (tmp_path / "broker.db").exists()
    assert not os.path.lexists(scratch)
    assert os.environ["SEMEL_STORE"] == "sqlite:///named.db"
    assert "SEMEL_BROKER" not in os.environ


async def test_messages_for_the_apps_own_handlers_have_been_handled_when_deliver_returns():
    app = App("chain")

    @app.handler("count")
    def down(left: int, ctx):
        ctx.publish("count" if left > 1 else "zero", left - 1)

    async with Harness(app) as t:
        await t.deliver("count", 5)

        assert [message.payload for message in t.published()] == [4, 3, 2, 1, 0]
        assert outcomes(t.results) == ["done"] * 5


async def test_with_several_handlers_the_result_is_the_worst_and_has_them_all():
    app = billing()

    @app.handler("orders.*", queue="someone-elses")
    async def audit(order):
        raise Reject("no auditor")

    @app.handler("orders.paid", when=lambda message: False)
    async def never(order): ...

    async with Harness(app) as t:
        result = await t.deliver("orders.paid", ORDER)
        [dead_letter] = await t.dead_letters()

    assert (result.outcome, result.reason, result.error) == ("dead", "rejected", "no auditor")
    assert isinstance(result.exception, Reject)
    assert {name: one.outcome for name, one in result.by_handler.items()} == {
        "audit": "dead",
        "book": "done",
        "never": "skipped",
    }
    assert (dead_letter.handler, dead_letter.reason) == ("audit", "rejected")


async def test_what_a_careless_producer_sends_can_be_delivered():
    async with Harness(billing(max_body=100)) as t:
        results = [
            await t.deliver("orders.paid", ORDER, id=None),
            await t.deliver("orders.paid", b"{oops"),
            await t.deliver("orders.paid", {"id": "o-1"}),
            await t.deliver("orders.paid", {"id": "x" * 200, "cents": 1}),
            await t.deliver("orders.paid", b'{"id": "o-1", "cents": 1}', id=7),
            await t.deliver("orders.paid", ORDER, id=7),
            await t.deliver("orders.paid", ORDER, None, {"_watermill_message_uuid": "w-1"}),
        ]

    assert [result.reason or result.message_id for result in results] == [
        *("no-id", "undecodable", "invalid", "too-large"),
        *("7", "conflict", "w-1"),
    ]


async def test_concurrent_deliveries_each_get_their_own_result():
    async with Harness(billing(id="id")) as t:
        copies = [t.deliver("orders.paid", ORDER, id="m-1") for _ in range(5)]
        other, *copied = await asyncio.gather(t.deliver("orders.paid", {"id": "o-2"}), *copies)

        assert (other.message_id, other.reason) == ("o-2", "invalid")
        assert sorted(outcomes(copied)) == ["done", *["duplicate"] * 4]
        assert len(t.published()) == 1


async def test_a_retry_waits_for_advance_however_much_real_time_has_passed(sqlite_url):
    app, runs = failing(OSError("down"), retry=Retry(first=0.001))

    async with Harness(app, store=sqlite_url) as t:
        result = await t.deliver("jobs", {})
        overdue = "select (julianday('now') - 2440587.5) * 86400e6 > due_at from semel_records"
        await eventually(lambda: t.fetchval(overdue))
        assert (result.outcome, result.error) == ("waiting", "OSError: down")
        assert await t.drain() == []

        await t.advance(0.001)
        assert (await t.deliver("jobs", {}, id="another")).outcome == "done"
        assert runs == [1, 1]
        assert [(one.outcome, one.attempt) for one in await t.drain()] == [("done", 2)]


async def test_drain_runs_a_retry_only_once_its_whole_pause_has_passed():
    app, _ = failing(RetryLater(timedelta(hours=1)))

    async with Harness(app) as t:
        await t.deliver("jobs", {})
        await t.advance(3599)
        assert await t.drain() == []
        await t.advance(1)
        assert outcomes(await t.drain()) == ["done"]


@pytest.mark.parametrize("delay", [0.001, 86400])
async def test_a_delayed_message_is_published_once_its_time_has_been_advanced_to(delay):
    app = App("reminders")

    @app.handler("signups")
    async def remind(user, ctx):
        ctx.publish("reminders", user, delay=delay)

    async with Harness(app) as t:
        await t.deliver("signups", {})
        await t.drain()
        assert t.published() == []
        await t.advance(delay)
        await t.drain()
        assert len(t.published("reminders")) == 1


async def test_advance_expires_records():
    async with Harness(billing(ttl=timedelta(days=1))) as t:
        await t.deliver("orders.paid", ORDER, id="m-1")
        await t.advance(timedelta(days=1))

        assert (await t.deliver("orders.paid", ORDER, id="m-1")).outcome == "done"


async def test_advance_lets_a_step_in_doubt_settle():
    app, calls = App("mailer"), []

    def send(key):
        calls.append(key)
        if len(calls) == 1:
            raise TimeoutError

    def find(key):
        raise NotApplied

    @app.handler("mails")
    async def mail(mail, ctx):
        await ctx.step("send", send, reconcile=find, settle=600)

    async with Harness(app) as t:
        await t.deliver("mails", {})
        await t.advance(1)
        assert (outcomes(await t.drain()), len(calls)) == (["waiting"], 1)
        await t.advance(600)
        assert (outcomes(await t.drain()), len(calls)) == (["done"], 2)


async def test_dead_letters_die_by_the_clock_of_the_harness():
    app, times = App("late"), []

    @app.handler("jobs")
    async def refuse(job):
        raise Reject("no")

    async with Harness(app, now=datetime(2031, 6, 2, tzinfo=UTC)) as t:
        for id in "keyed", None, None:
            await t.advance(3600)
            await t.deliver("jobs", len(times), id=id)
            times.append(t.now)
            assert [one.died_at for one in await t.dead_letters()] == times


async def test_on_dead_hooks_have_run_when_drain_returns_and_dead_letters_can_be_replayed():
    app, _ = failing(RetryLater(1))
    told = []

    @app.handler("hopeless", retry=Retry(attempts=2))
    async def hopeless(job):
        if not told:
            raise OSError

    @app.on_dead
    async def slowly(dead_letter):
        await asyncio.sleep(0.1)
        told.append(dead_letter.reason)

    async with Harness(app) as t:
        await t.deliver("hopeless", {})
        await t.advance(1)
        await t.drain()
        assert told == ["failed"]

        await app.dead_letters.replay(all=True)
        await t.drain()
        assert outcomes(t.results) == ["waiting", "dead", "done"]


async def test_a_producer_with_no_handlers_can_be_tested():
    app = App("shop")

    async with Harness(app) as t:
        await app.publish("orders.paid", ORDER, id="m-1")
        await t.drain()

        assert [message.id for message in t.published("orders.paid")] == ["m-1"]


@pytest.fixture
async def harness():
    async with Harness(billing()) as t:
        yield t


async def test_a_topic_with_no_handler_is_refused_with_those_that_have_one(harness):
    with pytest.raises(UsageError, match=r"no handler for 'order\.paid'.*orders\.paid"):
        await harness.deliver("order.paid", ORDER)


async def test_use_outside_its_block_is_refused():
    with pytest.raises(UsageError, match="async with"):
        await Harness(billing()).deliver("orders.paid", ORDER)


async def test_a_handler_that_hangs_is_named_once_the_timeout_has_passed():
    app = App("stuck")

    @app.handler("jobs")
    async def hang(job):
        await asyncio.Event().wait()

    async with Harness(app, timeout=3) as t:
        with pytest.raises(SemelError, match="within 3 s: hang is still at message 'm-1'"):
            await t.deliver("jobs", {}, id="m-1")


async def test_a_lifespan_that_fails_raises_its_own_error_and_nothing_stays_redirected():
    app, before = App("broken"), dict(os.environ)

    @app.lifespan
    async def lifespan(app):
        raise KeyError("API_KEY")
        yield

    with pytest.raises(KeyError, match="API_KEY"):
        async with Harness(app):
            pass
    assert dict(os.environ) == before


async def test_ordered_message_gives_the_result_of_its_run_and_flow_controls_do_not_wait():
    app = App("shop")

    @app.handler("t", order_by="key", rate="1/h", breaker=Breaker(failures=1, cooldown=3600))
    async def apply(change, ctx):
        assert change["works"] or ctx.attempt == 2

    async with Harness(app) as t:
        changes = [("a", True), ("a", False), ("a", True), ("b", True)]
        results = [await t.deliver("t", {"key": key, "works": works}) for key, works in changes]
        turns = [(result.outcome, result.attempt) for result in results]
        assert turns == [("done", 1), ("waiting", 1), ("waiting", 0), ("done", 1)]
        await t.advance(1)
        assert [result.outcome for result in await t.drain()] == ["done", "done"]
