"""What the page is told, and what its requests change."""

import gzip
from typing import get_args

import msgpack
import pytest

from semel import Reject
from semel.brokers.contract import RawMessage, Subscription
from semel.dashboard.api import LONGEST_TEXT
from semel.errors import Reason
from tests.operations.shop import Shop, dead_letter
from tests.servers.server import PASSWORD
from tests.waiting import eventually


async def test_pages_miss_nothing_though_dead_letters_share_a_time_or_go(trial, serve):
    await Shop(trial).stock(120)
    dashboard = await serve(trial)
    seen, after = [], {}
    for more in (True, True, False):
        page = await dashboard.get("letters", **after)
        assert page["more"] is more
        seen += [one["message_id"] for one in page["items"]]
        last = page["items"][-1]
        await dashboard.post("discard", ids=[last["id"]])
        after = {"after_time": last["died_at"], "after_id": last["id"]}
    assert sorted(seen) == sorted(f"m{number}" for number in range(120))


async def test_bulk_change_takes_only_the_group_that_was_seen(trial, serve):
    shop = Shop(trial)
    await shop.send("a", "b")
    shop.error = ValueError("closed")
    await shop.send("longer")
    dashboard = await serve(trial)
    summary = await dashboard.get("groups", error="CLOSED")
    assert [(one["error"], one["count"]) for one in summary["groups"]] == [
        ("closed", 2),
        ("ValueError: closed", 1),
    ]
    shop.error = Reject("closed")
    await shop.send("later")
    done = await dashboard.post("discard", group=summary["groups"][0]["id"], until=summary["until"])
    assert (done, await shop.dead()) == ({"count": 2}, ["longer", "later"])


async def test_wrong_request_gets_one_line_and_changes_nothing(shop, serve):
    await shop.send("m")
    dashboard = await serve(shop.trial)
    for answer, text in [
        (await dashboard.post("discard", 400), "nothing is chosen"),
        (await dashboard.post("discard", 400, all=True, handlr="x"), "handlr"),
        (await dashboard.post("discard", 400, ids="m"), "array"),
        (await dashboard.post("discard", 400, error=""), "empty"),
        (await dashboard.post("discard", 400, ids=["\ud800"]), "not valid"),
        (await dashboard.post("replay", 409, ids=["m", "other"]), "no dead letter"),
        (await dashboard.post("pause", 400, handler="boook"), "Choose from book"),
        (await dashboard.post("edit", 400, id="m", text="{"), "not JSON"),
        (await dashboard.post("resolve", 400, id="m", step="s", verdict="maybe"), "maybe"),
        (await dashboard.get("groups", 400, since="yesterday"), "not a time"),
        (await dashboard.get("letters", 400, after_id="xyz"), "after_id"),
    ]:
        assert text in answer["error"] and "\n" not in answer["error"]
    assert (await shop.dead_letters.show("m")).payload == {"order": "m"}


async def test_partial_dead_letter_is_replayed_only_by_force(shop, serve):
    dashboard = await serve(shop.trial)
    await shop.trial.store.dead_letters.add(
        [dead_letter(RawMessage("orders", b"{}", "m"), reason="partial")]
    )
    [why] = (await dashboard.post("replay", all=True))["skipped"]
    assert "--force" in why
    assert await dashboard.post("replay", all=True, force=True) == {"count": 1, "skipped": {}}


@pytest.mark.parametrize(
    ("body", "form", "text", "locked"),
    [
        (msgpack.packb([2**64 - 1]), {"content_type": "application/msgpack"}, f"{2**64 - 1}", None),
        (gzip.compress(b"[1.10]"), {"content_encoding": "gzip"}, "1.10", None),
        (b"[0.1000000000000000055]", {}, "0.1000000000000000055", None),
        (b"{broken", {}, "{broken", None),
        (b"\xff\x00", {}, "ff 00", "binary"),
        (b"a\r\nb", {"content_type": "text/plain"}, "a\r\nb", "line ends"),
        (b"x" * (LONGEST_TEXT + 1), {"content_type": "text/plain"}, "xxx", "first 200,000"),
    ],
    ids=["msgpack", "gzip", "decimal", "broken", "binary", "crlf", "long"],
)
async def test_payload_is_text_and_locked_if_a_browser_would_spoil_it(
    shop, serve, body, form, text, locked
):
    dashboard = await serve(shop.trial)
    raw = RawMessage("orders", body, "m", headers={"n": 2**62 + 1, "raw": b"\xff"}, **form)
    await shop.trial.store.dead_letters.add([dead_letter(raw)])
    shown = await dashboard.get("letter", id="m")
    assert text in shown["text"] and len(shown["text"]) <= LONGEST_TEXT
    assert locked in shown["locked"] if locked else shown["locked"] is None
    assert shown["headers"] == [["n", "4611686018427387905"], ["raw", '{"$base64":"/w=="}']]


async def test_outbox_lists_what_the_broker_refuses(make_trial, serve):
    trial = make_trial()
    trial.app.handler("orders", name="tell")(lambda order, ctx: ctx.publish("nowhere", {}))
    async with trial.running():
        dashboard = await serve(trial)
        await trial.app.publish("orders", {}, id="m")

        async def refused():
            return (await dashboard.get("outbox", refused="true"))["items"]

        [queued] = await eventually(refused)
    assert queued["topic"] == "nowhere" and "no queue is bound" in queued["error"]


async def test_backlog_of_a_shared_queue_is_charted_whole_and_once(broker_url, make_trial, serve):
    trial = make_trial(broker_url)
    await trial.services.broker.declare(Subscription("shared", ("a", "b")))
    for topic, queue in {"a": "shared", "b": "shared", "c": None}.items():
        trial.app.handler(topic, name=topic, queue=queue)(lambda payload: None)
    for topic in "aaabb" + "c" * 10:
        await trial.app.publish(topic, {})
    dashboard = await serve(trial)
    await eventually(
        lambda: dashboard.overview_if(lambda seen: seen["points"][-1]["backlog"] == 15)
    )


@pytest.mark.parametrize("store_url", ["postgres", "redis"], indirect=True)
async def test_outages_are_named_without_passwords_and_end(
    store_url, rabbitmq_url, make_trial, proxy, serve
):
    store, broker = proxy(store_url), proxy(rabbitmq_url)
    store.down()
    broker.down()
    dashboard = await serve(Shop(make_trial(broker=broker.url, store=store.url)).trial)
    answers = [await dashboard.get("overview"), await dashboard.get("groups", 503)]
    assert answers[0]["store_error"] and answers[1]["error"]
    store.up()
    answers.append(await eventually(lambda: dashboard.overview_if(lambda seen: seen["status"])))
    assert answers[-1]["status"]["broker_error"] and not answers[-1]["store_error"]
    assert PASSWORD in broker.url and PASSWORD not in str(answers)
    broker.up()
    await eventually(lambda: dashboard.overview_if(lambda seen: not seen["status"]["broker_error"]))


async def test_filter_is_given_every_reason(shop, serve):
    dashboard = await serve(shop.trial)
    assert (await dashboard.get("groups"))["reasons"] == list(get_args(Reason))
