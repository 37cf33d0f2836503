from importlib import import_module

import pytest

from semel.testing import Harness, crashtest

TASK = {"id": "t-1", "question": "Why?"}
BILL = [
    {"call": "/plan", "cents": 3},
    {"call": "/search", "cents": 1},
    {"call": "/write", "cents": 20},
]


@pytest.fixture
def agent(example):
    return import_module("agent")


@pytest.fixture
def bill(example, serve):
    fake = import_module("fake_model")
    serve(fake.FakeModel(), "MODEL_URL")
    return fake.bill


async def test_a_rate_limit_spends_no_attempt_and_no_money(agent, bill):
    async with Harness(agent.app) as t:
        assert (await t.deliver("tasks.created", TASK)).outcome == "waiting"
        await t.advance(2)

        assert [(one.handler, one.outcome, one.attempt) for one in await t.drain()] == [
            ("run_task", "done", 1),
            ("notify", "done", 1),
        ]
        assert await t.fetch("select * from results") == [("t-1", "write(search(plan(Why?)))")]
        assert await t.fetch("select task_id from notifications") == [("t-1",)]
    assert bill() == BILL


async def test_an_answer_whose_reply_was_lost_is_found_and_not_bought_again(
    agent, bill, monkeypatch
):
    write = agent.Model.write

    def lose_reply(*arguments):
        write(*arguments)
        raise TimeoutError

    monkeypatch.setattr(agent.Model, "write", lose_reply)
    async with Harness(agent.app) as t:
        await t.deliver("tasks.created", TASK)
        await t.advance(2)
        assert [one.error for one in await t.drain()] == ["TimeoutError"]
        await t.advance(1)
        await t.drain()

        assert await t.fetchval("select answer from results") == "write(search(plan(Why?)))"
    assert bill() == BILL


@pytest.mark.timeout(600)
def test_killed_at_every_boundary_it_ends_the_same(agent, bill, example, scratch):
    seen = []

    def observe():
        seen.append(bill())
        return seen[-1]

    report = crashtest(agent.app, example / "messages.jsonl", observe=observe, scratch=scratch)

    acted = [one.boundary.step for one in report.trials if one.boundary.kind == "step-acted"]
    assert acted == ["plan", "search", "write"]
    assert seen[2:] == [BILL] * (2 + len(report.trials))
