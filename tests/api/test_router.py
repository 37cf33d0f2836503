from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

import pytest

from semel import App, Batch, Context, Reject, Router, SyncContext, UsageError
from semel.app import definition_of
from semel.testing import Harness, crashtest


async def fine(payload): ...


def handlers_of(app):
    return definition_of(app).handlers


async def test_a_handler_that_moves_to_a_router_still_knows_its_messages(make_trial):
    before, after, router = make_trial(), make_trial(), Router()

    async def book(payload, ctx):
        before.book(ctx, ctx.handler)

    before.app.handler("t")(book)
    router.handler("t")(book)
    after.app.include(router)
    await before.deliver("m-1")
    await after.deliver("m-1")
    assert after.tally() == {"duplicate": 1}
    assert await after.ledger() == ["book"]


def test_the_innermost_setting_of_an_option_wins():
    app = App("shop", ttl=1, timeout=1, concurrency=1, prefetch=1)
    outer, inner = Router(timeout=2, concurrency=2, prefetch=2), Router(concurrency=3, prefetch=3)
    inner.handler("t", prefetch=4)(fine)

    @inner.schedule(every=60)
    async def nightly(tick: datetime): ...

    outer.include(inner)
    app.include(outer)
    app.handler("t", name="beside")(fine)
    options = {
        name: (one.ttl, one.timeout, one.concurrency, one.prefetch)
        for name, one in handlers_of(app).items()
    }
    assert options == {"fine": (1, 2, 3, 4), "nightly": (1, 2, 3, None), "beside": (1, 1, 1, 1)}


def test_what_is_registered_after_the_include_reaches_every_app():
    apps, outer, inner = [App("a", timeout=1), App("b", timeout=2)], Router(), Router()
    for app in apps:
        app.include(outer)
    outer.include(inner)
    inner.handler("t")(fine)
    found = [handlers_of(app)["fine"] for app in apps]
    assert [(one.queue, one.timeout) for one in found] == [("a.fine", 1), ("b.fine", 2)]


def test_a_routers_annotations_may_name_the_locals_of_its_factory():
    def make_router():
        @dataclass
        class Order:
            id: str

        router = Router(batch=Batch())

        @router.handler("t")
        async def store(orders: list[Order]): ...

        return router

    app = App("shop")
    app.include(make_router())
    assert handlers_of(app)["store"].signature.validator.name == "Order"


def test_wrong_use_of_a_router_is_refused():
    app, outer, inner, namesake = App("shop"), Router(), Router(), Router()
    inner.handler("a")(fine)
    namesake.handler("b")(fine)
    outer.include(inner)
    app.include(outer)
    for wrong, complaint in [
        (lambda: Router(retries=3), "no option 'retries'"),
        (lambda: app.include(App("other")), "App. Pass a semel Router"),
        (lambda: app.include(outer), "already has this router"),
        (lambda: app.include(inner), "already has this router"),
        (lambda: inner.include(outer), "cannot include itself"),
        (lambda: app.include(namesake), f"'fine' in {__name__}: that name is taken, in {__name__}"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            wrong()
    assert list(handlers_of(app)) == ["fine"]


async def test_a_routers_hooks_apply_to_its_own_handlers_inside_those_of_the_app():
    app, outer, inner, calls = App("shop"), Router(), Router(), []
    outer.include(inner)
    app.include(outer)
    for name, registry in {"inner": inner, "outer": outer, "app": app}.items():

        @registry.middleware
        async def layer(ctx, call_next, name=name):
            calls.append(name)
            await call_next(ctx)

        registry.on_dead(lambda dead_letter, name=name: calls.append(f"{name} told"))

        @registry.handler(name, name=name)
        async def refuse(payload):
            raise Reject("no")

    async with Harness(app) as harness:
        for around in ["app"], ["app", "outer"], ["app", "outer", "inner"]:
            calls.clear()
            await harness.deliver(around[-1], {})
            assert calls == [*around, *(f"{name} told" for name in around)]


def yielding(registry, state, log=None, name="", fails=""):
    log = [] if log is None else log

    @registry.lifespan
    async def lifespan(app):
        assert isinstance(app, App)
        if fails == "enter":
            raise KeyError(name)
        log.append(f"enter {name}")
        yield state
        if fails == "leave":
            raise KeyError(name)
        log.append(f"leave {name}")


async def test_lifespans_are_entered_in_order_and_left_in_reverse(make_trial):
    trial, router, log = make_trial(), Router(), []
    yielding(trial.app, None, log, "a")
    yielding(router, None, log, "b")
    trial.app.include(router)
    yielding(trial.app, None, log, "c")
    await trial.drain()
    assert log == ["enter a", "enter b", "enter c", "leave c", "leave b", "leave a"]


@pytest.mark.parametrize("fails", ["enter", "leave"])
async def test_a_lifespan_that_fails_lets_the_others_clean_up(make_trial, fails):
    trial, log = make_trial(), []
    yielding(trial.app, None, log, "a")
    yielding(trial.app, None, name="b", fails=fails)
    with pytest.raises(KeyError, match="b"):
        await trial.drain()
    assert log == ["enter a", "leave a"]


@pytest.mark.parametrize(
    ("of_app", "of_router", "seen_by_app", "seen_by_router"),
    [
        (["a", None], [None], "a", "a"),
        ([None, 0], ["r"], 0, "r"),
        ([], ["r"], None, "r"),
        ([{"a": 1}, {"b": 1}], [{"b": 2}], {"a": 1, "b": 1}, {"a": 1, "b": 2}),
    ],
)
async def test_each_function_gets_the_state_of_where_it_was_registered(
    of_app, of_router, seen_by_app, seen_by_router
):
    app, router, seen = App("shop"), Router(), []
    for registry, states in (app, of_app), (router, of_router):
        for state in states:
            yielding(registry, state)

    @app.middleware
    async def layer(ctx: Context[object], call_next):
        seen.append(ctx.state)
        await call_next(ctx)

    @router.handler("t")
    def handle(payload, c: SyncContext[object]):
        seen.append(c.state)

    app.include(router)
    for options in {}, {"state": "fake"}:
        async with Harness(app, **options) as harness:
            await harness.deliver("t", {})
    assert seen == [seen_by_app, seen_by_router, "fake", "fake"]


@pytest.mark.parametrize("states", [("a", "b"), ({"a": 1}, {"a": 2}), ({"a": 1}, "b")])
async def test_a_state_that_would_hide_another_is_refused_at_the_start(states):
    app, log = App("shop"), []
    for state in states:
        yielding(app, state, log)
    with pytest.raises(UsageError, match="would hide an earlier lifespan's"):
        async with Harness(app):
            pytest.fail("it started")
    assert log.count("leave ") == 2


PARTS = {
    "router_core": "from semel import App\napp = App('shop')",
    "router_orders": """
from semel import Router
router = Router()

@router.lifespan
async def tables(app):
    await app.execute("create table if not exists ledger (id text)")
    yield

@router.handler("t")
async def book(order, ctx):
    ctx.stage("insert into ledger values ($1)", ctx.message.id)
""",
    "router_main": "import router_core as c, router_orders as o\nc.app.include(o.router)",
}


@pytest.mark.slow
def test_crash_test_finds_an_app_whose_routers_another_module_includes(tmp_path, monkeypatch):
    for name, source in PARTS.items():
        (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    app = __import__("router_main").c.app
    report = crashtest(app, [{"topic": "t", "payload": {}, "id": "m"}])
    assert report.ok and report.trials
