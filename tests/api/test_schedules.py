"""What a schedule accepts, and when it ticks. The harness's clock makes the days pass."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from semel import App, Context, Message, Reject, Retry, SyncContext, UsageError
from semel.api.schedules import schedule_of
from semel.testing import Harness

BERLIN = ZoneInfo("Europe/Berlin")
NOON = datetime(2031, 6, 2, 12, tzinfo=UTC)


def ticking(*cron, **options):
    app, ticks = App("shop"), []

    @app.schedule(*cron, **options)
    async def job(tick: datetime):
        ticks.append(tick.isoformat())

    return app, ticks


async def pass_time(t, steps, **step):
    for _ in range(steps):
        await t.advance(timedelta(**step))
        await t.drain()


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({}, "or every="),
        ({"cron": "0 3 * * *", "every": 5}, "not both"),
        ({"cron": "0 3 * *"}, "five fields"),
        ({"cron": "0 0 3 * * *"}, "five fields"),
        ({"cron": 300}, "pass every="),
        ({"cron": "61 3 * * *"}, "bad minute"),
        ({"cron": "0 0 30 2 *"}, "bad day"),
        ({"cron": "0 0 */31 * 1#2"}, "no date matches"),
        ({"cron": "0 3 * * *", "tz": "Europe/Berln"}, "Europe/Berlin"),
        ({"cron": "0 3 * * *", "tz": "Europe"}, "time zone"),
        ({"cron": "0 3 * * *", "tz": ""}, "time zone"),
        ({"cron": "0 3 * * *", "tz": None}, "time zone"),
        ({"every": 0}, "above zero"),
        ({"every": 0.001}, "too short"),
        ({"every": "5m"}, "not a duration"),
        ({"every": 5, "catch_up": True}, '"latest", "all" or "none"'),
        ({"every": 5, "order_by": "id"}, "no option 'order_by'"),
        ({"every": True}, "not a duration"),
        ({"every": 5, "overlap": "no"}, "True or False"),
        ({"every": 5, "retry": 3}, "a Retry"),
    ],
)
def test_wrong_schedule_is_refused_with_the_remedy(arguments, remedy):
    with pytest.raises(UsageError, match=f"schedule 'job': .*{remedy}"):
        ticking(**arguments)


@pytest.mark.parametrize("annotation", [str, int, date, dict])
def test_first_parameter_must_take_a_time(annotation):
    async def job(tick: annotation): ...

    with pytest.raises(UsageError, match="tick: datetime"):
        App("shop").schedule(every=5)(job)


@pytest.mark.parametrize("job", [lambda: None, lambda ctx: None])
def test_function_without_a_tick_is_refused(job):
    with pytest.raises(UsageError, match="tick: datetime"):
        App("shop").schedule(every=5, name="job")(job)


def test_decorator_without_a_time_is_refused():
    with pytest.raises(UsageError, match="needs a time"):
        App("shop").schedule(lambda tick: None)


@pytest.mark.parametrize(
    ("cron", "day", "expected"),
    [
        ("30 2 * * *", (3, 30), ["03:00:00+02:00"]),
        ("0,30 2,3 * * *", (3, 30), ["03:00:00+02:00", "03:30:00+02:00"]),
        ("0 * * * *", (3, 30), ["01:00:00+01:00", "03:00:00+02:00", "04:00:00+02:00"]),
        ("30 2 * * *", (10, 26), ["02:30:00+02:00"]),
        ("0 * * * *", (10, 26), ["01:00:00+02:00", "02:00:00+02:00", "02:00:00+01:00"]),
    ],
)
async def test_change_of_daylight_saving_neither_drops_nor_doubles_a_tick(cron, day, expected):
    app, ticks = ticking(cron, tz="Europe/Berlin")
    start = datetime(2031, *day, 0, 45, tzinfo=BERLIN)
    async with Harness(app, now=start) as t:
        await pass_time(t, 6, minutes=30)
    assert [tick[11:] for tick in ticks] == expected


def test_schedule_that_starts_in_the_repeated_hour_waits_for_the_next_day():
    second_pass = datetime(2031, 10, 26, 2, 10, fold=1, tzinfo=BERLIN).astimezone(UTC)
    schedule = schedule_of("30 2 * * *", None, BERLIN, "latest")
    assert schedule.next_after(second_pass) == datetime(2031, 10, 27, 1, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("catch_up", "days"), [("latest", [5, 6]), ("all", [3, 4, 5, 6]), ("none", [6])]
)
async def test_catch_up_decides_which_missed_ticks_run(catch_up, days):
    app, ticks = ticking("0 3 * * *", catch_up=catch_up)
    async with Harness(app, now=NOON) as t:
        assert await t.drain() == []
        await t.advance(timedelta(days=3))
        assert ticks == []
        await t.drain()
        await pass_time(t, 1, hours=15)
    assert ticks == [f"2031-06-0{day}T03:00:00+00:00" for day in days]


async def test_years_of_downtime_are_not_walked_tick_by_tick():
    app, ticks = ticking("* * * * *")
    async with Harness(app, now=NOON, timeout=20) as t:
        await pass_time(t, 1, days=3653, seconds=30)
    assert ticks == ["2041-06-02T12:00:00+00:00"]


async def test_tick_has_retries_steps_and_dead_letters_and_a_dead_one_stops_no_other():
    app, calls, broken = App("shop", id="order.id", when=bool), [], {5}

    @app.schedule(every=timedelta(minutes=5), retry=Retry(first=1), overlap=False)
    def job(tick: datetime, ctx: SyncContext):
        ctx.step("call", lambda key: calls.append(tick.minute))
        if tick.minute in broken:
            raise Reject("not now")
        if ctx.attempt == 1 and tick.minute == 10:
            raise ValueError("once")
        ctx.publish("ticked", tick.minute)

    async with Harness(app, now=NOON + timedelta(seconds=7)) as t:
        await pass_time(t, 3, minutes=5)
        assert [one.payload for one in t.published()] == [10, 15]
        [dead] = await t.dead_letters()
        assert (dead.handler, dead.message_id) == ("job", "2031-06-02T12:05:00Z")
        broken.clear()
        await app.dead_letters.replay(dead.id)
        await t.drain()
        assert [one.payload for one in t.published()] == [10, 15, 5]
    assert calls == [5, 10, 15]


async def test_tick_can_be_taken_as_a_message():
    app = App("shop")

    @app.schedule("0 3 * * *", tz=BERLIN)
    async def job(message: Message, ctx: Context):
        ctx.publish("hour", [message.id, message.payload.hour])

    async with Harness(app, now=NOON) as t:
        await pass_time(t, 1, days=1)
        assert t.published()[0].payload == ["2031-06-03T01:00:00Z", 3]
