"""What the commands print about new ids and steps, and what a repeated export keeps."""

# ruff: noqa: F811
from semel.brokers.contract import RawMessage
from tests.cli.test_operating import semel, shop  # noqa: F401
from tests.operations.test_steps import Till, changed


async def test_inspect_names_the_new_id(shop, semel):
    shop.error = None
    await shop.send_raw_messages(
        RawMessage("orders", b"1", "c-1"), RawMessage("orders", b"2", "c-1")
    )
    await semel("dlq", "replay", "c-1", "--as-id", "c-1", code=1)
    await semel("dlq", "replay", "c-1", "--as-id", "c-1b")
    assert "replayed as: c-1b" in (await semel("inspect", "c-1")).out


async def test_fractions_are_shown_as_they_were_written(shop, semel):
    till = Till(shop.trial)
    till.error = ValueError()
    await shop.send_raw_messages(RawMessage("orders", b'{"sum": 1.2345678901234567890}', "m"))
    await semel("steps", "resolve", "m", "charge", "--result", "[10.10]")
    await shop.trial.drain()
    show = "dlq", "show", "m", "--handler", "pay"
    for form in ([], ["--json"]):
        for command in (show, ("inspect", "m"), ("steps", "list", "m")):
            assert "10.10" in (await semel(*command, *form, parse=False)).out
        assert "1.2345678901234567890" in (await semel(*show, *form, parse=False)).out
    [pay] = await shop.dead_letters.list(handler="pay")
    assert (await shop.dead_letters.show(pay.id)).steps[1].result == [10.1]


async def test_call_with_a_new_input_is_not_made_without_naming_the_earlier_one(shop, semel):
    shop.error = None
    await changed(shop.trial)
    key = (await shop.dead_letters.show("m")).steps[1].key
    assert key in (await semel("steps", "resolve", "m", "charge", "--not-applied")).err


async def test_repeated_export_keeps_the_only_copy_of_what_was_discarded(shop, semel, tmp_path):
    await shop.send("a", "b")
    file, backup = tmp_path / "dead.jsonl", tmp_path / "dead.jsonl.~1~"
    for _ in range(2):
        await semel("dlq", "export", "-o", file)
    whole = file.read_text()
    assert not backup.exists()
    await semel("dlq", "discard", "a", "--yes")
    assert str(backup) in (await semel("dlq", "export", "-o", file)).err
    assert (backup.read_text(), file.read_text().count("\n")) == (whole, 1)
