"""Builds an experiment's report from the trials that have run."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import urlencode

from msgspec.structs import asdict, replace

from playhead.analysis.formatting import format_count, format_list, shorten
from playhead.evals.experiments.advice import (
    Advisor,
    has_model_calls,
    measurement_caveats,
    model_version_caveats,
    responding_models,
    sample_size_caveats,
    similarity_caveats,
    tier_caveats,
    trial_caveats,
)
from playhead.evals.experiments.experiment import Experiment, PreparedVariant, TrialKey
from playhead.evals.experiments.metrics import (
    TrialPair,
    add_differences,
    compute_metrics,
    count_passed,
    filter_pairs,
    pair_trials,
    round_float,
)
from playhead.evals.experiments.progress import ExperimentProgress, TrialRecord
from playhead.evals.experiments.report import (
    Caveat,
    ChangedTask,
    Doubt,
    ExperimentReport,
    Trial,
    VariantMetrics,
    VariantReport,
)
from playhead.evals.experiments.traffic import RequestSimilarity, TrialUsage, compare_requests

_MAX_MODULES = 20


class ReportBuilder:
    """Builds a report from the trials that were done when it was created. Links lead to `dashboard_url`."""

    def __init__(self, experiment: Experiment, progress: ExperimentProgress, dashboard_url: str) -> None:
        self._experiment = experiment
        self._progress = progress
        self._dashboard_url = dashboard_url
        self._baseline = experiment.baseline.name
        self._tasks = {task.id: task for task in experiment.tasks}
        self._scrubber = experiment.baseline.new_scrubber()

        self._records = {variant.name: self._find_records(variant.name) for variant in experiment.variants}
        self._all_records = list(itertools.chain.from_iterable(self._records.values()))
        self._similarities = {name: self._compare_with_baseline(name) for name in self._records}
        # If no call succeeded through Playhead, the calls probably bypassed it. Their usage is then unknown, not zero.
        self._is_usage_seen = any(record.traffic.modules for record in self._all_records)

    def build(self, resumed: int, why_unfinished: str) -> ExperimentReport:
        """Build the report. `why_unfinished` goes into a warning if any trials are left."""
        experiment = self._experiment
        variants = {variant.name: self._variant_report(variant) for variant in experiment.variants}
        trials_left = experiment.trial_count - len(self._all_records)
        needs_retry = any(variant.unjudged or variant.doubt == "provider" for variant in variants.values())

        warnings = list(self._find_caveats(variants))
        if trials_left:
            left = f"{format_count(trials_left, 'trial')} of {experiment.trial_count:,} had not run"
            warnings.insert(0, Caveat("unfinished", f"{left}, so the advice is provisional: {why_unfinished}"))

        return ExperimentReport(
            id=self._progress.id,
            name=experiment.name,
            description=experiment.file.description,
            url=f"{self._dashboard_url}/experiments/{self._progress.id}",
            complete=not trials_left and not needs_retry,
            baseline=self._baseline,
            measured_by=experiment.measure,
            evaluators=list(experiment.file.evaluators),
            tasks=len(experiment.tasks),
            repeat=experiment.file.repeat,
            planned=experiment.trial_count,
            trials=len(self._all_records),
            resumed=resumed,
            seed=experiment.file.seed,
            min_gain=experiment.file.min_gain_fraction,
            task_hash=experiment.task_set.hash,
            policy=experiment.policy_version,
            spent_usd=self._spent(),
            spent_at_least_usd=round_float(self._progress.spent),
            warnings=warnings,
            variants=variants,
            results=[record.trial for record in self._all_records],
        )

    def _find_records(self, name: str) -> list[TrialRecord]:
        """Return a variant's trials in the order of the tasks, without repeats that the file no longer asks for."""
        repeats = range(1, self._experiment.file.repeat + 1)
        keys = (TrialKey(task, name, repeat) for task, repeat in itertools.product(self._tasks, repeats))
        return [self._progress.done[key] for key in keys if key in self._progress.done]

    def _spent(self) -> float | None:
        progress = self._progress
        if progress.unpriced_calls or not (self._is_usage_seen or progress.spent):
            return None
        return round_float(progress.spent)

    def _find_caveats(self, variants: dict[str, VariantReport]) -> Iterator[Caveat]:
        for change in self._progress.changes:
            yield Caveat("changed", change)
        yield from model_version_caveats(self._records)
        for name, report in variants.items():
            yield from similarity_caveats(name, self._baseline, report, self._similarities[name])
            yield from tier_caveats(name, report)
            yield from trial_caveats(name, report, self._records[name])
        yield from measurement_caveats(self._records)
        yield from sample_size_caveats(variants[self._baseline])

    def _compare_with_baseline(self, name: str) -> RequestSimilarity:
        if name == self._baseline:
            return RequestSimilarity.DIFFERENT  # there is nothing to warn of
        baseline = _finished_traffic(self._records[self._baseline])
        variant = _finished_traffic(self._records[name])
        return compare_requests([(baseline[key], variant[key]) for key in baseline if key in variant])

    def _variant_report(self, variant: PreparedVariant) -> VariantReport:
        name = variant.name
        records = self._records[name]
        tiers = {tier: self._metrics(name, tier) for tier in self._experiment.tiers}
        overall = _qualify_advice(self._metrics(name), tiers, self._similarities[name])
        changed_tasks = self._changed_tasks(name)
        return VariantReport(
            **asdict(overall),
            changes=[shorten(change, 100) for change in variant.describe_changes()],
            tiers=tiers,
            calls_per_module=_calls_per_module(records),
            models=sorted(responding_models(records)),
            same_requests=self._similarities[name].is_equal,
            helped=[task for task in changed_tasks if task.successes > task.baseline_successes],
            hurt=[task for task in changed_tasks if task.successes < task.baseline_successes],
        )

    def _trials(self, name: str, tier: str | None = None) -> list[Trial]:
        trials = [record.trial for record in self._records[name] if tier in (None, record.trial.tier)]
        if self._is_usage_seen:
            return trials
        return [replace(trial, tokens=None, cost_usd=None) for trial in trials]

    def _metrics(self, name: str, tier: str | None = None) -> VariantMetrics:
        trials = self._trials(name, tier)
        metrics = compute_metrics(trials, is_measured=self._experiment.measure is not None)
        if name == self._baseline:
            return metrics
        tasks = pair_trials(self._trials(self._baseline, tier), trials)
        advisor = Advisor(self._baseline, name, self._experiment.file.min_gain_fraction, self._switch_doubt(name))
        return advisor.advise(add_differences(metrics, tasks), tasks)

    def _switch_doubt(self, name: str) -> Doubt | None:
        if self._similarities[name].is_equal:
            return "same_requests"
        if not has_model_calls([*self._records[name], *self._records[self._baseline]]):
            return "no_calls"
        return None

    def _changed_tasks(self, name: str) -> list[ChangedTask]:
        tasks = pair_trials(self._trials(self._baseline), self._trials(name))
        judged = filter_pairs(tasks, lambda pair: pair.is_judged)
        return list(filter(None, map(self._describe_if_changed, judged)))

    def _describe_if_changed(self, pairs: Sequence[TrialPair]) -> ChangedTask | None:
        """Describe one task, if the variant passed it more or less often than the baseline."""
        baseline_successes = count_passed(pair.baseline for pair in pairs)
        successes = count_passed(pair.variant for pair in pairs)
        if successes == baseline_successes:
            return None
        was_helped = successes > baseline_successes
        disagreeing = (pair for pair in pairs if pair.variant.passed != pair.baseline.passed)
        baseline, variant = next(pair for pair in disagreeing if pair.variant.passed == was_helped)
        return ChangedTask(
            task=variant.task,
            tier=variant.tier,
            title=shorten(self._scrubber.scrub_text(self._tasks[variant.task].title), 200),
            pairs=len(pairs),
            baseline_successes=baseline_successes,
            successes=successes,
            baseline_run=baseline.run,
            run=variant.run,
            url=f"{self._dashboard_url}/diff?{urlencode({'a': baseline.run, 'b': variant.run})}",
        )


