"""A handler that dies of the number $POISON. It takes batches where semel has them."""

import os

import semel
from tests.faults.sequences import Sequences

app = semel.App("batches", order_by=os.environ.get("ORDER_BY") or None)
sequences = Sequences(os.environ["SEMEL_STORE"])


@app.lifespan
async def tables(app):
    await sequences.create(app)
    yield


async def append(change, ctx):
    sequences.append(ctx, change["key"], change["n"])
    if str(change["n"]) == os.environ.get("POISON"):
        os._exit(3)


async def append_all(changes, ctx):
    for change in changes:
        await append(change, ctx)


if not hasattr(semel, "Batch"):
    app.handler("changes")(append)
else:
    app.handler("changes", name="append", batch=semel.Batch(40, 0.5), on_dead="skip")(append_all)
