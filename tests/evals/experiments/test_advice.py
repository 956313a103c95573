import pytest
from msgspec.structs import replace

from playhead.evals.experiments.advice import Advisor
from playhead.evals.experiments.metrics import add_differences, compute_metrics, pair_trials
from playhead.evals.experiments.report import Trial
from playhead.evals.experiments.traffic import RequestSimilarity, TrialUsage, compare_requests
from playhead.render.experiment_text import metric_cells, verdict_label


def trial(task, passed, cost, repeat=1):
    fixed = {"tier": None, "variant": "", "seed": 0, "run": "", "ending": "finished", "note": "", "seconds": 1.0}
    return Trial(task=str(task), repeat=repeat, passed=passed, tokens=100, cost_usd=cost, **fixed)


def advised(ties=0, helped=0, hurt=0, unjudged=0, cost=1.0, min_gain=0.05, same_requests=False, repeat=1):
    """The metrics and advice for the variant no-x, given how many tasks went each way. The baseline costs 1."""
    results = [(True, True)] * ties + [(False, True)] * helped + [(True, False)] * hurt + [(True, None)] * unjudged
    baseline = []
    variant = []
    for task, (baseline_passed, variant_passed) in enumerate(results):
        baseline += [trial(task, baseline_passed, 1.0, number) for number in range(repeat)]
        variant += [trial(task, variant_passed, cost, number) for number in range(repeat)]
    tasks = pair_trials(baseline, variant)
    advisor = Advisor("full", "no-x", min_gain, "same_requests" if same_requests else None)
    return advisor.advise(add_differences(compute_metrics(variant, True), tasks), tasks)


@pytest.mark.parametrize(
    ("case", "advice"),
    [
        ({"ties": 80, "hurt": 20}, "keep: no-x loses 20 points (95% interval: 11.3 to 27.9). Stay with full."),
        (
            {"ties": 100, "cost": 0.5},
            "remove: no-x loses at most 3.6 points (min_gain is 5 points), and costs 50% less. Use no-x.",
        ),
        ({"ties": 100, "cost": 1.5}, "keep: no-x is within 5 points of full, but costs 50% more. Stay with full."),
        (
            {"ties": 80, "helped": 20},
            "harmful: no-x beats full by 20 points (95% interval: 11.3 to 27.9), "
            "so what sets full apart does harm. Use no-x.",
        ),
        (
            {"ties": 30},
            "not established: no-x is anywhere from -11.6 to +11.6 points compared with full. "
            "About 42 more tasks would settle it, if they turn out like these.",
        ),
    ],
)
def test_the_advice_follows_from_the_interval(case, advice):
    assert advised(**case).advice == advice


def test_a_sure_gain_under_min_gain_is_not_worth_keeping():
    assert [advised(980, hurt=20, min_gain=gain).verdict for gain in (0.05, 0.02)] == ["remove", "keep"]


def test_the_tasks_that_it_asks_for_settle_it():
    more = advised(36, helped=1, hurt=3).more_tasks
    times = (40 + more) / 40
    assert advised(*(int(times + 1) * n for n in (36, 1, 3))).verdict == "keep"
    assert advised(*(int(times - 0.5) * n for n in (36, 1, 3))).verdict == "not_established"


def test_repeats_are_not_more_tasks():
    assert advised(8, hurt=2, repeat=50).interval == pytest.approx(advised(8, hurt=2).interval)


def test_a_check_that_breaks_on_one_side_cannot_make_it_look_as_good():
    metrics = advised(100, unjudged=15)
    assert metrics.success_rate == 1
    assert metrics.successes == 100
    assert metrics.unjudged == 15
    assert metrics.verdict == "not_established"
    assert advised(300, unjudged=1).verdict == "remove"


def test_equal_requests_never_read_as_remove_but_an_effect_still_counts():
    assert advised(100, same_requests=True).verdict == "not_established"
    assert advised(80, hurt=20, same_requests=True).verdict == "keep"


def test_a_dearer_variant_must_gain_min_gain():
    assert advised(1980, hurt=20, cost=1.04).verdict == "keep"
    assert advised(1940, helped=60, cost=10).verdict == "keep"
    assert advised(80, helped=20, cost=10).advice.endswith(
        "900% more, so what sets full apart does harm. Use no-x, if that is worth its cost."
    )


@pytest.mark.parametrize(("error", "doubt"), [(None, "no_success"), ("401, a wrong key", "provider")])
def test_pairs_that_all_fail_do_not_show_that_a_part_is_needless(error, doubt):
    failed = [replace(trial(task, False, 1.0), provider_error=error) for task in range(200)]
    tasks = pair_trials(failed, failed)
    metrics = Advisor("full", "no-x", 0.05).advise(add_differences(compute_metrics(failed, True), tasks), tasks)
    assert metrics.verdict == "not_established"
    assert metrics.doubt == doubt


def test_cost_per_success_counts_the_failures_too():
    metrics = advised(50, hurt=50, cost=0.75)
    assert metrics.cost_per_success == 1.5
    assert metrics.delta_cost_per_success.difference == 0.5
    assert [cell.value for cell in metric_cells(advised(hurt=10))] == ["0% of 10", "1.0 s", "100", "no success"]
    assert metric_cells(advised(10, cost=None))[3].value == "unknown"


def test_a_label_names_what_the_advice_is_about():
    assert [verdict_label(name, "full", "keep") for name in ("no-planner", "memory_off", "small")] == [
        "keep planner",
        "keep memory",
        "keep full",
    ]


def traffic(calls, setups=("main",), size=1000):
    """In `calls`, "a1" stands for the request a and the response 1."""
    return TrialUsage(calls=[tuple(call) for call in calls.split()], setups=list(setups), size=size)


@pytest.mark.parametrize(
    ("baseline", "variant", "similarity"),
    [
        (traffic("a1 b2"), traffic("a1 b3"), RequestSimilarity.EQUAL),
        (traffic("a1 b2"), traffic("a2 c2"), RequestSimilarity.EQUAL_UNTIL_RESPONSES_DIFFER),
        (traffic("a1 b2"), traffic("a2 c2", size=100), RequestSimilarity.DIFFERENT),
        (traffic("a1 b2"), traffic("a1 c2"), RequestSimilarity.SIMILAR),
        (traffic("a1 b2", ["main", "reflection"]), traffic("a2"), RequestSimilarity.DIFFERENT),
        (traffic(""), traffic(""), RequestSimilarity.DIFFERENT),
    ],
)
def test_a_model_that_answers_at_random_does_not_hide_a_dead_switch(baseline, variant, similarity):
    assert compare_requests([(baseline, variant)]) == similarity
