import inspect

from django.core.mail import send_mail

from books.models import Entry, Invoice
from semel import Batch, Retry
from semel.django import allow_repeated_writes, app


@app.handler("do", retry=Retry(attempts=2))
def do(payload: dict, ctx):
    """A test says what it does, as the harness's `state`."""
    ctx.state(ctx)


@app.handler("hurry", timeout=0.5, retry=Retry(attempts=1))
def hurry(payload: dict, ctx):
    ctx.state(ctx)


@app.handler("do.async")
async def do_async(payload: dict, ctx):
    assert inspect.iscoroutinefunction(ctx.state)
    await ctx.state(ctx)


@app.handler("note")
def note(payload: dict):
    Entry.objects.create(text=payload["text"])


@app.handler("notes", batch=Batch(10))
def notes(payloads: list[dict]):
    Entry.objects.create(text="".join(payload["text"] for payload in payloads))


@app.handler("invoice")
def invoice(payload: dict):
    Invoice.objects.create(entry=Entry.objects.get(text=payload["text"]))


@app.handler("careless")
@allow_repeated_writes("audit")
def careless(payload: dict):
    Entry.objects.using("audit").create(text=f"saw {Entry.objects.using('replica').count()}")
    send_mail("Hello", "Once?", None, ["ada@example.com"])


@app.on_dead
def note_dead_letter(dead_letter):
    Entry.objects.create(text=f"{dead_letter.message_id} is dead")
