"""The parts that the store tests play with: messages, workers and a ledger."""

import asyncio
import hashlib
import itertools

from semel.dedupe.model import Claimant, ClaimRequest, Commit, Filter, Member, Outgoing, Reschedule

HOUR = 3600.0

_numbers = itertools.count(1)
# As high as a token may be, where a store that keeps them as floats or short text goes wrong.
_tokens = itertools.count(2**53 - 10**9)


def key(id, handler="book", app="shop"):
    return hashlib.blake2b(ascii((app, handler, id)).encode(), digest_size=16).digest()


def request(
    id, handler="book", app="shop", content=b"\1same", envelope=b"\xc4\0first", ordering_key=None
):
    return ClaimRequest(key(id, handler, app), handler, id, content, envelope, ordering_key)


def reschedule(claim, **fields):
    defaults = {"topic": "orders", "envelope": b"\xc4\0stored", "attempts": 1, "crashes": 0}
    return Reschedule(claim, **defaults | {"history": None, "error": None} | fields)


def outgoing(id, delay=0.0, **fields):
    return Outgoing("receipts", id, b"\xc4\0" + id.encode(), delay, **fields)


def ids(values):
    return [value.message_id for value in values]


async def find(store, id, handler="book"):
    """The record of one message, or None."""
    found = await store.records.find([key(id, handler)])
    return found[0] if found else None


async def dead_letters(store, **where):
    return await store.dead_letters.page(Filter(**where), None, 1000)


class Worker:
    """Asks for claims as a worker does: under rising tokens, and holding all it was given."""

    def __init__(self, store, process=None, lease=HOUR, app="shop"):
        self.store = store
        self.app = app
        self.id = f"worker-{next(_numbers)}"
        self.process = process or f"process of {self.id}"
        self.member = Member(self.id, self.process, "höst", 42, ("book", "mail"), lease)
        self.held = []

    async def join(self):
        await self.store.workers.join(self.member)
        return self

    async def die(self):
        await self.store.workers.deregister(self.process)

    def claimant(self):
        claimant = Claimant(self.id, next(_tokens), tuple(self.held))
        self.held.append(claimant.token)
        return claimant

    async def claim(self, id, **fields):
        requests = [request(id, app=self.app, **fields)]
        [answer] = await self.store.records.claim(self.claimant(), requests)
        return answer

    async def claim_many(self, count, prefix="m"):
        requests = [request(f"{prefix}{number}", app=self.app) for number in range(count)]
        return await self.store.records.claim(self.claimant(), requests)

    async def take(self, **room):
        return await self.store.records.take(self.claimant(), room or {"book": 100})

    async def finish(self, id, ttl=HOUR, **fields):
        """Claim a message and commit it."""
        claim = await self.claim(id)
        assert await self.store.effects.commit([Commit(claim, ttl, **fields)]) == [None]
        return claim

    async def reschedule(self, id, handler="book", **fields):
        """Claim a message and reschedule it."""
        claim = await self.claim(id, handler=handler)
        assert await self.store.records.reschedule([reschedule(claim, **fields)]) == [True]
        return claim

    async def fail(self, id, handler="book", **fields):
        """Make a message a dead letter, and return that."""
        await self.reschedule(id, handler, **{"reason": "failed", "error": "boom"} | fields)
        [dead_letter] = await self.store.records.find([key(id, handler, self.app)])
        return dead_letter


class SqlLedger:
    """Balances by account, which is what the tests' handlers change."""

    def __init__(self, store):
        self._store = store

    async def create(self):
        sql = "create table ledger (account text primary key, cents bigint not null)"
        await self._store.effects.execute(sql, ())

    def add(self, account, cents=1):
        return (
            "insert into ledger values ($1, $2) "
            "on conflict (account) do update set cents = ledger.cents + $2",
            (account, cents),
        )

    def put(self, account, cents):
        sql = "insert into ledger values ($1, $2) on conflict (account) do update set cents = $2"
        return sql, (account, cents)

    def broken(self):
        """A write that the store refuses before anything of its message is applied."""
        return "insert into ledger values ('broken', null)", ()

    def query(self, account):
        return "select cents from ledger where account = $1", (account,)

    async def balances(self):
        return dict(map(tuple, await fetch(self._store, "select account, cents from ledger")))


class RedisLedger:
    def __init__(self, store):
        self._store = store

    async def create(self):
        await self._store.effects.execute("SET", ("not-a-hash", "text"))

    def add(self, account, cents=1):
        return "HINCRBY", ("ledger", account, cents)

    def put(self, account, cents):
        return "HSET", ("ledger", account, cents)

    def broken(self):
        return "HINCRBY", ("not-a-hash", "broken", 1)

    def query(self, account):
        return "HGET", ("ledger", account)

    async def balances(self):
        accounts = await fetch(self._store, "HKEYS", "ledger")
        cents = await fetch(self._store, "HVALS", "ledger")
        return dict(zip(map(bytes.decode, accounts), map(int, cents), strict=True))


async def fetch(store, statement, *args):
    transaction = await store.effects.begin()
    try:
        return await transaction.fetch(statement, args)
    finally:
        await transaction.rollback()


async def cancel(task):
    """Cancel a task, and return its result if it was too late for that."""
    task.cancel()
    await asyncio.wait([task])
    return None if task.cancelled() else task.result()
