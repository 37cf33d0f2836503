import asyncio
from dataclasses import dataclass

import pytest
from msgspec.structs import replace

from semel import Context, Message, Reject, UsageError
from semel.api.dead_letter import Tally
from semel.brokers.contract import RawMessage, Subscription
from semel.operations import replay, selection
from semel.operations.replay import CONFLICT, PARTIAL
from semel.operations.selection import Selection
from tests.operations.shop import Shop, send
from tests.waiting import eventually


@dataclass
class Order:
    cents: int


async def test_dead_letters_of_each_reason_run_once_the_code_is_fixed(store_url, make_trial):
    broken = make_trial(store=store_url, max_body=100)
    await broken.services.broker.declare(Subscription("shared", ("orders", "refunds")))

    @broken.app.handler("orders", queue="shared")
    async def book(order: Order):
        raise Reject("no") if order.cents == 1 else ValueError("boom")

    await send(
        broken,
        RawMessage("orders", b'{"cents": 1}', "rejected"),
        RawMessage("orders", b'{"cents": 2}', "failed"),
        RawMessage("orders", b'{"cents": "three"}', "invalid"),
        RawMessage("orders", b"\xff{", "undecodable"),
        RawMessage("orders", b'"%b"' % (b"x" * 200), "too-large"),
        RawMessage("refunds", b"{}", "no-handler"),
    )
    dead_letters = await broken.app.dead_letters.list()
    assert all(one.reason == one.message_id for one in dead_letters)

    fixed = make_trial(store=store_url)

    @fixed.app.handler("orders", "refunds", queue="shared", name="book")
    async def book_anything(body: bytes, ctx: Context):
        fixed.book(ctx, ctx.message.id)

    assert await fixed.app.dead_letters.replay(all=True) == Tally(6, {})
    await fixed.drain()
    assert await fixed.ledger() == sorted(one.reason for one in dead_letters)
    assert await fixed.dead_letters() == []


async def test_crashed_dead_letter_is_replayed_without_suspicion(shop):
    await shop.send("m")
    [dead] = await shop.trial.dead_letters()
    await shop.dead_letters.discard("m")
    await shop.trial.store.dead_letters.add([replace(dead, reason="crashed", crashes=5)])
    assert (await shop.dead_letters.replay(reason="crashed")).count == 1
    assert await shop.fix() == ["m"]


async def test_replay_runs_only_the_handler_that_failed(shop):
    @shop.app.handler("orders")
    async def mail(order, ctx: Context):
        shop.trial.book(ctx, "mailed")

    await shop.send("m")
    assert await shop.dead_letters.replay("m", dry_run=True) == Tally(1, {})
    assert await shop.fix() == ["mailed"]
    await shop.dead_letters.replay("m")
    assert await shop.fix() == ["m", "mailed"]


async def test_dead_letter_that_fails_again_had_all_attempts_and_keeps_its_history(shop):
    shop.error = ValueError("first")
    await shop.send("m")
    shop.error = ValueError("second")
    await shop.dead_letters.replay("m")
    await shop.trial.drain()
    shown = await shop.dead_letters.show("m")
    assert shown.attempts == 3
    assert [(one.attempt, one.error) for one in shown.history] == [
        (attempt, f"ValueError: {word}") for word in ("first", "second") for attempt in (1, 2, 3)
    ]


async def test_replaying_an_id_twice_is_harmless(local_shop):
    await local_shop.send("m")
    [dead] = await local_shop.dead_letters.list()
    assert [(await local_shop.dead_letters.replay(dead.id)).count for _ in range(2)] == [1, 0]
    assert await local_shop.fix() == ["m"]


async def test_two_operators_at_once_replay_each_dead_letter_once(shop, make_trial, store_url):
    ids = sorted(f"m{number}" for number in range(40))
    await shop.send(*ids)
    shop.error = None
    operators = shop, Shop(make_trial(store=store_url))
    async with shop.trial.running():
        tallies = await asyncio.gather(
            *(o.dead_letters.replay(all=True, rate=90) for o in operators)
        )
    assert sum(tally.count for tally in tallies) == 40
    assert await shop.fix() == ids


async def test_replay_killed_halfway_loses_and_doubles_nothing(
    shop, processes, tmp_path, store_url
):
    ids = sorted(f"m{number}" for number in range(30))
    await shop.send(*ids)
    (tmp_path / "operated.py").write_text(
        "from semel import App\napp = App('shop')\napp.handler('orders', name='book')(lambda m: 0)"
    )
    killed = processes.semel(
        "dlq", "replay", "--all", "--rate", "1/s", SEMEL_APP="operated", SEMEL_STORE=store_url
    )

    async def has_begun():
        return len(await shop.dead()) < 30

    await eventually(has_begun, 90)
    killed.kill()
    assert 0 < (await shop.dead_letters.replay(all=True)).count < 30
    assert await shop.fix() == ids


