from __future__ import annotations

import asyncio
import pickle
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import wraps
from typing import TYPE_CHECKING

import pytest
import tenacity

from semel import App, Context, PublishError, SemelError, SyncContext, UsageError
from semel.app import definition_of

if TYPE_CHECKING:
    from decimal import Decimal


class Plain: ...


async def fine(payload): ...
async def with_context(payload, ctx): ...
async def plain_class(payload: Plain): ...


def no_parameter(): ...
async def context_first(ctx: Context, payload): ...
async def one_too_many(payload, ctx: Context, session): ...
async def wrong_context(payload, ctx: SyncContext): ...
def wrong_sync_context(payload, ctx: Context): ...
async def unresolved(payload: Decimal): ...
async def ambiguous(payload: list[int] | set[int]): ...
async def generator(payload):
    yield


@pytest.mark.parametrize(
    ("function", "options", "complaint"),
    [
        (no_parameter, {}, "first parameter must take the payload"),
        (context_first, {}, "first parameter must take the payload"),
        (one_too_many, {}, "nothing to pass as 'session'"),
        (wrong_context, {}, "gets a Context"),
        (wrong_sync_context, {}, "gets a SyncContext"),
        (unresolved, {}, "cannot be resolved"),
        (ambiguous, {}, "cannot describe a payload"),
        (generator, {}, "generator"),
        (lambda payload: None, {}, "Pass name="),
        (fine, {"name": "größe"}, "cannot be a name"),
        (fine, {"retries": 3}, "no option 'retries'"),
        (tenacity.retry(with_context), {}, "wrapped in a retry"),
        (wraps(with_context)(lambda *_: None), {}, "Make the wrapper async"),
        (fine, {"when": fine}, "when= is async"),
        (fine, {"id": fine}, "id= is async"),
        (plain_class, {}, "Plain cannot describe a payload .it is a plain class"),
        (fine, {"retry": 3}, "Give a Retry"),
        (fine, {"ttl": "7d"}, "ttl: '7d' is not a duration"),
        (fine, {"ttl": True}, "ttl: True is not a duration"),
        (fine, {"timeout": 0}, "timeout: 0 is not a duration"),
        (fine, {"concurrency": 0}, "above zero"),
        (fine, {"id": "order..id"}, "not a selector"),
        (fine, {"on_conflict": "merge"}, "dead-letter"),
    ],
)
def test_wrong_handler_is_refused_in_one_line_that_names_it(function, options, complaint):
    with pytest.raises(UsageError, match=complaint) as caught:
        App("shop").handler("orders", **options)(function)
    assert str(caught.value).startswith("handler ")
    assert "\n" not in str(caught.value)


def test_decorator_without_a_topic_is_refused():
    with pytest.raises(UsageError, match="needs a topic"):
        App("shop").handler(fine)


def test_two_handlers_cannot_have_one_name():
    app = App("shop")
    assert app.handler("a")(fine) is fine
    with pytest.raises(UsageError, match="name is taken"):
        app.handler("b")(fine)


def test_handlers_of_one_queue_cannot_match_one_topic():
    app = App("shop")
    app.handler("orders.*", queue="legacy")(fine)
    app.handler("refunds.*", queue="legacy", name="refunds")(fine)
    with pytest.raises(UsageError, match="could match both"):
        app.handler("#.paid", queue="legacy", name="paid")(fine)


@pytest.mark.parametrize("hook", ["lifespan", "middleware", "on_dead"])
def test_wrong_hook_is_refused(hook):
    with pytest.raises(UsageError, match=f"@app.{hook}"):
        getattr(App("shop"), hook)(no_parameter)


@pytest.mark.parametrize("option", ["pool_size", "max_body", "max_nesting", "max_step_result"])
def test_wrong_size_is_refused_by_its_name(option):
    with pytest.raises(UsageError, match=f"{option}=0 is not valid"):
        App("shop", **{option: 0})


def test_unknown_app_option_is_refused_with_all_that_an_app_takes():
    with pytest.raises(UsageError, match=r"no option 'broker_url'. Choose from broker, .* ttl,"):
        App("shop", broker_url="redis://localhost")


def test_app_options_are_defaults_for_its_handlers():
    app = App("shop", ttl=None, concurrency=3)
    app.handler("a", concurrency=5)(fine)
    handler = definition_of(app).handlers["fine"]
    assert (handler.ttl, handler.concurrency, handler.timeout) == (None, 5, 300)


def test_urls_are_embedded_only_if_neither_is_set(monkeypatch):
    monkeypatch.delenv("SEMEL_BROKER", raising=False)
    monkeypatch.delenv("SEMEL_STORE", raising=False)
    assert definition_of(App("shop")).url("store") == "sqlite:///.semel/store.db"
    monkeypatch.setenv("SEMEL_BROKER", "sqlite:///from-env.db")
    assert definition_of(App("shop")).url("broker") == "sqlite:///from-env.db"
    assert definition_of(App("shop", broker="sqlite:///own.db")).url("broker") == "sqlite:///own.db"
    with pytest.raises(UsageError, match="Set SEMEL_STORE"):
        definition_of(App("shop")).url("store")


