"""The operator's commands: what they print and ask, and how they exit."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE
from types import SimpleNamespace
from uuid import uuid4

import orjson
import pytest

from semel import Context, Reject
from semel.brokers.contract import RawMessage
from semel.cli import main
from tests.operations.shop import Shop, dead_letter
from tests.operations.test_steps import in_doubt
from tests.waiting import eventually

HOSTILE = "[bold]x[/] \x1b[2J\x9b\r\nnext"


@pytest.fixture
def shop(make_trial):
    return Shop(make_trial())


@pytest.fixture
def semel(shop, monkeypatch, capfd):
    """Runs a command on the shop, in this process, and checks its exit code."""
    monkeypatch.setitem(sys.modules, "operated", SimpleNamespace(app=shop.app))
    monkeypatch.setenv("SEMEL_APP", "operated")
    monkeypatch.setenv("COLUMNS", "80")

    def exit_code():
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or 0

    async def run(*arguments, code=0, parse=True):
        monkeypatch.setattr(sys, "argv", ["semel", *map(str, arguments)])
        capfd.readouterr()
        actual = await asyncio.to_thread(exit_code)
        printed = capfd.readouterr()
        assert actual == code, printed
        return orjson.loads(printed.out) if parse and "--json" in arguments else printed

    return run


async def test_list_fits_80_columns_with_whole_ids(shop, semel):
    shop.error = Reject("a long explanation " * 20)
    await shop.send(id := str(uuid4()))
    [listed] = await semel("dlq", "list", "--json")
    assert {"handler", "topic", "reason", "error", "attempts"} < listed.keys()
    for command in (["dlq", "list"], ["inspect", id], ["dlq", "summary"], ["status"]):
        assert max(map(len, (await semel(*command)).out.splitlines())) <= 80
    assert {listed["id"], id} < set((await semel("dlq", "list")).out.split())


async def test_list_says_when_there_is_more(shop, semel):
    await semel("setup")
    assert await semel("dlq", "list", "--json") == []
    await shop.stock(51)
    cut, everything = await semel("dlq", "list"), await semel("dlq", "list", "--all")
    assert (cut.out.count("failed"), everything.out.count("failed")) == (50, 51)
    assert "more than these 50" in cut.err
    assert everything.err == (await semel("dlq", "list", "--limit", 51)).err == ""
    assert len(await semel("dlq", "list", "--json")) == 51


async def test_mistyped_handler_does_not_pass_for_good_news(shop, semel):
    await shop.send("m")
    await shop.trial.store.dead_letters.add(
        [dead_letter(RawMessage("orders", b"{}", "old"), handler="retired")]
    )
    for command in (["dlq", "summary"], ["dlq", "replay"], ["dlq", "export"], ["steps", "list"]):
        refusal = await semel(*command, "--handler", "boko", code=2)
        assert "Choose from book, retired." in refusal.err
    assert len(await semel("dlq", "list", "--handler", "retired", "--json")) == 1
    assert (await semel("dlq", "list", "--topic", "order")).out == "No dead letter matches.\n"


async def test_app_may_be_named_after_any_word(shop, semel, monkeypatch):
    monkeypatch.setenv("SEMEL_APP", "nowhere")
    await shop.send("m")
    for place in range(3):
        words = ["dlq", "list"]
        words[place:place] = ["--app", "operated"]
        assert len(await semel(*words, "--json")) == 1


async def test_message_cannot_steer_the_terminal(shop, semel):
    shop.error = ValueError(HOSTILE)
    headers = {HOSTILE: HOSTILE}
    await shop.send_raw_messages(
        RawMessage("orders", HOSTILE.encode(), HOSTILE, "text/plain", None, headers)
    )
    for command in (
        ["dlq", "list"],
        ["dlq", "summary"],
        ["dlq", "show", HOSTILE],
        ["inspect", HOSTILE],
    ):
        text = (await semel(*command)).out
        assert "[bold]x[/]" in text
        assert text.replace("\n", "").isprintable()
    assert (await semel("dlq", "show", HOSTILE, "--json"))["payload"] == HOSTILE


async def test_show_prints_binary_bodies_and_large_integers(shop, semel):
    await shop.send_raw_messages(
        RawMessage("orders", b"\xff\x1bhi", "raw"), RawMessage("orders", b"%d" % 2**70, "big")
    )
    assert "ff 1b 68 69" in (await semel("dlq", "show", "raw")).out
    assert (await semel("dlq", "show", "raw", "--json"))["body"] == {"$base64": "/xtoaQ=="}
    shown = (await semel("dlq", "show", "big")).out
    assert str(2**70) in shown
    assert "Traceback" in shown


async def test_show_prints_numbers_as_they_were_sent(shop, semel):
    numbers = ["10.10", "0.1000000000000000055", "1e2", "12345678901234567890.12"]
    await shop.send_raw_messages(RawMessage("orders", f"\ufeff[{','.join(numbers)}]".encode(), "m"))
    for form in ([], ["--json"]):
        shown = (await semel("dlq", "show", "m", *form, parse=False)).out
        assert set(numbers) < set(shown.replace(",", "").split())


async def test_replay_needs_a_choice_and_says_what_it_skipped(shop, semel):
    await shop.send("m")
    await shop.send_raw_messages(RawMessage("orders", b"{}", "m"))
    assert "--all" in (await semel("dlq", "replay", code=2)).err
    assert "Would replay 1 dead letter." in (await semel("dlq", "replay", "--all", "--dry-run")).out
    bulk = await semel("dlq", "replay", "--since", "1h")
    assert bulk.out == "Replayed 1 dead letter.\n" and "steps list" not in bulk.err
    assert "Skipped 1: it would conflict again" in bulk.err
    await semel("dlq", "replay", "m", code=1)
    await semel("dlq", "replay", "m", "--as-id", "m-2")
    assert await shop.fix() == ["m", "m-2"]


async def test_edit_takes_a_payload_a_file_or_an_editor(shop, semel, tmp_path, monkeypatch):
    async def payload():
        return (await shop.dead_letters.show("m")).payload

    await shop.send("m")
    await semel("dlq", "edit", "m", "--payload", '{"by": "option"}')
    assert "not JSON" in (await semel("dlq", "edit", "m", "--payload", "{", code=2)).err
    assert await payload() == {"by": "option"}
    (file := tmp_path / "new.json").write_bytes(b'\xef\xbb\xbf{\r\n"by": "file"}\r\n')
    await semel("dlq", "edit", "m", "--file", file)
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.setenv("EDITOR", """sh -c 'text=$(sed s/file/editor/ "$0"); echo "$text" >"$0"'""")
    await semel("dlq", "edit", "m")
    assert "Nothing was changed" in (await semel("dlq", "edit", "m")).out
    monkeypatch.setenv("EDITOR", """sh -c 'echo 1 >"$0"; exit 1'""")
    await semel("dlq", "edit", "m", code=1)
    monkeypatch.setenv("EDITOR", """sh -c 'echo "{ hours of work" >"$0"'""")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    refusal = await semel("dlq", "edit", "m", code=2)
    [draft] = tmp_path.glob("semel-*.json")
    assert str(draft) in refusal.err
    assert await payload() == {"by": "editor"}


async def test_export_and_import_say_what_they_did(shop, semel, tmp_path):
    await shop.send("a", "b")
    await semel("dlq", "export", "-o", file := tmp_path / "letters.jsonl")
    await semel("dlq", "export", "typo", "-o", file, code=1)
    assert (await semel("dlq", "export")).out == file.read_text()
    await semel("dlq", "discard", "a", "--yes")
    assert (await semel("dlq", "import", file)).out == "Added 1 dead letter, skipped 1.\n"
    assert "readable file" in (await semel("dlq", "import", tmp_path, code=2)).err
    assert "writable file" in (await semel("dlq", "export", "-o", tmp_path, code=2)).err
    await semel("dlq", "import", code=2)


async def test_discard_deletes_only_what_was_agreed_to(shop, tmp_path, sqlite_url):
    (tmp_path / "bare.py").write_text("from semel import App\napp = App('shop')")

    async def asked():
        command = sys.executable, "-m", "semel", "dlq", "discard", "--all", "-A", "bare"
        environment = os.environ | {"SEMEL_STORE": sqlite_url}
        process = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, stderr=PIPE, cwd=tmp_path, env=environment
        )
        assert b"Discard 1 dead letter" in await process.stderr.readuntil(b"[y/N]")
        return process

    await shop.send("seen")
    for answer, code in [(b"\n", 1), (b"", 2)]:
        process = await asked()
        process.stdin.write(answer)
        process.stdin.close()
        await process.communicate()
        assert process.returncode == code
    process = await asked()
    await shop.send("unseen")
    await process.communicate(b"y\n")
    assert await shop.dead() == ["unseen"]


async def test_step_is_listed_and_resolved(shop, semel):
    @shop.app.handler("orders")
    async def pay(order, ctx: Context):
        shop.trial.book(ctx, await ctx.step("charge", lambda key: 1 / 0))

    await shop.send("m")
    [step] = await semel("steps", "list", "--json")
    assert (step["message_id"], step["name"], step["state"]) == ("m", "charge", "unknown")
    for command in (["steps", "list"], ["inspect", "m"], ["dlq", "show", step["id"]]):
        assert step["key"] in (await semel(*command)).out
    await semel("steps", "resolve", "m", "charge", "--keep", "--not-applied", code=2)
    await semel("steps", "resolve", "m", "charge", "--result", '"ch_1"')
    assert await shop.fix() == ["ch_1"]


async def test_outbox_is_listed_and_discarded_by_choice(shop, semel):
    @shop.app.handler("orders")
    async def tell(order, ctx: Context):
        ctx.publish("nowhere", {}, id="refused")
        for id in ("2", "b", "c"):
            ctx.publish(f"later.{id}", {}, id=id, delay=3600)

    async def left():
        return [one["message_id"] for one in await semel("outbox", "list", "--json")]

    async def is_refused():
        return (await shop.trial.store.outbox.counts()).refused

    async with shop.trial.running():
        await shop.app.publish("orders", {}, id="m")
        await eventually(is_refused)
    assert "no queue is bound" in (await semel("outbox", "list", "--refused")).out
    assert "4 messages, 1 refused" in (await semel("status")).out
    assert len(await semel("doctor", "--json", code=1)) == 2
    await semel("outbox", "discard", "--yes", code=2)
    await semel("outbox", "discard", "b", "typo", "--yes", code=1)
    await semel("outbox", "discard", "--refused", "--yes")
    assert await left() == ["2", "b", "c"]
    await semel("outbox", "discard", "--topic", "later.c", "--yes")
    await semel("outbox", "discard", "b", "--yes")
    assert await left() == ["2"]
    await semel("outbox", "discard", "--all", "--yes")
    assert (await semel("doctor")).out == "No problems found.\n"


async def test_unknown_message_is_reported(semel):
    await semel("setup")
    assert await semel("inspect", "nobody", "--json", code=1) == []


async def test_retire_says_what_it_kept(shop, semel, make_trial):
    await shop.send("m")
    sys.modules["operated"].app = make_trial().app
    assert "No longer in the app: book" in (await semel("status")).out
    assert "--force" in (await semel("retire", "book", code=1)).err
    assert "Kept 1 dead letter" in (await semel("retire", "book", "--force")).out


async def test_group_and_version_that_are_printed_can_be_given_back(shop, semel):
    await shop.send("a", "b")
    [group] = await semel("dlq", "summary", "--json")
    assert group["id"] in (await semel("dlq", "summary")).out
    assert "case-sensitive" in (await semel("dlq", "list", "--error", "CLOSED")).out
    seen = "a", "--if-version", (await semel("dlq", "show", "a", "--json"))["version"]
    await semel("dlq", "edit", *seen, "--payload", "1")
    for command in (["edit", "--payload", "2"], ["replay"], ["discard", "--yes"]):
        assert "changed since you opened it" in (await semel("dlq", *command, *seen, code=1)).err
    assert "Replayed 2" in (await semel("dlq", "replay", "--group", group["id"])).out


async def test_resolve_refuses_a_wrong_result_and_an_old_version(make_trial, semel, monkeypatch):
    await in_doubt(trial := make_trial())
    monkeypatch.setitem(sys.modules, "operated", SimpleNamespace(app=trial.app))
    assert "semel steps list" in (await semel("dlq", "replay", "m")).err
    await trial.drain()
    [step] = await semel("steps", "list", "--json")
    resolve = "steps", "resolve", "m", "charge", "--if-version", step["version"], "--result"
    refusal = (await semel(*resolve, "{}", code=2)).err
    assert "missing required field `id`" in refusal and "Charge, whose fields are: id" in refusal
    assert (await semel(*resolve, '{"id": "ch_1"}')).err == ""
    assert "changed since" in (await semel(*resolve, '{"id": "ch_2"}', code=1)).err
