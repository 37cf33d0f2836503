"""Throughput, from the stats that workers send with their heartbeats."""

from datetime import UTC, datetime, timedelta

from semel.monitoring.counters import Stats
from semel.operations.status import WorkerStatus, workers
from semel.operations.watch import RateTracker
from tests.waiting import eventually


def worker(id, seconds, done, silent=0):
    score = Stats(seconds, {"book": {"done": done}})
    return WorkerStatus(id, id, "host", 1, ["book"], silent, True, score)


def rates(*looks):
    """What is done each second, at looks that are two seconds apart."""
    meter, found = RateTracker(), []
    for number, team in enumerate(looks):
        meter.note(datetime(2025, 1, 1, tzinfo=UTC) + timedelta(seconds=2 * number), team)
        found.append(meter.rates("book") and meter.rates("book")["done"])
    return found


def test_rate_needs_two_heartbeats_and_holds_between_them():
    looks = [(100, 5000), (100, 5000), (102, 5020), (102, 5020), (106, 5020)]
    assert rates(*([worker("a", *look)] for look in looks)) == [None, None, 10, 10, 0]


def test_workers_that_come_and_go_make_no_spike_and_no_dip_below_zero():
    assert rates(
        [worker("a", 100, 9000)],
        [worker("a", 102, 9020), worker("new", 1, 5)],
        [worker("new", 3, 15)],
        [],
    ) == [None, 15, 5, 0]


def test_worker_that_rejoins_is_not_credited_with_its_past():
    assert rates([], [worker("a-2", 100, 9000)], [worker("a-2", 102, 9002)]) == [0, None, 1]


def test_killed_worker_stops_counting_before_its_lease_ends():
    looks = [(0, 0, 0), (2, 20, 0), (2, 20, 2), (2, 20, 4)]
    assert rates(*([worker("a", *look)] for look in looks)) == [None, 10, 10, 0]


async def test_worker_reports_its_outcomes_with_its_heartbeat(shop):
    async def reported():
        [one] = await workers(shop.services) or [None]
        counts = one.score.outcomes["book"] if one else {}
        return sum(counts.values()) == 4 and counts

    async with shop.trial.running():
        await shop.app.publish("orders", {}, id="dead")
        await shop.trial.settled(1)
        shop.error = None
        for id in "aab":
            await shop.app.publish("orders", {}, id=id)
        counts = await eventually(reported)
    assert counts == {
        "done": 2,
        "duplicate": 1,
        "skipped": 0,
        "waiting": 0,
        "dead": 1,
        "deferred": 0,
    }
