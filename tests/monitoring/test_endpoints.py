"""`semel run --http`, asked as a probe and as Prometheus would."""

import asyncio
import os
import re
import signal
import socket
from collections import Counter

import aiohttp
import asyncpg
import pytest
import redis
import yaml
from prometheus_client.parser import text_string_to_metric_families

from semel import App, Breaker, Reject, Retry
from tests.cli.errands import REFERENCE, Errands, began, workers_of
from tests.processes import ROOT
from tests.servers import Redis
from tests.servers.ports import reserved_port
from tests.waiting import eventually

HTTP = "--http", "127.0.0.1:0"


def make_app(**urls):
    app = App("shop", retry=Retry(2, first=0), **urls)

    @app.handler("orders", when=lambda message: message.payload != "skip")
    async def book(order, ctx):
        if order == "reject":
            raise Reject("no")
        if order == "fail once" and ctx.attempt == 1:
            raise RuntimeError("no luck")
        if order == "publish":
            ctx.publish("nowhere", {})

    @app.handler("calls", breaker=Breaker(failures=1, cooldown=600))
    async def call(payload):
        raise RuntimeError("the vendor is down")

    return app


app = make_app()


class Site:
    @classmethod
    async def of(cls, process):
        await process.logged("serving /healthz")
        site = cls()
        site.url = re.search(r"/metrics on (http://\S+)", process.log)[1]
        return site

    async def get(self, path):
        async with aiohttp.request("GET", self.url + path) as response:
            return response.status, await response.text()

    async def says(self, path, status, text="ok"):
        async def does():
            got = await self.get(path)
            return got[0] == status and text in got[1]

        await eventually(does, 60)

    async def families(self):
        status, text = await self.get("/metrics")
        assert status == 200
        return list(text_string_to_metric_families(text))

    async def scrape(self):
        """Values by a name and its labels' values, as in "messages_total book done"."""
        values = {}
        for sample in (one for family in await self.families() for one in family.samples):
            labels = [value for name, value in sample.labels.items() if value and name != "app"]
            values[" ".join([sample.name.removeprefix("semel_"), *labels])] = sample.value
        return values

    async def shows(self, expected):
        """Wait for these values, where None is one that is left out. Returns them all."""
        values = {}

        async def does():
            nonlocal values
            values = await self.scrape()
            return {name: values.get(name) for name in expected} == expected

        try:
            await eventually(does, 60)
        finally:
            assert {name: values.get(name) for name in expected} == expected
        return values


@pytest.fixture
def errands(processes, tmp_path):
    return Errands(processes, tmp_path)


async def test_metrics_show_what_happened_and_cover_the_alerts_and_the_manual(processes, tmp_path):
    urls = {role: f"sqlite:///{tmp_path}/{role}.db" for role in ("broker", "store")}
    async with make_app(**urls) as producer:
        for order in ("plain", "plain", "skip", "reject", "fail once", "publish"):
            await producer.publish("orders", order, id=order, content_type="application/json")
        await producer.publish("calls", {})
    variables = {f"SEMEL_{role.upper()}": url for role, url in urls.items()}
    reference = "tests.monitoring.test_endpoints:app"
    worker = processes.semel("run", reference, SEMEL_HTTP="127.0.0.1:0", **variables)
    site = await Site.of(worker)
    values = await site.shows(
        {
            "messages_total book done": 3,
            "messages_total book duplicate": 1,
            "messages_total book skipped": 1,
            "messages_total book waiting": 1,
            "messages_total call waiting": 0,
            "deferred_messages_total book": 0,
            "deferred_messages_total call": 1,
            "messages_total book dead rejected": 1,
            "messages_total book dead crashed": 0,
            "handler_duration_seconds_count book": 5,
            "handler_duration_seconds_bucket book 300.0": 5,
            "commit_duration_seconds_count book": 3,
            "backlog_messages book": 0,
            "handler_queue book shop.book": 1,
            "running_messages book": 0,
            "dead_letters book": 1,
            "workers book": 1,
            "paused book": 0,
            "breaker_open book": 0,
            "breaker_open call": 1,
            "waiting_messages call": 1,
            "outbox_messages": 1,
            "outbox_refused_messages": 1,
            "relayed_messages_total sent": 0,
        }
    )
    for name in ("outbox_age_seconds", "relayed_messages_total refused"):
        assert values[name] > 0
    assert 0 < values["commit_duration_seconds_sum book"] < 180

    families = await site.families()
    labels = {label for family in families for one in family.samples for label in one.labels}
    assert labels == {"app", "handler", "queue", "outcome", "reason", "server", "le"}
    served = {one.name + "_total" * (one.type == "counter") for one in families}
    manual = (ROOT / "docs/reference/monitoring.md").read_text()
    assert set(re.findall(r"semel_\w+", manual)) == served
    [group] = yaml.safe_load((ROOT / "compose/alerts.yml").read_text())["groups"]
    named = {name for rule in group["rules"] for name in re.findall(r"semel_\w+", rule["expr"])}
    assert named and named <= served
    assert {rule["alert"] for rule in group["rules"]} == set(re.findall(r"Semel\w+", manual))


