from datetime import timedelta

import pytest

from semel import Reject, Retry, RetryLater, Unavailable, UsageError
from semel.api.policies import after_failure, pause_after, span_of
from semel.dedupe.model import Claim, TransactionEnded
from semel.messages.outcomes import Dead, Waiting

POLICY = Retry(attempts=3, first=10, cap=15, give_up_after=timedelta(hours=1))


def after(error, attempts=0, deferred_for=0.0):
    claim = Claim(b"k", 1, "h", "m", b"c", 1, attempts=attempts, deferred_for=deferred_for)
    return after_failure(error, claim, POLICY)


def test_pauses_double_up_to_the_cap_with_jitter():
    for attempt, nominal in [(1, 1), (2, 2), (5, 16), (11, 600), (100_000, 600)]:
        pauses = {pause_after(attempt, Retry()) for _ in range(50)}
        assert len(pauses) > 1
        assert nominal / 2 <= min(pauses) <= max(pauses) <= nominal


def test_span_is_the_sum_of_the_longest_pauses():
    assert span_of(Retry(attempts=1)) == 0
    assert span_of(Retry()) == 1023 + 600
    assert span_of(Retry(attempts=10**9 + 1, first=5, cap=5)) == 5 * 10**9


def test_attempts_count_the_first_run():
    assert after(ValueError("no"), attempts=1).spent
    assert after(ValueError("no"), attempts=2).reason == "failed"


@pytest.mark.parametrize("error", [RetryLater(7), Unavailable("down")])
def test_deferring_spends_no_attempt_until_it_has_gone_on_too_long(error):
    outcome = after(error, attempts=2, deferred_for=3599)
    assert isinstance(outcome, Waiting)
    assert not outcome.spent
    assert "give_up_after" in after(error, deferred_for=3600).error


def test_rejection_and_an_ended_transaction_are_never_retried():
    assert (after(Reject("stolen card")).reason, after(Reject("stolen card")).error) == (
        "rejected",
        "stolen card",
    )
    assert isinstance(after(TransactionEnded()), Dead)


def test_error_text_is_one_bounded_printable_line():
    error = after(ValueError("a\nb\x1b[2J\0\ud800" + "x" * 10_000)).error
    assert error.startswith(r"ValueError: a\nb\x1b[2J\x00\ud800x")
    assert len(error) < 1100


@pytest.mark.parametrize(
    "make",
    [
        lambda: Retry(attempts=0),
        lambda: Retry(first=-1),
        lambda: Retry(cap="10m"),
        lambda: RetryLater(float("nan")),
        lambda: RetryLater(float("inf")),
    ],
)
def test_impossible_policy_is_refused(make):
    with pytest.raises(UsageError):
        make()