@pytest.mark.parametrize("content_type", [None, "application/msgpack"])
async def test_what_is_published_before_the_first_run_is_handled_once(
    broker_url, make_trial, content_type
):
    trial = make_trial(broker=broker_url)

    @dataclass
    class Order:
        id: str

    @trial.app.handler("orders")
    async def book(order: Order, ctx: Context):
        trial.book(ctx, f"{order.id} {ctx.message.id} {ctx.message.headers['by']} {ctx.state}")

    async with trial.app as app:
        ids = await asyncio.gather(
            *(
                app.publish("orders", Order("o"), 7, {"by": "me"}, content_type=content_type)
                for _ in range(3)
            )
        )
    await trial.drain()
    assert ids == ["7"] * 3
    assert await trial.ledger() == ["o 7 me the state"]
    assert trial.tally() == {"done": 1, "duplicate": 2}


@pytest.mark.parametrize("broker_url", ["rabbitmq", "embedded"], indirect=True)
async def test_producer_hears_of_a_message_that_goes_nowhere(broker_url):
    producer = App("web", broker=broker_url)
    with pytest.raises(PublishError, match="nowhere"):
        await producer.publish("nowhere", {})
    assert await producer.publish("nowhere", {}, id="m", if_unrouted="drop") == "m"


async def test_middleware_wraps_each_run_outermost_first(make_trial):
    trial, calls = make_trial(), []
    for name in ("outer", "inner"):

        @trial.app.middleware
        async def layer(ctx, call_next, name=name):
            calls.append(f"{name} {ctx.attempt}")
            await call_next(ctx)
            trial.book(ctx, name)

    @trial.app.handler("t")
    async def flaky(payload, ctx):
        assert ctx.attempt == 2

    await trial.app.publish("t", {})
    await trial.drain()
    assert calls == ["outer 1", "inner 1", "outer 2", "inner 2"]
    assert await trial.ledger() == ["inner", "outer"]


async def test_on_dead_hears_of_each_dead_letter_even_if_another_hook_fails(make_trial):
    trial, heard = make_trial(), []
    trial.app.on_dead(lambda dead_letter: 1 / 0)
    trial.app.on_dead(heard.append)

    @trial.app.handler("t")
    async def broken(payload: dict):
        raise ValueError("no")

    await trial.app.publish("t", {}, id="m-1")
    await trial.app.publish("t", b"{", id="m-2")
    await trial.drain()
    stored = {
        (one.key.hex(), one.message_id, one.reason, one.attempts)
        for one in await trial.dead_letters()
    }
    assert {(one.id, one.message_id, one.reason, one.attempts) for one in heard} == stored
    assert {dead_letter[1:] for dead_letter in stored} == {
        ("m-1", "failed", 3),
        ("m-2", "undecodable", 0),
    }


async def test_on_dead_is_given_the_message_and_the_exception(make_trial):
    trial, heard, error = make_trial(), {}, ValueError("no")
    trial.app.on_dead(lambda dead_letter: heard.update({dead_letter.message.id: dead_letter}))

    @trial.app.handler("t")
    async def broken(payload: dict):
        payload.clear()
        raise error

    async with trial.app as app:
        await app.publish("t", {"cents": 1}, id="failed", headers={"by": "me"})
        await app.publish("t", [], id="invalid")
        await app.publish("t", b"{", id="bomb", headers={"compression": "application/x-gzip"})
    await trial.drain()
    failed, invalid, bomb = heard["failed"], heard["invalid"], heard["bomb"]
    assert failed.exception is error and error.__traceback__
    assert (failed.message.payload, failed.message.headers) == ({"cents": 1}, {"by": "me"})
    assert (invalid.message.payload, invalid.exception) == ([], None)
    assert bomb.message.body == b"{"
    with pytest.raises(SemelError, match="not gzip"):
        _ = bomb.message.payload
    assert pickle.loads(pickle.dumps(failed)) == failed and "message" not in asdict(failed)
    stored, *_ = await trial.app.dead_letters.list()
    with pytest.raises(AttributeError, match=r"dead_letters\.show"):
        _ = stored.message


async def test_running_stops_gracefully_when_its_body_fails(make_trial):
    trial, started, finish = make_trial(), asyncio.Event(), asyncio.Event()

    @trial.app.handler("t")
    async def slow(payload, ctx):
        started.set()
        await finish.wait()
        trial.book(ctx, "finished")

    with pytest.raises(KeyError):
        async with trial.app.running() as app:
            await app.publish("t", {})
            await started.wait()
            asyncio.get_running_loop().call_later(0.1, finish.set)
            raise KeyError
    assert await trial.ledger() == ["finished"]


async def test_running_raises_what_keeps_the_worker_from_starting(sqlite_url):
    with pytest.raises(UsageError, match="not a broker URL"):
        async with App("shop", broker="kafka://localhost", store=sqlite_url).running():
            pytest.fail("the body ran")


def test_trim_is_off_at_once_or_after_a_duration():
    given = False, None, True, timedelta(0), timedelta(days=1), 90
    ages = [definition_of(App("shop", trim=one)).trim for one in given]
    assert ages == [None, None, 0, 0, 86400, 90]
    for wrong in "30d", timedelta(days=-1):
        with pytest.raises(UsageError, match=r"trim: .* is not a duration"):
            App("shop", trim=wrong)
