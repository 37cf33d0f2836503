from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest

from semel import Breaker, UsageError
from semel.api.policies import (
    BOOKING_AHEAD,
    Flow,
    count_runs,
    flow_of,
    interval_of,
    take_trial,
    take_turns,
)
from semel.dedupe.model import FlowControl

NOW = datetime(2026, 1, 1, tzinfo=UTC)
BREAKER = Breaker(failures=3, cooldown=60)


def later(seconds):
    return NOW + timedelta(seconds=seconds)


@pytest.mark.parametrize(
    ("rate", "interval"),
    [("50/s", 0.02), (50, 0.02), ("0.5/s", 2), ("600 / m", 0.1), ("10/5h", 1800)],
)
def test_rate_is_read_as_the_time_between_runs(rate, interval):
    assert interval_of(rate) == pytest.approx(interval)


@pytest.mark.parametrize("rate", [0, True, "0/s", "5/0s", "-1/s", "5/w", ""])
def test_other_rates_are_refused(rate):
    with pytest.raises(UsageError, match="50/s"):
        interval_of(rate)


def test_turns_are_evenly_spaced_whoever_asks_and_however_often():
    control, runs = FlowControl(), []
    for tick in range(100):
        control, waits = take_turns(0.02, 1 + tick % 40, control, later(tick / 10))
        runs += [tick / 10 + wait for wait in waits if wait <= BOOKING_AHEAD]
    gaps = [after - before for before, after in pairwise(runs)]
    assert min(gaps) > 0.02 - 1e-5
    assert 490 <= sum(run < 10 for run in runs) <= 501


def test_idle_time_earns_no_burst_and_an_old_lower_rate_is_forgotten():
    assert take_turns(1, 2, FlowControl(next_run=later(-3600)), NOW)[1] == [0, 1]
    assert take_turns(0.1, 1, FlowControl(next_run=later(3600)), NOW)[1] == [BOOKING_AHEAD + 0.1]


def test_breaker_opens_only_on_failures_in_a_row():
    control, is_open = count_runs(BREAKER, [True, True, False, True, True], FlowControl(), NOW)
    assert (any(is_open), flow_of(control, BREAKER, NOW)) == (False, Flow.FULL)
    control, is_open = count_runs(BREAKER, [True, True], control, NOW)
    assert (is_open, flow_of(control, BREAKER, later(59))) == ([True, True], Flow.NONE)
    assert flow_of(control, None, NOW) is Flow.FULL


def test_one_message_tries_after_the_cooldown_and_its_success_closes_the_breaker():
    control, may_run = take_trial(BREAKER, FlowControl(failures=3, open_until=NOW), NOW)
    assert may_run
    assert take_trial(BREAKER, control, later(1)) == (control, False)
    assert count_runs(BREAKER, [False], control, later(2)) == (FlowControl(), [False])
