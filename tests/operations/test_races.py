"""Operators' actions that are repeated, or meet a dead letter that has changed meanwhile."""

import asyncio
import io
from functools import partial

import pytest

from semel import Context, Reject, SemelError, StaleVersion, UsageError
from semel.brokers.contract import RawMessage
from semel.operations import dead_letters, handlers, outbox, replay, steps
from semel.operations.bodies import Body
from semel.operations.selection import Selection
from semel.operations.steps import Applied, NeverApplied
from tests.operations.shop import dead_letter
from tests.operations.test_steps import Till


def just_before(monkeypatch, role, name, action):
    """Has someone else act between an operation's read and its write."""
    write = getattr(role, name)

    async def late(*arguments):
        monkeypatch.setattr(role, name, write)
        await action()
        return await write(*arguments)

    monkeypatch.setattr(role, name, late)


async def test_second_of_two_edits_is_refused(shop):
    await shop.send("m")
    [read] = await shop.trial.dead_letters()
    await shop.dead_letters.edit("m", {"by": "first"})
    second = Body(shop.services.definition, read).with_payload({"by": "second"})
    with pytest.raises(StaleVersion):
        await dead_letters.save_edit(shop.services, read, second)
    assert (await shop.dead_letters.show("m")).payload == {"by": "first"}


async def test_verdict_is_refused_after_an_edit_or_another_verdict(trial, monkeypatch):
    till = Till(trial)
    await till.order()

    async def killed():
        raise asyncio.CancelledError

    async def other_verdict():
        just_before(monkeypatch, trial.store.dead_letters, "replay", killed)
        with pytest.raises(asyncio.CancelledError):
            await steps.resolve(trial.services, "m", "charge", Applied(b'"ch_1"'))

    for meanwhile in (lambda: trial.app.dead_letters.edit("m", [1]), other_verdict):
        just_before(monkeypatch, trial.store.steps, "resolve", meanwhile)
        with pytest.raises(StaleVersion):
            await till.resolve(NeverApplied())
    await trial.app.dead_letters.replay("m")
    await trial.drain()
    assert (await trial.ledger(), till.calls) == (["ch_1"], 1)


async def test_old_export_does_not_bring_back_a_call_that_was_made_since(shop):
    calls, is_open = [], False

    @shop.app.handler("refunds")
    async def refund(order, ctx: Context):
        if is_open:
            await ctx.step("pay", calls.append)
        raise Reject("closed")

    await shop.send_raw_messages(RawMessage("refunds", b"{}", "m"))
    file, is_open = await shop.exported(), True
    for _ in range(2):
        assert (await shop.dead_letters.replay("m")).count == 1
        await shop.trial.drain()
        await shop.dead_letters.discard("m")
        await shop.dead_letters.import_file(io.BytesIO(file))
    assert len(calls) == 1


@pytest.mark.parametrize("meanwhile", ["edit", "discard"])
async def test_dead_letter_that_changes_while_it_gets_a_handler_stays_as_changed(
    shop, monkeypatch, meanwhile
):
    store = await shop.services.migrated_store()
    await store.dead_letters.add(
        [dead_letter(RawMessage("orders", b"1", "m"), "old.queue", "no-handler")]
    )
    actions = {
        "edit": lambda: shop.dead_letters.edit("m", 2),
        "discard": lambda: shop.dead_letters.discard("m"),
    }
    just_before(monkeypatch, store.dead_letters, "move", actions[meanwhile])
    assert (await replay.replay(shop.services, Selection())).skipped == {replay.CHANGED: 1}
    await shop.dead_letters.replay(all=True)
    await shop.fix()
    assert shop.payloads == ([2] if meanwhile == "edit" else [])


async def test_one_of_many_who_pause_resume_or_discard_is_told_that_it_did(shop):
    await shop.send("a", "b")
    for change in (handlers.pause, handlers.resume):
        assert sum(await asyncio.gather(*(change(shop.services, "book") for _ in range(3)))) == 1
    discards = (dead_letters.discard(shop.services, Selection()) for _ in range(3))
    assert sum(await asyncio.gather(*discards)) == 2


