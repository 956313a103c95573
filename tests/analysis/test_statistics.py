"""The intervals against SciPy, and how often they miss."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from playhead.analysis.statistics import (
    Differences,
    clustered_rate_interval,
    likely_effect,
    ratio_interval,
    smallest_effect,
    student_quantile,
    wilson_interval,
)
from playhead.evals.experiments.metrics import add_differences, compute_metrics, pair_trials
from playhead.evals.experiments.report import Trial


def binary(tasks, helped, hurt):
    """The differences of an experiment with one trial for each task."""
    mean = (helped - hurt) / tasks
    return Differences(tasks, mean, (helped + hurt) / tasks - mean**2)


def outcomes(tasks):
    """Every count of helped and hurt tasks, with its interval."""
    counts = [(helped, hurt) for helped in range(tasks + 1) for hurt in range(tasks + 1 - helped)]
    return *np.array(counts).T, *np.array([binary(tasks, *count).rate_interval() for count in counts]).T


def chances(tasks, helped, hurt, helps, hurts):
    """The probability of each outcome, if a task is helped with probability `helps` and hurt with `hurts`."""
    return stats.multinomial.pmf(np.c_[helped, hurt, tasks - helped - hurt], tasks, [helps, hurts, 1 - helps - hurts])


def test_the_student_quantile_matches_scipy():
    for freedom in (*range(1, 40), 100, 1000, 100_000):
        assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), abs=1e-4)


@pytest.mark.parametrize("seed", range(20))
def test_an_interval_is_the_student_interval_with_two_imaginary_tasks(seed):
    draw = random.Random(seed)
    values = [draw.choice([-1, -2 / 3, 0, 0, 0, 1 / 3, 1]) for _ in range(draw.randrange(30, 300))]
    from_scipy = stats.ttest_1samp([*values, -1, 1], 0).confidence_interval()
    assert Differences.from_values(values).rate_interval() == pytest.approx(from_scipy, abs=1e-6)
    mean = np.mean(values)
    from_scipy = stats.ttest_1samp([*values, mean - 5, mean + 5], 0).confidence_interval()
    assert Differences.from_values(values).amount_interval(5) == pytest.approx(from_scipy, abs=1e-6)


@pytest.mark.parametrize("tasks", [1, 6, 30, 72, 1000])
def test_ties_leave_as_much_open_as_an_exact_binomial_interval(tasks):
    high = stats.binomtest(0, tasks).proportion_ci().high
    low, ours = binary(tasks, 0, 0).rate_interval()
    assert low == -ours
    assert high - 1e-9 <= ours <= max(high * 1.1, tasks == 1)


def test_with_no_effect_at_most_one_interval_in_twenty_leaves_out_zero():
    page = (Path(__file__).parents[2] / "docs" / "statistics.md").read_text("utf-8")
    stated = {int(tasks): rates for tasks, *rates in re.findall(r"\| (\d+) \| (.+)% \| (.+)% \| (.+)% \|", page)}
    for tasks in (3, 5, 8, 12, 20, 50, *stated):
        helped, hurt, low, high = outcomes(tasks)
        rates = {
            share: chances(tasks, helped, hurt, share / 2, share / 2)[(low > 0) | (high < 0)].sum()
            for share in (0.02, 0.1, 0.2, 0.3, 0.4, 0.5)
        }
        assert max(rates.values()) <= 0.05
        if tasks in stated:
            assert [f"{100 * rates[share]:.1f}" for share in (0.1, 0.3, 0.5)] == stated[tasks]
    assert list(stated) == [30, 100, 200]


@pytest.mark.parametrize("tasks", [30, 50])
def test_a_real_effect_is_covered(tasks):
    helped, hurt, low, high = outcomes(tasks)
    for helps in np.arange(0.01, 0.7, 0.01):
        for hurts in (0, 0.05, 0.25):
            is_inside = (low <= helps - hurts) & (helps - hurts <= high)
            assert chances(tasks, helped, hurt, helps, hurts)[is_inside].sum() >= 0.93


def test_repeats_of_tasks_that_each_favour_one_side_give_no_false_results():
    """The effect is zero over all tasks, and large on each, so an interval over trials would be far too sure."""
    draw = np.random.default_rng(0)
    tasks, repeat = 100, 10
    by_task = by_trial = 0
    for _ in range(4000):
        wins = draw.binomial(1, draw.beta(0.5, 0.5, (2, tasks, 1)), (2, tasks, repeat))
        low, high = Differences.from_values((wins[1] - wins[0]).mean(axis=1).tolist()).rate_interval()
        by_task += not low <= 0 <= high
        trials = (wins[1] - wins[0]).ravel()
        by_trial += abs(trials.mean()) > 1.96 * trials.std() / len(trials) ** 0.5
    assert 0.03 < by_task / 4000 <= 0.05
    assert by_trial / 4000 > 0.3


@pytest.mark.slow
def test_skewed_time_and_cost_give_no_false_results():
    draw = random.Random(0)
    missed = np.zeros(2)

    def trial(task, size, ease):
        amount = size * draw.lognormvariate(0, 0.8)
        fixed = {"tier": None, "variant": "", "repeat": 1, "seed": 0, "run": "", "ending": "finished", "note": ""}
        return Trial(task=task, passed=draw.random() < ease, seconds=amount, tokens=1, cost_usd=amount, **fixed)

    for _ in range(1500):
        tasks = [(str(n), draw.lognormvariate(0, 1), draw.random()) for n in range(60)]
        ours, theirs = ([trial(*task) for task in tasks] for _ in range(2))
        found = add_differences(compute_metrics(theirs, True), pair_trials(ours, theirs))
        missed += [
            not low <= 0 <= high for low, high in (found.delta_seconds.interval, found.delta_cost_per_success.interval)
        ]
    assert ((missed / 1500 > 0.015) & (missed / 1500 <= 0.05)).all(), missed


def test_the_smallest_effect_is_the_first_that_shows():
    assert smallest_effect(5) is None
    assert smallest_effect(6) == 1
    assert smallest_effect(200) == 0.03
    assert binary(200, 5, 0).rate_interval()[0] <= 0 < binary(200, 6, 0).rate_interval()[0]


def test_the_likely_effect_shows_in_four_experiments_of_five():
    effect = likely_effect(100, 1, 0.2)
    helped, hurt, low, _ = outcomes(100)
    by_chance = 0.1 * (1 - effect)
    assert chances(100, helped, hurt, effect + by_chance, by_chance)[low > 0].sum() == pytest.approx(0.8, abs=0.03)
    assert likely_effect(100, 5, 0.2) < effect


def test_intervals_have_their_known_values_and_a_width_when_all_agree():
    assert wilson_interval(0.8, 10) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    assert clustered_rate_interval([(5, 5)] * 3) == wilson_interval(1, 3)
    assert binary(8, 0, 0).rate_interval() == pytest.approx((-0.369, 0.369), abs=1e-3)
    assert ratio_interval([(1, 2)]) is None
    assert ratio_interval([(1, 2), (2, 4)]) == (0.5, 0.5)


def test_steps_that_agree_or_differ_together_count_as_one_run():
    draw = random.Random(1)
    intervals = [clustered_rate_interval([(10 * (draw.random() < 0.7), 10) for _ in range(30)]) for _ in range(60)]
    assert sum(low <= 0.7 <= high for low, high in intervals) >= 54
