"""The Messages view, and steering a message from its own page."""

import re
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from tests.cli.errands import Errands, began
from tests.dashboard.test_page import MARKUP, button, confirm
from tests.operations.test_steering import Stuck, _brisk, dead  # noqa: F401


async def test_operator_finds_a_stuck_message_sees_its_stack_and_aborts_it(page, make_trial, serve):
    trial = make_trial()
    stuck = Stuck(trial, MARKUP, failing=["a", "b", "other"])
    async with trial.app, trial.running():
        await stuck.send("a", "b", "other", MARKUP)
        await stuck.until(a="waiting", b="waiting", other="waiting", **{MARKUP: "running"})
        await page.goto((await serve(trial)).url)
        await page.locator("td[data-label=Waiting] a").click()
        await expect(page.locator("tbody tr")).to_have_count(3)
        await page.get_by_role("link", name="Messages").click()
        await expect(page.locator("tbody tr")).to_have_count(4)

        stuck.failing.clear()
        await button(page, "Retry a in book").click()
        await expect(page.locator("#toasts")).to_contain_text("Made 1 message due now")
        await expect(page.locator("main")).to_have_attribute("aria-busy", "false")
        await page.get_by_label("Error contains").fill("With b ")
        await page.get_by_role("combobox", name="Since").select_option("1h")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await button(page, "Retry waiting messages").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Retry 1 waiting message now?")
        await expect(page.get_by_role("dialog")).to_contain_text(re.compile("With b.*last hour"))
        await confirm(page, "Retry")
        await stuck.until(other="waiting", **{MARKUP: "running"})

        await page.get_by_role("link", name="Clear", exact=True).click()
        await page.get_by_role("link", name=MARKUP).click()
        await expect(page.get_by_label("Stack")).to_contain_text("await asyncio.Event().wait()")
        await button(page, f"Abort {MARKUP} in book").click()
        await expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
        await confirm(page, "Abort")
        await expect(page.get_by_role("link", name="Open the dead letter")).to_be_visible()
    assert (await dead(trial), await trial.ledger()) == ({MARKUP: "aborted"}, ["a", "b"])


@pytest.mark.slow
async def test_message_of_a_real_worker_on_rabbitmq_is_aborted_edited_and_replayed(
    page, rabbitmq_url, postgres_url, processes, tmp_path, serve
):
    errands = Errands(processes, tmp_path, rabbitmq_url, postgres_url)
    worker = errands.run()
    await worker.logged("is running")
    async with errands.app:
        await errands.send("wait")
    await began(worker)
    await page.goto((await serve(SimpleNamespace(services=errands))).url + "/#/messages")
    await page.get_by_role("link", name="m", exact=True).click()
    await expect(page.get_by_label("Stack")).to_contain_text("errands.py")
    await button(page, "Abort m in errand").click()
    await confirm(page, "Abort")

    await page.get_by_role("link", name="Open the dead letter").click()
    await button(page, "Edit").click()
    await page.locator("textarea").fill('{"do": "publish"}')
    await confirm(page, "Save")
    await expect(page.get_by_label("Payload")).to_contain_text("publish")
    await button(page, "Replay").click()
    await confirm(page, "Replay")
    await page.get_by_role("link", name="Outbox").click()
    await expect(page.locator("td[data-label=Error]")).to_contain_text("nowhere")
    assert worker.output.count("finished m") == 1


async def test_change_must_name_what_it_means(shop, serve):
    dashboard = await serve(shop.trial)
    await dashboard.post("retry", 400)
    await dashboard.post("retry", 400, reason="failed")
    await dashboard.post("abort", 400, id="a message's own id may stand for several records")
    await dashboard.get("messages", 400, state="dead")
    await dashboard.get("messages", 400, limit=10**6)
