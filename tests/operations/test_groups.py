"""Dead letters are grouped by what raised, and not by the ids in an error's text."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from semel import Reject, Retry, Unavailable, UsageError
from semel.brokers.contract import RawMessage
from semel.messages.causes import Cause, cause_of
from semel.messages.envelope import with_failure
from semel.operations.groups import summary
from semel.operations.selection import Selection
from tests.operations.shop import send


async def failed(trial):
    @trial.app.handler("orders", retry=Retry(1))
    async def book(id: str):
        if id.startswith("a"):
            raise LookupError(f"no customer {id}")
        if id.startswith("b"):
            raise LookupError(f"no customer {id}")
        raise Reject(f"{id} is blocked")

    ids = "ann", "abe", "amy", "bob", "bea", "cy"
    await send(trial, *(RawMessage("orders", id.encode(), id) for id in ids))


async def as_released(trial):
    """Store the dead letters again with no cause, as 0.1.0 does."""
    letters = await trial.dead_letters()
    await trial.store.dead_letters.discard(letters, 0)
    await trial.store.dead_letters.add([replace(one, cause=None) for one in letters])


@pytest.mark.parametrize("released", [False, True])
async def test_groups_are_by_type_and_line_and_each_can_be_chosen(trial, released):
    await failed(trial)
    if released:
        await as_released(trial)
    letters = trial.app.dead_letters
    first, second, _ = groups = await letters.summary()
    assert [(one.count, one.exception, one.error) for one in groups] == [
        (3, "LookupError", "LookupError: no customer abe"),
        (2, "LookupError", "LookupError: no customer bea"),
        (1, "semel.errors.Reject", "cy is blocked"),
    ]
    assert first.location.startswith("test_groups.py:") and first.location.endswith(" in book")
    assert await letters.summary() == groups
    assert await letters.summary(group=second.id) == [second]
    assert len(await letters.list(*[one.id for one in await letters.list()], group=first.id)) == 3
    assert await letters.discard(group=first.id) == 3
    assert sorted(one.message_id for one in await letters.list()) == ["bea", "bob", "cy"]
    with pytest.raises(UsageError, match="not a group's id"):
        await letters.discard(group="")


async def test_summary_needs_no_write(make_trial, monkeypatch):
    await failed(trial := make_trial())
    groups = await trial.app.dead_letters.summary()

    async def refuse(dead_letters):
        raise Unavailable("the store is read-only.")

    await as_released(trial)
    monkeypatch.setattr(trial.store.dead_letters, "set_causes", refuse)
    assert await summary(trial.services, Selection()) == groups


async def test_timeouts_are_grouped_by_where_the_handler_was(make_trial):
    @(trial := make_trial()).app.handler("orders", retry=Retry(1), timeout=0.05)
    async def book(order):
        await asyncio.Event().wait()

    await send(trial, RawMessage("orders", b"{}", "m"))
    [group] = await trial.app.dead_letters.summary()
    assert group.exception == "TimeoutError" and group.location.endswith(" in book")


def cause(error):
    history = with_failure(None, 1, "text", error)
    return Cause.parse(cause_of("book", "failed", "text", history))


def raised(action):
    try:
        action()
    except Exception as error:
        return cause(error)


def chained():
    try:
        {}["o-1"]
    except KeyError as error:
        raise ValueError("no such order") from error


def grouped():
    try:
        chained()
    except ValueError as error:
        raise ExceptionGroup("tasks", [error]) from None


def long():
    raise OSError("<html>\nError: a line\n" * 10_000)


def library():
    json.loads("{")


@pytest.mark.parametrize(
    ("action", "exception", "function"),
    [
        (chained, "ValueError", "chained"),
        (grouped, "ValueError", "chained"),
        (long, "OSError", "long"),
        (library, "json.decoder.JSONDecodeError", "library"),
    ],
)
def test_cause_is_the_last_exception_at_the_users_last_line(action, exception, function):
    found = raised(action)
    assert (found.exception, found.location.partition(" in ")[2]) == (exception, function)


@pytest.mark.parametrize(
    ("reason", "one", "other", "is_same"),
    [
        ("rejected", "order o-17 is late", "order 3f2a-b7c1-dead is late", True),
        ("rejected", "can't mail ann@a.com", "can't mail bob@b.org", True),
        ("invalid", "Invalid enum value 'red'", "Invalid enum value 'blue'", True),
        ("invalid", "at `$.items[1].price`", "at `$.items[20].price`", True),
        ("invalid", "at `$.items[1].price`", "at `$.items[1].count`", False),
        ("step-unknown", "step 'mail' was begun", "step 'charge' was begun", False),
        ("step-unknown", "step 'turn-1' was begun", "step 'turn-2' was begun", True),
    ],
)
def test_errors_with_no_traceback_are_compared_without_their_values(reason, one, other, is_same):
    causes = [cause_of("book", reason, error, None) for error in (one, other)]
    assert (causes[0] == causes[1]) is is_same
    assert Cause.parse(causes[0])[1:] == (None, None)
