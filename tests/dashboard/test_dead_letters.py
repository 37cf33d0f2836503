"""Dead letters and steps in a headless browser."""

import re

from playwright.async_api import expect

from semel.brokers.contract import RawMessage
from tests.dashboard.test_page import button, confirm
from tests.operations.shop import dead_letter, send
from tests.operations.test_groups import failed
from tests.operations.test_steps import Till, in_doubt, misfit

STALE = "has changed since you opened it"


async def refused(page, verb, text):
    dialog = page.get_by_role("dialog")
    await button(dialog, verb).click()
    await expect(dialog.get_by_role("alert")).to_contain_text(text)


async def cancel(page):
    await confirm(page, "Cancel")


async def search(page, text):
    await page.get_by_label("Message id").fill(text)
    await page.keyboard.press("Enter")


async def test_change_to_a_dead_letter_that_another_has_edited_is_refused(page, shop, serve):
    await shop.send("m")
    await page.goto((await serve(shop.trial)).url + "/#/letter?id=m")
    for verb, opener in {"Save": "Edit", "Replay": "Replay", "Discard": "Discard"}.items():
        await button(page, opener).click()
        await expect(page.get_by_role("dialog")).to_contain_text("MessagemHandlerbook")
        await shop.dead_letters.edit("m", {"before": verb})
        if verb == "Save":
            await page.locator("textarea").fill('{"mine": 1}')
        await refused(page, verb, STALE)
        if verb == "Save":
            await expect(page.locator("textarea")).to_have_value('{"mine": 1}')
        await expect(page.locator("main")).to_contain_text(f'"before": "{verb}"')
        await cancel(page)
    assert (await shop.dead_letters.show("m")).payload == {"before": "Discard"}
    await shop.dead_letters.edit("m", {"last": 1})
    await button(page, "Refresh").click()
    await expect(page.get_by_label("Payload")).to_contain_text('"last": 1')


async def test_step_that_another_has_resolved_is_not_called_a_third_time(page, make_trial, serve):
    till = Till(trial := make_trial())
    await till.order()
    url = (await serve(trial)).url
    for calls, view in enumerate(("steps", "letter?id=m", "message?id=m"), 2):
        await page.goto(f"{url}/#/{view}")
        await expect(page.locator("h1")).to_contain_text(re.compile(view.partition("?")[0], re.I))
        await button(page, "Resolve").click()
        await trial.app.dead_letters.resolve("m", "charge", not_applied=True)
        await trial.drain()
        await page.get_by_label("It had no effect").check()
        await refused(page, "Resolve and replay", STALE)
        await cancel(page)
        await trial.drain()
        assert till.calls == calls

    await trial.app.dead_letters.discard("m")
    await search(page, " m ")
    await expect(page.locator("h2 .badge")).to_have_text("discarded")
    await expect(page.locator("h2 .good")).to_have_count(0)
    await expect(page.locator("main")).to_contain_text("charge")
    await expect(button(page, "Resolve")).to_have_count(0)


async def test_result_that_does_not_fit_is_refused_with_the_reason(page, make_trial, serve):
    await in_doubt(trial := make_trial())
    await page.goto((await serve(trial)).url + "/#/steps")
    await button(page, "Resolve").click()
    await page.get_by_role("textbox", name="Result").fill('{"id": 5}')
    await refused(page, "Resolve and replay", "Expected str, got int")
    await expect(page.locator(".fault code").first).to_have_text("str")
    await page.get_by_role("textbox", name="Result").fill('{"id": "a `b` c"}')
    await confirm(page, "Resolve and replay")
    await search(page, "m")
    await expect(page.locator("td[data-label=Result]")).to_contain_text("a `b` c")
    await trial.drain()
    assert await trial.ledger() == ["a `b` c"]


async def test_logged_result_that_does_not_fit_is_not_called_another_input(page, make_trial, serve):
    misfit(trial := make_trial())
    await send(trial, RawMessage("orders", b"{}", "m"))
    await page.goto((await serve(trial)).url + "/#/steps")
    await button(page, "Resolve").click()
    await expect(page.get_by_role("dialog")).to_contain_text("does not fit returns=")
    await expect(page.get_by_role("radio")).to_have_count(1)


async def test_page_and_filter_outlast_a_look_at_one_dead_letter(page, shop, serve):
    await shop.stock(252)
    await shop.send("rejected")
    await page.goto((await serve(shop.trial)).url + "/#/letters")
    await page.get_by_label("Error contains").fill("bang")
    await page.keyboard.press("Enter")
    await expect(page.locator(".empty")).to_contain_text("must be a part of the last error")
    await page.get_by_label("Error contains").fill(" BOOM ")
    await page.keyboard.press("Enter")

    async def shows(first, last, count):
        await expect(page.locator("main")).to_contain_text(re.compile(f"{first}.{last} of {count}"))
        await expect(button(page, f"Discard these {count}")).to_be_visible()

    for first in range(1, 250, 50):
        await shows(first, first + 49, 252)
        await button(page, "Next").click()
    row = page.locator("td[data-label=Message] a").first
    for leave in page.get_by_role("link", name="Back").click, page.go_back, page.reload:
        await shows(251, 252, 252)
        if leave != page.reload:
            await row.click()
            await expect(button(page, "Edit")).to_be_visible()
        await leave()
    for left, span in (251, (251, 251)), (250, (201, 250)):
        await row.click()
        await expect(button(page, "Edit")).to_be_visible()
        await button(page, "Replay").click()
        await confirm(page, "Replay")
        await shows(*span, left)
    await button(page, "Previous").click()
    await shows(151, 200, 250)


async def test_bulk_change_names_all_that_it_takes_and_warns_if_that_has_gone(
    page, make_trial, serve
):
    await failed(trial := make_trial())
    await page.goto((await serve(trial)).url + "/#/letters?since=1h&topic=orders&error=lookup")
    dialog = page.get_by_role("dialog")
    await button(page, "Discard these 5").click()
    await expect(dialog).to_contain_text(
        re.compile(r"Handlerbook.*orders.*lookup.*Died after.*\(last hour\)Died before")
    )
    await cancel(page)

    await page.get_by_role("link", name="no customer abe").first.click()
    await button(page, "Discard these 3").click()
    await expect(dialog).to_contain_text(re.compile(r"LookupError at test_groups.py:\d+ in book"))
    await trial.app.dead_letters.discard("ann", "abe", "amy")
    await confirm(page, "Discard")
    await expect(page.locator(".toast.warn")).to_contain_text("Nothing was discarded")
    await expect(page.locator(".toast.good")).to_have_count(0)
    assert len(await trial.dead_letters()) == 3


async def test_force_is_offered_only_if_a_dead_letter_is_partial(page, shop, serve):
    store, raw = await shop.services.migrated_store(), RawMessage("orders", b"{}", "m")
    await store.dead_letters.add([dead_letter(raw, f"handler{n}") for n in range(60)])
    await page.goto((await serve(shop.trial)).url + "/#/letters")
    for count, offers in (60, 0), (61, 1):
        await button(page, f"Replay all {count}").click()
        await expect(page.get_by_role("dialog")).to_be_visible()
        await expect(page.get_by_label("Force partial")).to_have_count(offers)
        await cancel(page)
        await store.dead_letters.add([dead_letter(raw, reason="partial")])
        await button(page, "Refresh").click()
