"""Whatever the released semel offered, the present one offers. Each is asked what that is."""

import json
import re
import signal

import pytest
from aiohttp import ClientSession
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.releases import leaves, order
from tests.servers.ports import LOOPBACK
from tests.waiting import eventually

pytestmark = pytest.mark.parametrize(
    ("broker_url", "store_url"), [("embedded", "sqlite")], indirect=True
)


async def test_every_released_name_signature_command_flag_and_variable_remains(old, new):
    released, present = [{*await release.script("surface")} for release in (old, new)]
    required = {fact for fact in released | present if fact.endswith(" is required")}

    assert {
        "semel.App.handler(order_by=)",
        "semel.App.dead_letters.replay().skipped",
        "semel.Context.db.fetchval(sql) is argument 1",
        "semel.testing.Harness.deliver",
        "semel dlq replay --as-id",
        "semel run --lease reads SEMEL_LEASE",
    } <= released, "the surface is no longer being read"
    assert sorted(released - required - present) == []
    newly_required = required - released
    assert [one for one in newly_required if one.rpartition("(")[0] in released] == []


async def test_every_released_metric_reason_route_and_json_key_remains(old, new, tmp_path):
    old.variables["DEPLOY"] = new.variables["DEPLOY"] = 1
    unknown, queued = order("plain", "unknown", "step-unknown"), order("plain", "queued")
    await old.run("setup", "create_ledger", ["send", unknown], "run --drain")
    later = order("plain", "later") | {"delay": 3600}
    await old.run(["send_in_transaction", old.variables["SEMEL_STORE"], later])
    routes = await old.script("routes")
    (tmp_path / "messages.jsonl").write_text(json.dumps(queued))
    (tmp_path / "tiny.py").write_text(TINY)

    released, present = [await served(release, routes) for release in (old, new)]

    assert {
        "semel_messages_total reason=step-changed",
        "GET /api/steps /items/*/key",
        "POST /api/replay",
        "crashtest /ok",
    } <= released, "the surface is no longer being read"
    assert sorted(released - present) == []


TINY = """
from semel import App

app = App("tiny")


@app.handler("plain")
async def nothing(order: dict): ...
"""


async def served(release, routes):
    """What test_upgrade.py does not compare: all that is served, and the remaining `--json`."""
    worker = release.start("run", "--http", f"{LOOPBACK}:0")
    await worker.logged("is running")  # so that even their first look finds it
    dashboard = release.start("ui", "--http", f"{LOOPBACK}:0")
    watcher = release.start("status", "--watch", "--json")
    [(_, crashtest), (_, doctor)] = await release.attempt(
        "crashtest --app tiny --messages messages.jsonl --json", "doctor --json"
    )
    assert type(json.loads(doctor)) is list
    facts = keys("crashtest", json.loads(crashtest))
    await eventually(lambda: "\n" in watcher.output, 90)
    facts |= keys("status --watch", json.loads(watcher.output.partition("\n")[0])["throughput"])
    facts |= {f"status --watch {key}" for key in json.loads(watcher.output.partition("\n")[0])}

    async with ClientSession(await address_of(worker)) as client:
        for path in "/healthz", "/readyz":
            facts |= await answers(client, "GET", path)

        async def metrics():
            async with client.get("/metrics") as response:
                text = await response.text()
            return "semel_outbox_messages" in text and text

        for family in text_string_to_metric_families(await eventually(metrics)):
            facts.add(f"{family.name} is a {family.type}")
            for name, labels, *_ in family.samples:
                facts.add(f"{name} has the labels {sorted(labels)}")
                facts |= {f"{name} {label}={value}" for label, value in labels.items()}

    async with ClientSession(await address_of(dashboard)) as client:
        facts |= await answers(client, "GET", "/")
        for method, path, takes_id in routes:
            facts |= await answers(client, method, path, **{"id": "unknown"} if takes_id else {})
        async with client.get("/api/groups") as response:
            facts |= {f"reason {reason}" for reason in (await response.json())["reasons"]}

    for process in worker, dashboard, watcher:
        process.signal(signal.SIGINT)
    assert await worker.exited() == 0
    return facts


async def address_of(process):
    found = await eventually(lambda: re.search(r"http://[\d.]+:\d+", process.output + process.log))
    return found[0]


async def answers(client, method, path, **query):
    """A change is asked for with no arguments, which a route that exists refuses with 400."""
    arguments = {"json": {}} if method == "POST" else {"params": query}
    async with client.request(method, path, **arguments) as response:
        assert response.status == (400 if method == "POST" else 200), f"{method} {path}"
        has_keys = method == "GET" and response.content_type == "application/json"
        return keys(f"{method} {path}", await response.json() if has_keys else None)


def keys(name, value):
    """Every path into a JSON value. What gathers with time is left out."""
    paths = {re.sub(r"/\d+", "/*", path) for path in leaves(value)}
    steps = [
        path.split("/") for path in paths if not re.search("throughput|history/|samples", path)
    ]
    return {f"{name} {'/'.join(one[:end])}".strip() for one in steps for end in range(len(one) + 1)}
