"""Handlers that share a queue and a topic, and the deploys that add or remove one of them."""

import pytest

from semel import App, UsageError
from semel.brokers.contract import Subscription
from semel.operations.handlers import pause, resume, retire
from semel.runtime.drain import Stuck
from semel.runtime.startup import set_up

QUEUE = Subscription("events", ("orders",))


def of_kind(*kinds):
    return lambda message: message.payload["kind"] in kinds


@pytest.fixture
def deploy(make_trial):
    """`deploy(name=when, ...)` is a release of one app. Each handler books its name and the id."""

    async def release(broker=None, **whens):
        trial = make_trial(broker) if broker else make_trial()
        for name, when in whens.items():

            async def book(order, ctx, name=name):
                trial.book(ctx, f"{name} {ctx.message.id}")

            trial.app.handler("orders", name=name, queue=QUEUE.queue, when=when)(book)
        await trial.services.broker.declare(QUEUE)
        return trial

    return release


async def send(trial, *kinds):
    for kind in kinds:
        await trial.app.publish("orders", {"kind": kind}, id=kind)


async def dead(trial):
    return sorted((one.handler, one.message_id, one.reason) for one in await trial.dead_letters())


async def test_each_message_goes_to_the_one_handler_that_wants_it(deploy, broker_url):
    trial = await deploy(broker_url, pay=of_kind("paid", "both"), ship=of_kind("sent", "both"))
    await send(trial, "paid", "sent", "paid", "both", "other")
    await trial.drain()
    assert await trial.ledger() == ["pay paid", "ship sent"]
    errors = {one.message_id: one.error for one in await trial.dead_letters()}
    assert "'pay' and 'ship' each want it" in errors["both"]
    assert "no handler of queue 'events' wants it" in errors["other"]
    assert await dead(trial) == [("events", id, "no-handler") for id in ("both", "other")]


async def test_dead_letter_stays_until_a_handler_wants_it_and_then_takes_effect_once(deploy):
    whens = {"pay": of_kind("paid"), "ship": of_kind("sent")}
    trial = await deploy(**whens)
    await send(trial, "back")
    await trial.drain()
    await trial.app.dead_letters.replay(all=True)
    await trial.drain()
    assert await dead(trial) == [("events", "back", "no-handler")]

    trial = await deploy(**whens, refund=of_kind("back"))
    await send(trial, "back")
    assert (await trial.app.dead_letters.replay(all=True)).count == 1
    await trial.drain()
    assert (await trial.ledger(), await dead(trial)) == (["refund back"], [])


async def test_when_that_raises_is_named_and_lets_no_other_handler_have_the_message(deploy):
    trial = await deploy(pay=of_kind("paid"), ship=lambda message: message.payload["parcel"])
    await send(trial, "paid")
    await trial.drain()
    [letter] = await trial.dead_letters()
    assert (letter.reason, await trial.ledger()) == ("invalid", [])
    assert letter.error.startswith("handler 'ship': when= raised KeyError")


@pytest.mark.parametrize("whens", [(None, bool), (bool, None), (bool, bool)])
def test_handlers_that_nothing_tells_apart_are_refused(whens):
    app, (first, second) = App("shop"), whens
    app.handler("orders.*", queue="events", name="a", when=first)(lambda order: None)
    with pytest.raises(UsageError, match="Give each a when= of its own"):
        app.handler("*.paid", queue="events", name="b", when=second)(lambda order: None)


async def test_only_runs_the_whole_queue_so_it_skips_no_message_of_another_handler(deploy):
    trial = await deploy(pay=of_kind("paid"), ship=of_kind("sent"))
    await send(trial, "paid", "sent")
    await trial.drain(only=("pay",))
    assert await trial.ledger() == ["pay paid", "ship sent"]


async def test_pause_of_one_handler_keeps_the_messages_of_all_in_the_queue(deploy):
    trial = await deploy(pay=of_kind("paid"), ship=of_kind("sent"))
    await pause(trial.services, "ship")
    await send(trial, "paid", "sent")
    with pytest.raises(Stuck, match="ship"):
        await trial.drain()
    assert await trial.ledger() == []
    await resume(trial.services, "ship")
    await trial.drain()
    assert await trial.ledger() == ["pay paid", "ship sent"]


async def test_running_worker_stops_skipping_once_a_deploy_has_added_a_handler(deploy):
    old = await deploy(pay=of_kind("paid"))
    new = await deploy(pay=of_kind("paid"), ship=of_kind("sent"))
    async with old.running():
        await send(old, "other")
        await old.settled(1)
        await set_up(new.services)
        await send(old, "sent")
        await old.settled(2)
    assert old.tally() == {"skipped": 1, "no-handler": 1}
    await new.app.dead_letters.replay(all=True)
    await new.drain()
    assert await new.ledger() == ["ship sent"]


async def test_handler_that_is_left_alone_skips_only_once_the_other_is_retired(deploy):
    await (await deploy(pay=of_kind("paid"), ship=of_kind("sent"))).drain()
    trial = await deploy(pay=of_kind("paid"))
    await send(trial, "sent")
    await trial.drain()
    [letter] = await trial.dead_letters()
    assert "`semel retire ship`" in letter.error

    await retire(trial.services, "ship")
    await send(trial, "other")
    await trial.app.dead_letters.replay(all=True)
    await trial.drain()
    assert trial.tally() == {"no-handler": 2, "skipped": 1}
    assert await dead(trial) == [("events", "sent", "no-handler")]


@pytest.mark.parametrize(
    ("before", "after", "gains"),
    [
        ({"pay": None}, {"pay": of_kind("paid"), "ship": of_kind("sent")}, "ship"),
        ({"pay": of_kind("paid"), "ship": of_kind("sent")}, {"pay": None}, "pay"),
        (
            {"pay": of_kind("paid", "back"), "ship": of_kind("sent")},
            {"pay": of_kind("paid"), "ship": of_kind("sent", "back")},
            "ship",
        ),
    ],
    ids=["split", "merged", "moved"],
)
async def test_deploy_that_hands_messages_to_another_handler_must_be_accepted(
    deploy, before, after, gains
):
    await (await deploy(**before)).drain()
    trial = await deploy(**after)
    with pytest.raises(UsageError, match="may now get messages of queue 'events'"):
        await set_up(trial.services, accepted=set(after) - {gains})
    await set_up(trial.services, accepted=after)
    await trial.drain()


async def test_deploy_may_change_what_one_of_the_handlers_wants(deploy):
    await (await deploy(pay=of_kind("paid"), ship=of_kind("sent"))).drain()
    trial = await deploy(pay=of_kind("paid", "back"), ship=of_kind("sent"))
    await send(trial, "back")
    await trial.drain()
    assert await trial.ledger() == ["pay back"]
