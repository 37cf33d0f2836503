"""An ordered handler with a selector function, which is slow while the file `slow` exists."""

import time
from pathlib import Path

from semel import App, Context, Message
from tests.compatibility.app import book, note

app = App("shop")


def key_of(message):
    note("read", message.id)
    if Path("slow").exists():
        time.sleep(0.2)
    return "key"


@app.handler("ordered", name="ordered", order_by=key_of)
async def handle(message: Message, ctx: Context):
    book(ctx, message.id)
