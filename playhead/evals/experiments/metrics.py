"""A variant's figures, and how they differ from the baseline's. A task counts once, however often it was repeated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.statistics import Differences
from playhead.evals.experiments.report import MetricDelta, Trial, VariantMetrics

# A mean is reported only if this share of the trials has a value. With fewer, the known trials may just be the cheap
# trials.
_MIN_KNOWN_SHARE = 0.9
_MIN_KNOWN_SHARE_OF_PAIRS = _MIN_KNOWN_SHARE**2
# With fewer solved tasks than this, an interval for the cost per success means nothing.
_MIN_SOLVED_TASKS = 5

_Metric = Callable[[Trial], float | None]
_PASSED: _Metric = attrgetter("passed")
_SECONDS: _Metric = attrgetter("seconds")
_TOKENS: _Metric = attrgetter("tokens")
_COST: _Metric = attrgetter("cost_usd")


class TrialPair(NamedTuple):
    """The trials of the baseline and of a variant, on the same task and repeat."""

    baseline: Trial
    variant: Trial

    @property
    def is_judged(self) -> bool:
        return self.baseline.passed is not None and self.variant.passed is not None


PairedTasks = Sequence[Sequence[TrialPair]]
"""For each task, the pairs of its repeats."""


def pair_trials(baseline: Iterable[Trial], variant: Iterable[Trial]) -> PairedTasks:
    """Match a variant's trials with the baseline's. A trial without a partner is left out."""
    partners = {(trial.task, trial.repeat): trial for trial in baseline}
    pairs_by_task = defaultdict[str, list[TrialPair]](list)
    for trial in variant:
        if partner := partners.get((trial.task, trial.repeat)):
            pairs_by_task[trial.task].append(TrialPair(partner, trial))
    return list(pairs_by_task.values())


def filter_pairs(tasks: PairedTasks, keep: Callable[[TrialPair], bool]) -> PairedTasks:
    """Keep the pairs that `keep` accepts, and drop any task that has no pair left."""
    filtered = (list(filter(keep, pairs)) for pairs in tasks)
    return [pairs for pairs in filtered if pairs]


def compute_metrics(trials: Sequence[Trial], is_measured: bool) -> VariantMetrics:
    """Compute the figures of one variant alone. `is_measured` says whether the experiment measures success."""
    judged = [trial for trial in trials if trial.passed is not None]
    success_rate = _mean_over_tasks(judged, _PASSED)
    judged_cost = _mean_over_tasks(judged, _COST)
    cost_per_success = None
    if success_rate and judged_cost is not None:
        cost_per_success = round_float(judged_cost / success_rate)

    endings = [trial.ending for trial in trials]
    return VariantMetrics(
        tasks=len({trial.task for trial in trials}),
        trials=len(trials),
        successes=count_passed(trials) if is_measured else None,
        crashed=endings.count("crashed"),
        timed_out=endings.count("timed_out"),
        unjudged=len(trials) - len(judged) if is_measured else 0,
        success_rate=success_rate,
        mean_seconds=_mean_over_tasks(trials, _SECONDS),
        mean_tokens=_mean_over_tasks(trials, _TOKENS),
        mean_cost_usd=_mean_over_tasks(trials, _COST),
        cost_per_success=cost_per_success,
    )


def add_differences(metrics: VariantMetrics, tasks: PairedTasks) -> VariantMetrics:
    """Return a variant's figures with its differences from the baseline filled in."""
    metrics = replace(
        metrics,
        delta_seconds=_metric_delta(tasks, _SECONDS),
        delta_tokens=_metric_delta(tasks, _TOKENS),
        delta_cost_usd=_metric_delta(tasks, _COST),
        delta_cost_per_success=_cost_per_success_delta(tasks),
    )
    if metrics.successes is None:
        return replace(metrics, paired_tasks=len(tasks))
    success = success_differences(tasks)
    if success is None:
        return metrics
    return replace(
        metrics, paired_tasks=success.tasks, delta_success=round_float(success.mean), interval=success.rate_interval()
    )