async def test_number_discarded_twice_is_not_taken_for_a_message_id(local_shop):
    @local_shop.app.handler("timers")
    async def start(timer, ctx: Context):
        for id in ("x", "1", "90210"):
            ctx.publish("later", {}, id=id, delay=3600)

    async with local_shop.trial.running():
        await local_shop.app.publish("timers", {}, id="m")
        await local_shop.trial.settled(1)
    services = local_shop.services
    assert await outbox.discard(services, await outbox.choose(services, ["1"])) == 1
    with pytest.raises(SemelError, match="give its number, 2"):
        await outbox.choose(services, ["1"])
    assert await outbox.choose(services, ["90210"]) == [3]


async def test_no_change_is_made_from_a_version_that_has_been_edited_since(shop):
    await shop.send("m")
    letters = shop.dead_letters
    seen = (await letters.show("m")).version
    await letters.edit("m", {"by": "first"}, if_version=seen)
    for change in (partial(letters.edit, payload={}), letters.replay, letters.discard):
        with pytest.raises(StaleVersion, match="changed since you opened it"):
            await change("m", if_version=seen)
    current = (await letters.show("m")).version
    assert (await letters.replay("m", if_version=current)).count == 1
    with pytest.raises(StaleVersion):
        await letters.replay("m", if_version=current)
    await shop.fix()
    assert shop.payloads == [{"by": "first"}]


@pytest.mark.parametrize("change", ["replay", "discard"])
async def test_version_holds_against_an_edit_just_before_the_write(shop, monkeypatch, change):
    await shop.send("m")
    seen = Selection(["m"], version=(await shop.dead_letters.show("m")).version)
    edit = partial(shop.dead_letters.edit, "m", [1])
    just_before(monkeypatch, shop.trial.store.dead_letters, change, edit)
    with pytest.raises(StaleVersion):
        await {"replay": replay.replay, "discard": dead_letters.discard}[change](
            shop.services, seen
        )
    assert (await shop.dead_letters.show("m")).payload == [1]


async def test_version_holds_for_a_dead_letter_that_is_identified_again(local_shop, monkeypatch):
    shop = local_shop
    await shop.send_raw_messages(RawMessage("orders", b"{}"))
    [no_id] = await shop.dead_letters.list()
    for write, as_id in ("replay", None), ("move", "given"):
        seen = Selection([no_id.id], version=(await shop.dead_letters.show(no_id.id)).version)
        edit = partial(shop.dead_letters.edit, no_id.id, [write])
        just_before(monkeypatch, shop.trial.store.dead_letters, write, edit)
        with pytest.raises(StaleVersion):
            await replay.replay(shop.services, seen, as_id=as_id)
    assert (await shop.dead_letters.show(no_id.id)).payload == ["move"]


async def test_verdict_on_an_earlier_call_does_not_repeat_a_later_one(trial):
    till, letters = Till(trial), trial.app.dead_letters
    await till.order()
    [seen] = await letters.steps()
    await letters.resolve("m", "charge", not_applied=True, if_version=seen.version)
    await trial.drain()
    with pytest.raises(StaleVersion):
        await letters.resolve("m", "charge", not_applied=True, if_version=seen.version)
    await trial.drain()
    assert (till.calls, await till.unresolved()) == (2, [("charge", "unknown")])


async def test_verdict_does_not_replay_a_payload_that_was_edited_after_it(make_trial, monkeypatch):
    till = Till(trial := make_trial())
    await till.order()
    edit = partial(trial.app.dead_letters.edit, "m", [1])
    just_before(monkeypatch, trial.store.dead_letters, "replay", edit)
    tally = await steps.resolve(trial.services, "m", "charge", Applied(b'"ch_1"'))
    assert (tally.count, tally.skipped) == (0, {replay.CHANGED: 1})


async def test_version_that_names_no_one_dead_letter_is_refused(local_shop):
    await local_shop.send("m")
    version = (await local_shop.dead_letters.show("m")).version
    for ids, given, text in (["m"], "", "not a version"), ([], version, "exactly one id"):
        with pytest.raises(UsageError, match=text):
            await local_shop.dead_letters.discard(*ids, all=True, if_version=given)
    assert await local_shop.dead() == ["m"]
