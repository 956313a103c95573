"""Makes an experiment's report from its trials."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal
from urllib.parse import urlencode

from msgspec.structs import asdict, replace

from playhead.analysis.formatting import clipped, counted, listed
from playhead.evals.experiments import advice as caveats
from playhead.evals.experiments.advice import Advisor
from playhead.evals.experiments.experiment import Experiment, PreparedVariant
from playhead.evals.experiments.metrics import Pair, Sameness, figures_of, pairs_of, sameness_of, tidy, with_differences
from playhead.evals.experiments.progress import ExperimentProgress, TrialRecord
from playhead.evals.experiments.report import (
    Caveat,
    ChangedTask,
    ExperimentReport,
    Trial,
    VariantMetrics,
    VariantReport,
)

_MOST_MODULES = 20


def report_of(
    experiment: Experiment, progress: ExperimentProgress, resumed: int, why_unfinished: str, dashboard: str
) -> ExperimentReport:
    file, baseline = experiment.file, experiment.arms[0].name
    done = _done_by_variant(experiment, progress)
    summary, variants, warnings = _Summary(experiment, done, dashboard), {}, list[Caveat]()
    for arm in experiment.arms:
        sameness = summary.sameness(arm.name)
        variants[arm.name] = found = summary.variant(arm, sameness)
        warnings += caveats.of_a_variant(arm.name, baseline, found, done[arm.name], sameness)
    trials = [one.trial for some in done.values() for one in some]
    left = experiment.trials - len(trials)
    unfinished = (
        f"{counted(left, 'trial')} of {experiment.trials:,} had not run, so the advice is provisional: {why_unfinished}"
    )
    return ExperimentReport(
        id=progress.id,
        name=experiment.name,
        description=file.description,
        url=f"{dashboard}/experiments/{progress.id}",
        complete=not left and not any(one.unjudged or one.doubt == "provider" for one in variants.values()),
        baseline=baseline,
        measured_by=experiment.measure,
        tasks=len(experiment.tasks),
        repeat=file.repeat,
        planned=experiment.trials,
        trials=len(trials),
        resumed=resumed,
        seed=file.seed,
        min_gain=file.least_gain,
        task_hash=experiment.task_set.hash,
        policy=experiment.policy.version if experiment.policy else None,
        spent_usd=None
        if progress.unpriced_calls or not (summary.has_calls or progress.spent)
        else tidy(progress.spent),
        warnings=[
            *[Caveat("unfinished", unfinished)] * bool(left),
            *(Caveat("changed", change) for change in progress.changes),
            *caveats.of_the_models(done),
            *warnings,
            *caveats.of_the_traffic(done),
            *caveats.of_the_sizes(variants[baseline]),
        ],
        variants=variants,
        results=trials,
    )


def _done_by_variant(experiment: Experiment, progress: ExperimentProgress) -> dict[str, list[TrialRecord]]:
    """In the order of the tasks, and without the repeats that the file no longer asks for."""
    repeats, known = range(1, experiment.file.repeat + 1), progress.done
    return {
        arm.name: [one for task in experiment.tasks for n in repeats if (one := known.get((task.id, arm.name, n)))]
        for arm in experiment.arms
    }


class _Summary:
    def __init__(self, experiment: Experiment, done: Mapping[str, Sequence[TrialRecord]], dashboard: str) -> None:
        self._experiment, self._done, self._dashboard = experiment, done, dashboard
        self._baseline = experiment.arms[0].name
        self._tasks = {task.id: task for task in experiment.tasks}
        self._scrubber = experiment.arms[0].scrubber()
        self.has_calls = any(one.traffic.modules for some in done.values() for one in some)

    def sameness(self, name: str) -> Sameness | None:
        """A trial that did not finish lacks requests for that reason alone."""
        ours, theirs = (
            {
                (one.trial.task, one.trial.repeat): one.traffic
                for one in self._done[side]
                if one.trial.ending == "finished"
            }
            for side in (self._baseline, name)
        )
        return (
            None if name == self._baseline else sameness_of([(ours[key], theirs[key]) for key in ours if key in theirs])
        )

    def variant(self, arm: PreparedVariant, sameness: Sameness | None) -> VariantReport:
        name, done, scrubber = arm.name, self._done[arm.name], arm.scrubber()
        is_same = sameness in ("equal", "equal_until_chance")
        is_unseen = not (self._calls(name) or self._calls(self._baseline))
        switch: Literal["same_requests", "no_calls"] | None = (
            "same_requests" if is_same else "no_calls" if is_unseen else None
        )
        advisor = Advisor(self._baseline, name, self._experiment.file.least_gain, switch)
        tiers = {tier: self._figures(name, tier, advisor) for tier in self._experiment.tiers}
        overall = self._figures(name, None, advisor)
        losing = [tier for tier, one in tiers.items() if one.interval and one.interval[1] < 0]
        if losing and overall.verdict in ("remove", "harmful"):
            overall = replace(overall, advice=f"{overall.advice} But not on the tier {listed(losing)}, where it loses.")
        if sameness == "alike" and overall.verdict == "remove":
            overall = replace(overall, advice=f"{overall.advice} But first make sure that its switch works.")
        flips = list(self._flips(pairs_of(self._trials(self._baseline), self._trials(name))))
        return VariantReport(
            **asdict(overall),
            changes=[clipped(change, 100) for change in scrubber.command(list(arm.changes()))],
            tiers=tiers,
            calls_per_module=_calls_per_module(done),
            models=sorted({model for one in done for _, model in one.traffic.models}),
            same_requests=is_same,
            helped=[flip for flip in flips if flip.successes > flip.baseline_successes],
            hurt=[flip for flip in flips if flip.successes < flip.baseline_successes],
        )

    def _calls(self, name: str) -> int:
        return sum(one.traffic.attempts for one in self._done[name])

    def _trials(self, name: str, tier: str | None = None) -> list[Trial]:
        """If Playhead saw no call at all, they probably went around it."""
        trials = [one.trial for one in self._done[name] if tier in (None, one.trial.tier)]
        return trials if self.has_calls else [replace(trial, tokens=None, cost_usd=None) for trial in trials]

    def _figures(self, name: str, tier: str | None, advisor: Advisor) -> VariantMetrics:
        figures = figures_of(trials := self._trials(name, tier), bool(self._experiment.measure))
        if name == self._baseline:
            return figures
        tasks = pairs_of(self._trials(self._baseline, tier), trials)
        return advisor.advised(with_differences(figures, tasks), tasks)

    def _flips(self, tasks: Sequence[Sequence[Pair]]) -> Iterator[ChangedTask]:
        for task in tasks:
            pairs = [pair for pair in task if None not in (pair.baseline.passed, pair.variant.passed)]
            before, after = (sum(bool(pair[side].passed) for pair in pairs) for side in (0, 1))
            if before == after:
                continue
            is_helped = after > before
            ours, theirs = next(
                one for one in pairs if (one.variant.passed, one.baseline.passed) == (is_helped, not is_helped)
            )
            yield ChangedTask(
                task=theirs.task,
                tier=theirs.tier,
                title=clipped(self._scrubber.text(self._tasks[theirs.task].title), 200),
                pairs=len(pairs),
                baseline_successes=before,
                successes=after,
                baseline_run=ours.run,
                run=theirs.run,
                url=f"{self._dashboard}/diff?{urlencode({'a': ours.run, 'b': theirs.run})}",
            )


def _calls_per_module(done: Sequence[TrialRecord]) -> dict[str, float]:
    calls = Counter[str]()
    for one in done:
        calls.update(one.traffic.modules)
    most = dict(calls.most_common(_MOST_MODULES))
    most |= {"(others)": rest} if (rest := calls.total() - sum(most.values())) else {}
    return {module: tidy(count / len(done)) for module, count in most.items()}
