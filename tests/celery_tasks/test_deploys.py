"""Deploys that add, rename and remove tasks, and a broker that Celery cannot feed."""

import pytest

from semel import UsageError, by_content
from semel.brokers.contract import Subscription
from semel.operations.doctor import examine
from semel.operations.handlers import retire
from semel.runtime.startup import set_up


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


async def test_unknown_tasks_that_share_an_id_and_arguments_are_each_kept(deploy):
    old = deploy(pay="shop.pay")
    for task in ("shop.mail", "shop.ship", "shop.mail"):
        await old.app.publish("celery", [["o-7"], {}], headers={"task": task, "id": "order-7"})
    await old.drain()
    new = deploy(pay="shop.pay", mail="shop.mail", ship="shop.ship")
    assert (await new.app.dead_letters.replay(handler="celery")).count == 2
    await new.drain()
    assert await new.ledger() == ["o-7", "o-7"]


async def test_each_start_names_a_dropped_task_until_it_is_retired(deploy, caplog):
    await deploy(pay="shop.pay", remind="shop.remind").drain()
    new = deploy(pay="shop.pay")
    await new.drain()
    await retire(new.services, "remind")
    await new.drain()
    assert caplog.text.count("run `semel retire remind`") == 1


def as_task(task, function=lambda order_id: None, id="order_id"):
    return lambda app: app.celery_task(task, name="pay", id=id)(function)


def as_handler(app):
    options = {"queue": "celery", "decode": lambda m: m.payload[1], "id": "order_id"}
    app.handler("celery", name="pay", **options)(lambda arguments: None)


@pytest.mark.parametrize(
    "releases",
    [
        (as_handler, as_task("shop.pay")),
        (as_task("shop.pay"), as_task("billing.pay")),
        (as_task("shop.pay", id=by_content), as_task("shop.pay", lambda order: None, by_content)),
    ],
    ids=["was a handler", "task renamed", "parameter renamed"],
)
async def test_deploy_that_would_give_old_calls_new_ids_must_be_accepted(make_trial, releases):
    old, new = make_trial(), make_trial()
    await old.services.broker.declare(Subscription("celery", ("celery",)))
    for register, trial in zip(releases, (old, new), strict=True):
        register(trial.app)
    await set_up(old.services)
    with pytest.raises(UsageError, match="a copy of an earlier message would take effect again"):
        await set_up(new.services)
    await set_up(new.services, accepted=["pay"])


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
