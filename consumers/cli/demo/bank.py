"""The app that the demo runs."""

import asyncio
from dataclasses import dataclass

from semel.api.context import Context
from semel.app import App
from semel.cli.demo.books import books_in
from semel.errors import Reject

NEEDS_APPROVAL = 10_000_00
_WORK = 0.04
"""Seconds that each payment takes, so that the kill finds handlers at work."""


@dataclass(frozen=True)
class Payment:
    id: str
    account: str
    cents: int


def bank(name: str, broker: str, store: str) -> App:
    """`name` is that of all it makes on the servers, so that it meets nothing else there."""
    app = App(name, broker=broker, store=store, exchange=name, schema=name)
    books = books_in(store, name)

    @app.handler(topic_of(name), concurrency=16, prefetch=64)
    async def book(payment: Payment, ctx: Context) -> None:
        is_large = payment.cents > NEEDS_APPROVAL
        if is_large and not await ctx.db.fetchval(*books.is_approved(payment.id)):
            raise Reject(f"{dollars(payment.cents)} needs an approval")
        for statement in books.booking(payment.id, payment.account, payment.cents):
            ctx.stage(*statement)
        await asyncio.sleep(_WORK)

    return app


def topic_of(name: str) -> str:
    return f"{name}.payments"


def dollars(cents: int) -> str:
    return f"${cents / 100:,.2f}"
