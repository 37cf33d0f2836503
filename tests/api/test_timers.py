from datetime import UTC, date, datetime, timedelta

import pytest

from semel import App, Context, Retry, UsageError
from semel.testing import Harness

NOON = datetime(2031, 6, 2, 12, tzinfo=UTC)


@pytest.fixture
def app():
    """A message is a list of what to do."""
    app = App("shop", retry=Retry(attempts=1))

    @app.handler("do")
    async def do(steps: list[list], ctx: Context):
        for verb, *arguments in steps:
            match verb:
                case "delay":
                    ctx.publish("timeout", {"n": 1}, id=arguments[0], delay=arguments[1])
                case "at":
                    ctx.publish(
                        "timeout", {}, id=arguments[0], at=datetime.fromisoformat(arguments[1])
                    )
                case "cancel":
                    ctx.cancel(*arguments)
                case "sql":
                    await ctx.db.execute(*arguments)
                case "fail":
                    raise ValueError("no")

    return app


async def pending(t):
    return [timer.id for timer in await t.scheduled()]


async def test_timers_are_listed_and_fire_by_the_harnesss_clock(app):
    async with Harness(app, now=NOON) as t:
        await t.advance(600)
        await t.deliver("do", [["at", "late", "2031-06-02T15:00+02:00"], ["delay", "soon", 60]])
        soon, late = await t.scheduled()
        assert (soon.id, soon.topic, soon.payload) == ("soon", "timeout", {"n": 1})
        assert (soon.due_at, late.due_at) == (t.now + timedelta(seconds=60), NOON.replace(hour=13))
        assert await t.scheduled("other") == []
        for seconds, sent in (59, []), (1, ["soon"]), (2900, ["soon"]), (40, ["soon", "late"]):
            await t.advance(seconds)
            await t.drain()
            assert [one.id for one in t.published("timeout")] == sent
        assert await pending(t) == []


async def test_cancel_takes_effect_only_with_the_commit(app):
    async with Harness(app) as t:
        await t.deliver("do", [["delay", 1, 60], ["delay", 2, 60], ["delay", 3, 60]])
        await t.deliver("do", [["cancel", 1], ["fail"]])
        await t.deliver("do", [["sql", "savepoint s"], ["cancel", 1], ["sql", "rollback to s"]])
        await t.deliver("do", [["delay", 4, 60], ["cancel", 4], ["cancel", 2]])
        await app.cancel(3)
        assert await pending(t) == ["1"]


async def test_timer_that_is_due_and_not_yet_sent_can_still_be_cancelled(app):
    async with Harness(app) as t:
        await t.deliver("do", [["delay", "a", 60]])
        await t.advance(60)
        await t.deliver("do", [])
        await t.deliver("do", [["cancel", "a"]])
        await t.drain()
        assert t.published("timeout") == []


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"at": NOON.replace(tzinfo=None)}, "has no time zone"),
        ({"at": date(2031, 6, 2)}, "Give a datetime"),
        ({"at": 1800}, "Give a datetime"),
        ({"at": datetime.max.replace(tzinfo=UTC)}, "within a century"),
        ({"at": NOON, "delay": 5}, "one of the two"),
        ({"order_key": "a", "delay": 5}, "cannot go with"),
        ({"order_key": "a", "at": NOON}, "cannot go with"),
        ({"order_key": ""}, "is not an ordering key"),
        ({"order_key": 1.5}, "is not an ordering key"),
    ],
)
async def test_wrong_time_or_key_is_refused(app, arguments, remedy):
    with pytest.raises(UsageError, match=remedy):
        await app.publish("timeout", {}, **arguments)


@pytest.mark.parametrize("arguments", [{"at": NOON}, {"order_key": "a"}])
async def test_direct_send_cannot_wait_or_keep_order(app, arguments):
    with pytest.raises(UsageError, match="Pass tx="):
        await app.publish("timeout", {}, **arguments)
