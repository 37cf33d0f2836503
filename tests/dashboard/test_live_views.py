"""The views of handlers, workers and the outbox tell the truth, or say that they cannot."""

import asyncio
import re
import signal
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from semel import Breaker
from semel.brokers.contract import Subscription
from semel.operations.status import workers
from tests.cli.errands import REFERENCE, Errands
from tests.dashboard.test_page import button
from tests.waiting import eventually

PHONE = {"width": 375, "height": 400}
ABOVE_ZERO = re.compile(r",(?!100)")
"""In a chart's path, whose zero is at y = 100."""


def row(page, handler):
    return page.locator("tr", has=page.get_by_role("link", name=handler, exact=True))


async def is_paused(trial, handler):
    controls, _ = await trial.store.flow_control.read()
    return handler in controls and controls[handler].paused


async def test_stopped_server_is_a_banner_in_sight_and_a_gap_in_the_chart(page, processes):
    await processes.semel("setup", "-A", REFERENCE).exited()
    ui = processes.semel("ui", "-A", REFERENCE, "--http", "127.0.0.1:0")
    await ui.logged("The dashboard of errands is at")
    await page.set_viewport_size(PHONE)
    await page.goto(re.search(r"http://\S+", ui.log)[0])
    await button(page, "Pause chore").scroll_into_view_if_needed()

    ui.signal(signal.SIGSTOP)
    await button(page, "Pause chore").click()
    await expect(page.locator("#banners")).to_contain_text("Disconnected.")
    await expect(page.locator("#banners")).to_be_in_viewport(ratio=0.99)
    await expect(page.locator(".toast.bad")).to_contain_text("may still take effect")
    await expect(page.locator(".toast code")).to_have_text("semel ui")
    backlog = page.locator("figure", has_text="Backlog")
    await expect(backlog.locator(".legend")).not_to_contain_text("0")

    ui.signal(signal.SIGCONT)
    await expect(page.locator("#banners")).to_be_empty()
    await expect(backlog.locator(".line")).to_have_attribute("d", re.compile("M.+M"))


async def test_pause_is_not_undone_by_a_second_click_and_is_no_failure(
    page, make_trial, serve, caplog
):
    trial, finish, begun = make_trial(), asyncio.Event(), []

    @trial.app.handler("t", concurrency=1, prefetch=10)
    async def busy(payload):
        begun.append(payload)
        await finish.wait()

    @trial.app.handler("calls", breaker=Breaker(failures=1, cooldown=600), rate=0.5)
    async def call(payload):
        raise OSError("the vendor is down")

    for number in range(10):
        await trial.app.publish("t", number)
    await trial.app.publish("calls", {})
    async with trial.running():
        await eventually(lambda: begun)
        await page.goto((await serve(trial)).url)
        place = await button(page, "Pause busy").bounding_box()
        for _ in range(2):
            await page.mouse.click(place["x"] + 20, place["y"] + 10)
            await expect(row(page, "busy")).to_contain_text("paused")

        await expect(row(page, "call")).to_contain_text(re.compile(r"breaker open.*to 0\.5/s"))
        await button(page, "Pause call").press("Enter")
        await expect(row(page, "call")).to_contain_text("paused")
        await expect(button(page, "Pause call")).to_be_focused()
        await page.keyboard.press("Enter")

        async def has_deferred():
            [worker] = await workers(trial.services)
            return worker.score.outcomes["busy"]["deferred"]

        await eventually(lambda: "handler 'busy' is paused" in caplog.text)
        finish.set()
        await eventually(has_deferred)
        await row(page, "busy").get_by_role("link").first.click()
        await expect(page.locator("main")).to_contain_text("The charts show busy")
        line = page.locator("figure", has_text="Throughput").locator
        await expect(line("g.info .line")).to_have_attribute("d", ABOVE_ZERO)
        await expect(line("g.bad .line")).not_to_have_attribute("d", ABOVE_ZERO)
        await page.get_by_role("link", name="Workers").click()
        await expect(page.locator("td[data-label=Deferred]")).to_have_text(
            re.compile("^([2-9]|10)$")
        )
        await expect(page.locator("td[data-label=Retried]")).to_have_text("0")
        assert await is_paused(trial, "busy") and await is_paused(trial, "call")


async def test_open_outbox_shows_a_message_that_gets_stuck_with_its_whole_error(
    page, make_trial, serve
):
    trial = make_trial()

    @trial.app.handler("t")
    async def tell(topic, ctx):
        for number in range(60):
            ctx.publish("t", {}, id=f"timer-{number}", delay=3600)
        ctx.publish(topic, {}, id="stuck")

    await page.set_viewport_size({"width": 1024, "height": 700})
    async with trial.running():
        await page.goto((await serve(trial)).url + "/#/outbox")
        await expect(page.locator("main")).to_contain_text("The outbox is empty")
        await trial.app.publish("t", "nowhere." * 20, content_type="application/json")
        error = page.locator("tr", has_text="stuck").locator("td[data-label=Error]")
        await expect(error).to_contain_text("no queue is bound")
    await expect(error).to_be_in_viewport(ratio=0.99)
    cut = "all => all.filter(one => one.scrollHeight > one.clientHeight + 1 && one.clientHeight)"
    assert await page.locator("main td, main td *").evaluate_all(cut) == []


