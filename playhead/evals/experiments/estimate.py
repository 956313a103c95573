"""What an experiment is likely to cost, and what it can show, worked out with no call."""

from collections.abc import Sequence
from statistics import fmean

from msgspec import Struct

from playhead.analysis.formatting import counted
from playhead.analysis.statistics import Differences, likely_effect, smallest_effect
from playhead.evals.experiments.experiment import Experiment, PreparedVariant, columns_in
from playhead.evals.experiments.metrics import figures_of, tidy
from playhead.evals.experiments.progress import ExperimentProgress, TrialAverage, last_time
from playhead.evals.experiments.runner import ExperimentOptions, rounds_left
from playhead.schemas.runs import RunSummary, Usage

NOISE = 0.2  # the share of pairs that `likely_effect` takes to disagree by chance


class DetectableEffect(Struct, frozen=True):
    """The differences in success that this many tasks can show. None if they can show none."""

    tasks: int
    smallest_effect: float | None
    likely_effect: float | None


class Forecast(Struct, frozen=True, kw_only=True):
    trials: int
    to_do: int
    cost_usd: float | None
    seconds: float | None
    basis: str | None  # where those two come from
    tasks: int
    smallest_effect: float | None
    likely_effect: float | None
    tasks_to_remove: int | None  # the fewest with which the advice can be `remove`
    tiers: dict[str, DetectableEffect]


def forecast_of(
    experiment: Experiment, progress: ExperimentProgress, terms: ExperimentOptions, recorded: Sequence[RunSummary]
) -> Forecast:
    """`recorded` are recent runs, among which those of the same agent may be."""
    slots = [slot for some in rounds_left(experiment, progress, terms.limit) for slot in some]
    unpaid = [slot for slot in slots if (done := progress.done.get(slot.key)) is None or done.stdout is None]
    earlier = last_time(experiment)
    found = {arm.name: _usual(arm, progress, earlier, recorded) for arm in experiment.arms}
    usual = [found[slot.arm.name][0] for slot in unpaid]
    costs, seconds = [one.cost_usd for one in usual], [one.seconds for one in usual]
    tasks = min(len(experiment.tasks), terms.limit or len(experiment.tasks))
    reach, repeat = _reach(tasks, experiment.file.repeat), experiment.file.repeat
    sizes = {tier: sum(task.tier == tier for task in experiment.tasks) for tier in experiment.tiers}
    return Forecast(
        trials=experiment.trials,
        to_do=len(slots),
        cost_usd=None if None in costs else tidy(sum(filter(None, costs))),
        seconds=None if None in seconds else round(sum(filter(None, seconds)) / terms.jobs, 1),
        basis=" and ".join(dict.fromkeys(basis for _, basis in found.values() if basis)) or None,
        tasks=tasks,
        smallest_effect=reach.smallest_effect,
        likely_effect=reach.likely_effect,
        tasks_to_remove=Differences(1, 0, 0).tasks_until(lambda interval: interval[0] > -experiment.file.least_gain),
        tiers={} if tasks < len(experiment.tasks) else {tier: _reach(size, repeat) for tier, size in sizes.items()},
    )


def _reach(tasks: int, repeat: int) -> DetectableEffect:
    return DetectableEffect(tasks, smallest_effect(tasks), likely_effect(tasks, repeat, NOISE))


def _usual(
    arm: PreparedVariant, progress: ExperimentProgress, earlier: dict[str, TrialAverage], recorded: Sequence[RunSummary]
) -> tuple[TrialAverage, str | None]:
    if trials := [one.trial for one in progress.done.values() if one.trial.variant == arm.name]:
        figures = figures_of(trials, is_measured=False)
        return TrialAverage(figures.mean_seconds, figures.mean_cost_usd), "the trials so far"
    if arm.name in earlier:
        return earlier[arm.name], "the last time that this file ran"
    runs = [run for run in recorded if run.model_calls and run.exit_code == 0 and _is_of(run.command or [], arm)]
    if not runs:
        unknown = TrialAverage(None, None), None
        return (
            (next(iter(earlier.values())), "the last time that this file ran") if earlier and not arm.model else unknown
        )
    costs = [
        arm.price_of(Usage(run.usage.input_tokens, run.usage.output_tokens)) if arm.model else run.cost_usd
        for run in runs
    ]
    known = [
        cost for cost, run in zip(costs, runs, strict=True) if cost is not None and run.usage.input_tokens is not None
    ]
    usual = TrialAverage(fmean(run.duration_ms for run in runs) / 1000, fmean(known) if known else None)
    return usual, f"{counted(len(runs), 'recorded run')} of this agent"


def _is_of(command: Sequence[str], arm: PreparedVariant) -> bool:
    """By its first words up to a placeholder, without their folders. Of several, the first may be any interpreter."""
    fixed = []
    for word in arm.plan.command:
        if any(columns_in([word])):
            break
        fixed.append(word)
    compared = slice(1 if len(fixed) > 1 else 0, len(fixed))
    ours, theirs = ([word.rpartition("/")[2] for word in words[compared]] for words in (fixed, command))
    return ours == theirs
