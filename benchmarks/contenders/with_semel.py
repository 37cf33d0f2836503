"""semel, with its default settings but where a style needs others. Run as a module, it sends.

It uses only the public API, so that `--python` can run it on another version.
"""

import asyncio
from dataclasses import dataclass

import semel
from benchmarks.work import (
    BATCH,
    BOOK,
    CREDIT,
    CREDIT_ALL,
    DATABASE,
    STYLE,
    TOPIC,
    credits,
    send_each,
)
from semel import App, Context

OPTIONS = {
    "waiting": {"concurrency": 256},
    "large": {"prefetch": 8},
    "ordered": {"order_by": "account"},
    "ordered batch": {"order_by": "account"},
    "expiring": {"ttl": 30},
}

app = App("bench", **OPTIONS.get(STYLE, {}))
relay = App("bench")


@dataclass
class Payment:
    id: str
    account: str
    balance: int
    cents: int
    currency: str
    paid_at: str
    note: str


async def staged(payment: Payment, ctx: Context):
    ctx.stage(BOOK, payment.id, payment.cents)


async def two_staged(payment: Payment, ctx: Context):
    ctx.stage(BOOK, payment.id, payment.cents)
    ctx.stage(CREDIT, payment.cents, payment.balance)


async def staged_on_redis(payment: Payment, ctx: Context):
    ctx.stage("XADD", "ledger", "*", payment.id, payment.cents)


async def direct(payment: Payment, ctx: Context):
    await ctx.db.execute(BOOK, payment.id, payment.cents)


async def waiting(payment: Payment, ctx: Context):
    await asyncio.sleep(0.1)
    ctx.stage(BOOK, payment.id, payment.cents)


async def batch(payments: list[Payment], ctx):
    await ctx.db.copy("ledger", [(one.id, one.cents) for one in payments], columns=["id", "cents"])
    await ctx.db.execute(CREDIT_ALL, *credits((one.balance, one.cents) for one in payments))


if STYLE.endswith("batch"):
    app.handler(TOPIC, name="book", batch=semel.Batch(BATCH))(batch)
else:
    usual = staged_on_redis if DATABASE.startswith("redis") else staged
    app.handler(TOPIC, name="book")(
        {"two": two_staged, "db": direct, "waiting": waiting}.get(STYLE, usual)
    )


async def send():
    async with app:
        await send_each(lambda payment: app.publish(TOPIC, payment, id=payment["id"]))


if __name__ == "__main__":
    asyncio.run(send())
