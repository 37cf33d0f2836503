"""The manual's recipe, with the real SDK and a transport that sends nothing."""

import json

import pytest

from tests.test_docs import ROOT, blocks

[RECIPE] = [one for one in blocks(ROOT / "docs/monitoring.md", "python") if "sentry" in one]
APP = """
import asyncio, functools, json, logging.config, os
import sentry_sdk
from semel import Batch, Retry, Router

class Printer(sentry_sdk.Transport):
    def capture_envelope(self, envelope):
        if event := envelope.get_event():
            print(json.dumps(event, default=str), flush=True)

patching = os.environ["PATCHING"] == "True"
sentry_sdk.init = functools.partial(
    sentry_sdk.init, transport=Printer(), auto_enabling_integrations=patching
)
from reporting import app

logging.config.dictConfig({"version": 1, "root": {"handlers": []}})
router = Router(retry=Retry(attempts=1))
app.include(router)
together = asyncio.Barrier(3)

def tag(name):
    sentry_sdk.set_tag(f"only.{name}", "yes")

def decline(name):
    raise ValueError(name)

@router.handler("overlapping")
async def overlapping(order: dict):
    tag(order["id"])
    await together.wait()
    decline(order["id"])

@router.handler("instant")
async def instant(order: dict):
    tag(order["id"])
    if order["id"] == "instant-2":
        decline(order["id"])

@router.handler("threaded")
def threaded(order: dict):
    tag(order["id"])
    decline(order["id"])

@router.handler("batched", batch=Batch(size=3, wait=60))
async def batched(orders: list[dict]):
    for order in orders:
        tag(order["id"])
    if {"id": "batched-0"} in orders:
        decline("batched-0")

@router.handler("slow", timeout=0.05)
async def slow(order: dict):
    tag(order["id"])
    await asyncio.Event().wait()

@router.handler("staged")
async def staged(order: dict, ctx):
    tag(order["id"])
    ctx.stage("insert into missing values (1)")

@app.lifespan
async def send(app):
    async with app:
        for topic in "overlapping", "instant", "threaded", "batched", "slow", "staged":
            for id in (f"{topic}-{number}" for number in range(3)):
                await app.publish(topic, {"id": id}, id, {"correlation_id": f"c-{id}"})
        await app.publish("instant", [], "invalid", {"correlation_id": "c-invalid"})
    yield
"""


@pytest.mark.parametrize(
    ("broker_url", "store_url", "patching"),
    [
        ("embedded", "sqlite", False),
        # By default the SDK also patches asyncpg and redis-py, and imports all that it finds.
        pytest.param("redis", "postgres", True, marks=pytest.mark.slow),
    ],
    indirect=["broker_url", "store_url"],
)
async def test_each_dead_letter_arrives_once_with_its_stack_and_only_its_own_tags(
    processes, tmp_path, broker_url, store_url, patching
):
    (tmp_path / "reporting.py").write_text(RECIPE)
    (tmp_path / "shop.py").write_text(APP)
    urls = {"SEMEL_BROKER": broker_url, "SEMEL_STORE": store_url}
    sentry = {"SENTRY_DSN": "", "SENTRY_SPOTLIGHT": "0", "PATCHING": patching}
    worker = processes.semel("run", "shop", "--drain", **urls, **sentry)
    assert await worker.exited() == 0

    arrived = list(map(json.loads, worker.output.splitlines()))
    events = {event["extra"]["message_id"]: event for event in arrived}
    failing = [
        f"{one}-{n}" for one in ("overlapping", "threaded", "slow", "staged") for n in range(3)
    ]
    assert events.keys() == {*failing, "instant-2", "batched-0", "invalid"}
    assert len(arrived) == len(events) == worker.log.count("dead letter, ")
    assert not events.pop("invalid").get("tags")
    for id, event in events.items():
        handler = id.partition("-")[0]
        assert event["tags"] == {"handler": handler, "message_id": id, f"only.{id}": "yes"}
        assert event["extra"]["correlation_id"] == f"c-{id}"
        raised = event["exception"]["values"]
        stack = [
            one["function"] for e in raised for one in e.get("stacktrace", {}).get("frames", ())
        ]
        if handler == "staged":
            assert "missing" in raised[-1]["value"]
        else:
            assert handler in stack and (handler == "slow" or stack[-1] == "decline")
