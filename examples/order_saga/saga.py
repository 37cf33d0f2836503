"""An order is either paid within half an hour or expires, and each night the day is summed up."""

from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime, timedelta

from semel import App, Context

app = App("saga")

TIME_TO_PAY = timedelta(minutes=30)


@dataclass
class Order:
    id: str


@app.lifespan
async def tables(app: App) -> AsyncIterator[None]:
    await app.execute("create table if not exists orders (id text primary key, state text)")
    await app.execute("create table if not exists mails (order_id text, subject text)")
    await app.execute("create table if not exists reports (day text, unpaid integer)")
    yield


@app.handler("orders.placed")
async def place(order: Order, ctx: Context) -> None:
    ctx.stage("insert into orders values ($1, 'placed')", order.id)
    ctx.publish("payment.timeout", order, id=f"timeout-{order.id}", delay=TIME_TO_PAY)
    announce(order, "placed", ctx)


@app.handler("payment.received")
async def pay(order: Order, ctx: Context) -> None:
    if await close(order, "paid", ctx):
        ctx.cancel(f"timeout-{order.id}")
    elif await ctx.db.fetchval("select 1 from orders where id = $1", order.id):
        announce(order, "refunded", ctx)
    else:
        raise LookupError(f"order {order.id} has not arrived yet")  # so it is tried again


@app.handler("payment.timeout")
async def expire(order: Order, ctx: Context) -> None:
    await close(order, "expired", ctx)


@app.handler("orders.changed", order_by="id")
async def mail(change: dict[str, str], ctx: Context) -> None:
    ctx.stage("insert into mails values ($1, $2)", change["id"], change["news"])


@app.schedule("0 3 * * *", tz="Europe/Berlin")
async def report(tick: datetime, ctx: Context) -> None:
    sql = "insert into reports select $1, count(*) from orders where state <> 'paid'"
    ctx.stage(sql, tick.date().isoformat())


async def close(order: Order, state: str, ctx: Context) -> bool:
    """A timeout that is already on its way cannot be cancelled, so the row decides who wins."""
    sql = "update orders set state = $2 where id = $1 and state = 'placed'"
    if is_first := bool(await ctx.db.execute(sql, order.id, state)):
        announce(order, state, ctx)
    return is_first


def announce(order: Order, news: str, ctx: Context) -> None:
    ctx.publish("orders.changed", {"id": order.id, "news": news}, order_key=order.id)
