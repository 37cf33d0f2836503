"""A short chaos run, and proof that the run can fail."""

import asyncio
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.chaos import books
from tests.chaos.app import Order
from tests.chaos.faults import FAULTS
from tests.chaos.trial import Plan, Trial
from tests.faults.ledger import Row

pytestmark = pytest.mark.timeout(400)


def findings_of(broker, store, folder, *, messages, faults, kinds, sabotage=None):
    plan = Plan("1", messages, faults, kinds, sabotage, seconds=360)
    return asyncio.run(Trial(plan, broker, store, folder).run())


def test_short_run_of_every_kind_of_fault_leaves_the_books_right(redis_server, postgres, tmp_path):
    one_round = sum(times for times, *_ in FAULTS.values())
    findings = findings_of(
        redis_server, postgres, tmp_path, messages=6000, faults=one_round, kinds=list(FAULTS)
    )
    assert findings == books.Findings()


def test_run_finds_doubles_once_the_fence_is_removed(rabbitmq, redis_server, tmp_path):
    findings = findings_of(
        rabbitmq,
        redis_server,
        tmp_path,
        messages=5000,
        faults=6,
        kinds=["pause"],
        sabotage="no-fence",
    )
    assert findings.doubled


def test_run_finds_losses_once_the_ack_comes_before_the_commit(redis_server, tmp_path):
    findings = findings_of(
        redis_server, None, tmp_path, messages=4000, faults=4, kinds=["kill"], sabotage="early-ack"
    )
    assert findings.lost


def test_a_fifth_of_the_messages_are_copies():
    deliveries = books.deliveries(1000, random.Random(1))
    assert (len(deliveries), len(Counter(deliveries))) == (1000, 800)
    assert deliveries == books.deliveries(1000, random.Random(1))


def test_audit_names_each_kind_of_wrong_end_state():
    orders = [
        Order("twice", 1, "a", "staged", charges=True),
        Order("late", 2, "a", "live", wants_receipt=True, charges=True),
        Order("refused", 3, "a", "live", rejected=True),
    ]
    rows = [Row("twice", 1, 7), Row("twice", 1, 8), Row("late", 2, 7)]
    letters = [SimpleNamespace(message_id="late", reason="crashed", error="why")]

    charges, sequences = {"twice": {"key", "other key"}}, {"a": [2, 1], "b": [1, 2]}
    sequences["ticks"] = [7, 7, 9]
    assert books.audit(orders, rows, charges, letters, sequences) == books.Findings(
        lost=[
            "row late/receipt",
            "charge late",
            "tick 8",
            "dead letter refused rejected: as ordered",
        ],
        doubled=["row twice", "charge twice", "tick 7"],
        out_of_order=["a"],
        false_dead_letters=["late crashed: why"],
        miscounted_attempts=[Row("late", 2, 7)],
    )


def test_what_a_server_has_lost_is_set_apart():
    lost = ["row o-1", "row o-12", "row o-1/receipt", "charge o-2"]
    assert books.set_apart(lost, {"o-1"}) == (lost[1::2], lost[::2])
