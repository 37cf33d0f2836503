from importlib import import_module

import pytest

from semel.testing import Harness, crashtest

ORDER = {"id": "o-1", "email": "ada@example.com", "card": "visa", "cents": 250}
PAID = {
    "charges": [{"card": "visa", "cents": 250}],
    "mails": [{"to": "ada@example.com", "text": "You paid 250 cents for order o-1."}],
}


@pytest.fixture
def app(example):
    return import_module("payments").app


@pytest.fixture
def statement(example, serve):
    fake = import_module("fake_provider")
    serve(fake.FakeProvider(), "PROVIDER_URL")
    return fake.statement


async def test_an_order_sent_twice_is_charged_booked_and_receipted_once(app, statement):
    async with Harness(app) as t:
        results = [await t.deliver("orders.placed", ORDER) for _ in range(2)]

        assert [result.outcome for result in results] == ["done", "duplicate"]
        assert await t.fetch("select order_id, charge_id, cents from ledger") == [
            ("o-1", "ch_1", 250)
        ]
    assert statement() == PAID


async def test_a_declined_card_is_told_and_not_booked(app, statement):
    async with Harness(app) as t:
        assert (await t.deliver("orders.placed", ORDER | {"card": "declined"})).outcome == "done"
        assert await t.fetch("select * from ledger") == []

    assert statement() == {
        "charges": [],
        "mails": [{"to": "ada@example.com", "text": "Your card was declined for order o-1."}],
    }


@pytest.mark.timeout(600)
def test_killed_at_every_boundary_it_ends_the_same(app, statement, example, scratch):
    seen = []

    def observe():
        seen.append(statement())
        return seen[-1]

    report = crashtest(app, example / "messages.jsonl", observe=observe, scratch=scratch)

    acted = [one.boundary.step for one in report.trials if one.boundary.kind == "step-acted"]
    assert acted == ["charge", "mail"]
    assert seen[2:] == [PAID] * (2 + len(report.trials))
