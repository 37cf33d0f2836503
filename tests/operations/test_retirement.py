import pytest

from semel import RetryLater, SemelError, UsageError
from semel.brokers.contract import Subscription
from semel.dedupe.model import Claimant, Counts, Member
from semel.operations.handlers import Retirement, retire
from semel.operations.status import workers
from semel.runtime.startup import set_up
from tests.operations.shop import Shop, send
from tests.waiting import eventually


async def test_rename_is_refused_until_a_remedy_is_chosen(redis_url, make_trial):
    old = Shop(make_trial(broker=redis_url))
    old.error = None
    await old.send("history")

    def renamed(**options):
        trial = make_trial(broker=redis_url)

        @trial.app.handler("orders", **options)
        async def enter(order, ctx):
            trial.book(ctx, f"{ctx.message.id} by enter")

        return trial

    with pytest.raises(UsageError, match=r'name="book".*semel retire book'):
        await renamed().drain()
    await renamed(name="book").drain()
    assert await old.trial.ledger() == ["history"]

    new = renamed(start="new")
    await retire(new.services, "book")
    await new.app.publish("orders", {}, id="fresh")
    await new.drain()
    assert await new.ledger() == ["fresh by enter", "history"]


async def test_handler_in_the_app_or_unknown_is_not_retired(local_shop, make_trial):
    await set_up(local_shop.services)
    with pytest.raises(UsageError, match="still in the app"):
        await retire(local_shop.services, "book", force=True)
    with pytest.raises(UsageError, match=r"no handler 'bok'.*: book"):
        await retire(make_trial().services, "bok")


async def test_handler_that_a_live_worker_runs_is_not_retired(local_shop, make_trial):
    async with local_shop.trial.running():
        await eventually(lambda: workers(local_shop.services))
        with pytest.raises(SemelError, match="still runs in pid"):
            await retire(make_trial().services, "book", force=True)


async def test_backlog_goes_only_by_force(broker_url, make_trial):
    await Shop(make_trial(broker=broker_url)).trial.drain()
    later = make_trial(broker=broker_url)
    await later.app.publish("orders", {}, id="m")
    with pytest.raises(SemelError, match=r"1 queued message.*--force"):
        await retire(later.services, "book")
    assert await retire(later.services, "book", force=True) == Retirement("shop.book", True, 1, 0)
    assert await later.services.broker.backlog(Subscription("shop.book", ("orders",))) is None
    assert await later.store.handlers.known() == []


async def test_stored_messages_are_kept_as_dead_letters(shop, make_trial, store_url):
    store = shop.trial.store
    await shop.send("dead", "running")
    shop.error = RetryLater(80_000)
    async with shop.trial.running():
        await shop.app.publish("orders", {}, id="waiting")
        await shop.trial.settled(3)
    await shop.dead_letters.replay("running")
    await store.workers.join(Member("killed", "its process", "host", 1, ("book",), lease=1e-6))
    assert await store.records.take(Claimant("killed", 1), {"book": 1})

    later = make_trial(store=store_url)
    with pytest.raises(SemelError, match="2 unfinished records, 1 dead letter"):
        await retire(later.services, "book")
    assert (await retire(later.services, "book", force=True)).dead == 3
    assert await store.handlers.counts() == {"book": Counts(dead=3)}

    await shop.dead_letters.replay(all=True)
    assert await shop.fix() == ["dead", "running", "waiting"]


async def test_queue_that_someone_else_declared_stays(make_trial):
    theirs = Subscription("theirs", ("orders",))
    old = Shop(make_trial(queue="theirs"))
    await old.services.broker.declare(theirs)
    await send(old.trial)
    await old.app.publish("orders", {}, id="m")
    assert not (await retire(make_trial().services, "book")).queue_removed
    assert (await old.services.broker.backlog(theirs)).ready == 1


async def test_queue_that_a_successor_reads_stays(local_shop, make_trial):
    await set_up(local_shop.services)
    await local_shop.app.publish("orders", {}, id="m")
    heir = make_trial()
    heir.app.handler("orders", name="enter", queue="shop.book")(lambda order: None)
    await retire(heir.services, "book")
    await heir.drain()
    assert heir.tally() == {"done": 1}