async def test_worker_is_healthy_throughout_but_ready_only_between_start_and_stop(
    errands, tmp_path
):
    worker = errands.run(*HTTP, AT_START="wait", AT_END="wait")
    site = await Site.of(worker)
    await began(worker, "start")
    assert await site.get("/readyz") == (503, "starting\n")
    assert await site.get("/healthz") == (200, "ok\n")
    assert (await site.scrape())["messages_total errand done"] == 0
    errands.release()
    await site.says("/readyz", 200)
    (tmp_path / "go").unlink()
    worker.signal(signal.SIGTERM)
    await began(worker, "end")
    assert await site.get("/readyz") == (503, "stopping\n")
    assert await site.get("/healthz") == (200, "ok\n")
    errands.release()
    assert await worker.exited() == 0


async def test_outage_of_an_idle_worker_fails_readiness_alone_and_keeps_the_counters(
    processes, tmp_path, rabbitmq_url, postgres_url, proxy
):
    ways = {"broker": proxy(rabbitmq_url), "store": proxy(postgres_url)}
    errands = Errands(processes, tmp_path, ways["broker"].url, ways["store"].url)
    await errands.send("nothing")
    site = await Site.of(errands.run(*HTTP))
    counted = {"messages_total errand done": 1}
    await site.shows(counted | {"backlog_messages errand": 0})
    for role, dead_letters in (("broker", 0), ("store", None)):
        ways[role].down()
        await site.says("/readyz", 503, f"the {role} is not reachable")
        assert await site.get("/healthz") == (200, "ok\n")
        known = {f"reachable {role}": 0, "dead_letters errand": dead_letters}
        await site.shows(counted | known | {"backlog_messages errand": None})
        ways[role].up()
    await site.says("/readyz", 200)
    await site.shows(counted | {"backlog_messages errand": 0, "reachable store": 1})


async def stalls_of(processes, urls):
    options = [word for role, url in urls.items() for word in (f"--{role}", url)]
    status = processes.semel("status", "--app", REFERENCE, *options)
    assert await status.exited() == 0
    return re.findall(r"has waited \d+ s for the (\w+)", " ".join(status.output.split()))


@pytest.mark.parametrize(
    ("role", "options"), [("broker", ()), ("store", ("--processes", "1"))], ids=["broker", "store"]
)
async def test_worker_on_a_redis_that_answers_but_takes_no_writes_does_not_look_healthy(
    processes, tmp_path, private_server, role, options
):
    urls = {each: f"sqlite:///{tmp_path}/{each}.db" for each in ("broker", "store")}
    urls[role] = private_server(Redis()).url
    errands = Errands(processes, tmp_path, *urls.values())
    worker = errands.run(*HTTP, "--lease", "2", *options)
    site = await Site.of(worker)
    await site.says("/readyz", 200)
    with redis.Redis.from_url(urls[role]) as client, reserved_port() as nobody:
        client.replicaof("127.0.0.1", nobody)
        await site.says("/readyz", 503, f"a worker is waiting for the {role}")
        await site.shows({f"stalled {role}": 1, f"reachable {role}": 1})
        await asyncio.sleep(2.5)  # long enough for an outage to seem over, and begin again
        if role == "broker":  # a store that takes no heartbeat shows the worker as overdue
            assert await stalls_of(processes, urls) == [role]
        client.replicaof("NO", "ONE")
    await site.says("/readyz", 200)
    await site.shows({f"stalled {role}": 0})
    assert (worker.log.count("Waiting for it"), worker.log.count("is back after")) == (1, 1)


