"""The released semel leaves one of everything behind, and the present one finishes the work."""

import json
import re
import signal
from collections import Counter

import pytest

from tests.compatibility.releases import changing, each_pair, leaves, notes, order
from tests.faults.ledger import Ledger
from tests.waiting import eventually

CRASHING = order("crashing", "crashed", "crash")
SETTLING = [
    order("plain", "done"),
    order("plain", "done-live", cents=2),
    order("selected", "done-selected", ref="é"),
    order("hashed", "done-hashed", share=0.1, big=2**70),
    order("plain", "failed", "fail") | {"headers": {"trace": "é", "hops": 3}},
    *(order("plain", id, "reject") for id in ("rejected", "replayed", "discarded")),
    *(order("plain", id, cents="many") for id in ("invalid", "edited")),
    *(order("plain", id, id) for id in ("step-unknown", "step-unstorable", "step-changed")),
    order("plain", "too-large", padding=[[0] * 1000]),
    order("plain", "undecodable") | {"payload": "{", "content_type": "application/json"},
    order("selected", "no-id"),
    order("ordered", "no-key"),
    order("ordered", "dead-1", "reject", key="dead"),
    *(order("ordered", f"dead-{number}", key="dead") for number in (2, 3)),
    order("retired", "retired-1", "reject", key="a"),
    order("retired", "retired-2", key="a"),
]
PARTIAL = order("plain", "partial", "partial")
CONFLICT = order("plain", "conflict") | {"id": "done"}
STRAY = order("stray", "stray")
UNFINISHED = [
    order("plain", "publisher", "outbox"),
    *(order("plain", id, id) for id in ("hang", "hang-in-retry", "hang-in-step")),
    order("ordered", "running-1", "hang", key="running"),
    *(order("ordered", f"running-{number}", key="running") for number in (2, 3)),
    order("breaking", "breaking", "fail"),
    order("paused", "paused"),
]
DUE_SOON = [order("plain", "waiting", "wait"), order("plain", "delayed", "delay")]
QUEUED = [order("plain", "queued"), order("ordered", "running-4", key="running")]

MOVING = re.compile(
    r"status/(time|workers/\d+/(heartbeat_age|live)|.*/(backlog|unacknowledged|workers))$"
)
"""What changes with the clock alone."""


@pytest.mark.timeout(400)
@pytest.mark.parametrize(("broker_url", "store_url"), each_pair, indirect=True)
async def test_all_that_the_release_left_opens_whole_and_takes_effect_once(
    old, new, broker_url, store_url, tmp_path
):
    ledger = Ledger(store_url)
    settling = [*SETTLING, *[PARTIAL] * ledger.on_redis]
    await leave_dead_letters(old, broker_url, settling)
    await leave_unfinished_work(old, ledger, tmp_path)
    await old.run(
        ["send", *QUEUED],
        "dlq export -o before-discard.jsonl",
        "dlq discard discarded --yes",
        ["dlq", "edit", "edited", "--payload", '{"id": "edited", "cents": 2}'],
        "dlq replay replayed",
        "dlq export -o old.jsonl",
    )
    dead_letters = read_lines(tmp_path / "old.jsonl")
    inspected = "done", "discarded", "replayed", "waiting", "dead-2", "running-2", "breaking"
    questions = [
        *("status", "dlq summary", "dlq list", "steps list", "outbox list"),
        *(f"dlq show {dead_letter['id']}" for dead_letter in dead_letters),
        *(f"inspect {id}" for id in (*inspected, "hang", "hang-in-retry", "hang-in-step")),
    ]
    left = await old.reports(*questions)
    assert_is_one_of_everything(left, dead_letters, ledger.on_redis)

    new.variables["DEPLOY"] = 2
    await new.run("setup", "dlq export -o new.jsonl")
    assert_says_all_of(left, await new.reports(*questions))
    assert_says_all_of(dead_letters, read_lines(tmp_path / "new.jsonl"))
    assert_says_all_of(left, await old.reports(*questions))

    elsewhere = f"--store sqlite:///{tmp_path}/elsewhere.db"
    await new.run(
        f"setup {elsewhere} --broker sqlite:///{tmp_path}/elsewhere-queue.db",
        f"dlq import before-discard.jsonl {elsewhere}",
        f"dlq export -o imported.jsonl {elsewhere}",
    )
    exported, imported = (tmp_path / f"{name}.jsonl" for name in ("before-discard", "imported"))
    assert_says_all_of(read_lines(exported), read_lines(imported))

    new.variables["DEPLOY"] = 3
    if broker_url.startswith("redis"):
        await Ledger(broker_url).query("DEL unheard")
    id_of = {dead_letter["reason"]: dead_letter["id"] for dead_letter in dead_letters}
    originals = [CRASHING, *settling, STRAY, *UNFINISHED, *DUE_SOON, *QUEUED]
    copies = [one for one in originals if one["id"] not in ("no-id", "undecodable", "no-key")]
    *_, remaining, status = await new.run(
        "setup",
        "resume paused",
        "resume breaking",
        "outbox discard next-year --yes",
        *(
            ["dlq", "edit", id, "--payload", json.dumps({"id": id, "key": id})]
            for id in ("invalid", "undecodable", "no-key")
        ),
        "steps resolve step-unknown charge --not-applied",
        ["steps", "resolve", "step-unstorable", "charge", "--result", f'{{"cents": {2**70 + 1}}}'],
        "steps resolve step-changed charge --keep",
        f"dlq replay {id_of['conflict']} --as-id another",
        f"dlq replay {id_of['no-id']} --as-id given",
        "dlq replay --all --force",
        ["send", *copies],
        "run --drain --lease 2",
        "dlq list --json",
        "status --json",
    )

    assert json.loads(remaining) == []
    assert json.loads(status)["outbox"]["size"] == 0
    rows = await ledger.rows()
    booked = [row.id for row in rows]
    ids = {one["id"] for one in originals} - {"discarded"} | {"conflict"}
    receipts = [f"receipt {id}" for id in (*ids, "refused publisher")]
    assert Counter(booked) == Counter([*ids, *receipts])
    for key, size in ("dead", 3), ("running", 4):
        expected = [f"{key}-{number + 1}" for number in range(size)]
        assert [id for id in booked if id in expected] == expected
    attempts = {row.id: row.attempt for row in rows}
    assert (attempts["waiting"], attempts["hang-in-retry"], attempts["hang"]) == (2, 2, 1)

    calls, derived = notes(tmp_path, "calls"), notes(tmp_path, "derived")
    repeated = {id for id, times in Counter(id for _, id, _ in calls).items() if times > 1}
    assert repeated == {"hang-in-step", "step-unknown"}
    assert changing(calls) == changing(derived) == set()
    assert {version for version, id, *_ in derived if id == "failed"} == {old.version, new.version}


