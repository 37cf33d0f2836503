"""`app.publish_sync`: one set of connections for all threads, through forks, outages and exit."""

import asyncio
import gc

import pytest
import redis

from semel import App, SyncContext
from semel.errors import PublishError, Unavailable
from tests.waiting import eventually

on_servers = pytest.mark.parametrize("broker_url", ["rabbitmq", "redis"], indirect=True)

FORKING = """
import os, sys
from semel import App

app = App("shop")
app.publish_sync("t", {}, id="before")
for child in ("a", "b"):
    if not os.fork():
        app.publish_sync("t", {}, id=child)
        sys.exit()
    app.publish_sync("t", {}, id=f"beside {child}")
assert [os.wait()[1], os.wait()[1]] == [0, 0]
app.publish_sync("t", {}, id="after")
"""

GREEN = """
import asyncio, os, sys
if sys.argv[1] == "preloaded":  # as with gunicorn --preload
    import semel
import gevent.monkey
gevent.monkey.patch_all()
import django.conf, django.db
from semel import App

django.conf.settings.configure(
    DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}}
)
app = App("shop")

def query():
    django.db.connection.cursor().execute("select 1")

def view(id):
    app.publish_sync("t", {}, id=id)
    query()

def bystander():
    while True:
        query()
        gevent.sleep(0.001)

async def async_view():
    loop = asyncio.get_running_loop()
    app.publish_sync("t", {}, id="async")
    assert asyncio.get_running_loop() is loop

other = gevent.spawn(bystander)
gevent.joinall([gevent.spawn(view, id) for id in "abc"], raise_error=True)
assert not other.dead
other.kill()
if not os.fork():
    view("child")
    sys.exit()
assert os.wait()[1] == 0
asyncio.run(async_view())
view("last")
"""


@pytest.fixture
async def trial(broker_url, make_trial):
    trial = make_trial(broker_url)

    @trial.app.handler("t")
    async def book(payload, ctx):
        trial.book(ctx, ctx.message.id)

    await trial.services.declare()
    return trial


async def test_parent_and_forked_children_publish_and_exit_in_silence(trial, broker_url, processes):
    script = processes.python("-X", "dev", "-c", FORKING, SEMEL_BROKER=broker_url)
    assert await script.exited() == 0
    # In this mode asyncio also reports slow callbacks, which a busy machine causes.
    assert [line for line in script.log.splitlines() if not line.startswith("Executing <")] == []
    await trial.drain()
    assert await trial.ledger() == ["a", "after", "b", "before", "beside a", "beside b"]


@pytest.mark.parametrize(
    ("broker_url", "order"),
    [("rabbitmq", "patched"), ("redis", "preloaded"), ("embedded", "patched")],
    indirect=["broker_url"],
)
async def test_django_queries_run_beside_publishing_under_gevent(
    trial, broker_url, order, processes
):
    script = processes.python("-c", GREEN, order, SEMEL_BROKER=broker_url)
    assert await script.exited() == 0
    assert "Traceback" not in script.log
    await trial.drain()
    assert await trial.ledger() == ["a", "async", "b", "c", "child", "last"]


async def test_threads_share_one_connection_which_goes_with_the_app(redis_url):
    def connections():
        gc.collect()
        return sum(one["name"] == "producer" for one in client.client_list())

    app = App("shop", broker=f"{redis_url}?client_name=producer")
    with redis.Redis.from_url(redis_url) as client:
        accepted = client.info()["total_connections_received"]
        await asyncio.gather(*(asyncio.to_thread(app.publish_sync, "t", n) for n in range(50)))
        assert client.xlen("t") == 50
        assert (
            client.info()["total_connections_received"] == accepted + connections() == accepted + 1
        )
        del app
        await eventually(lambda: not connections())


@on_servers
async def test_outage_is_one_clear_error_and_then_over(trial, broker_url, proxy):
    network = proxy(broker_url)
    app = App("shop", broker=network.url)
    app.publish_sync("t", {}, id="1")
    network.cut()  # as a server or a firewall does to an idle connection
    app.publish_sync("t", {}, id="2")
    lost = network.lose_reply(b"marked")
    app.publish_sync("t", "marked", id="3")
    assert lost.is_set()
    network.down()
    with pytest.raises(Unavailable, match=r"broker .* is unavailable .*\. Check that"):
        app.publish_sync("t", {}, id="refused")
    network.up()
    app.publish_sync("t", {}, id="4")
    await trial.drain()
    assert await trial.ledger() == ["1", "2", "3", "4"]


def test_message_that_no_queue_takes_is_an_error_unless_dropped(tmp_path):
    app = App("shop", broker=f"sqlite:///{tmp_path}/broker.db")
    with pytest.raises(PublishError):
        app.publish_sync("nowhere", {})
    assert app.publish_sync("nowhere", {}, id=7, if_unrouted="drop") == "7"


async def test_handler_is_sent_to_ctx_publish(make_trial):
    trial = make_trial()

    @trial.app.handler("t")
    def forward(payload, ctx: SyncContext):
        trial.app.publish_sync("next", payload)

    trial.app.publish_sync("t", {})
    await trial.drain()
    [dead_letter] = await trial.dead_letters()
    assert "app.publish_sync" in dead_letter.error and "Use ctx.publish" in dead_letter.error
