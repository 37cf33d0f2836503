import json
import logging

import pytest

from semel import App, Batch, LogFilter, Message, Reject, Retry, UsageError
from semel.testing import Harness

HEADERS = {"correlation_id": "c-1", "tenant": 7, "private": "x"}


@pytest.fixture
def app():
    return App("shop", propagate=["correlation_id", "tenant"], retry=Retry(2, first=0))


@pytest.fixture
def lines(caplog):
    """Each line's text and correlation id, as an app's own logging handler would see them."""
    caplog.set_level(logging.INFO)
    caplog.handler.addFilter(added := LogFilter())
    yield lambda: {one.getMessage(): vars(one).get("correlation_id") for one in caplog.records}
    caplog.handler.removeFilter(added)


async def test_headers_follow_a_chain_through_a_retry_and_a_timer(broker_url, make_trial):
    trial, seen = make_trial(broker=broker_url, propagate=["correlation_id", "tenant"]), []

    @trial.app.handler("first")
    async def first(payload, ctx):
        assert ctx.attempt == 2
        ctx.publish("second", {}, delay=0.01)

    @trial.app.handler("second")
    def second(payload, ctx):
        ctx.publish("third", {}, headers={"tenant": 8})

    @trial.app.handler("third")
    async def third(message: Message):
        seen.append({name: message.headers.get(name) for name in HEADERS})

    await trial.app.publish("first", {}, headers=HEADERS)
    await trial.drain()
    assert seen == [{"correlation_id": "c-1", "tenant": 8, "private": None}]


async def test_a_batch_passes_on_only_what_all_its_members_share(make_trial, lines):
    trial, seen = make_trial(propagate=["correlation_id", "tenant", "user"]), []

    @trial.app.handler("clicks", batch=Batch(size=3, wait=60))
    async def store(clicks, ctx):
        logging.info("storing")
        ctx.publish("stored", {})

    @trial.app.handler("stored")
    async def stored(message: Message):
        seen.append(message.headers)

    async with trial.app as app:
        for number, more in enumerate([{"user": "u"}, {"user": "u"}, {}]):
            await app.publish("clicks", {}, headers={"correlation_id": number, "tenant": 7} | more)
    await trial.drain()
    assert seen == [{"tenant": 7}]
    assert lines()["storing"] is None


async def test_lines_of_handlers_steps_and_semel_carry_their_own_messages_headers(app, lines):
    @app.handler("async")
    async def awaiting(name, ctx):
        await ctx.step("call", lambda key: logging.info("step of %s", name))
        raise Reject(name)

    @app.handler("def")
    def blocking(name, ctx):
        async def act(key):
            logging.info("step of %s", name)

        logging.info("in %s", name)
        ctx.step("call", act)

    app.on_dead(lambda dead_letter: logging.info("told of %s", dead_letter.handler))

    async with Harness(app) as harness:
        await harness.deliver("async", ["a"], headers={"correlation_id": "c-1"})
        await harness.deliver("def", ["b"], headers={"correlation_id": b"c-2\n"})
        await harness.deliver("def", ["c"])
        broken = {"headers": {"correlation_id": ["c-4"]}, "content_type": "application/json"}
        await harness.deliver("def", b"{", **broken)
    found = lines()
    assert found["step of ['a']"] == found["dead letter, rejected: ['a']"] == "c-1"
    assert found["told of awaiting"] == "c-1"
    assert found["in ['b']"] == found["step of ['b']"] == "c-2\\n"
    assert found["in ['c']"] is found["step of ['c']"] is None
    assert [id for text, id in found.items() if "undecodable" in text] == ["['c-4']"]


async def test_a_header_named_like_a_field_of_a_log_record_costs_no_line(caplog):
    app, usual = App("shop", propagate=["name", "topic", "request"]), logging.getLogRecordFactory()

    def factory(*args, **keywords):
        record = usual(*args, **keywords)
        record.request = "none"
        return record

    @app.handler("t")
    async def refuse(payload):
        raise Reject("no")

    logging.setLogRecordFactory(factory)
    try:
        async with Harness(app) as harness:
            await harness.deliver("t", {}, headers={"name": "n", "topic": "o", "request": "r"})
    finally:
        logging.setLogRecordFactory(usual)
    [line] = [one for one in caplog.records if one.levelname == "ERROR"]
    assert (line.name, line.topic) == ("semel", "t")
    assert (line.header_name, line.header_topic, line.request) == ("n", "o", "r")


async def test_an_attribute_of_a_structured_cloud_event_is_passed_on():
    app = App("shop", propagate=["ce-tenant"])

    @app.handler("t")
    async def forward(payload, ctx):
        ctx.publish("out", payload)

    event = json.dumps({"specversion": "1.0", "source": "s", "id": "1", "tenant": "a", "data": {}})
    async with Harness(app) as harness:
        await harness.deliver("t", event.encode(), content_type="application/cloudevents+json")
        assert [one.headers for one in harness.published()] == [{"ce-tenant": "a"}]


@pytest.mark.parametrize(
    ("names", "complaint"),
    [
        ("correlation_id", "Give a list"),
        (None, "Give a list"),
        ([""], "Give a list"),
        ([1], "Give a list"),
        (["ce-id"], "would be duplicates"),
        (["_watermill_message_uuid"], "would be duplicates"),
        (["compression"], "how to read"),
    ],
)
def test_what_cannot_be_propagated_is_refused(names, complaint):
    with pytest.raises(UsageError, match=complaint):
        App("shop", propagate=names)