async def test_dead_letters_that_die_again_are_not_chased(shop, monkeypatch):
    monkeypatch.setattr(selection, "PAGE", 2)
    await shop.send("a", "b", "c", "d")
    store_replay = shop.trial.store.dead_letters.replay

    async def replay_and_fail(dead_letters):
        replayed = await store_replay(dead_letters)
        await shop.trial.drain()
        return replayed

    monkeypatch.setattr(shop.trial.store.dead_letters, "replay", replay_and_fail)
    assert (await replay.replay(shop.services, Selection(limit=9))).count == 4
    assert len(await shop.dead()) == 4


async def test_rate_holds_dead_letters_back(local_shop):
    await local_shop.stock(3)
    slow = asyncio.create_task(local_shop.dead_letters.replay(all=True, rate="1/h"))

    async def first_has_gone():
        return len(await local_shop.dead()) < 3

    await eventually(first_has_gone)
    assert await local_shop.fix()
    assert len(await local_shop.dead()) == 2
    slow.cancel()
    await asyncio.wait([slow])
    with pytest.raises(UsageError, match="not a rate"):
        await local_shop.dead_letters.replay(all=True, rate=0)


async def conflict_in(shop):
    shop.error = None
    await shop.send_raw_messages(RawMessage("orders", b'{"cents": 1, "sent": 1}', "m"))
    await shop.send_raw_messages(RawMessage("orders", b'{"cents": 1, "sent": 2}', "m"))
    [conflict] = await shop.dead_letters.list(reason="conflict")
    return conflict


async def test_unchanged_conflict_needs_an_id_of_its_own(shop):
    conflict = await conflict_in(shop)
    assert await shop.dead_letters.replay(all=True, force=True) == Tally(0, {CONFLICT: 1})
    assert await shop.dead_letters.replay(conflict.id, as_id="m") == Tally(0, {CONFLICT: 1})
    assert await shop.dead_letters.replay(conflict.id, as_id="typo", dry_run=True) == Tally(1, {})
    assert await shop.dead_letters.replay(all=True) == Tally(0, {CONFLICT: 1})
    assert await shop.dead_letters.replay("m", as_id="m-2") == Tally(1, {})
    assert await shop.fix() == ["m", "m-2"]
    assert await shop.dead() == []


@pytest.mark.parametrize("remedy", ["on_conflict", "edit", "expiry"])
async def test_fixed_conflict_is_replayed(local_shop, make_trial, remedy):
    shop = local_shop
    conflict = await conflict_in(shop)
    if remedy == "on_conflict":
        shop = Shop(make_trial(on_conflict="ignore"))
    elif remedy == "edit":
        await shop.dead_letters.edit(conflict.id, {"cents": 1, "sent": 1})
    else:
        await shop.trial.store.advance(8 * 86400)
    assert await shop.dead_letters.replay(all=True) == Tally(1, {})
    assert await shop.fix() == (["m", "m"] if remedy == "expiry" else ["m"])
    assert await shop.dead() == []


async def test_conflict_fixed_by_content_is_replayed(local_shop, make_trial):
    await conflict_in(local_shop)
    shop = Shop(make_trial(content="cents"))
    assert await shop.dead_letters.replay(all=True) == Tally(1, {})
    assert await shop.fix() == ["m"]
    assert await shop.dead() == []
    await shop.send_raw_messages(
        *(RawMessage("orders", b'{"cents": %d}' % n, "later") for n in (1, 2))
    )
    assert await shop.dead(reason="conflict") == ["later"]


async def test_message_with_no_id_can_be_given_one(store_url, make_trial):
    shop = Shop(make_trial(store=store_url, id="order"))
    await shop.send_raw_messages(RawMessage("orders", b"{}", "x"), RawMessage("orders", b"[]", "y"))
    first, second = await shop.dead_letters.list(reason="no-id")
    with pytest.raises(UsageError, match="one dead letter"):
        await shop.dead_letters.replay(all=True, as_id="o-1")
    await shop.dead_letters.replay(first.id, as_id="o-1")
    assert await shop.fix() == ["o-1"]
    assert await shop.dead_letters.list() == [second]


async def test_dead_letter_that_owns_its_record_cannot_change_its_id(local_shop):
    await local_shop.send("m")
    with pytest.raises(UsageError, match="owns no record"):
        await local_shop.dead_letters.replay("m", as_id="other")


async def test_partial_dead_letter_needs_force(redis_url, make_trial):
    trial = make_trial(store=redis_url)

    @trial.app.handler("orders")
    async def book(message: Message, ctx: Context):
        trial.book(ctx, message.id)
        ctx.stage("INCRBY", "total", 1)

    await trial.app.execute("SET", "total", "not a number")
    await send(trial, RawMessage("orders", b"{}", "m"))
    await trial.app.execute("DEL", "total", "ledger")
    assert await trial.app.dead_letters.replay(all=True) == Tally(0, {PARTIAL: 1})
    assert await trial.app.dead_letters.replay(all=True, force=True) == Tally(1, {})
    await trial.drain()
    assert await trial.ledger() == ["m"]


async def test_dead_letter_that_no_worker_would_take_stays_in_sight(local_shop, make_trial):
    await local_shop.send("m")
    without_handlers = make_trial().app.dead_letters
    [why] = (await without_handlers.replay(all=True)).skipped
    assert "no handler 'book'" in why
    assert await local_shop.dead() == ["m"]