async def test_worker_whose_requests_hang_does_not_look_healthy_though_its_heartbeat_works(
    processes, tmp_path, postgres_url
):
    urls = {"broker": f"sqlite:///{tmp_path}/broker.db", "store": postgres_url}
    errands = Errands(processes, tmp_path, *urls.values())
    worker = errands.run(*HTTP, "--lease", "2")
    site = await Site.of(worker)
    await site.says("/readyz", 200)
    connection = await asyncpg.connect(postgres_url)
    async with connection.transaction():
        await connection.execute("lock semel.records in exclusive mode")
        await site.says("/readyz", 503, "a worker is waiting for the store")
        await eventually(lambda: stalls_of(processes, urls), 60)
    await connection.close()
    await site.says("/readyz", 200)
    assert (worker.log.count("Waiting for it"), worker.log.count("is back after")) == (1, 1)
    assert "lost its claims" not in worker.log


async def test_supervisor_adds_children_up_and_forgets_nothing_when_they_die(errands):
    supervisor = errands.run(*HTTP, "--processes", "2")
    site = await Site.of(supervisor)
    await site.says("/readyz", 200)
    first = workers_of(supervisor)
    assert len(first) == 2
    for number in range(20):
        await errands.send("nothing", f"before-{number}")
    before = await site.shows({"messages_total errand done": 20, "workers errand": 2})

    for pid in first:
        os.kill(pid, signal.SIGKILL)
    await site.says("/readyz", 503, "of 2 worker processes are ready")
    assert await site.get("/healthz") == (200, "ok\n")
    fallen = Counter(before) - Counter(await site.scrape())
    assert not [name for name in fallen if "_total" in name or "_duration" in name]

    await errands.send("nothing", "after")
    await site.shows({"messages_total errand done": 21, "commit_duration_seconds_count errand": 21})
    await site.says("/readyz", 200)
    supervisor.signal(signal.SIGTERM)
    assert await supervisor.exited() == 0


async def test_supervisor_is_unhealthy_while_a_childs_event_loop_is_blocked(errands):
    supervisor = errands.run(*HTTP, "--processes", "1", "--lease", "1")
    site = await Site.of(supervisor)
    await errands.send("block")
    pid = await began(supervisor)
    await site.says("/healthz", 503, f"worker process {pid} has been blocked")
    assert (await site.get("/readyz"))[0] == 503


async def test_port_in_use_is_one_line_and_no_message_is_taken(errands):
    await errands.send("nothing")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        worker = errands.run("--http", address)
        assert await worker.exited() == 1
    remedy = "address already in use. Pass another --http."
    assert worker.log == f"semel: cannot listen on {address}: {remedy}\n"
    assert not worker.output


async def test_missing_extra_is_one_line(processes):
    script = "import sys, semel.cli; sys.modules['prometheus_client'] = None; semel.cli.main()"
    worker = processes.python("-c", script, "run", REFERENCE, *HTTP)
    assert await worker.exited() == 2
    remedy = "Install semel with its `prometheus` extra."
    assert worker.log == f"semel: --http needs prometheus_client. {remedy}\n"


async def test_nothing_is_imported_for_monitoring_that_is_off(errands):
    await errands.send("nothing")
    worker = errands.run("--drain", PYTHONPROFILEIMPORTTIME=1)
    assert await worker.exited() == 0
    assert "finished m" in worker.output and "semel.runtime.worker" in worker.log
    assert not re.findall("aiohttp|prometheus|opentelemetry", worker.log)
