"""What is sent, what should come of it, and how the end state differs. No I/O."""

import re
from collections import Counter
from dataclasses import dataclass, field, fields

from tests.chaos.app import ACCOUNTS, BUSY_ACCOUNTS, MOST_FAILURES, TICKS, Order

WAYS = "staged", "live", "ordered", "batch", "ordered-batch"
_DUPLICATES = 0.2


def deliveries(count, chance):
    """`count` messages, a fifth of them copies: half close behind the original, half anywhere."""
    copies = round(count * _DUPLICATES)
    orders = [_order(number, chance) for number in range(count - copies)]
    placed = list(enumerate(orders))
    for place, order in chance.choices(placed, k=copies):
        reach = chance.choice((50, len(orders) - place))
        placed.append((place + chance.uniform(0, reach), order))
    return [order for _, order in sorted(placed, key=lambda pair: pair[0])]


def _order(number, chance):
    [way] = chance.choices(WAYS, (4, 2, 2, 1, 1))
    return Order(
        id=f"o-{number}",
        number=number,
        account=chance.choice(BUSY_ACCOUNTS if way == "ordered-batch" else ACCOUNTS),
        way=way,
        takes=round(chance.uniform(0, 0.1), 3) if chance.random() < 0.1 else 0,
        fails=chance.randint(1, MOST_FAILURES) if chance.random() < 0.03 else 0,
        rejected=chance.random() < 0.002,
        charges=chance.random() < 0.05 and "batch" not in way,
        wants_receipt=chance.random() < 0.1,
    )


def rows_due(orders):
    """The ledger that these orders should leave: by id, the attempt that writes the row."""
    booked = [order for order in orders if not order.rejected]
    receipts = {order.receipt_id: 1 for order in booked if order.wants_receipt}
    chained = {order.chained_id: 1 for order in booked if order.way == "ordered"}
    return {order.id: order.fails + 1 for order in booked} | receipts | chained


@dataclass
class Findings:
    """Each list names what is wrong, so all are empty after a good run."""

    lost: list = field(default_factory=list)
    doubled: list = field(default_factory=list)
    out_of_order: list = field(default_factory=list)
    false_dead_letters: list = field(default_factory=list)
    miscounted_attempts: list = field(default_factory=list)
    other_failures: list = field(default_factory=list)

    def by_name(self):
        return {one.name.replace("_", " "): getattr(self, one.name) for one in fields(self)}


def unplanned_failures(log):
    """The ledger cannot show a lost attempt of an order that was to fail anyway. A log does."""
    failures = (line for line in log.splitlines() if "failed, next try" in line)
    return [line for line in failures if "RuntimeError: as ordered" not in line]


def set_apart(lost, gone):
    """What is lost, without and with the effects of the orders that a server itself has lost."""
    theirs = [one for one in lost if gone.intersection(re.findall(r"o-\d+", one)[:1])]
    return [one for one in lost if one not in theirs], theirs


def audit(orders, rows, charges, letters, sequences):
    """`charges` holds each order's idempotency keys. An effect that was not due is "doubled"."""
    due = rows_due(orders)
    charged = {order.id for order in orders if order.charges and not order.rejected}
    wanted = Counter([*(f"row {id}" for id in due), *(f"charge {id}" for id in charged)])
    found = Counter(f"row {row.id}" for row in rows)
    found.update({f"charge {id}": len(keys) for id, keys in charges.items()})
    if ticks := sequences.get(TICKS):
        wanted.update(f"tick {number}" for number in range(min(ticks), max(ticks) + 1))
        found.update(f"tick {number}" for number in ticks)
    rejected = Counter({f"{order.id} rejected: as ordered" for order in orders if order.rejected})
    dead = Counter(f"{one.message_id} {one.reason}: {one.error}" for one in letters)
    return Findings(
        lost=[*(wanted - found), *(f"dead letter {one}" for one in rejected - dead)],
        doubled=list(found - wanted),
        out_of_order=[key for key, numbers in sequences.items() if numbers != sorted(numbers)],
        false_dead_letters=list(dead - rejected),
        miscounted_attempts=[row for row in rows if row.attempt != due.get(row.id, row.attempt)],
    )
