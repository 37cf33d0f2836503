import asyncio
import threading
import time
from dataclasses import dataclass
from decimal import Decimal
from email.utils import formatdate

import pytest

from semel import NotApplied, Retry
from tests.waiting import eventually


class RateLimited(Exception):
    pass


class ExternalService:
    """An outside service that answers each call from a script, and then with "ok"."""

    def __init__(self, *script):
        self.script = list(script)
        self.keys = []

    async def call(self, key):
        self.keys.append(key)
        answer = self.script.pop(0) if self.script else "ok"
        if isinstance(answer, BaseException):
            raise answer
        return answer


def charging(trial, service, handler_options=None, **options):
    @trial.app.handler("t", **handler_options or {})
    async def charge(payload, ctx):
        trial.book(ctx, await ctx.step("charge", service.call, **options))


async def nothing_found(key):
    raise NotApplied


async def test_logged_result_outlives_a_failed_attempt_and_is_the_same_on_every_run(trial):
    @dataclass
    class Charge:
        amount: Decimal
        parts: list[int]

    service, results = ExternalService({"amount": Decimal("0.10"), "parts": (1, 2)}), []

    @trial.app.handler("t")
    async def charge(payload, ctx):
        results.append(await ctx.step("charge", service.call, input=5, returns=Charge))
        assert service.keys == [ctx.key("charge", 5)]
        assert ctx.attempt == 2

    await trial.deliver()
    assert results == [Charge(Decimal("0.10"), [1, 2])] * 2
    assert trial.tally() == {"waiting": 1, "done": 1}


async def test_steps_work_before_between_and_after_direct_statements(trial):
    service = ExternalService("a", "b", "c")
    read = ["LLEN", "ledger"] if trial.on_redis else ["select count(*) from ledger"]

    @trial.app.handler("t")
    async def several(payload, ctx):
        for name in "abc":
            trial.book(ctx, await ctx.step(name, service.call))
            await ctx.db.fetchval(*read)
        assert await asyncio.gather(ctx.step("d", lambda key: None), ctx.step("e", len)) == [
            None,
            36,
        ]
        assert ctx.attempt == 2

    await trial.deliver()
    assert (len(set(service.keys)), len(service.keys)) == (3, 3)
    assert await trial.ledger() == ["a", "b", "c"]


async def test_call_of_unknown_result_is_not_repeated_even_by_a_replay(trial):
    charging(trial, service := ExternalService(ConnectionError()))
    await trial.deliver()
    await trial.replay()
    await trial.drain()
    [dead_letter] = await trial.dead_letters()
    assert (dead_letter.reason, len(service.keys)) == ("step-unknown", 1)
    assert "'charge'" in dead_letter.error
    assert "semel steps resolve" in dead_letter.error


async def test_call_cut_by_the_timeout_is_unknown(trial):
    calls = []

    async def hang(key):
        calls.append(key)
        await asyncio.Event().wait()

    @trial.app.handler("t", timeout=1.5)
    async def charge(payload, ctx):
        await ctx.step("charge", hang)

    await trial.deliver()
    assert (trial.tally()["step-unknown"], len(calls)) == (1, 1)


async def test_handler_cannot_swallow_an_unknown_step(make_trial):
    trial, service = make_trial(), ExternalService(ConnectionError())

    @trial.app.handler("t")
    async def careless(payload, ctx):
        try:
            await ctx.step("charge", service.call)
        except Exception:
            assert ctx.attempt == 2
        trial.book(ctx, "as if charged")

    await trial.deliver()
    assert trial.tally() == {"waiting": 1, "step-unknown": 1}
    assert await trial.ledger() == []


@pytest.mark.parametrize(
    "options", [{"idempotent": True}, {"idempotent": 60}, {"on_unknown": "repeat"}]
)
async def test_unknown_call_is_repeated_with_its_key_where_that_is_allowed(trial, options):
    charging(trial, service := ExternalService(ConnectionError()), **options)
    await trial.deliver()
    assert service.keys == service.keys[:1] * 2
    assert await trial.ledger() == ["ok"]


async def test_key_is_trusted_only_so_long_after_the_first_intent(trial):
    service = ExternalService(ConnectionError(), ConnectionError())
    charging(trial, service, {"retry": Retry(5, first=600, cap=600)}, idempotent=1000)
    await trial.app.publish("t", {})
    async with trial.running():
        for turn in (1, 2):
            await trial.settled(turn)
            await trial.advance(600)
        await trial.settled(3)
    assert (trial.tally()["step-unknown"], len(service.keys)) == (1, 2)


async def test_result_that_reconcile_finds_is_logged_and_nothing_is_repeated(trial):
    service, lookup = ExternalService(ConnectionError()), ExternalService("found")
    charging(trial, service, reconcile=lookup.call)
    await trial.deliver()
    assert lookup.keys == service.keys
    assert await trial.ledger() == ["found"]


async def test_reconcile_finding_nothing_is_believed_only_once_the_call_has_settled(trial):
    service = ExternalService(ConnectionError())
    charging(trial, service, {"retry": Retry(2, first=0)}, reconcile=nothing_found, settle=600)
    await trial.app.publish("t", {})
    async with trial.running():
        await trial.settled(2)
        waiting = trial.outcomes[1]
        assert (waiting.spent, len(service.keys)) == (False, 1)
        assert 500 < waiting.delay <= 600
        await trial.advance(600)
        await trial.settled(3)
    assert (await trial.ledger(), len(service.keys)) == (["ok"], 2)


