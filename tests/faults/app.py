"""The app under test. Each order says how its handler is to behave."""

import json
import os
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from semel import App, Context, Retry
from tests.faults.journal import Journal
from tests.faults.ledger import Ledger
from tests.waiting import eventually


@dataclass(frozen=True)
class Order:
    id: str
    way: str = "staged"
    """Which handler writes its ledger row: "staged" or "direct"."""
    sql: tuple[str, ...] = ()
    """More statements, to be run the same way."""
    held: bool = False
    """After its writes, it waits until the test releases it."""
    fails: int = 0
    """This many attempts raise. Only later ones are held, unless `held_to_fail`."""
    held_to_fail: bool = False
    blocks: float = 0
    """For how many seconds it blocks the event loop."""
    exits: bool = False
    charges: bool = False
    """It makes a step."""
    idempotent: bool = True
    follow_up: str | None = None
    """The id of an order that it publishes."""


def build(broker, store, folder, **options):
    options = {"retry": Retry(attempts=3, first=0.05)} | options
    app = App("shop", broker=broker, store=store, **options)
    ledger, journal = Ledger(store), Journal(folder)

    @app.lifespan
    async def tables(app):
        await ledger.create(app)
        yield

    @app.handler("orders.staged")
    async def staged(order: Order, ctx: Context):
        journal.note("began", order.id)
        ledger.stage(ctx, order.id)
        for statement in order.sql:
            ctx.stage(statement)
        await behave(order, ctx)

    @app.handler("orders.direct")
    async def direct(order: Order, ctx: Context):
        journal.note("began", order.id)
        await ledger.write_direct(ctx, order.id)
        for statement in order.sql:
            await ctx.db.execute(statement)
        await behave(order, ctx)

    async def behave(order, ctx):
        fails = ctx.attempt <= order.fails
        if order.held and fails == order.held_to_fail:
            journal.note("held", order.id)
            await eventually(lambda: is_released(order, folder), timeout=170)
        if fails:
            raise RuntimeError(f"attempt {ctx.attempt} fails")
        if order.exits:
            os._exit(70)
        if order.blocks:
            time.sleep(order.blocks)
        if order.charges:
            charge = partial(journal.note, "charged", order.id)
            await ctx.step("charge", charge, idempotent=order.idempotent)
        if order.follow_up:
            ctx.publish("orders.staged", Order(order.follow_up))

    return app


def is_released(order, folder):
    return any((folder / f"release-{whom}").exists() for whom in ("all", order.id, os.getpid()))


def __getattr__(name):
    """`tests.faults.app:app`, for a process that was started by `Shop`."""
    if name != "app":
        raise AttributeError(name)
    settings = json.loads(os.environ["SHOP"])
    return build(folder=Path.cwd(), **settings)
