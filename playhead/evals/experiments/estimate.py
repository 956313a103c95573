"""The forecast of `playhead experiment --dry-run`: what it will cost, and what it can show. It makes no call."""

import itertools
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from msgspec import Struct

from playhead.analysis.formatting import format_count
from playhead.analysis.statistics import Differences, likely_effect, smallest_effect
from playhead.evals.experiments.experiment import Experiment, PreparedVariant
from playhead.evals.experiments.file import placeholder_columns
from playhead.evals.experiments.metrics import compute_metrics, round_float
from playhead.evals.experiments.progress import ExperimentProgress, TrialAverage, read_last_averages
from playhead.evals.experiments.runner import ExperimentOptions
from playhead.schemas.runs import RunSummary
from playhead.schemas.steps import Usage

ASSUMED_NOISE = 0.2
"""The share of pairs that `likely_effect` assumes to disagree by chance."""

_LAST_TIME = "the last time that this file ran"


class DetectableEffect(Struct, frozen=True):
    """The differences in success that the tasks of one tier can show."""

    tasks: int
    """How many tasks the tier has."""
    smallest_effect: float | None
    """The smallest difference whose interval can exclude zero, if all other pairs tie. Null if there is none."""
    likely_effect: float | None
    """The smallest difference that four experiments in five would show, if 20% of the other pairs disagree by chance.
    Null if there is none."""


class Forecast(Struct, frozen=True, kw_only=True):
    """What `playhead experiment --dry-run` writes with `--report`, and prints with `--json`."""

    trials: int
    """How many trials the experiment has in all."""
    to_do: int
    """How many of them would run now."""
    cost_usd: float | None
    """What those would cost, in US dollars. Null if there is nothing to go by, or a model has no price."""
    seconds: float | None
    """How long those would take. Null if there is nothing to go by."""
    basis: str | None
    """What the cost and time are based on: the trials so far, else the last time that the file ran, else recent runs
    of the same command. Null if none of these is available."""
    tasks: int
    """How many tasks there are, or the value of `--limit` if that is lower."""
    smallest_effect: float | None
    """The smallest difference in success whose interval can exclude zero, if all other pairs tie. Null with fewer than
    6 tasks."""
    likely_effect: float | None
    """The smallest difference that four experiments in five would show, if 20% of the other pairs disagree by chance.
    Null if there is none."""
    tasks_to_remove: int | None
    """The fewest tasks that can show a part's gain to be under `min_gain`, which the advice `remove` needs. Null if
    that takes over 100,000."""
    tiers: dict[str, DetectableEffect]
    """What each tier can show. It is empty if `--limit` leaves out tasks."""


class _TrialEstimate(NamedTuple):
    average: TrialAverage
    basis: str | None


def build_forecast(
    experiment: Experiment, progress: ExperimentProgress, options: ExperimentOptions, recent_runs: Sequence[RunSummary]
) -> Forecast:
    """Forecast the trials that are left. `recent_runs` are searched for runs of the same agent."""
    last_averages = read_last_averages(experiment)
    estimates = {
        variant.name: _estimate_trial(variant, progress, last_averages, recent_runs) for variant in experiment.variants
    }
    bases = dict.fromkeys(estimate.basis for estimate in estimates.values() if estimate.basis)

    trials = list(itertools.chain.from_iterable(progress.rounds_left(options.limit)))
    averages = [estimates[trial.variant.name].average for trial in trials if not progress.has_saved_answer(trial.key)]
    cost = _sum_if_known([average.cost_usd for average in averages])
    seconds = _sum_if_known([average.seconds for average in averages])

    repeat = experiment.file.repeat
    tasks = min(len(experiment.tasks), options.limit or len(experiment.tasks))
    overall = _detectable_effect(tasks, repeat)
    tiers = {}
    if tasks == len(experiment.tasks):
        sizes = Counter(task.tier for task in experiment.tasks)
        tiers = {tier: _detectable_effect(sizes[tier], repeat) for tier in experiment.tiers}

    all_ties = Differences(tasks=1, mean=0, variance=0)
    return Forecast(
        trials=experiment.trial_count,
        to_do=len(trials),
        cost_usd=None if cost is None else round_float(cost),
        seconds=None if seconds is None else round(seconds / options.jobs, 1),
        basis=" and ".join(bases) or None,
        tasks=tasks,
        smallest_effect=overall.smallest_effect,
        likely_effect=overall.likely_effect,
        tasks_to_remove=all_ties.tasks_needed(lambda interval: interval[0] > -experiment.file.min_gain_fraction),
        tiers=tiers,
    )


def _sum_if_known(values: Sequence[float | None]) -> float | None:
    if None in values:
        return None
    return sum(filter(None, values))


def _detectable_effect(tasks: int, repeat: int) -> DetectableEffect:
    return DetectableEffect(tasks, smallest_effect(tasks), likely_effect(tasks, repeat, ASSUMED_NOISE))


def _estimate_trial(
    variant: PreparedVariant,
    progress: ExperimentProgress,
    last_averages: dict[str, TrialAverage],
    recent_runs: Sequence[RunSummary],
) -> _TrialEstimate:
    """Estimate the time and cost of one trial of a variant, from the best evidence that there is."""
    trials = [record.trial for record in progress.done.values() if record.trial.variant == variant.name]
    if trials:
        metrics = compute_metrics(trials, is_measured=False)
        return _TrialEstimate(TrialAverage(metrics.mean_seconds, metrics.mean_cost_usd), "the trials so far")
    if variant.name in last_averages:
        return _TrialEstimate(last_averages[variant.name], _LAST_TIME)

    good_runs = [run for run in recent_runs if run.model_calls and run.exit_code == 0]
    runs = [run for run in good_runs if _is_same_agent(run.command or [], variant.options.command)]
    if runs:
        basis = f"{format_count(len(runs), 'recorded run')} of this agent"
        return _TrialEstimate(_average_of_runs(runs, variant), basis)

    if last_averages and not variant.model:  # a new variant on the same model costs about what the baseline did
        return _TrialEstimate(next(iter(last_averages.values())), _LAST_TIME)
    return _TrialEstimate(TrialAverage(None, None), None)


def _average_of_runs(runs: Sequence[RunSummary], variant: PreparedVariant) -> TrialAverage:
    counted = [run for run in runs if run.usage.input_tokens is not None]
    if variant.model:
        costs = [variant.estimate_cost(Usage(run.usage.input_tokens, run.usage.output_tokens)) for run in counted]
    else:
        costs = [run.cost_usd for run in counted]
    known_costs = [cost for cost in costs if cost is not None]
    return TrialAverage(fmean(run.duration_ms for run in runs) / 1000, fmean(known_costs) if known_costs else None)


def _is_same_agent(recorded: Sequence[str], template: Sequence[str]) -> bool:
    """Compare two commands by their words before the first placeholder, ignoring folders."""
    fixed_words = list(itertools.takewhile(lambda word: not placeholder_columns(word), template))
    expected = [word.rpartition("/")[2] for word in fixed_words]
    actual = [word.rpartition("/")[2] for word in recorded[: len(expected)]]
    if len(expected) > 1:  # the first word is an interpreter, which goes by many names
        return expected[1:] == actual[1:]
    return expected == actual
