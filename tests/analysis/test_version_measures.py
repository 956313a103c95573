"""Whether a version counts as worse than the one before it."""

import itertools
import math
import random

import pytest

from playhead.analysis.version_measures import RunSums, compare_measure, overall_verdict


def sums_of(runs):
    """The sums of runs that are each given as a total and a count."""
    terms = [(1, total, count, total**2, total * count, count**2) for total, count in runs]
    return RunSums(*map(sum, zip(*terms, strict=True)))


def rate(hits, runs):
    return sums_of([(1, 1)] * hits + [(0, 1)] * (runs - hits))


def verdict(name, before, after):
    return compare_measure(name, before, after).verdict


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ((5, 100), (30, 100), "worse"),
        ((30, 100), (5, 100), "better"),
        ((100, 10_000), (200, 10_000), "worse"),
        ((0, 1000), (4, 4), "maybe_worse"),
        ((0, 2), (2, 2), "maybe_worse"),
        ((2, 20), (6, 20), "maybe_worse"),
        ((7, 14), (2, 3), "unclear"),
        ((10, 100), (12, 100), "unclear"),
        ((4, 4), (0, 4), "unclear"),
        ((0, 0), (5, 5), "unknown"),
    ],
)
def test_a_harm_is_established_only_by_enough_runs(before, after, expected):
    assert verdict("failure_rate", rate(*before), rate(*after)) == expected
    passes = [rate(runs - failed, runs) for failed, runs in (before, after)]
    assert verdict("pass_rate", *passes) == expected


def test_the_interval_is_newcombes_published_example():
    measure = compare_measure("failure_rate", rate(48, 80), rate(56, 70))
    assert measure.difference == pytest.approx((0.0428, 0.3422), abs=0.0001)


@pytest.mark.parametrize(("old_runs", "new_runs"), [(5, 5), (40, 5), (25, 25)])
def test_equal_failure_rates_are_rarely_called_worse(old_runs, new_runs):
    outcomes = itertools.product(range(old_runs + 1), range(new_runs + 1))
    alarms = [
        (old, new)
        for old, new in outcomes
        if verdict("failure_rate", rate(old, old_runs), rate(new, new_runs)) == "worse"
    ]
    assert alarms
    for chance in (0.05, 0.2, 0.5, 0.9):
        risk = sum(binomial(old, old_runs, chance) * binomial(new, new_runs, chance) for old, new in alarms)
        assert risk < 0.025


def binomial(hits, runs, chance):
    return math.comb(runs, hits) * chance**hits * (1 - chance) ** (runs - hits)


def test_many_errors_in_one_run_establish_nothing_but_one_in_every_run_does():
    before = sums_of([(0, 4)] * 20)
    assert verdict("tool_error_rate", before, sums_of([(0, 4)] * 19 + [(200, 200)])) != "worse"
    assert verdict("tool_error_rate", before, sums_of([(1, 4)] * 20)) == "worse"


def test_tool_calls_that_fail_together_are_rarely_called_worse():
    generator = random.Random(0)

    def sample(runs):
        lengths = [generator.randint(1, 30) for _ in range(runs)]
        return sums_of([(length * (generator.random() < 0.2), length) for length in lengths])

    alarms = sum(verdict("tool_error_rate", sample(30), sample(10)) == "worse" for _ in range(1000))
    assert alarms < 50


@pytest.mark.parametrize(
    ("runs", "cost", "expected"),
    [(50, 2, "worse"), (50, 0.5, "better"), (3, 10, "maybe_worse"), (3, 1.3, "unclear"), (5000, 1.1, "unclear")],
)
def test_cost_must_change_by_more_than_a_drift(runs, cost, expected):
    before = sums_of([(0.5, 1), (1.5, 1)] * 2500)
    assert verdict("cost_usd", before, sums_of([(cost, 1)] * runs)) == expected


def test_a_gain_does_not_hide_a_harm():
    gain = compare_measure("failure_rate", rate(50, 100), rate(5, 100))
    hint = compare_measure("pass_rate", rate(3, 3), rate(0, 3))
    assert overall_verdict([gain, hint]) == "maybe_worse"
