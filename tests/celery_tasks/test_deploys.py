"""Deploys that add, rename and remove tasks, and a broker that Celery cannot feed."""

import pytest

from semel import UsageError
from semel.operations.doctor import examine


@pytest.fixture
def deploy(make_trial):
    """`deploy(name=task, ...)` is a release of one app."""

    def release(**tasks):
        trial = make_trial()
        for name, task in tasks.items():

            async def book(entry: str, *, ctx):
                trial.book(ctx, entry)

            trial.app.celery_task(task, name=name)(book)
        return trial

    return release


async def test_call_that_came_before_its_task_was_deployed_runs_on_replay(deploy):
    old = deploy(pay="shop.pay", gone="shop.gone")
    await old.app.publish("celery", [["mailed"], {}], headers={"task": "shop.mail", "id": "t-1"})
    await old.drain()
    new = deploy(pay="shop.pay", mail="shop.mail")
    assert (await new.app.dead_letters.replay(handler="celery")).count == 1
    await new.drain()
    assert (await new.ledger(), await new.dead_letters()) == (["mailed"], [])


async def test_task_under_a_new_handlers_name_is_refused(deploy):
    await deploy(pay="shop.pay").drain()
    with pytest.raises(UsageError, match='pass name="pay"'):
        await deploy(settle="shop.pay").drain()


async def test_task_that_an_older_handler_of_its_queue_took_is_refused(deploy, make_trial):
    await deploy(pay="shop.pay").drain()
    old = make_trial()
    old.app.handler("celery", queue="celery", name="everything")(lambda body: None)
    with pytest.raises(UsageError, match="'everything' is new on a topic of 'pay'"):
        await old.drain()


async def test_redis_is_refused_by_name(make_trial, redis_url):
    trial = make_trial(redis_url)
    trial.app.celery_task("shop.pay", name="pay")(lambda: None)
    with pytest.raises(UsageError, match="on Redis, Celery writes to lists"):
        await trial.drain()
    assert any("Celery writes to lists" in finding for finding in await examine(trial.services))
