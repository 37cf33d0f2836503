from datetime import UTC, datetime, timedelta

import pytest

from semel import SemelError, UsageError
from semel.brokers.contract import RawMessage
from semel.operations import selection
from semel.operations.selection import Selection, pages, whole
from tests.operations.shop import Shop, dead_letter

DAY = 86400


async def test_filters_and_ids_choose_dead_letters(shop):
    await shop.send("old")
    await shop.trial.store.advance(3 * 3600)
    shop.error = ValueError("100% [sure]")
    await shop.send("new")
    old, new = await shop.dead_letters.list()
    assert (old.handler, old.topic, old.reason, old.error) == (
        "book",
        "orders",
        "rejected",
        "closed",
    )
    assert (new.reason, new.attempts) == ("failed", 3)
    an_hour_ago = datetime.now(UTC) - timedelta(hours=1)
    for filters, expected in [
        ({"handler": "book", "topic": "orders"}, ["old", "new"]),
        ({"handler": "other\0"}, []),
        ({"topic": "other"}, []),
        ({"reason": "failed"}, ["new"]),
        ({"error": "0% [s"}, ["new"]),
        ({"since": "2h"}, ["new"]),
        ({"until": timedelta(hours=2)}, ["old"]),
        ({"since": an_hour_ago.isoformat()}, ["new"]),
        ({"since": "1900-01-01", "until": "2999-01-01"}, ["old", "new"]),
        ({"limit": 1}, ["old"]),
    ]:
        assert await shop.dead(**filters) == expected, filters
        assert await shop.dead(new.id, old.id.upper(), **filters) == expected, filters
        assert await shop.dead("new", "old", new.id, "odd\0\udcff", **filters) == expected, filters


async def test_message_id_may_look_like_a_dead_letter_id(local_shop):
    await local_shop.send("ab" * 16)
    assert await local_shop.dead("ab" * 16) == ["ab" * 16]


@pytest.mark.parametrize(
    ("filters", "text"),
    [
        ({"since": "yesterday"}, "not a time"),
        ({"until": "9" * 30 + "d"}, "not a time"),
        ({"reason": "faild"}, "Choose from failed"),
        ({"limit": 0}, "not a limit"),
        ({"error": ""}, "is empty"),
        ({}, "nothing is chosen"),
    ],
)
async def test_wrong_selection_discards_nothing(local_shop, filters, text):
    await local_shop.stock(1)
    with pytest.raises(UsageError, match=text):
        await local_shop.dead_letters.discard(**filters)
    assert await local_shop.dead() == ["m0"]


async def test_mistyped_id_stops_a_change_before_it_begins(local_shop):
    await local_shop.stock(1)
    for change in (local_shop.dead_letters.discard, local_shop.dead_letters.replay):
        with pytest.raises(SemelError, match="no dead letter has the id 'typo'"):
            await change("m0", "typo")
    assert await local_shop.dead() == ["m0"]


async def test_listing_goes_on_past_a_page(shop):
    await shop.stock(1100)
    assert len(set(await shop.dead())) == 1100
    assert await shop.dead(limit=600) == (await shop.dead())[:600]


async def test_large_dead_letters_are_read_a_few_at_a_time(shop, monkeypatch):
    monkeypatch.setattr(selection, "CHUNK_BYTES", 25_000)
    await shop.stock(5, body=b"x" * 10_000)
    [page] = [page async for page in pages(shop.trial.store, Selection())]
    assert [len(chunk) async for chunk in whole(shop.trial.store, page)] == [2, 2, 1]


async def test_show_has_the_message_and_every_traceback(shop):
    shop.error = ValueError("boom")
    await shop.send_raw_messages(RawMessage("orders", b'{"a": 1}', "m", headers={"trace": b"\xff"}))
    shown = await shop.dead_letters.show("m")
    assert (shown.body, shown.payload, shown.headers) == (b'{"a": 1}', {"a": 1}, {"trace": b"\xff"})
    assert [failure.attempt for failure in shown.history] == [1, 2, 3]
    assert all("raise self.error" in failure.traceback for failure in shown.history)


async def test_message_with_several_dead_letters_is_not_shown_by_guess(local_shop):
    await local_shop.send("m")
    await local_shop.trial.store.dead_letters.add(
        [dead_letter(RawMessage("orders", b"{}", "m"), "mail")]
    )
    with pytest.raises(UsageError, match=r"2 dead letters.*\(book, rejected\).*\(mail, failed\)"):
        await local_shop.dead_letters.show("m")


async def test_discarded_message_stays_a_duplicate_for_its_ttl(store_url, make_trial):
    shop = Shop(make_trial(store=store_url, ttl=30 * DAY))
    await shop.send("m")
    assert await shop.dead_letters.discard("m", dry_run=True) == 1
    assert await shop.dead_letters.discard("m") == 1
    shop.error = None
    await shop.trial.store.advance(29 * DAY)
    await shop.send("m")
    assert await shop.trial.ledger() == []
    await shop.trial.store.advance(2 * DAY)
    await shop.send("m")
    assert await shop.trial.ledger() == ["m"]


async def test_dead_letter_of_a_former_handler_is_discarded_with_the_ttl_it_had(make_trial):
    shop = Shop(make_trial(ttl=None))
    await shop.send("m")
    [dead] = await shop.trial.dead_letters()
    assert await make_trial().app.dead_letters.discard(all=True) == 1
    [record] = await shop.trial.store.records.find([dead.key])
    assert (record.state, record.expires_at) == ("done", None)


async def test_discarded_unkeyed_dead_letter_leaves_nothing(shop):
    await shop.stock(1)
    [unkeyed] = await shop.trial.dead_letters()
    assert await shop.dead_letters.discard(all=True) == 1
    assert await shop.trial.store.records.find([unkeyed.key]) == []


async def test_filter_from_an_unset_variable_does_not_match_everything(shop):
    await shop.send("m")
    assert await shop.dead(handler="") == await shop.dead(topic="") == []
