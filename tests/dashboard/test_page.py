"""The page in a headless browser."""

import re

from playwright.async_api import expect

from semel import Reject
from semel.brokers.contract import RawMessage
from tests.operations.shop import Shop, send
from tests.operations.test_steps import changed
from tests.waiting import eventually

MARKUP = "<img src=x onerror=alert(1)> & #?/ é"


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


async def confirm(page, verb):
    await button(page.get_by_role("dialog"), verb).click()
    await expect(page.locator("dialog")).to_have_count(0)


async def test_token_lets_an_operator_pause_and_resume_and_see_throughput(page, shop, serve):
    shop.error = None
    async with shop.trial.running():
        await page.goto((await serve(shop.trial, token="right")).url)
        for token, answer in (("wrong", "That token is wrong."), ("right", "Backlog")):
            await page.get_by_label("Token").fill(token)
            await page.keyboard.press("Enter")
            await expect(page.locator("main")).to_contain_text(answer)

        await button(page, "Pause book").press("Enter")
        await expect(page.locator("tbody .badge")).to_have_text("paused")
        assert (await shop.trial.store.flow_control.read())[0]["book"].paused
        await page.keyboard.press("Tab")
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody .badge")).to_have_text("active")

        async def shows_throughput():
            await shop.app.publish("orders", {})
            return re.search("[1-9]", await page.locator(".legend.good").inner_text())

        await eventually(shows_throughput)
        await page.get_by_role("link", name="Workers").click()
        await expect(page.locator("td[data-label=Done]")).to_have_text(re.compile("[1-9]"))


async def test_dead_letter_stays_text_and_keeps_its_numbers_through_an_edit(page, shop, serve):
    numbers = '"big": 123456789012345678901234567890, "exact": 0.10000000000000000001'
    shop.error = Reject(MARKUP)
    body = f'{{{numbers}, "note": "{MARKUP}"}}'.encode()
    await shop.send_raw_messages(RawMessage("orders", body, MARKUP, headers={MARKUP: MARKUP}))
    await page.goto((await serve(shop.trial)).url)
    await page.get_by_label("Message id").fill(MARKUP)
    await page.keyboard.press("Enter")
    await page.get_by_role("link", name="Open the dead letter").click()
    await expect(page.locator("h1")).to_have_text(f"Dead letter {MARKUP}")
    await expect(page.get_by_label("Payload")).to_contain_text(numbers)
    await expect(page.get_by_label("Traceback")).to_contain_text(MARKUP)
    await expect(page.locator("main img")).to_have_count(0)

    await button(page, "Edit").click()
    editor = page.locator("textarea")
    text = await editor.input_value()
    await editor.fill(text + "}")
    await button(page, "Save").click()
    await expect(page.get_by_role("dialog")).to_contain_text("not JSON")
    await editor.fill(text.replace(MARKUP, "fixed"))
    await confirm(page, "Save")
    assert (await shop.dead_letters.show(MARKUP)).body == (
        f'{{{numbers}, "note": "fixed"}}'.replace(" ", "").encode()
    )
    await button(page, "Replay").click()
    await confirm(page, "Replay")
    await expect(page.locator("h2 .badge")).to_have_text("waiting")  # back at the search
    assert await shop.fix() == [MARKUP]


async def test_dead_letters_are_paged_filtered_and_changed_in_bulk(page, shop, serve):
    await shop.stock(60)
    await shop.send("m")
    await shop.send_raw_messages(RawMessage("orders", b"{}", "m"))
    await page.set_viewport_size({"width": 375, "height": 700})
    await page.goto((await serve(shop.trial)).url + "/#/letters")
    await button(page, "Next").click()
    await expect(page.locator("main")).to_contain_text(re.compile(r"51.62 of 62"))
    assert await page.evaluate("document.documentElement.scrollWidth") == 375

    await button(page, "Discard").first.click()
    await page.keyboard.press("Enter")  # Cancel has the focus
    await expect(page.locator("dialog")).to_have_count(0)
    assert len(await shop.dead()) == 62
    await button(page, "Discard").first.click()
    await confirm(page, "Discard")
    await expect(button(page, "Replay all 2")).to_be_visible()

    await page.get_by_role("combobox", name="Reason").select_option("conflict")
    await expect(button(page, "Replay these 1")).to_be_visible()
    await page.get_by_role("link", name="m", exact=True).click()
    await expect(page.locator("h1")).to_have_text("Dead letter m")
    await button(page, "Replay").click()
    await button(page.get_by_role("dialog"), "Replay").click()
    await expect(page.get_by_role("dialog")).to_contain_text("it would conflict again")
    await page.get_by_label("Replay as id").fill("m-2")
    await confirm(page, "Replay")
    await page.get_by_role("link", name="Clear the filters").click()
    await button(page, "Replay all 1").click()
    await confirm(page, "Replay")
    assert await shop.fix() == ["m", "m-2"]


async def test_steps_are_resolved_in_each_of_the_three_ways(page, make_trial, serve):
    till = await changed(trial := make_trial())
    till.answer = TimeoutError()
    await send(trial, RawMessage("orders", b"{}", "applied"), RawMessage("orders", b"{}", "lost"))
    await page.goto((await serve(trial)).url + "/#/steps")
    for id, verdict in {
        "m": "Keep the logged",
        "lost": "It had no effect",
        "applied": None,
    }.items():
        row = page.locator("tr", has=page.get_by_role("link", name=id, exact=True))
        await button(row, "Resolve").click()
        if verdict:
            await page.get_by_label(verdict).check()
        else:
            await page.get_by_role("textbox", name="Result").fill('"by hand"')
        await confirm(page, "Resolve and replay")
        await expect(row).to_have_count(0)
    await expect(page.locator("main")).to_contain_text("No steps to resolve")
    till.answer = "again"
    await trial.drain()
    assert await trial.ledger() == ["again", "by hand", "logged"]


async def test_outage_is_a_banner_and_the_view_recovers(page, make_trial, redis_url, proxy, serve):
    link = proxy(redis_url)
    await page.goto((await serve(Shop(make_trial(store=link.url)).trial)).url)
    await expect(page.locator("tbody .badge")).to_have_text("no worker")
    link.down()
    await expect(page.locator("#banners")).to_contain_text("The store is down")
    await page.get_by_role("link", name="Outbox").click()
    await expect(page.locator("main")).to_contain_text("This could not be loaded")
    link.up()
    await expect(page.locator("main")).to_contain_text("The outbox is empty")
    await expect(page.locator("#banners")).to_be_empty()


async def test_schedules_and_timers_are_shown(page, make_trial, serve):
    trial = make_trial()
    trial.app.schedule("0 3 1 1 *", name="yearly")(lambda tick: None)

    @trial.app.handler("t")
    async def wait(payload, ctx):
        ctx.publish("t", {}, id="timeout-1", delay=3600)

    await trial.app.publish("t", {})
    await trial.drain(due_only=True)
    await page.goto((await serve(trial)).url)
    await expect(page.locator("tr", has_text="0 3 1 1 * (UTC)")).to_contain_text("in ")
    await page.get_by_role("link", name="1 timer pending").click()
    await expect(page.locator("tr", has_text="timeout-1")).to_contain_text("timer")
