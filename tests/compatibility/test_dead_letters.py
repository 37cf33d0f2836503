"""The released semel makes dead letters in a store whose groups and steps the present one reads."""

import json

import pytest

from tests.compatibility.releases import order


@pytest.mark.slow
@pytest.mark.parametrize("broker_url", ["embedded"], indirect=True)
@pytest.mark.parametrize("store_url", ["postgres", "redis", "sqlite"], indirect=True)
async def test_groups_and_steps_follow_what_the_release_does_meanwhile(old, new):
    old.variables["DEPLOY"] = new.variables["DEPLOY"] = 1
    first = order("plain", "first", "step-unknown"), order("plain", "changing", "fail")
    await new.run("setup", "create_ledger", ["send", *first], "run --drain", "steps list")
    edit = json.dumps({"id": "changing", "fault": "reject"})
    later = order("plain", "later", "step-unknown"), order("plain", "rejected", "reject")
    await old.run(
        ["dlq", "edit", "changing", "--payload", edit],
        "dlq replay changing",
        "dlq discard first --yes",
        ["send", *later],
        "run --drain",
    )
    steps, groups = map(json.loads, await new.run("steps list --json", "dlq summary --json"))
    assert [one["message_id"] for one in steps] == ["later"]
    assert [(one["count"], one["exception"]) for one in groups] == [
        (2, "semel.errors.Reject"),
        (1, None),
    ]
    assert "Replayed 2" in (await new.run(f"dlq replay --group {groups[0]['id']}"))[0]
