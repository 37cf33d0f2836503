"""Rewinding and erasing in a browser."""

from playwright.async_api import expect

from tests.dashboard.test_page import MARKUP, button, confirm
from tests.operations.shop import Shop


async def test_an_operator_rewinds_and_erases_after_seeing_what_will_happen(
    page, make_trial, redis_url, serve
):
    shop, urls = Shop(make_trial(redis_url)), []
    await shop.send(f"dead {MARKUP}")
    shop.error = None
    await shop.send(f"done {MARKUP}")
    page.on("request", lambda request: urls.append(request.url))
    await page.goto((await serve(shop.trial)).url)
    await page.get_by_role("link", name="Data").click()
    dialog = page.get_by_role("dialog")

    await page.get_by_label("Handler").select_option("book")
    await page.get_by_label("To", exact=True).fill("yesterday")
    await button(page, "Preview rewind").click()
    await expect(page.locator(".fault")).to_contain_text("is not a time")
    await page.get_by_label("To", exact=True).fill("1h")
    await button(page, "Preview rewind").click()
    await expect(dialog).to_contain_text("runs again for 1 done message")
    assert len(await shop.fix()) == 1
    await confirm(page, "Rewind")
    assert len(await shop.fix()) == 2

    await page.get_by_label("Text to look for").fill(MARKUP)
    await button(page, "Preview erasure").click()
    await expect(dialog).to_contain_text(MARKUP)
    await expect(dialog).to_contain_text("leaves 1 unfinished message")
    await confirm(page, "Erase")
    await expect(page.locator("main")).to_contain_text("The text remains in 1 message")
    await page.get_by_label("Messages that may still run").select_option("discard")
    await button(page, "Preview erasure").click()
    await expect(dialog).to_contain_text("discards 1 unfinished message")
    assert len(await shop.dead()) == 1
    await confirm(page, "Erase")
    assert await shop.dead() == []
    await button(page, "Preview erasure").click()
    await confirm(page, "Erase")
    await expect(page.locator(".toast.warn").last).to_contain_text("of 0 finished messages.")
    assert [url for url in [*urls, page.url] if "onerror" in url] == []
