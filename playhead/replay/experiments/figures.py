"""A variant's figures, and its differences from the baseline. A task counts once, however often it was repeated."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec.structs import replace

from playhead.analysis.paired import Differences
from playhead.replay.experiments.report import MetricDelta, Trial, VariantMetrics

_LEAST_KNOWN = 0.9  # of the trials; with fewer, those that are known may be the cheap ones
_LEAST_SUCCESSES = 5  # tasks; below that, a ratio's interval means nothing

_Figure = Callable[[Trial], float | None]


class Pair(NamedTuple):
    baseline: Trial
    variant: Trial


def pairs_of(baseline: Iterable[Trial], variant: Iterable[Trial]) -> list[list[Pair]]:
    """By task."""
    partners, tasks = {(one.task, one.repeat): one for one in baseline}, defaultdict[str, list[Pair]](list)
    for trial in variant:
        if partner := partners.get((trial.task, trial.repeat)):
            tasks[trial.task].append(Pair(partner, trial))
    return list(tasks.values())


def figures_of(trials: Sequence[Trial], is_measured: bool) -> VariantMetrics:
    judged = [trial for trial in trials if trial.passed is not None]
    success, cost = _mean(judged, lambda one: one.passed), _mean(judged, lambda one: one.cost_usd)
    return VariantMetrics(
        tasks=len({trial.task for trial in trials}),
        trials=len(trials),
        successes=sum(bool(trial.passed) for trial in trials) if is_measured else None,
        crashed=sum(trial.ending == "crashed" for trial in trials),
        timed_out=sum(trial.ending == "timed_out" for trial in trials),
        unjudged=(len(trials) - len(judged)) * is_measured,
        success_rate=success,
        mean_seconds=_mean(trials, lambda one: one.seconds),
        mean_tokens=_mean(trials, lambda one: one.tokens),
        mean_cost_usd=_mean(trials, lambda one: one.cost_usd),
        cost_per_success=tidy(cost / success) if success and cost is not None else None,
    )


def with_differences(figures: VariantMetrics, tasks: Sequence[Sequence[Pair]]) -> VariantMetrics:
    success = success_differences(tasks)
    return replace(
        figures,
        paired_tasks=success.tasks if success else len(tasks) * (figures.successes is None),
        delta_success=tidy(success.mean) if success else None,
        interval=success.in_success() if success else None,
        delta_seconds=_change(tasks, lambda one: one.seconds),
        delta_tokens=_change(tasks, lambda one: one.tokens),
        delta_cost_usd=_change(tasks, lambda one: one.cost_usd),
        delta_cost_per_success=_change_per_success(tasks),
    )


def success_differences(tasks: Sequence[Sequence[Pair]], unjudged_win: bool | None = None) -> Differences | None:
    """With `unjudged_win`, each missing verdict is taken to go the variant's way, or the baseline's."""
    if unjudged_win is not None:
        tasks = [[Pair(_as(one, not unjudged_win), _as(other, unjudged_win)) for one, other in task] for task in tasks]
    means = _task_means(tasks, lambda one: one.passed)
    return Differences.of([variant - baseline for baseline, variant in means]) if means else None


def tidy(number: float) -> float:
    """Without the noise of adding floats."""
    return round(number, 12) + 0.0


def _as(trial: Trial, passed: bool) -> Trial:
    return trial if trial.passed is not None else replace(trial, passed=passed)


def _mean(trials: Sequence[Trial], figure: _Figure) -> float | None:
    tasks = defaultdict[str, list[float]](list)
    for trial in trials:
        if (value := figure(trial)) is not None:
            tasks[trial.task].append(value)
    is_known = tasks and sum(map(len, tasks.values())) >= _LEAST_KNOWN * len(trials)
    return tidy(fmean(map(fmean, tasks.values()))) if is_known else None


def _task_means(tasks: Sequence[Sequence[Pair]], figure: _Figure) -> list[tuple[float, float]]:
    """The baseline's and the variant's, over the pairs of which both are known."""
    means = []
    for task in tasks:
        values = ((figure(pair.baseline), figure(pair.variant)) for pair in task)
        if known := [(one, other) for one, other in values if one is not None and other is not None]:
            means.append((fmean(one for one, _ in known), fmean(other for _, other in known)))
    return means


def _change(tasks: Sequence[Sequence[Pair]], figure: _Figure) -> MetricDelta | None:
    means = _task_means(tasks, figure)
    if not means or len(means) < _LEAST_KNOWN**2 * len(tasks):
        return None
    before, after = fmean(one for one, _ in means), fmean(other for _, other in means)
    differences = Differences.of([other - one for one, other in means])
    return MetricDelta(tidy(differences.mean), differences.in_amount(max(before, after)), tidy(before))


def _change_per_success(tasks: Sequence[Sequence[Pair]]) -> MetricDelta | None:
    """A ratio of two means. Its interval comes from how far each task moves it, which is the delta method."""
    judged = [pairs for task in tasks if (pairs := [pair for pair in task if None not in (one.passed for one in pair)])]
    priced = [[pair for pair in task if None not in (one.cost_usd for one in pair)] for task in judged]
    costs, successes = _task_means(priced, lambda one: one.cost_usd), _task_means(priced, lambda one: one.passed)
    if not costs or len(costs) < _LEAST_KNOWN**2 * len(judged):
        return None
    ratios, pulls, fewest = [], [], len(costs)
    for side in (0, 1):
        if not (rate := fmean(one[side] for one in successes)):
            return None
        ratios.append(ratio := fmean(one[side] for one in costs) / rate)
        pulls.append([(cost[side] - ratio * won[side]) / rate for cost, won in zip(costs, successes, strict=True)])
        fewest = min(fewest, sum(bool(one[side]) for one in successes))
    differences = Differences.of([ratios[1] - ratios[0] + other - one for one, other in zip(*pulls, strict=True)])
    interval = differences.in_amount(max(ratios)) if fewest >= _LEAST_SUCCESSES else None
    return MetricDelta(tidy(differences.mean), interval, tidy(ratios[0]))
