"""Clicks, stored and counted in batches, with one upload to a warehouse for each batch."""

import json
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from semel import App, Batch, BatchContext, SyncContext

app = App("clickstream")

WAREHOUSE = Path(".semel/warehouse")
COUNT = (
    "insert into views values ($1, $2) "
    "on conflict (page) do update set count = views.count + excluded.count"
)


@dataclass
class Click:
    id: str
    visitor: str
    page: str


@app.lifespan
async def tables(app: App) -> AsyncIterator[None]:
    await app.execute("create table if not exists clicks (id text, visitor text, page text)")
    await app.execute("create table if not exists views (page text primary key, count integer)")
    yield


@app.handler("clicks", id="id", batch=Batch(size=500, wait=0.2))
async def load(clicks: list[Click], ctx: BatchContext) -> None:
    for click, message in zip(clicks, ctx.messages, strict=True):
        if not click.page.startswith("/"):
            ctx.reject(message, f"{click.page} is not a page of this site")
    await ctx.db.copy("clicks", map(astuple, clicks))
    # Sorted, so that two workers lock the same pages in the same order.
    await ctx.db.executemany(COUNT, sorted(Counter(click.page for click in clicks).items()))
    ctx.publish("warehouse.upload", clicks)


@app.handler("warehouse.upload")
def upload(clicks: list[dict[str, Any]], ctx: SyncContext) -> None:
    def put(key: str) -> None:
        """The key names the file, so a repeated upload only writes it again."""
        WAREHOUSE.mkdir(parents=True, exist_ok=True)
        (WAREHOUSE / f"{key}.json").write_text(json.dumps(clicks) + "\n")

    ctx.step("upload", put, idempotent=True)
