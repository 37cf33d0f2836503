import asyncio

import pytest

from semel import Reject, Retry
from semel.operations.handlers import retire
from semel.operations.inspection import inspect
from semel.operations.status import status
from semel.runtime.drain import Stuck
from tests.waiting import eventually


def ordered(trial, fails=lambda message, attempt: None, **options):
    """Returns the messages that ran to their end, in that order."""
    ran = []

    @trial.app.handler("t", order_by="key", **options)
    async def apply(message, ctx):
        await asyncio.sleep(0)
        fails(message, ctx.attempt)
        ran.append(ctx.message.id)

    return ran


async def send(trial, *ids):
    """An id's first letter is its key."""
    async with trial.app as app:
        await asyncio.gather(*(app.publish("t", {"key": id[0], "id": id}, id=id) for id in ids))


def rejecting(*ids):
    def fails(message, attempt):
        if message["id"] in ids:
            raise Reject("not yet")

    return fails


async def test_retried_message_holds_back_its_key_and_no_other(trial):
    def fails(message, attempt):
        assert message["id"] != "a1" or attempt == 2

    ran = ordered(trial, fails, retry=Retry(2, first=600))
    await send(trial, "a1", "b1", "a2", "a1", "b2", "a3")
    async with trial.running():
        await eventually(lambda: trial.tally() == {"done": 2, "waiting": 1, "duplicate": 1})
        [held] = (await status(trial.services)).held_keys
        assert (held.key, held.behind, held.held_by.state) == ("a", 2, "waiting")
        await trial.advance(600)
        await eventually(lambda: len(ran) == 5)
    assert ran == ["b1", "b2", "a1", "a2", "a3"]


@pytest.mark.parametrize("remedy", ["replay", "discard"])
async def test_dead_letter_holds_its_key_until_replayed_or_discarded(trial, remedy):
    bad = ["a2"]
    ran = ordered(trial, lambda message, attempt: rejecting(*bad)(message, attempt))
    await send(trial, "a1", "a2", "a3", "a4")
    with pytest.raises(Stuck, match="2 messages blocked"):
        await trial.drain()
    [message_status] = await inspect(trial.services, "a4")
    assert (
        message_status.order_key,
        message_status.held_by.message_id,
        message_status.held_by.state,
    ) == ("a", "a2", "dead")

    bad.clear()
    async with trial.app as app:
        await getattr(app.dead_letters, remedy)(message_status.held_by.id)
    await trial.drain()
    assert ran == (["a1", "a2", "a3", "a4"] if remedy == "replay" else ["a1", "a3", "a4"])


async def test_skipped_dead_letter_holds_nothing(trial):
    ran = ordered(trial, rejecting("a2"), on_dead="skip")
    await send(trial, "a1", "a2", "a3")
    await trial.drain()
    assert (ran, trial.tally()["rejected"]) == (["a1", "a3"], 1)


async def test_unreadable_key_is_invalid_and_a_conflict_takes_no_place(trial):
    ran = ordered(trial)
    async with trial.app as app:
        for id, payload in [("1", {}), ("2", {"key": None}), ("3", {"key": 1}), ("3", {"key": 2})]:
            await app.publish("t", payload, id=id)
        await app.publish("t", {"key": "\0" * 10_000}, id="4")
    await trial.drain()
    assert trial.tally() == {"invalid": 2, "conflict": 1, "done": 2}
    assert sorted(ran) == ["3", "4"]
    assert all(
        "order_by=" in one.error for one in await trial.dead_letters() if one.reason == "invalid"
    )


@pytest.mark.parametrize(
    ("broker_url", "store_url"),
    [("rabbitmq", "postgres"), ("redis", "redis"), ("embedded", "sqlite")],
    indirect=True,
)
@pytest.mark.slow_except("redis-redis")
async def test_stuck_key_with_a_long_queue_delays_no_other(broker_url, store_url, make_trial):
    trial = make_trial(broker_url, store_url)
    ran = ordered(trial, rejecting("a0"))
    await send(trial, *(f"a{n}" for n in range(10_001)), "b1", "b2")
    with pytest.raises(Stuck, match="10,000 messages blocked"):
        await trial.drain()
    assert ran == ["b1", "b2"]


async def test_retiring_by_force_keeps_every_held_message_as_a_dead_letter(
    trial, store_url, make_trial
):
    ordered(trial, rejecting("a1"))
    await send(trial, "a1", "a2", "a3")
    with pytest.raises(Stuck):
        await trial.drain()
    assert (await retire(make_trial(store=store_url).services, "apply", force=True)).dead == 3


async def test_partial_dead_letter_on_redis_is_skipped_too(redis_url, make_trial):
    trial = make_trial(store=redis_url)

    @trial.app.handler("t", order_by="key", on_dead="skip")
    async def apply(message, ctx):
        ctx.stage("SET", "counter", "text" if message["id"] == "a1" else 1)
        ctx.stage("INCR", "counter")

    await send(trial, "a1", "a2")
    await trial.drain()
    assert trial.tally() == {"partial": 1, "done": 1}
