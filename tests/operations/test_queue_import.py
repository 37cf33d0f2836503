import pika
import pytest
from redis import Redis

from semel import Context, Unavailable, UsageError
from semel.api.dead_letter import Tally
from semel.operations.queue_import import take_over
from semel.operations.replay import UNROUTED
from tests.operations.shop import Shop
from tests.waiting import eventually


@pytest.fixture
def redis(redis_url):
    with Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture
def stream_shop(redis_url, make_trial):
    return Shop(make_trial(broker=redis_url))


async def test_dead_letter_queue_that_rabbitmq_filled_is_taken_over(rabbitmq_url, make_trial):
    with pika.BlockingConnection(pika.URLParameters(rabbitmq_url)) as connection:
        channel = connection.channel()
        channel.confirm_delivery()
        channel.exchange_declare("legacy", "fanout")
        channel.queue_declare("dead", durable=True)
        to_dead = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "dead"}
        channel.queue_declare("work", durable=True, arguments=to_dead)
        channel.queue_bind("work", "legacy")
        for topic, id in [("orders", "done"), ("orders", "new"), ("orders", "new"), ("odd", "x")]:
            body = b'{"order": "%b"}' % id.encode()
            channel.basic_publish("legacy", topic, body, pika.BasicProperties(message_id=id))
            channel.basic_reject(channel.basic_get("work")[0].delivery_tag, requeue=False)
        await eventually(lambda: channel.queue_declare("dead", True).method.message_count == 4)

    shop = Shop(make_trial(broker=rabbitmq_url))
    shop.error = None
    await shop.send("done")
    assert (await shop.dead_letters.import_queue("dead")).count == 3
    assert await shop.dead_letters.import_queue("dead") == Tally(0, {})
    assert {(one.message_id, one.topic, one.reason) for one in await shop.dead_letters.list()} == {
        ("done", "orders", "rejected"),
        ("new", "orders", "rejected"),
        ("x", "odd", "no-handler"),
    }
    assert await shop.dead_letters.replay(all=True) == Tally(2, {UNROUTED: 1})
    assert await shop.fix() == ["done", "new"]


async def test_stream_is_filed_under_every_handler_of_its_topics(
    redis, store_url, make_trial, redis_url
):
    shop = Shop(make_trial(broker=redis_url, store=store_url))

    @shop.app.handler("orders")
    async def mail(order, ctx: Context):
        shop.trial.book(ctx, "mailed")

    for topic in ("orders", "refunds"):
        redis.xadd("dead", {"topic": topic, "message_id": topic, "body": "{}"})
    assert await shop.dead_letters.import_queue("dead") == Tally(3, {})
    assert redis.xlen("dead") == 0

    @shop.app.handler("refunds")
    async def refund(order, ctx: Context):
        shop.trial.book(ctx, "refunded")

    assert await shop.dead_letters.replay(all=True) == Tally(3, {})
    assert await shop.fix() == ["mailed", "orders", "refunded"]
    assert await shop.dead() == []


@pytest.mark.parametrize("choice", [{"handler": "book"}, {"topic": "orders"}])
async def test_entry_that_names_no_topic_goes_where_the_operator_says(redis, stream_shop, choice):
    redis.xadd("dead", {"message_id": "m", "cents": "5"})
    await stream_shop.dead_letters.import_queue("dead", **choice)
    await stream_shop.dead_letters.replay(all=True)
    assert await stream_shop.fix() == ["m"]


async def test_choosing_a_handler_keeps_the_messages_from_the_others(redis, stream_shop):
    stream_shop.app.handler("orders", "refunds", name="mail")(lambda order: None)
    for topic in ("orders", "refunds"):
        redis.xadd("dead", {"topic": topic, "message_id": topic, "body": "{}"})
    await stream_shop.dead_letters.import_queue("dead", handler="book")
    filed = {(one.handler, one.reason) for one in await stream_shop.dead_letters.list()}
    assert filed == {("book", "failed"), ("shop.book", "no-handler")}


async def test_nothing_is_removed_before_the_store_holds_it(
    redis, redis_url, postgres_url, make_trial, proxy
):
    link = proxy(postgres_url)
    shop = Shop(make_trial(broker=redis_url, store=link.url))
    await shop.services.migrated_store()
    redis.xadd("dead", {"topic": "orders", "message_id": "m", "body": "{}"})
    link.down()
    with pytest.raises(Unavailable):
        await take_over(shop.services, "dead")
    assert redis.xlen("dead") == 1


async def test_live_topic_is_never_emptied(redis, stream_shop):
    redis.xadd("orders", {"message_id": "m", "body": "{}"})
    with pytest.raises(UsageError, match="feeds a handler"):
        await stream_shop.dead_letters.import_queue("orders")
    assert redis.xlen("orders") == 1