async def leave_dead_letters(old, broker_url, settling):
    on_streams = broker_url.startswith("redis")
    if on_streams:  # a stream takes every message, but a string refuses it
        await Ledger(broker_url).query("SET unheard taken")
    old.variables["DEPLOY"] = 1
    ends = await old.attempt(
        "setup",
        "create_ledger",
        ["send", CRASHING],
        *["run --drain --only crashing --lease 0.5"] * 6,
        ["send", *settling],
        "run --drain",
        ["send", CONFLICT],
        "run --drain",
        ["send", STRAY],
    )
    held = 1  # how a drain ends that leaves messages behind a dead letter
    assert [status for status, _ in ends] == [
        0,
        0,
        0,
        *[-signal.SIGKILL] * 5,
        0,
        0,
        held,
        0,
        held,
        0,
    ]
    old.variables["DEPLOY"] = 2
    await old.run(
        f"dlq import --from-queue {'stray' if on_streams else 'shop.stray'}",
        "retire stray --force",
        "retire retired --force",
        "dlq replay step-changed",
        "pause paused",
        ["send", *UNFINISHED],
    )


async def leave_unfinished_work(old, ledger, folder):
    worker = old.start("run", "--lease", 2)
    await worker.logged("step-changed")
    await worker.logged("breaker")
    await worker.logged("kept in the outbox")
    await eventually(lambda: len(notes(folder, "hung")) == 4, 90)
    await old.run(["send", *DUE_SOON])
    await worker.logged("asked to run again")

    async def has_published():
        return "delayed" in [row.id for row in await ledger.rows()]

    await eventually(has_published, 90)
    worker.kill()


def assert_is_one_of_everything(left, dead_letters, on_redis):
    """Or the test would prove less than it says."""
    keyed = {"failed", "rejected", "invalid", "crashed", "step-unknown", "step-changed"}
    keyed |= {"no-handler", *["partial"] * on_redis}
    unkeyed = {"invalid", "undecodable", "too-large", "no-id", "no-handler", "conflict"}
    assert {one["reason"] for one in dead_letters if one["content"]} == keyed
    assert {one["reason"] for one in dead_letters if not one["content"]} == unkeyed
    states = {"done": "done", "replayed": "waiting", "dead-2": "waiting", "hang": "running"}
    for id, state in (states | {"hang-in-retry": "running"}).items():
        assert state in [record["state"] for record in left[f"inspect {id}"]]
    step_states = {state for at, state in leaves(left).items() if re.search(r"steps.*/state$", at)}
    assert step_states == {"done", "begun", "unknown", "unstorable", "changed"}
    status = left["status"]
    assert {one["key"] for one in status["held_keys"]} >= {"dead"}
    assert [one["name"] for one in status["handlers"] if one["paused"]] == ["paused"]
    assert [one["name"] for one in status["handlers"] if one["breaker_open_until"]] == ["breaking"]
    assert status["outbox"]["refused"] == 1
    assert status["outbox"]["size"] >= 2


def assert_says_all_of(before, after):
    before, after = leaves(before), leaves(after)
    expected = {at: value for at, value in before.items() if not MOVING.search(at)}
    assert {at: after.get(at, "is missing") for at in expected} == expected
    assert before.keys() <= after.keys()


def read_lines(file):
    return sorted(map(json.loads, file.read_bytes().splitlines()), key=lambda one: one["id"])
