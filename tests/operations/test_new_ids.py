"""Replaying under a new id: whoever else acts, nothing vanishes and nothing is booked twice."""

import asyncio
import io

import pytest
from msgspec.structs import replace

from semel import SemelError, UsageError
from semel.brokers.contract import RawMessage
from semel.dedupe.model import Claimant
from semel.messages.envelope import Envelope, decode_envelope, encode_envelope
from semel.operations import inspection
from semel.runtime.decoding import DecodedMessage
from tests.operations.shop import Shop, dead_letter


def order(id, body):
    return RawMessage("orders", body, id)


async def conflicts(shop, *bodies):
    """Books `a`, and returns the ids of the dead letters that these other bodies of `a` become."""
    shop.error = None
    await shop.send_raw_messages(order("a", b"1"), *(order("a", body) for body in bodies))
    found = {
        decode_envelope(one.envelope).raw.body: one.key.hex()
        for one in await shop.trial.dead_letters()
    }
    return [found[body] for body in bodies]


async def replayed(shop, *pairs):
    """How many of these replays, each of a dead letter under an id and all at once, were made."""

    async def replay(dead_letter_id, new_id):
        try:
            return (await shop.dead_letters.replay(dead_letter_id, as_id=new_id)).count
        except UsageError:  # the dead letter had gone before this one looked
            return 0

    async with shop.app:
        return sum(await asyncio.gather(*(replay(*pair) for pair in pairs)))


async def test_id_that_is_taken_or_blank_is_refused(shop):
    [two] = await conflicts(shop, b"2")
    await shop.send_raw_messages(order("b", b"2"), order("unreadable", b"{"))
    for id in ("b", "unreadable"):
        for dry_run in (True, False):
            [why] = (await shop.dead_letters.replay(two, as_id=id, dry_run=dry_run)).skipped
            assert "is taken" in why
    with pytest.raises(UsageError, match="empty"):
        await shop.dead_letters.replay(two, as_id=" \t")
    assert await shop.dead(reason="conflict") == ["a"]


async def test_of_replays_at_once_one_gets_each_id_and_each_message(shop):
    two, three, four, five, spaced, six, seven = await conflicts(
        shop, b"2", b"3", b"4", b"[5]", b"[ 5 ]", b"6", b"7"
    )
    assert await replayed(shop, (two, "same"), (three, "same")) == 1
    assert await replayed(shop, (four, "x"), (four, "y")) == 1
    assert await replayed(shop, (five, "p"), (spaced, "q")) == 1
    assert await replayed(shop, (six, "six"), (seven, "seven")) == 2
    assert len(await shop.fix()) == 6
    assert [shop.payloads.count(one) for one in (4, [5], 6, 7)] == [1, 1, 1, 1]
    assert len(await shop.dead()) == 2
    [message_status, *_] = await inspection.inspect(shop.services, "a")
    assert len(message_status.replayed_as) == 5


async def test_new_id_is_held_before_any_worker_runs(shop):
    [two] = await conflicts(shop, b"2")
    await shop.dead_letters.replay(two, as_id="b")
    [message_status] = await inspection.inspect(shop.services, "b")
    assert message_status.state == "waiting"
    await shop.send_raw_messages(order("b", b"3"))
    assert (shop.payloads, await shop.dead(reason="conflict")) == ([1, 2], ["b"])


async def test_message_that_takes_the_id_just_before_the_write_keeps_it(shop, monkeypatch):
    [two] = await conflicts(shop, b"2")
    async with shop.app, shop.app._services() as services:
        move = services.store.dead_letters.move

        async def late(*arguments):
            await shop.send_raw_messages(order("b", b"2"))
            return await move(*arguments)

        monkeypatch.setattr(services.store.dead_letters, "move", late)
        assert (await shop.dead_letters.replay(two, as_id="b")).count == 0
    assert (await shop.fix(), await shop.dead()) == (["a", "b"], ["a"])


async def test_resend_or_old_export_of_a_replayed_message_is_a_duplicate(shop):
    [conflict] = await conflicts(shop, b'{"x": 2, "y": 0}')
    before_the_edit = await shop.exported()
    await shop.dead_letters.edit(conflict, {"x": 3})
    edited = await shop.exported()
    await shop.dead_letters.discard(conflict)
    await shop.dead_letters.import_file(io.BytesIO(edited))
    await shop.dead_letters.replay(conflict, as_id="a-2")
    await shop.send_raw_messages(order("a", b'{"x": 2, "y": 0}'), order("a", b'{"y":0,"x":2.0}'))
    assert (await shop.dead_letters.import_file(io.BytesIO(before_the_edit))).count == 0
    assert (await shop.fix(), await shop.dead()) == (["a", "a-2"], [])
    for id in ("a", conflict):
        [message_status] = await inspection.inspect(shop.services, id)
        assert message_status.replayed_as == ["a-2"]


