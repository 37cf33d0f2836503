"""A SIGKILL at each boundary of a message's life: the crash table in docs/guarantees.md."""

from unittest.mock import patch

import pytest

from semel import Retry
from tests.faults.app import Order
from tests.faults.shop import DjangoShop, Shop, both_ways

pytestmark = pytest.mark.parametrize(
    ("broker_url", "store_url", "shop"),
    [
        ("rabbitmq", "postgres", "plain"),
        ("redis", "redis", "plain"),
        ("embedded", "sqlite", "plain"),
        pytest.param("rabbitmq", "postgres", "django", marks=pytest.mark.slow),
        pytest.param("redis", "sqlite", "django", marks=pytest.mark.slow),
    ],
    indirect=True,
)


async def test_kill_before_the_claim_leaves_the_message_with_the_broker(shop):
    await shop.send(order := Order("a"))
    dead = await shop.crash_at("received")
    assert await shop.record(order) is None

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)


async def test_kill_after_the_claim_lets_the_next_worker_take_over(shop):
    await shop.send(order := Order("a"))
    dead = await shop.crash_at("claimed")
    assert (await shop.record(order)).state == "running"

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)


@both_ways
async def test_kill_before_the_commit_leaves_no_effect(shop, way):
    await shop.send(order := Order("a", way, follow_up="b"))
    dead = await shop.crash_at("handled")
    assert (await shop.record(order)).state == "running"
    assert await shop.booked() == []
    assert (await shop.services.store.outbox.counts()).size == 0

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order, Order("b"))
    assert len(shop.journal.find("began", id="a")) == 2


@both_ways
async def test_kill_after_the_commit_makes_the_redelivery_a_duplicate(shop, way):
    await shop.send(order := Order("a", way))
    dead = await shop.crash_at("settled")
    assert (await shop.record(order)).state == "done"

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)
    assert [entry.detail for entry in shop.journal.find("settled")] == ["Done", "Duplicate"]


async def test_kill_after_the_ack_leaves_nothing_to_do(shop):
    await shop.send(order := Order("a"))
    dead = await shop.crash_at("acknowledged")
    assert await shop.booked() == ["a"]

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)
    assert len(shop.journal.find("began")) == 1


async def test_kill_after_a_failure_is_rescheduled_keeps_the_count_of_attempts(shop):
    await shop.send(order := Order("a", fails=1))
    dead = await shop.crash_at("settled")
    record = await shop.record(order)
    assert (record.state, record.attempts, bool(record.envelope)) == ("waiting", 1, True)

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)
    assert len(shop.journal.find("began")) == 2


@pytest.mark.parametrize(("event", "calls"), [("step-intended", 1), ("step-acted", 2)])
async def test_kill_within_a_step_repeats_the_call_with_the_same_key(shop, event, calls):
    await shop.send(order := Order("a", "direct", charges=True))
    dead = await shop.crash_at(event)
    [step] = (await shop.record(order)).steps
    assert step.result is None

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)
    assert [entry.detail for entry in shop.journal.find("charged")] == [step.key] * calls


async def test_kill_within_a_step_that_cannot_be_repeated_makes_a_dead_letter(shop):
    await shop.send(Order("a", charges=True, idempotent=False))
    await shop.drain(consumer=await shop.crash_at("step-acted"))

    assert [dead_letter.reason for dead_letter in await shop.dead_letters()] == ["step-unknown"]
    assert len(shop.journal.find("charged")) == 1
    assert await shop.booked() == []


async def test_kill_after_a_step_is_logged_does_not_repeat_the_call(shop):
    await shop.send(order := Order("a", "direct", charges=True))
    dead = await shop.crash_at("step-logged")
    [step] = (await shop.record(order)).steps
    assert step.result is not None

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order)
    assert len(shop.journal.find("charged")) == 1


async def test_kill_in_a_retry_or_a_replay_leaves_the_message_in_the_store(shop):
    if isinstance(shop, DjangoShop) and shop.services.store.effects.dialect == "sqlite":
        pytest.skip("on SQLite, Django's handlers run one at a time")
    retried = Order("retried", fails=1, held=True)
    replayed, unread = Order("replayed", held=True), Order("unread", held=True)
    await make_dead(shop, replayed, retry=Retry(attempts=1), timeout=0.01)
    await make_dead(shop, unread, max_body=1)  # a dead letter that owns no record
    assert await shop.services.store.dead_letters.replay(await shop.dead_letters()) == 2
    await shop.send(retried)

    victim = shop.spawn()
    await shop.journal.wait("held", times=3, pid=victim.pid)
    await shop.journal.wait("acknowledged", id="retried")
    victim.kill()
    await shop.deregister(victim)
    for order in (retried, replayed):
        record = await shop.record(order)
        assert (record.state, bool(record.envelope)) == ("running", True)

    shop.release()
    await shop.drain()
    await shop.assert_booked_once(retried, replayed, unread)


async def make_dead(shop, order, **wrong_settings):
    with patch.dict(shop.settings, wrong_settings):
        await shop.send(order)
        await Shop.drain(shop)  # in this process, which alone has those settings


@pytest.mark.parametrize(("event", "sends"), [("relay-taken", 1), ("relay-sent", 2)])
async def test_kill_in_the_relay_sends_again_with_the_same_id(shop, event, sends):
    await shop.send(order := Order("a", follow_up="b"))
    dead = await shop.crash_at(event, lease=0.5)
    [queued] = await shop.services.store.outbox.page(0, 10)

    await shop.drain(consumer=dead)
    await shop.assert_booked_once(order, Order("b"))
    assert len(shop.journal.find("acknowledged", id=queued.message_id)) == sends
