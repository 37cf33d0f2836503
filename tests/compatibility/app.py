"""One app for both releases, on the public API alone. An order's `fault` says what goes wrong.

DEPLOY is 1 or 2 while the faults are there, and 3 once they are fixed.
"""

import asyncio
import json
import os
import signal
from dataclasses import dataclass
from pathlib import Path

import semel
from semel import App, Breaker, Context, Reject, Retry, RetryLater

DEPLOY = int(os.environ.get("DEPLOY", "3"))
FIXED = DEPLOY == 3
ON_REDIS = os.environ.get("SEMEL_STORE", "").startswith("redis")
SOON = 5
"""Seconds in which a worker is killed before something is due."""

app = App("shop", retry=Retry(attempts=3, first=0.01), max_body=2**20 if FIXED else 2000)


@dataclass
class Order:
    id: str
    fault: str = ""
    key: str = ""
    cents: int = 1


def note(file, *facts):
    with Path(f"{file}.jsonl").open("a") as lines:
        lines.write(json.dumps([semel.__version__, *facts]) + "\n")


async def hang(order):
    note("hung", order.id)
    await asyncio.Event().wait()


def book(ctx, id):
    row = id, ctx.attempt, os.getpid()
    if ON_REDIS:
        ctx.stage("RPUSH", "ledger", json.dumps(row))
    else:
        ctx.stage("insert into ledger values ($1, $2, $3)", *row)


async def handle(order: Order, ctx: Context):
    fault = "" if FIXED else order.fault

    async def charge(key):
        note("calls", order.id, key)
        if fault == "hang-in-step" or Path(f"hang-{semel.__version__}").exists():
            await hang(order)
        if fault == "step-unknown":
            raise ConnectionError("no reply")
        return object() if fault == "step-unstorable" else {"cents": 2**70 + 1}

    receipt = ctx.publish("receipts", order.id, delay=SOON if fault == "delay" else None)
    keys = ctx.key("mail"), ctx.key("mail", {"to": {"a", "b"}, "share": 0.1})
    note("derived", order.id, ctx.message.id, receipt, *keys)
    charged = await ctx.step(
        "charge",
        charge,
        input=DEPLOY if order.fault == "step-changed" else None,
        idempotent=order.fault != "step-unknown",
    )
    assert charged == {"cents": 2**70 + 1}
    match fault:
        case "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        case "reject" | "step-changed":
            raise Reject("not today")
        case "fail":
            raise ValueError("ünlucky")
        case "wait" | "hang-in-retry" if ctx.attempt == 1:
            raise ValueError("once")
        case "wait":
            raise RetryLater(SOON)
        case "hang" | "hang-in-retry":
            await hang(order)
        case "partial":
            ctx.stage("SET", "text", "a")
            ctx.stage("INCR", "text")
        case "outbox":
            ctx.publish("unheard", f"refused {order.id}")
            ctx.publish("receipts", f"delayed {order.id}", id="next-year", delay=365 * 86400)
    if order.cents > 1 and not ON_REDIS:
        await ctx.db.fetchval("select 1")  # so that it commits in a transaction of its own
    book(ctx, order.id)


async def receive(text: str, ctx: Context):
    book(ctx, f"receipt {text}")


HANDLERS = {
    "plain": {},
    "crashing": {},
    "paused": {},
    "selected": {"id": "ref", "content": ("id", "fault")},
    "hashed": {"id": semel.by_content},
    "ordered": {"order_by": "key"},
    "breaking": {"breaker": Breaker(failures=1, cooldown=3600)},
}
if DEPLOY != 2:
    HANDLERS |= {"retired": {"order_by": "key"}, "stray": {}}
for name, options in HANDLERS.items():
    app.handler(name, name=name, **options)(handle)
app.handler("receipts", name="receipts")(receive)
if FIXED:
    app.handler("unheard", name="unheard")(receive)