@pytest.mark.parametrize("refusal", [NotApplied(), RateLimited()])
async def test_call_that_had_no_effect_is_made_again(trial, refusal):
    charging(trial, ExternalService(refusal), not_applied=(RateLimited,))
    await trial.deliver()
    assert trial.outcomes[0].spent
    assert await trial.ledger() == ["ok"]


async def test_retry_after_spends_no_attempt(trial):
    charging(trial, ExternalService(*[NotApplied(retry_after=0.01)] * 3), {"retry": Retry(1)})
    await trial.deliver()
    assert await trial.ledger() == ["ok"]


async def test_refused_repeat_does_not_clear_the_doubt_about_the_first_call(trial):
    service = ExternalService(ConnectionError(), NotApplied())

    @trial.app.handler("t")
    async def charge(payload, ctx):
        await ctx.step("charge", service.call, idempotent=ctx.attempt < 3)

    await trial.deliver()
    assert (trial.tally()["step-unknown"], len(service.keys)) == (1, 2)


async def test_step_with_another_input_is_a_dead_letter(trial):
    service = ExternalService()

    @trial.app.handler("t")
    async def charge(payload, ctx):
        await ctx.step("charge", service.call, input=ctx.attempt, idempotent=True)
        raise ValueError

    await trial.deliver()
    assert (trial.tally()["step-changed"], len(service.keys)) == (1, 1)


@pytest.mark.parametrize(
    ("result", "why"),
    [("x" * 2000, "max_step_result"), (object(), "object"), (float("nan"), "NaN")],
    ids=["large", "object", "nan"],
)
async def test_result_that_cannot_be_kept_is_a_dead_letter_and_never_acts_again(
    store_url, make_trial, result, why
):
    trial = make_trial(store=store_url, max_step_result=1000)
    charging(trial, service := ExternalService(result), idempotent=True)
    await trial.deliver()
    await trial.replay()
    await trial.drain()
    [dead_letter] = await trial.dead_letters()
    assert (dead_letter.reason, len(service.keys)) == ("step-unknown", 1)
    assert "took effect" in dead_letter.error
    assert why in dead_letter.error


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": "first"}, "used twice"),
        ({"name": ""}, "cannot name a step"),
        ({"act": "result"}, "not a function"),
        ({"input": object()}, "cannot be hashed"),
        ({"idempotent": "24h"}, "not a duration"),
        ({"on_unknown": "retry"}, "on_unknown"),
        ({"not_applied": RateLimited()}, "exception classes"),
    ],
)
async def test_misused_step_fails_before_any_intent_is_logged(make_trial, options, complaint):
    trial = make_trial(retry=Retry(1))

    @trial.app.handler("t")
    async def misuse(payload, ctx):
        await ctx.step("first", str)
        await ctx.step(**{"name": "second", "act": str} | options)

    await trial.deliver()
    [dead_letter] = await trial.dead_letters()
    assert complaint in dead_letter.error
    assert [step.name for step in dead_letter.steps] == ["first"]


@pytest.mark.parametrize("store_url", ["postgres", "redis"], indirect=True)
async def test_result_is_logged_though_the_store_is_away_until_after_the_timeout(
    store_url, proxy, make_trial
):
    network, calls, cut_short = proxy(store_url), [], []
    trial = make_trial(store=network.url, retry=Retry(1))

    async def act(key):
        calls.append(key)
        network.down()
        return "ok"

    @trial.app.handler("t", timeout=2)
    async def charge(payload, ctx):
        try:
            trial.book(ctx, await ctx.step("charge", act))
        except asyncio.CancelledError:
            cut_short.append(True)
            raise

    await trial.app.publish("t", {})
    async with trial.running():
        await eventually(lambda: cut_short)
        network.up()
        await trial.settled(2)
    assert (await trial.ledger(), len(calls)) == (["ok"], 1)


async def test_thread_that_outlives_the_timeout_is_waited_for_and_its_result_kept(make_trial):
    trial, calls, answer = make_trial(), [], threading.Event()

    def act(key):
        calls.append(key)
        answer.wait(60)
        return "late"

    @trial.app.handler("t", timeout=1)
    async def charge(payload, ctx):
        trial.book(ctx, await ctx.step("charge", act, reconcile=nothing_found, settle=0))

    await trial.app.publish("t", {})
    async with trial.running():
        await eventually(lambda: calls and trial.outcomes and not trial.outcomes[-1].spent)
        answer.set()
        await eventually(lambda: trial.tally()["done"])
    assert (await trial.ledger(), len(calls)) == (["late"], 1)


async def test_step_is_not_in_doubt_because_the_one_beside_it_failed(trial):
    calls, flaky = [], ExternalService(NotApplied())

    async def slow(key):
        calls.append(key)
        await eventually(lambda: flaky.keys)
        await asyncio.sleep(0.3)

    @trial.app.handler("t")
    async def both(payload, ctx):
        await asyncio.gather(ctx.step("slow", slow), ctx.step("flaky", flaky.call))

    await trial.deliver()
    assert (trial.tally(), len(calls)) == ({"waiting": 1, "done": 1}, 1)


def test_retry_after_may_be_an_http_date():
    in_a_minute = formatdate(time.time() + 60, usegmt=True)
    assert 30 < NotApplied(in_a_minute).retry_after <= 60
    for past in ("Sunday, 06-Nov-94 08:49:37 GMT", "Sun Nov  6 08:49:37 1994"):
        assert NotApplied(past).retry_after == 0
    for other in ("busy", "", "Sun, 99 Nov 1994 08:49:37 GMT", f"6 Nov {10**30} 08:49:37 GMT"):
        assert NotApplied(other).retry_after is None