async def test_original_of_a_fixed_dead_letter_is_a_duplicate(make_trial):
    shop = Shop(make_trial(id="order"))
    shop.error = None
    originals = order("x", b"{broken"), order("y", b'{"order": "a", "n": 2}')
    await shop.send_raw_messages(order("w", b'{"order": "a"}'), *originals)
    await shop.dead_letters.edit("x", {"order": "fixed"})
    await shop.dead_letters.edit("a", {"order": "a-2", "n": 2})
    assert (await shop.dead_letters.replay(all=True)).count == 2
    await shop.fix()
    await shop.send_raw_messages(*originals, order("z", b'{"n":2,"order":"a"}'))
    assert (await shop.fix(), await shop.dead()) == (["a", "a-2", "fixed"], [])


async def test_message_with_no_id_gets_only_one(local_shop):
    shop = local_shop
    await shop.stock(0)
    await shop.trial.store.dead_letters.add([dead_letter(order(None, b"1"), reason="no-id")])
    [dead], file = await shop.dead_letters.list(), await shop.exported()
    assert await replayed(shop, (dead.id, "first")) == 1
    assert await shop.fix() == ["first"]
    await shop.dead_letters.import_file(io.BytesIO(file))
    with pytest.raises(SemelError):
        await shop.dead_letters.replay(dead.id, as_id="second")
    [message_status] = await inspection.inspect(shop.services, dead.id)
    assert message_status.replayed_as == ["first"]


async def test_id_that_the_last_release_left_on_a_dead_letter_is_checked_too(local_shop):
    shop = local_shop
    await conflicts(shop, b"2")
    [dead] = await shop.trial.dead_letters()
    halfway = replace(decode_envelope(dead.envelope), assigned_id="b")
    await shop.trial.store.dead_letters.edit(dead, encode_envelope(halfway))
    await shop.send_raw_messages(order("b", b"2"))
    assert (await shop.dead_letters.replay(all=True)).count == 0
    assert await replayed(shop, ("a", "c")) == 1
    assert await shop.fix() == ["a", "b", "c"]


async def test_replayed_message_joins_the_end_of_its_ordering_key(store_url, make_trial):
    shop = Shop(make_trial(store=store_url, order_by=lambda message: "key"))
    [two] = await conflicts(shop, b"2")
    shop.error = ValueError()
    async with shop.trial.running():
        await shop.app.publish("orders", 3, id="first")
        await shop.trial.settled(len(shop.trial.outcomes) + 3)
    await shop.dead_letters.replay(two, as_id="second")
    [message_status] = await inspection.inspect(shop.services, "second")
    assert message_status.held_by.message_id == "first"
    await shop.dead_letters.replay("first")
    await shop.fix()
    assert shop.payloads == [1, 3, 2]


async def test_conflict_with_an_abandoned_claim_is_replayed(shop):
    store = await shop.services.migrated_store()
    app = shop.services.definition
    request = DecodedMessage(
        app.handlers["book"], Envelope(order("a", b"1")), app.limits
    ).identify()
    await store.records.claim(Claimant("killed", 1), [request])
    await store.dead_letters.add([dead_letter(order("a", b"2"), reason="conflict")])
    assert (await shop.dead_letters.replay(all=True)).count == 1
    assert (await shop.fix(), await shop.dead()) == (["a"], [])


@pytest.mark.parametrize("days_before_replay", [6.9, 8])
async def test_resend_is_a_duplicate_after_the_old_id_would_have_expired(shop, days_before_replay):
    [second] = await conflicts(shop, b"2")
    await shop.trial.store.advance(days_before_replay * 86400)
    assert await replayed(shop, (second, "b")) == 1
    await shop.trial.drain()
    await shop.trial.store.advance(6 * 86400)
    await shop.send_raw_messages(order("a", b"2"))
    assert (await shop.trial.ledger(), await shop.trial.dead_letters()) == (["a", "b"], [])

    await shop.trial.store.advance(2 * 86400)
    await shop.send_raw_messages(order("a", b"3"))
    assert await shop.trial.dead_letters() == []
