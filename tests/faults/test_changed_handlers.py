"""Deploys that change a handler's options or topics, with messages running, waiting and dead."""

import asyncio
import signal

import pytest

from semel import App, Reject, Retry, RetryLater, UsageError, by_content
from semel.app import definition_of
from semel.runtime.worker import RunOptions, Worker
from tests.faults.ledger import Ledger
from tests.faults.shop import each_broker_and_store, on

SOURCE = """
import os, signal
from semel import App, Reject, RetryLater, by_content
from tests.faults.ledger import Ledger

app = App("shop", broker={broker!r}, store={store!r})
ledger = Ledger({store!r})

@app.lifespan
async def tables(app):
    await ledger.create(app)
    yield

@app.handler({arguments})
async def book(order, ctx):
    ledger.stage(ctx, order["id"])
    if {crashes}:
        os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def deploy(broker_url, store_url, tmp_path, processes):
    """`deploy(arguments)` writes the app, and gives a function that runs `semel` on it."""

    def write(arguments, crashes=False):
        facts = {"broker": broker_url, "store": store_url, "crashes": crashes}
        (tmp_path / "shop.py").write_text(SOURCE.format(arguments=arguments, **facts))

        async def semel(*words, status=0):
            process = processes.semel(*words, SEMEL_APP="shop:app", PYTHONDONTWRITEBYTECODE=1)
            assert await process.exited() == status
            return process.output + process.log

        return semel

    return write


async def booked(store_url):
    return sorted(row.id for row in await Ledger(store_url).rows())


@each_broker_and_store
@pytest.mark.parametrize("on_conflict", ["ignore", "dead-letter"])
@pytest.mark.slow_except("rabbitmq-postgres")
async def test_message_cut_short_takes_effect_once_under_another_content(
    deploy, store_url, on_conflict
):
    semel = deploy(f'"t", content="id", on_conflict="{on_conflict}"', crashes=True)
    await semel("publish", "t", '{"id": "o-1", "amount": 5}', "--id", "m-1")
    await semel("run", "--lease", 1, status=-signal.SIGKILL)

    semel = deploy(f'"t", content=("id", "amount"), on_conflict="{on_conflict}"')
    assert "has another content=" in await semel("run", "--drain", "--lease", 1)
    assert await booked(store_url) == ["o-1"]


@on(("redis", "sqlite"))
async def test_added_id_is_refused_until_it_is_accepted(deploy, store_url):
    semel = deploy('"t"')
    await semel("publish", "t", '{"id": "o-1"}', "--id", "m-1")
    await semel("run", "--drain")

    semel = deploy('"t", id="id"')
    assert "would take effect again" in await semel("run", "--drain", status=2)
    assert "semel setup --accept book" in await semel("doctor", status=1)
    await semel("setup", "--accept", "book")
    await semel("run", "--drain")


@on(("rabbitmq", "sqlite"), ("embedded", "sqlite"))
async def test_old_topic_is_named_at_each_start_until_it_is_unbound(deploy):
    await deploy('"old"')("setup")
    semel = deploy('"new"')
    await semel("publish", "old", '{"id": "o-1"}', "--id", "m-1")
    for _ in range(2):
        assert "no longer reads topic 'old'" in await semel("run", "--drain")
    assert "no-handler" in await semel("dlq", "list", "--handler", "book")

    assert "Topic old no longer feeds queue shop.book" in await semel("unbind", "book")
    assert "no queue is bound" in await semel("publish", "old", "{}", status=1)
    assert "no longer reads" not in await semel("run", "--drain")


@on(("redis", "sqlite"))
async def test_unbind_keeps_a_stream_that_has_messages_unless_forced(deploy):
    await deploy('"old"')("publish", "old", '{"id": "o-1"}')
    await deploy('"old"')("setup")
    semel = deploy('"new"')
    assert "left 1 message" in await semel("unbind", "book", status=1)
    await semel("unbind", "book", "--force")
    assert "no longer reads" not in await semel("setup")


BEFORE = {"content": "id"}
SAFE_CHANGES = {
    "content": {"content": ("id", "amount")},
    "no content": {},
    "on_conflict": {"content": "amount", "on_conflict": "ignore"},
    "decode": BEFORE | {"decode": lambda message: message.payload | {"amount": 0}},
    "when": BEFORE | {"when": lambda message: True},
    "order_by": BEFORE | {"order_by": "id"},
    "ttl and retry": BEFORE | {"ttl": 60, "retry": Retry(attempts=1), "concurrency": 1},
}


@pytest.mark.parametrize("change", SAFE_CHANGES)
async def test_each_message_takes_effect_once_across_a_change(make_trial, store_url, change):
    before, after = make_trial(store=store_url), make_trial(store=store_url)
    running = asyncio.Event()

    @before.app.handler("t", name="book", **BEFORE)
    async def old(order, ctx):
        before.book(ctx, order["id"])
        if order["id"] == "waiting":
            raise RetryLater(3600)
        if order["id"] == "dead":
            raise Reject
        if order["id"] == "running":
            running.set()
            await asyncio.Event().wait()

    @after.app.handler("t", name="book", **SAFE_CHANGES[change])
    async def new(order, ctx):
        after.book(ctx, order["id"])

    async def send(*ids):
        for id in ids:
            await before.app.publish("t", {"id": id, "amount": 5}, id=id)

    worker = before._worker()
    crashing = asyncio.create_task(worker.run())
    await send("done", "waiting", "dead", "running")
    await before.settled(3)
    await running.wait()
    crashing.cancel()  # with no grace, so its claim stays and has no envelope
    await asyncio.wait([crashing])

    await send("queued", "done", "waiting", "dead")
    await after.app.dead_letters.replay(all=True)
    await after.store.advance(3600)
    await after.drain()
    assert await after.ledger() == ["dead", "done", "queued", "running", "waiting"]
    assert {dead_letter.reason for dead_letter in await after.dead_letters()} <= {"conflict"}


def app_with(urls, **handlers):
    app = App("shop", **urls)
    for name, (topics, options) in handlers.items():
        app.handler(*topics, name=name, **options)(lambda order: None)
    return Worker(definition_of(app), RunOptions(drain=True))


def a_function(message):
    return message.payload["id"]


@pytest.mark.parametrize(
    ("before", "after", "said"),
    [
        ({}, {"id": "id"}, "took them from the producer"),
        ({"id": "id"}, {}, "ids from the producer"),
        ({"id": "id"}, {"id": ("id", "n")}, "took them from 'id'"),
        ({"id": "id"}, {"id": a_function}, "ids from a function"),
        ({"id": by_content}, {"id": by_content, "content": "id"}, "a hash of 'id'"),
        ({}, {"queue": "shop.other"}, "has moved from queue 'shop.book'"),
    ],
)
async def test_change_that_makes_old_messages_new_is_refused(tmp_path, before, after, said):
    urls = {"broker": f"sqlite:///{tmp_path}/b.db", "store": f"sqlite:///{tmp_path}/s.db"}
    other = ["u"], {}
    await app_with(urls, book=(["t"], before), other=other).run()
    with pytest.raises(UsageError, match=said):
        await app_with(urls, book=(["t"], after), other=other).run()


async def test_topic_that_moves_to_another_handler_is_refused(tmp_path, store_url):
    urls = {"broker": f"sqlite:///{tmp_path}/b.db", "store": store_url}
    await app_with(urls, book=(["t", "u"], {}), mail=(["v"], {})).run()
    await app_with(urls, book=(["t"], {}), mail=(["v"], {})).run()
    with pytest.raises(UsageError, match="'mail' takes over a topic of 'book'"):
        await app_with(urls, book=(["t"], {}), mail=(["v", "u"], {})).run()


async def test_edited_id_function_is_warned_of_once(tmp_path, caplog):
    urls = {"broker": f"sqlite:///{tmp_path}/b.db", "store": f"sqlite:///{tmp_path}/s.db"}
    for id in (a_function, lambda m: m.payload["id"], *[lambda m: m.payload["ref"]] * 2):
        await app_with(urls, book=(["t"], {"id": id})).run()
    assert caplog.text.count("has another id= than before") == 1
