import io
from datetime import UTC, datetime
from pathlib import Path

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from semel import App, Context, Reject, SemelError
from semel.api.dead_letter import Tally
from semel.brokers.contract import RawMessage
from semel.operations.queue_import import HELD
from semel.operations.transfer import dead_letter_in, line_of
from tests.operations.shop import Shop, dead_letter

NOW = datetime(2025, 1, 31, tzinfo=UTC)
NAMES = st.text() | st.sampled_from(["$base64", "$$base64", "$float", "$"])
HEADERS = st.dictionaries(
    NAMES,
    st.recursive(
        st.none() | st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.text() | st.binary()
        | st.floats(allow_nan=False) | st.just(float("nan")),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
        max_leaves=6,
    ),
    max_size=3,
)  # fmt: skip
OPTIONAL = st.none() | st.text()
BODIES = st.binary() | st.text().map(str.encode)
RAW_MESSAGES = st.builds(
    RawMessage, st.text(), BODIES, OPTIONAL, OPTIONAL, OPTIONAL, HEADERS, OPTIONAL, st.booleans()
)


@given(RAW_MESSAGES)
@settings(derandomize=True, deadline=None, max_examples=150, database=None)
def test_any_message_comes_back_byte_for_byte(raw):
    dead = replace(dead_letter(raw), changed_at=NOW)
    assert dead_letter_in("shop", line_of("shop", dead), NOW) == dead


def test_line_of_format_1_is_read_and_written_as_it_always_was():
    line = Path(__file__).with_name("export_1.jsonl").read_bytes()
    assert (
        line_of("billing", dead_letter_in("billing", line, datetime.max.replace(tzinfo=UTC)))
        == line
    )


def paying(trial):
    """A shop whose second handler logs one step, and leaves another in doubt."""
    shop = Shop(trial)
    shop.calls = []

    @shop.app.handler("orders", id="order")
    async def pay(order, ctx: Context):
        charge = await ctx.step("charge", lambda key: shop.calls.append("charge") or 2**70)
        await ctx.step("mail", lambda key: 1 / (not shop.error), idempotent=True)
        trial.book(ctx, str(charge))

    return shop


@pytest.mark.parametrize(
    ("source", "target"), [("sqlite", "postgres"), ("postgres", "redis"), ("redis", "sqlite")]
)
async def test_dead_letters_move_to_another_kind_of_store_whole(
    request, make_trial, source, target
):
    old, new = (
        paying(make_trial(store=request.getfixturevalue(f"{kind}_url")))
        for kind in (source, target)
    )
    await old.send_raw_messages(
        RawMessage(
            "orders", '{"order": "größe"}'.encode(), "m\n", headers={"trace": b"\xff", "n": 1.0}
        )
    )
    await old.stock(1, body=b"\xff\xfe")
    file = await old.exported()
    assert "größe".encode() in file

    assert await new.dead_letters.import_file(io.BytesIO(file)) == Tally(3, {})
    assert await new.trial.dead_letters() == await old.trial.dead_letters()
    assert await new.exported() == file
    await new.dead_letters.replay(all=True)
    assert await new.fix() == [str(2**70), "m\n"]
    assert (old.calls, new.calls) == (["charge"], [])


async def test_import_brings_back_what_was_discarded_but_not_what_was_handled(shop):
    await shop.send("discarded", "handled", "kept")
    file = await shop.exported()
    await shop.dead_letters.discard("discarded")
    await shop.dead_letters.replay("handled")
    await shop.fix()
    assert await shop.dead_letters.import_file(io.BytesIO(file)) == Tally(1, {HELD: 2})
    assert sorted(await shop.dead()) == ["discarded", "kept"]


async def test_file_may_have_a_bom_crlf_and_blank_lines(local_shop):
    await local_shop.stock(600)
    file = await local_shop.exported()
    await local_shop.dead_letters.discard(all=True)
    saved = b"\xef\xbb\xbf\r\n" + file.replace(b"\n", b"\r\n \r\n").rstrip()
    assert await local_shop.dead_letters.import_file(io.BytesIO(saved)) == Tally(600, {})
    assert await local_shop.exported() == file


async def test_file_of_another_app_is_refused(local_shop, sqlite_url):
    await local_shop.stock(1)
    other = App("other", store=sqlite_url).dead_letters
    with pytest.raises(SemelError, match="line 1: it is of app 'shop', not 'other'"):
        await other.import_file([await local_shop.exported()])


async def test_dead_letter_from_a_clock_that_is_ahead_can_be_seen_at_once(local_shop):
    await local_shop.stock(1)
    line = orjson.loads(await local_shop.exported()) | {"died_at": "2100-01-01T00:00:00Z"}
    await local_shop.dead_letters.discard(all=True)
    await local_shop.dead_letters.import_file([orjson.dumps(line)])
    assert await local_shop.dead() == ["m0"]


async def test_bad_line_is_named_and_never_reaches_a_worker(make_trial):
    shop = paying(make_trial())
    shop.error = Reject("closed")
    await shop.send("m")
    good, victim = sorted((await shop.exported()).splitlines(), key=lambda line: b"charge" in line)
    await shop.dead_letters.discard(all=True)

    def spoiled(path, value):
        line = parent = orjson.loads(victim)
        for name in path[:-1]:
            parent = parent[name]
        parent[path[-1]] = value
        return orjson.dumps(line)

    for bad in [
        victim[:-9],
        b"[]",
        victim.decode().encode("utf-16"),
        victim.replace(b'"headers":{}', b'"headers":{"n":%d}' % 2**64),
        victim.replace(b'"headers":{}', b'"headers":{"n":%b}' % (b"[" * 500 + b"]" * 500)),
        spoiled(["semel"], 2),
        spoiled(["mesage"], {}),
        spoiled(["message_id"], "other"),
        spoiled(["handler"], "pay\0"),
        spoiled(["reason"], "discarded"),
        spoiled(["attempts"], 2**40),
        spoiled(["life"], -1),
        spoiled(["content"], ""),
        spoiled(["content"], None),
        spoiled(["died_at"], "0001-01-01T00:00:00Z"),
        spoiled(["died_at"], "2025-01-01T00:00:00"),
        spoiled(["message", "body"], {"$base64": "?"}),
        spoiled(["message", "body"], {"order": "m"}),
        spoiled(["message", "headers"], {"$base64": "AA=="}),
        spoiled(["history", 0, "at"], "2025-01-01T00:00:00"),
        spoiled(["steps", 0, "result"], "{"),
        spoiled(["steps", 0, "name"], "mail"),
        spoiled(["steps", 0, "token"], 2**60),
    ]:
        with pytest.raises(SemelError, match=r"^line 3: .* Before it, (1|0) "):
            await shop.dead_letters.import_file([good, b"\n", bad])
    assert [one.handler for one in await shop.dead_letters.list()] == ["book"]
