"""The Messages view, and steering a message from its own page."""

from playwright.async_api import expect

from tests.dashboard.test_page import MARKUP, button, confirm
from tests.operations.test_steering import Stuck, _brisk, dead  # noqa: F401


async def test_operator_finds_a_stuck_message_sees_its_stack_and_aborts_it(page, make_trial, serve):
    trial = make_trial()
    stuck = Stuck(trial, MARKUP, failing=["a", "b", "other"])
    async with trial.app, trial.running():
        await stuck.send("a", "b", "other", MARKUP)
        await stuck.until(a="waiting", b="waiting", other="waiting", **{MARKUP: "running"})
        await page.goto((await serve(trial)).url)
        await page.get_by_role("link", name="Messages").click()
        await expect(page.locator("tbody tr")).to_have_count(4)

        stuck.failing.clear()
        await button(page, "Retry a in book").click()
        await page.get_by_label("Error contains").fill("With b ")
        await button(page, "Filter").click()
        await expect(page.locator("tbody tr")).to_have_count(1)
        await button(page, "Retry the waiting").click()
        await expect(page.get_by_role("dialog")).to_contain_text("Retry 1 waiting message now?")
        await expect(page.get_by_role("dialog")).to_contain_text("With b")
        await confirm(page, "Retry")
        await stuck.until(other="waiting", **{MARKUP: "running"})

        await page.get_by_role("link", name="Clear").click()
        await page.get_by_role("link", name=MARKUP).click()
        await expect(page.get_by_label("Stack")).to_contain_text("await asyncio.Event().wait()")
        await button(page, f"Abort {MARKUP} in book").click()
        await expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
        await confirm(page, "Abort")
        await expect(page.get_by_role("link", name="Open the dead letter")).to_be_visible()
    assert (await dead(trial), await trial.ledger()) == ({MARKUP: "aborted"}, ["a", "b"])


async def test_change_must_name_what_it_means(shop, serve):
    dashboard = await serve(shop.trial)
    await dashboard.post("retry", 400)
    await dashboard.post("retry", 400, reason="failed")
    await dashboard.post("abort", 400, id="a message's own id may stand for several records")
    await dashboard.get("messages", 400, state="dead")
    await dashboard.get("messages", 400, limit=10**6)