def success_differences(tasks: PairedTasks) -> Differences | None:
    """Summarize the variant's success minus the baseline's, task by task. None if no pair was judged."""
    baseline, variant = _task_means(tasks, _PASSED)
    if not baseline:
        return None
    return Differences.from_values(_subtract(variant, baseline))


def count_passed(trials: Iterable[Trial]) -> int:
    return sum(1 for trial in trials if trial.passed)


def round_float(number: float) -> float:
    """Remove the error that builds up when floats are added. Adding zero turns -0.0 into 0.0."""
    return round(number, 12) + 0.0


def _mean_over_tasks(trials: Sequence[Trial], metric: _Metric) -> float | None:
    values_by_task = defaultdict[str, list[float]](list)
    for trial in trials:
        value = metric(trial)
        if value is not None:
            values_by_task[trial.task].append(value)
    known = sum(map(len, values_by_task.values()))
    if not known or known < _MIN_KNOWN_SHARE * len(trials):
        return None
    return round_float(fmean(map(fmean, values_by_task.values())))


def _task_means(tasks: PairedTasks, metric: _Metric) -> tuple[list[float], list[float]]:
    """Return each task's mean for the baseline and for the variant, over the pairs for which both are known."""
    baseline_means = []
    variant_means = []
    for pairs in tasks:
        values = [(metric(pair.baseline), metric(pair.variant)) for pair in pairs]
        known = [(before, after) for before, after in values if before is not None and after is not None]
        if known:
            baseline_means.append(fmean(before for before, _ in known))
            variant_means.append(fmean(after for _, after in known))
    return baseline_means, variant_means


def _subtract(first: Sequence[float], second: Sequence[float]) -> list[float]:
    return [a - b for a, b in zip(first, second, strict=True)]


def _metric_delta(tasks: PairedTasks, metric: _Metric) -> MetricDelta | None:
    baseline, variant = _task_means(tasks, metric)
    if not baseline or len(baseline) < _MIN_KNOWN_SHARE_OF_PAIRS * len(tasks):
        return None
    differences = Differences.from_values(_subtract(variant, baseline))
    interval = differences.amount_interval(typical_amount=max(fmean(baseline), fmean(variant)))
    return MetricDelta(round_float(differences.mean), interval, round_float(fmean(baseline)))


class _CostPerSuccess:
    """The cost per success of one side, from each task's mean cost and success.

    The value is a ratio of two means, so its interval uses the delta method, which measures how much each task moves
    the ratio.
    """

    def __init__(self, costs: Sequence[float], successes: Sequence[float]) -> None:
        rate = fmean(successes)
        self.value = fmean(costs) / rate
        self.solved_tasks = sum(1 for success in successes if success)
        self.influences = [(cost - self.value * success) / rate for cost, success in zip(costs, successes, strict=True)]


def _cost_per_success_delta(tasks: PairedTasks) -> MetricDelta | None:
    judged = filter_pairs(tasks, lambda pair: pair.is_judged)
    priced = filter_pairs(judged, lambda pair: None not in (pair.baseline.cost_usd, pair.variant.cost_usd))
    if len(priced) < _MIN_KNOWN_SHARE_OF_PAIRS * len(judged):
        return None
    baseline_costs, variant_costs = _task_means(priced, _COST)
    baseline_successes, variant_successes = _task_means(priced, _PASSED)
    if not any(baseline_successes) or not any(variant_successes):
        return None

    baseline = _CostPerSuccess(baseline_costs, baseline_successes)
    variant = _CostPerSuccess(variant_costs, variant_successes)
    difference = variant.value - baseline.value
    influences = _subtract(variant.influences, baseline.influences)
    differences = Differences.from_values([difference + influence for influence in influences])
    interval = None
    if min(baseline.solved_tasks, variant.solved_tasks) >= _MIN_SOLVED_TASKS:
        interval = differences.amount_interval(typical_amount=max(baseline.value, variant.value))
    return MetricDelta(round_float(differences.mean), interval, round_float(baseline.value))
