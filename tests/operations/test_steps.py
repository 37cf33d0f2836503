from dataclasses import dataclass
from pathlib import Path

import pytest
from msgspec.structs import replace

from semel import Context, Retry, SemelError, UsageError
from semel.brokers.contract import RawMessage
from semel.operations import steps
from semel.operations.steps import Applied, Keep, NeverApplied
from tests.operations.shop import send


class Till:
    """Charges through a step whose answer, and whose input, the test chooses."""

    def __init__(self, trial, names=("pay",)):
        self.trial = trial
        self.answer, self.input, self.error, self.calls = TimeoutError(), 1, None, 0

        async def pay(order, ctx: Context):
            await ctx.step("quote", lambda key: 5)
            charge = await ctx.step("charge", self.charge, input=self.input)
            if self.error:
                raise self.error
            trial.book(ctx, charge)

        for name in names:
            trial.app.handler("orders", name=name)(pay)

    def charge(self, key):
        self.calls += 1
        if isinstance(self.answer, Exception):
            raise self.answer
        return self.answer

    async def order(self):
        await send(self.trial, RawMessage("orders", b"{}", "m"))

    async def unresolved(self):
        return [(one.name, one.state) async for one in steps.unresolved(self.trial.services)]

    async def resolve(self, verdict, step="charge", **options):
        await steps.resolve(self.trial.services, "m", step, verdict, **options)
        await self.trial.drain()
        return await self.trial.ledger()


async def changed(trial):
    till = Till(trial)
    till.answer, till.error = "logged", ValueError()
    await till.order()
    assert await till.unresolved() == []
    till.answer, till.error, till.input = "again", None, 2
    await trial.app.dead_letters.replay("m")
    await trial.drain()
    assert await till.unresolved() == [("charge", "changed")]
    return till


async def test_given_result_stands_for_the_call(trial):
    till = Till(trial)
    await till.order()
    assert await till.unresolved() == [("charge", "unknown")]
    assert await till.resolve(Applied(b'"ch_1"')) == ["ch_1"]
    assert (till.calls, await till.unresolved()) == (1, [])
    listed = [(one.name, one.result) async for one in steps.of_message(trial.services, "m")]
    assert listed == [("quote", 5), ("charge", "ch_1")]


async def test_call_that_was_not_applied_is_made_again(trial):
    till = Till(trial)
    await till.order()
    till.answer = "second"
    assert await till.resolve(NeverApplied()) == ["second"]


@pytest.mark.parametrize(
    ("verdict", "booked"), [(Keep(), "logged"), (Applied(b'"x"'), "x"), (NeverApplied(), "again")]
)
async def test_step_with_another_input_is_settled_in_each_way(trial, verdict, booked):
    assert await (await changed(trial)).resolve(verdict) == [booked]


async def test_result_that_could_not_be_kept_can_be_supplied(make_trial):
    till = Till(make_trial())
    till.answer = object()
    await till.order()
    assert await till.unresolved() == [("charge", "unstorable")]
    assert await till.resolve(Applied(b'"by hand"')) == ["by hand"]
    assert till.calls == 1


async def test_wrong_verdict_changes_nothing(make_trial):
    till = Till(make_trial(max_step_result=20))
    await till.order()
    before = await till.trial.dead_letters()
    for step, verdict, text in [
        ("charge", Applied(b"ch_1"), "not usable JSON"),
        ("charge", Applied(b"NaN"), "not usable JSON"),
        ("charge", Applied(rb'"\ud83d"'), "not usable JSON"),
        ("charge", Applied(b"1" * 21), "max_step_result"),
        ("charge", Keep(), "no result to keep"),
        ("quote", NeverApplied(), "not in doubt"),
        ("chrage", NeverApplied(), "no dead letter with a step"),
    ]:
        with pytest.raises(SemelError, match=text):
            await till.resolve(verdict, step)
    assert await till.trial.dead_letters() == before


async def test_step_in_two_handlers_needs_the_handler_named(make_trial):
    till = Till(make_trial(), names=("pay", "tip"))
    await till.order()
    with pytest.raises(UsageError, match="--handler"):
        await till.resolve(Applied(b'"x"'))
    assert await till.resolve(Applied(b'"x"'), handler="tip") == ["x"]
    assert [dead_letter.handler for dead_letter in await till.trial.dead_letters()] == ["pay"]


