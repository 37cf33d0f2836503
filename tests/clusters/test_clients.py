"""Producers, `semel status` and a running dashboard, through real failovers of each server."""

import asyncio
import json
import re
import time
from functools import partial

import pytest
from aiohttp import ClientSession

from semel.errors import Unavailable
from semel.runtime.services import DEFAULT_LEASE
from tests.cli.errands import REFERENCE, make_app
from tests.servers.postgres_cluster import PostgresCluster
from tests.servers.rabbitmq_cluster import RabbitMQCluster
from tests.servers.redis_cluster import RedisCluster, RedisSentinel
from tests.waiting import eventually

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]


async def until_it_works(request):
    """Any error but `Unavailable` would tell a producer not to send the message again."""

    async def works():
        try:
            await request()
        except Unavailable:
            return False
        return True

    await eventually(works, 2 * DEFAULT_LEASE)


@pytest.mark.parametrize(
    ("kind", "roles"),
    [
        (PostgresCluster, ["store"]),
        (RedisSentinel, ["broker", "store"]),
        (RedisCluster, ["broker"]),
        (RabbitMQCluster, ["broker"]),
    ],
    ids=["postgres", "sentinel", "redis-cluster", "rabbitmq"],
)
async def test_producers_status_and_the_dashboard_follow_failovers(
    kind, roles, private_server, processes, tmp_path
):
    cluster = private_server(kind())
    urls = {role: f"sqlite:///{tmp_path}/{role}.db" for role in ("broker", "store")}
    urls |= dict.fromkeys(roles, cluster.url)
    variables = {f"SEMEL_{role.upper()}": url for role, url in urls.items()}
    semel, app = partial(processes.semel, SEMEL_APP=REFERENCE, **variables), make_app(**urls)
    assert await semel("setup").exited() == 0
    ui = semel("ui", "--http", "127.0.0.1:0")
    await ui.logged("The dashboard of errands is at")

    def backlog(status):
        return {one["name"]: one["backlog"] or 0 for one in status["handlers"]}["errand"]

    async def use(name, sent):
        """Each producer reaches the store too, by cancelling a timer."""
        requests = {
            "publish": partial(app.publish, "errand", {}, id=name),
            "publish_sync": partial(asyncio.to_thread, app.publish_sync, "errand", {}, id=name),
            "cancel": partial(app.cancel, name),
            "cancel_sync": partial(asyncio.to_thread, app.cancel_sync, name),
        }
        began, since, took = time.monotonic(), time.time(), {}

        async def timed(what, work):
            await work
            took[what] = round(time.monotonic() - began, 1)

        async def dashboard_shows():
            async with browser.get("/api/overview") as response:
                seen = await response.json()
            is_new = seen["points"][-1]["time"] > since and not seen["store_error"]
            return is_new and backlog(seen["status"]) >= sent

        async def status_shows():
            status = semel("status", "--json")
            assert await status.exited() == 0, status.log
            return backlog(json.loads(status.output)) >= sent

        await asyncio.gather(
            *(timed(what, until_it_works(request)) for what, request in requests.items()),
            timed("dashboard", eventually(dashboard_shows, 60)),
            timed("status", eventually(status_shows, 60)),
        )
        print(f"{name}: {took}")
        assert max(took.values()) < 2 * DEFAULT_LEASE

    async with app, ClientSession(re.search(r"http://\S+", ui.log)[0]) as browser:
        await use("before", 2)
        await asyncio.to_thread(cluster.fail_over, "kill")
        await use("kill", 4)
        await asyncio.to_thread(cluster.heal)
        await use("healed", 6)
        await asyncio.to_thread(cluster.fail_over, "silence")
        await use("silence", 8)
    assert "Traceback" not in ui.log
