"""The work that every contender is given, and what they share to do it."""

import asyncio
import json
import os
import random
import re
import sys
import zlib
from collections import Counter

BROKER = os.environ.get("SEMEL_BROKER", "")
DATABASE = os.environ.get("SEMEL_STORE", "")
ON_REDIS = BROKER.startswith("redis")
STYLE = os.environ.get("BENCH_STYLE", "stage")
TOPIC = "payments"
BALANCES = 10_000

BOOK = "insert into ledger (id, cents) values ($1, $2)"
CREDIT = "update balances set cents = cents + $1 where id = $2"
REMEMBER = "insert into inbox values ($1) on conflict do nothing returning 1"
_BOOK, _CREDIT, _REMEMBER = (re.sub(r"\$\d", "%s", sql) for sql in (BOOK, CREDIT, REMEMBER))

BATCH = 500
CREDIT_ALL = (
    "update balances set cents = balances.cents + credit.cents "
    "from unnest($1::integer[], $2::bigint[]) as credit (id, cents) where balances.id = credit.id"
)
REMEMBER_ALL = "insert into inbox select unnest($1::text[]) on conflict do nothing returning id"


def credits(pairs):
    """The arguments of CREDIT_ALL, from pairs of balance and cents."""
    sums = Counter()
    for balance, cents in pairs:
        sums[balance] += cents
    return list(sums), list(sums.values())


def backlog(distinct, size=250, duplicates=0.1, first=0):
    """JSON lines of `size` bytes. That share of them repeats one of the thousand before it."""
    dice = random.Random(1)
    for n in range(first, first + distinct):
        yield line(n, size)
        if dice.random() < duplicates / (1 - duplicates):
            yield line(dice.randint(max(first, n - 1000), n), size)


def line(n, size=250):
    payment = {
        "id": f"pay-{n:012}",
        "account": f"acct-{n % 1000:04}",
        "balance": balance_of(n),
        "cents": cents_of(n),
        "currency": "EUR",
        "paid_at": "2026-01-02T03:04:05Z",
        "note": "",
    }
    payment["note"] = "x" * (size - len(json.dumps(payment, separators=(",", ":"))))
    return json.dumps(payment, separators=(",", ":")) + "\n"


def balance_of(n):
    """Scattered, so that messages in flight together sometimes meet at a row, as real ones do."""
    return zlib.crc32(b"%d" % n) % BALANCES


def cents_of(n):
    return 1 + n % 10_000


def incoming():
    """In a producer: the payments that the benchmark writes to it."""
    return map(json.loads, sys.stdin)


async def send_each(publish):
    """In an async producer: publish what arrives on stdin, at once, and several at a time."""
    lines = asyncio.StreamReader(limit=2**26)
    protocol = asyncio.StreamReaderProtocol(lines)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    rest = b""
    while data := await lines.read(2**18):
        *whole, rest = (rest + data).split(b"\n")
        await asyncio.gather(*(publish(json.loads(one)) for one in whole))


def book_once(connection, payment):
    """What a careful user writes with psycopg: the inbox row and the effect in one transaction."""
    with connection.transaction():
        if connection.execute(_REMEMBER, [payment["id"]]).fetchone():
            connection.execute(_BOOK, [payment["id"], payment["cents"]])
            if STYLE == "two":
                connection.execute(_CREDIT, [payment["cents"], payment["balance"]])