def misfit(trial):
    """Returns the calls of a step whose result is no `returns=`."""
    calls = []

    @trial.app.handler("orders")
    async def pay(order, ctx: Context):
        charge = await ctx.step("charge", lambda key: calls.append(key) or "text", returns=int)
        trial.book(ctx, str(charge))

    return calls


async def test_call_that_the_log_knows_took_effect_is_not_made_again(trial):
    till = Till(trial, names=["tip"])
    till.answer, calls = object(), misfit(trial)
    await till.order()
    for handler in ("tip", "pay"):
        with pytest.raises(UsageError, match="took effect"):
            await till.resolve(NeverApplied(), handler=handler)
    assert await till.resolve(Applied(b"7"), handler="pay") == ["7"]
    assert (till.calls, len(calls)) == (1, 1)


async def test_changed_step_is_known_whatever_the_error_says(make_trial):
    till = await changed(make_trial())
    [dead] = await till.trial.dead_letters()
    await till.trial.store.dead_letters.discard([dead], 0)
    await till.trial.store.dead_letters.add([replace(dead, error="reworded")])
    assert await till.unresolved() == [("charge", "changed")]


@pytest.mark.parametrize("mismatch", ["input", "result"])
async def test_verdict_stands_though_its_command_was_killed_before_the_replay(
    make_trial, monkeypatch, mismatch
):
    trial = make_trial()
    if mismatch == "input":
        await changed(trial)
    else:
        misfit(trial)
        await send(trial, RawMessage("orders", b"{}", "m"))
    monkeypatch.setattr(trial.store.dead_letters, "replay", None)
    with pytest.raises(TypeError):
        await steps.resolve(trial.services, "m", "charge", Applied(b"7"))
    with pytest.raises(UsageError, match="not in doubt"):
        await steps.resolve(trial.services, "m", "charge", Applied(b"8"))


async def test_changed_steps_that_version_0_1_stored_are_resolved(make_trial):
    trial = make_trial()
    till, calls = Till(trial, names=["tip"]), misfit(trial)
    till.input = 2
    with Path(__file__).with_name("changed_steps_0.1.0.jsonl").open("rb") as file:
        await trial.app.dead_letters.import_file(file)
    assert await till.unresolved() == [("charge", "changed")] * 2
    with pytest.raises(UsageError, match="took effect"):
        await till.resolve(NeverApplied(), handler="pay")
    await till.resolve(Applied(b"7"), handler="pay")
    assert await till.resolve(Keep(), handler="tip") == ["7", "logged"]
    assert (till.calls, calls) == (0, [])


@dataclass
class Charge:
    id: str


async def in_doubt(trial, attempts=2):
    """With one attempt the message fails within the call. With two, the step says it is unknown."""

    def charge(key):
        raise TimeoutError

    @trial.app.handler("orders", retry=Retry(attempts, first=0))
    async def pay(order, ctx: Context):
        trial.book(ctx, (await ctx.step("charge", charge, returns=Charge)).id)

    await send(trial, RawMessage("orders", b"{}", "m"))


@pytest.mark.parametrize("attempts", [1, 2])
async def test_result_that_does_not_fit_returns_is_refused(make_trial, attempts):
    await in_doubt(trial := make_trial(), attempts)
    before = await trial.dead_letters()
    with pytest.raises(UsageError, match=r"does not fit returns=.*Expected `str`, got `int`"):
        await trial.app.dead_letters.resolve("m", "charge", result={"id": 5})
    assert await trial.dead_letters() == before
    assert (await trial.app.dead_letters.resolve("m", "charge", result=Charge("ch_1"))).is_checked
    await trial.drain()
    assert await trial.ledger() == ["ch_1"]


async def test_logged_result_that_does_not_fit_is_not_kept(make_trial):
    misfit(trial := make_trial())
    await send(trial, RawMessage("orders", b"{}", "m"))
    assert [one.mismatch for one in await trial.app.dead_letters.steps()] == ["result"]
    with pytest.raises(UsageError, match="does not fit returns="):
        await trial.app.dead_letters.resolve("m", "charge", keep=True)


async def test_result_for_a_type_that_cannot_be_found_is_said_to_be_unchecked(
    make_trial, monkeypatch
):
    await in_doubt(trial := make_trial())
    monkeypatch.delitem(globals(), "Charge")
    assert not (await trial.app.dead_letters.resolve("m", "charge", result=5)).is_checked
