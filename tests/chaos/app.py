"""The app of the chaos run: handlers that book orders, two behind the outbox, and a schedule."""

import asyncio
import os
from dataclasses import dataclass
from datetime import datetime

from semel import App, Batch, BatchContext, Context, Reject, Retry
from tests.chaos.receiver import charge
from tests.faults.ledger import Ledger
from tests.faults.sequences import Sequences

MOST_FAILURES = 2
ACCOUNTS = [f"account-{n}" for n in range(200)]
CHAINS = [f"{account}/chained" for account in ACCOUNTS]
TICKS, TICK = "ticks", 0.25
BUSY_ACCOUNTS = [f"busy-{n}" for n in range(3)]
"""Those of the ordered batches, which so hold many orders of one account."""


@dataclass(frozen=True)
class Order:
    id: str
    number: int
    account: str
    way: str
    """Which handler books it: "staged", "live", "ordered", "batch" or "ordered-batch"."""
    takes: float = 0
    """Seconds of work."""
    fails: int = 0
    """This many attempts raise, after their writes."""
    rejected: bool = False
    charges: bool = False
    wants_receipt: bool = False

    @property
    def receipt_id(self):
        return f"{self.id}/receipt"

    @property
    def chained_id(self):
        return f"{self.id}/chained"


RELEASES = [
    {},
    {"content": "id", "on_conflict": "ignore"},
    {"content": ("id", "number"), "on_conflict": "ignore", "decode": lambda m: m.payload},
    {"when": lambda message: True, "concurrency": 8, "ttl": 86400},
]
"""Options that one deploy after another gives all handlers. Each also has a topic of its own."""


def release():
    """That of this worker's process."""
    return int(os.environ["RELEASE"]) % len(RELEASES)


def options_of(release):
    # No attempt to spare: one that a fault used up would turn an order into a dead letter.
    retry = Retry(attempts=MOST_FAILURES + 1, first=0.1)
    return {"retry": retry, "prefetch": 256, **RELEASES[release]}


def build(broker, store, receiver_port, release=0):
    app = App("chaos", broker=broker, store=store, **options_of(release))
    ledger, sequences = Ledger(store), Sequences(store)

    @app.handler("orders.staged")
    async def staged(order: Order, ctx: Context):
        ledger.stage(ctx, order.id)
        await asyncio.sleep(order.takes)
        await finish(order, ctx)

    @app.handler("orders.live")
    async def live(order: Order, ctx: Context):
        await asyncio.sleep(order.takes)  # first: an open transaction is SQLite's only one
        await ledger.write_direct(ctx, order.id)
        await finish(order, ctx)

    @app.handler("orders.ordered", order_by="account", on_dead="skip")
    async def ordered(order: Order, ctx: Context):
        sequences.append(ctx, order.account, order.number)
        ctx.publish("orders.chained", order, order_key=order.account)
        await staged(order, ctx)

    @app.handler("orders.chained", order_by="account")
    async def chained(order: Order, ctx: Context):
        sequences.append(ctx, f"{order.account}/chained", order.number)
        ledger.stage(ctx, order.chained_id)

    @app.schedule(every=TICK, catch_up="all", overlap=False)
    async def clock(tick: datetime, ctx: Context):
        sequences.append(ctx, TICKS, round(tick.timestamp() / TICK))

    @app.handler("orders.batch", batch=Batch(40, 0.05))
    async def batch(orders: list[Order], ctx: BatchContext):
        await asyncio.sleep(max(order.takes for order in orders))
        for order, message in zip(orders, ctx.messages, strict=True):
            if orders[0].number % 2:
                ledger.stage(ctx, order.id)
            else:
                await ledger.write_direct(ctx, order.id)
            if order.rejected and order.number % 2:
                ctx.reject(message, "as ordered")
            else:
                await finish(order, ctx)

    @app.handler("orders.ordered-batch", batch=Batch(40, 0.05), order_by="account", on_dead="skip")
    async def ordered_batch(orders: list[Order], ctx: BatchContext):
        for order in orders:
            sequences.append(ctx, order.account, order.number)
        await batch(orders, ctx)

    @app.handler("receipts", f"receipts.{release}")
    async def receipt(order: Order, ctx: Context):
        ledger.stage(ctx, order.receipt_id)
        ctx.cancel(f"{order.id}/reminder")  # or the last drain would wait for it

    async def finish(order, ctx):
        if order.wants_receipt:
            ctx.publish("receipts", order, delay=order.number % 2 / 10)
            if os.environ["REMINDERS"]:
                ctx.publish("receipts", order, id=f"{order.id}/reminder", delay=86400)
        if order.rejected:
            raise Reject("as ordered")
        if order.charges:
            await ctx.step(
                "charge", lambda key: charge(receiver_port, order.id, key), idempotent=True
            )
        if ctx.attempt <= order.fails:
            raise RuntimeError("as ordered")

    return app


def __getattr__(name):
    """`tests.chaos.app:app`, in a worker's process."""
    if name != "app":
        raise AttributeError(name)
    urls = os.environ["SEMEL_BROKER"], os.environ["SEMEL_STORE"]
    return build(*urls, int(os.environ["RECEIVER"]), release())
