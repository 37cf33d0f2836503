"""The app that the demo runs, and its ledger and balances in each kind of store."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from semel.api.context import Context
from semel.app import App
from semel.dedupe.contract import Store
from semel.drivers.scripts import named_scripts
from semel.errors import Reject

NEEDS_APPROVAL = 10_000_00
_WORK = 0.04
"""Seconds that each payment takes, so that the kill finds handlers at work."""

Statement: TypeAlias = tuple[Any, ...]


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


class SqlBooks:
    def __init__(self, prefix: str) -> None:
        scripts = named_scripts(Path(__file__).with_suffix(".sql"))
        self._sql = {name: sql.replace("BOOKS_", prefix) for name, sql in scripts.items()}

    def creation(self) -> list[Statement]:
        return [(sql,) for name, sql in self._sql.items() if name.startswith("create_")]

    def booking(self, payment: str, account: str, cents: int) -> list[Statement]:
        return [(self._sql["enter"], payment), (self._sql["credit"], account, cents)]

    def approval(self, payment: str) -> Statement:
        return self._sql["approve"], payment

    def is_approved(self, payment: str) -> Statement:
        return self._sql["is_approved"], payment

    async def entries(self, store: Store) -> list[str]:
        return [payment for (payment,) in await _fetch(store, self._sql["entries"])]

    async def balances(self, store: Store) -> dict[str, int]:
        return {row[0]: row[1] for row in await _fetch(store, self._sql["balances"])}


class RedisBooks:
    def __init__(self, prefix: str) -> None:
        self._ledger, self._balances = f"{prefix}ledger", f"{prefix}balances"
        self._approvals = f"{prefix}approvals"

    def creation(self) -> list[Statement]:
        return []

    def booking(self, payment: str, account: str, cents: int) -> list[Statement]:
        return [("RPUSH", self._ledger, payment), ("HINCRBY", self._balances, account, cents)]

    def approval(self, payment: str) -> Statement:
        return "SADD", self._approvals, payment

    def is_approved(self, payment: str) -> Statement:
        return "SISMEMBER", self._approvals, payment

    async def entries(self, store: Store) -> list[str]:
        return [each.decode() for each in await _fetch(store, "LRANGE", self._ledger, 0, -1)]

    async def balances(self, store: Store) -> dict[str, int]:
        flat = await _fetch(store, "HGETALL", self._balances)
        return dict(zip(map(bytes.decode, flat[::2]), map(int, flat[1::2]), strict=True))


def books_in(store_url: str, name: str) -> SqlBooks | RedisBooks:
    """Books whose tables or keys go when the store's schema `name` is swept away."""
    if store_url.startswith("redis"):
        return RedisBooks(f"{name}_")
    return SqlBooks(f"{name}_" if store_url.startswith("sqlite") else f"{name}.")


async def _fetch(store: Store, statement: str, *args: Any) -> Sequence[Any]:
    transaction = await store.effects.begin()
    try:
        return await transaction.fetch(statement, args)
    finally:
        await transaction.rollback()
