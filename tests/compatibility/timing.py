"""An app for both releases, whose present version also has a schedule."""

from datetime import datetime

import semel
from semel import App, Context
from tests.compatibility.app import book

app = App("shop")


@app.handler("do")
async def do(order: dict, ctx: Context):
    ctx.publish("receipts", order["id"], id=order["id"], delay=3600)


@app.handler("receipts", order_by=lambda message: "all")
async def receive(text: str, ctx: Context):
    book(ctx, text)


if semel.__version__ != "0.1.0":

    @app.schedule("0 3 1 1 *")
    async def yearly(tick: datetime, ctx: Context):
        book(ctx, "tick")