async def test_loaded_view_says_its_age_and_a_dialog_keeps_what_was_typed(page, shop, serve):
    await shop.send("m")
    await page.clock.install()
    await page.goto((await serve(shop.trial)).url + "/#/letter?id=m")
    await expect(page.locator("#age")).to_contain_text("does not update by itself")
    await page.clock.fast_forward("10:00")
    await expect(page.locator("#age")).to_contain_text("Loaded 10 min ago")

    await button(page, "Edit").click()
    await page.keyboard.press("Escape")
    await expect(page.locator("dialog")).to_have_count(0)
    await button(page, "Edit").click()
    await page.locator("textarea").fill("{typed")
    held = asyncio.Queue()
    await page.route("**/api/edit", held.put)
    await button(page, "Save").click()
    for _ in range(3):
        await page.keyboard.press("Escape")
    await expect(button(page, "Working…")).to_be_visible()
    await (await held.get()).continue_()
    await expect(page.get_by_role("dialog")).to_contain_text("not JSON")

    await page.keyboard.press("Escape")
    await page.evaluate("location.hash = '#/workers'")
    await expect(page.locator("h1")).to_have_text("Workers")
    await expect(page.get_by_role("dialog").locator("textarea")).to_have_value("{typed")
    await button(page, "Cancel").click()
    await expect(page.locator("dialog")).to_have_count(0)


async def test_shared_queue_is_charted_whole_and_a_handler_says_which_neighbour_stops_it(
    page, make_trial, redis_url, serve
):
    trial, names = make_trial(redis_url), ("first", "second")
    await trial.services.broker.declare(Subscription("shared", names))
    for name in names:
        trial.app.handler(name, name=name, queue="shared")(lambda payload: None)
    for topic in *names, "second":
        await trial.app.publish(topic, {})
    await page.goto((await serve(trial)).url)
    await expect(page.locator(".legend", has_text="in the broker")).to_have_text("3 in the broker")
    await button(page, "Pause first").click()
    await expect(row(page, "second")).to_contain_text("its queue with first, which is paused")
    await button(page, "Resume first").click()
    await expect(row(page, "second")).not_to_contain_text("stopped")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("broker_url", "store_url"), [("rabbitmq", "postgres"), ("redis", "redis")], indirect=True
)
async def test_killed_worker_is_late_and_then_gone_and_its_claims_are_told_apart(
    page, broker_url, store_url, processes, tmp_path, serve
):
    errands = Errands(processes, tmp_path, broker_url, store_url)
    options = "--lease", "15", "--concurrency", "1"
    victim = errands.run(*options, "--only", "errand")
    survivor = errands.run(*options, "--only", "chore")
    async with errands.app:
        for number in range(2):
            await errands.send("wait", f"m{number}")
    await page.goto((await serve(SimpleNamespace(services=errands))).url)
    cell = row(page, "errand").locator
    await expect(cell("[data-label=Running]")).to_have_text("1", timeout=90_000)
    await expect(cell("[data-label=Claimed]")).to_have_text("1")
    await expect(page.locator("#workers-count")).to_have_text("2")

    victim.kill()
    await expect(cell(".badge")).to_have_text("worker late")
    await expect(page.locator("#banners")).to_contain_text(f"pid {victim.pid}")
    await expect(cell("[data-label=Claimed]")).to_contain_text("2 orphaned")
    await expect(cell("[data-label=Running]")).to_have_text("0")
    await page.get_by_role("link", name="Workers").click()
    gone = page.locator("tr", has_text=f"pid {victim.pid}")
    await expect(gone).to_contain_text(re.compile("gone.*2 of errand"))

    survivor.kill()  # so nobody is left to declare it dead
    await expect(page.locator("tr", has_text=f"pid {survivor.pid}")).to_contain_text("overdue")
    await expect(page.locator("#banners")).to_contain_text(f"pid {survivor.pid}")


@pytest.mark.slow
async def test_worker_whose_event_loop_is_blocked_is_a_banner(page, processes, tmp_path, serve):
    errands = Errands(processes, tmp_path)
    async with errands.app:
        await errands.send("block")
    worker = errands.run()
    await page.goto((await serve(SimpleNamespace(services=errands))).url)
    banner = re.compile(rf"pid {worker.pid} .* is blocked.* at .*errands.py:\d+ for \d+ s")
    await expect(page.locator("#banners")).to_contain_text(banner, timeout=60_000)