def _finished_traffic(records: Sequence[TrialRecord]) -> dict[tuple[str, int], TrialUsage]:
    """Index the finished trials' traffic by task and repeat. A trial that crashed or timed out is left out, because its
    missing requests say nothing about the variant.
    """
    finished = (record for record in records if record.trial.ending == "finished")
    return {(record.trial.task, record.trial.repeat): record.traffic for record in finished}


def _qualify_advice(
    overall: VariantMetrics, tiers: dict[str, VariantMetrics], similarity: RequestSimilarity
) -> VariantMetrics:
    """Add exceptions to advice that says to use the variant."""
    advice = overall.advice
    losing_tiers = [tier for tier, metrics in tiers.items() if metrics.interval and metrics.interval[1] < 0]
    if losing_tiers and overall.verdict in ("remove", "harmful"):
        advice += f" But not on the tier {format_list(losing_tiers)}, where it loses."
    if similarity is RequestSimilarity.SIMILAR and overall.verdict == "remove":
        advice += " But first make sure that its switch works."
    return replace(overall, advice=advice)


def _calls_per_module(records: Sequence[TrialRecord]) -> dict[str, float]:
    calls = Counter[str]()
    for record in records:
        calls.update(record.traffic.modules)
    shown = dict(calls.most_common(_MAX_MODULES))
    if len(calls) > len(shown):
        shown["(others)"] = calls.total() - sum(shown.values())
    return {module: round_float(count / len(records)) for module, count in shown.items()}
