"""Schedules an experiment's trials, until they are done, the budget is spent, or the experiment is stopped."""

import contextlib
import itertools
import math
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from playhead.evals.batch import BatchProcesses, JobAdmission, run_batch
from playhead.evals.experiments.experiment import Experiment, PlannedTrial
from playhead.evals.experiments.progress import (
    ExperimentBudget,
    ExperimentProgress,
    TrialAverage,
    TrialRecord,
    explain_missing_price,
)
from playhead.evals.experiments.report import ExperimentReport, Trial
from playhead.evals.experiments.summary import ReportBuilder
from playhead.evals.experiments.trial import TrialRunner
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.writer import JournalWriter
from playhead.proxy.transports.stack import TransportStack
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.steps import Usage
from playhead.session.reaper import Reaper
from playhead.session.session import SharedListener

_MIN_OUTAGE_TRIALS = 10

_MAX_INTERIM_REPORTS = 20
_MIN_SECONDS_BETWEEN_REPORTS = 3.0
_MAX_SHARE_OF_TIME_FOR_REPORTS = 0.05


@dataclass(frozen=True, kw_only=True)
class ExperimentOptions:
    """The settings that may differ each time an experiment is resumed."""

    jobs: int
    budget: float | None = None
    limit: int | None = None
    """The most tasks to run."""
    dashboard: str = ""
    """The URL that the report's links start with."""


class ExperimentRunner:
    """Runs the trials that an experiment has left. Creating it raises PlayheadError if there is a budget and a
    variant's model has no price.

    Under a budget, the first trial runs alone, and the rest of its round finishes before another round starts. This
    shows what each variant costs. After that, a round starts only if all its trials are likely to fit, because a trial
    without its counterpart is wasted money. `ExperimentBudget` then admits each call.
    """

    def __init__(self, experiment: Experiment, progress: ExperimentProgress, options: ExperimentOptions) -> None:
        if options.budget:
            _check_prices(experiment)
        self._experiment = experiment
        self._progress = progress
        self._options = options
        self._resumed = len(progress.done)
        self._budget = ExperimentBudget(options.budget, progress)
        self._costs = _TrialCosts([record.trial for record in progress.done.values()])
        self._outage = _OutageDetector(limit=max(_MIN_OUTAGE_TRIALS, 2 * len(experiment.variants)))

        # Rounds that the provider failed go last. It may refuse the same tasks again, which would look like an outage.
        rounds = sorted(progress.rounds_left(options.limit), key=self._failed_on_provider)
        self._trials = list(itertools.chain.from_iterable(rounds))
        self._rounds_by_first_trial = {trials[0].key: trials for trials in rounds}  # until each is admitted

        self.problem: str | None = None
        """The error that stopped the experiment, if any did."""
        self._was_stopped = False
        self._kill_at = math.inf
        self._next_report_at = 0.0
        self._trials_for_next_report = 0.0

    @property
    def trials_left(self) -> int:
        return len(self._trials)

    def _failed_on_provider(self, trials: Sequence[PlannedTrial]) -> bool:
        return all(self._progress.failed_on_provider(trial.key) for trial in trials)

    def stop(self, grace_seconds: float) -> None:
        """Start no more trials, and end the running ones after `grace_seconds`. A signal handler may call this."""
        self._was_stopped = True
        self._kill_at = min(self._kill_at, time.monotonic() + grace_seconds)

    def run(self, on_trial: Callable[[TrialRecord], None]) -> ExperimentReport:
        """Run the trials, and store and return the report. `on_trial` gets each trial as it is saved."""
        self._progress.begin()
        with contextlib.ExitStack() as stack:
            trial_runner = self._start_services(stack)
            self._store_report(trial_runner.journal, "its trials have only begun")
            self._run_trials(trial_runner, on_trial)
            report = self._store_report(trial_runner.journal, self._why_unfinished(), with_trials=True)
        if report.complete:
            averages = {
                name: TrialAverage(variant.mean_seconds, variant.mean_cost_usd)
                for name, variant in report.variants.items()
            }
            self._progress.finish(averages)
        return report

    def _start_services(self, stack: contextlib.ExitStack) -> TrialRunner:
        """Start what all trials share. Closing `stack` stops it again."""
        experiment = self._experiment
        home = experiment.context.home
        journal = stack.enter_context(JournalWriter(home, experiment.config.journal.max_bytes))
        transports = stack.enter_context(
            TransportStack(home, experiment.baseline.bindings.environment, tags=experiment.file.tags)
        )
        transports.configure(experiment.config)
        listener = stack.enter_context(SharedListener(self._close_upstreams))
        reaper = stack.enter_context(Reaper())
        return TrialRunner(
            experiment=experiment,
            progress=self._progress,
            budget=self._budget,
            processes=BatchProcesses(experiment.folder, reaper),
            listener=listener,
            transports=transports,
            journal=journal,
            evaluators=experiment.create_evaluators(journal),
        )

    async def _close_upstreams(self) -> None:
        for variant in self._experiment.variants:
            await variant.upstream.close()

    def _run_trials(self, trial_runner: TrialRunner, on_trial: Callable[[TrialRecord], None]) -> None:
        async def run_trial(planned: PlannedTrial) -> TrialRecord | None:
            try:
                return await trial_runner.run(planned)
            except PlayheadError as error:
                self.problem = self.problem or str(error)
                self.stop(0)
                return None

        def count_trial(record: TrialRecord | None) -> None:
            if record:
                self._costs.add(record.trial)
                self._outage.add(record.trial)
                on_trial(record)

        def supervise(running: Sequence[PlannedTrial]) -> None:
            self.problem = self.problem or self._budget.problem
            if time.monotonic() >= self._kill_at:
                trial_runner.processes.stop()
            if running and self._is_report_due():
                self._store_report(trial_runner.journal, "it was still running")

        async def stop_processes() -> None:
            trial_runner.processes.stop()
            for evaluator in trial_runner.evaluators:
                await evaluator.close()

        run_batch(
            self._trials,
            run_trial,
            concurrency=self._options.jobs,
            admit=self._admit,
            on_result=count_trial,
            on_poll=supervise,
            cleanup=stop_processes,
        )

    def _admit(self, trial: PlannedTrial, running: Sequence[PlannedTrial]) -> JobAdmission:
        must_learn_costs = bool(self._options.budget and running)
        if new_round := self._rounds_by_first_trial.get(trial.key):
            fits = self._fits_budget([*running, *new_round])
            if must_learn_costs and self._costs.known_variants < len(self._experiment.variants):
                return JobAdmission.WAIT
            if running and not fits:  # the running trials may cost less than expected
                return JobAdmission.WAIT
            if not fits:
                self._budget.has_run_out = True
            del self._rounds_by_first_trial[trial.key]

        if self._was_stopped or self.problem or self._budget.has_run_out or self._outage.is_down:
            return JobAdmission.STOP
        if must_learn_costs and not self._costs.known_variants:
            return JobAdmission.WAIT
        return JobAdmission.START

    def _fits_budget(self, trials: Sequence[PlannedTrial]) -> bool:
        unpaid = [trial for trial in trials if not self._progress.has_saved_answer(trial.key)]
        cost = self._costs.estimate(unpaid)
        return not cost or self._budget.has_room_for(cost)

    def _why_unfinished(self) -> str:
        if self.problem:
            return f"it was stopped: {self.problem.rstrip('.')}"
        if self._budget.has_run_out:
            return "its budget is spent. To resume, run the same command with a higher --budget"
        if self._outage.is_down:
            errors = self._outage.errors
            failure = f"the provider failed {len(errors)} trials in a row ({errors[-1]})"
            return f"{failure}. Once it works again, run the same command to resume"
        if self._options.limit and not self._was_stopped:
            return "--limit ended it. To resume, run the same command without that flag"
        return "it was interrupted. To resume, run the same command again"

    def _is_report_due(self) -> bool:
        return time.monotonic() >= self._next_report_at and len(self._progress.done) >= self._trials_for_next_report

    def _store_report(self, journal: Sink, why_unfinished: str, with_trials: bool = False) -> ExperimentReport:
        """Build a report and journal it, so that the dashboard can show the experiment while it runs.

        Only the last report is stored `with_trials`, since each earlier one would repeat them.
        """
        started = time.monotonic()
        builder = ReportBuilder(self._experiment, self._progress, self._options.dashboard)
        report = builder.build(self._resumed, why_unfinished)
        stored = report if with_trials else replace(report, results=[])
        journal.append(EventEntry(stored.as_event(None, now(), report.id)))

        # No trial starts while a report is built, so a large experiment reports less often.
        seconds = time.monotonic() - started
        self._next_report_at = started + max(_MIN_SECONDS_BETWEEN_REPORTS, seconds / _MAX_SHARE_OF_TIME_FOR_REPORTS)
        self._trials_for_next_report = report.trials + report.planned / _MAX_INTERIM_REPORTS
        return report


def _check_prices(experiment: Experiment) -> None:
    for variant in experiment.variants:
        if variant.model and variant.estimate_cost(Usage(1, 1)) is None:
            raise PlayheadError(explain_missing_price(variant.model))


class _TrialCosts:
    """Predicts what trials will cost, from the mean cost of each variant so far."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self._totals = defaultdict[str, float](float)
        self._counts = Counter[str]()
        for trial in trials:
            self.add(trial)

    def add(self, trial: Trial) -> None:
        self._totals[trial.variant] += trial.cost_usd or 0.0
        self._counts[trial.variant] += 1

    @property
    def known_variants(self) -> int:
        return len(self._counts)

    def estimate(self, trials: Sequence[PlannedTrial]) -> float:
        """Return the likely cost of the trials. A variant that has not run yet counts as the most expensive one."""
        means = {variant: self._totals[variant] / count for variant, count in self._counts.items()}
        highest = max(means.values(), default=0.0)
        return sum(means.get(trial.variant.name, highest) for trial in trials)


class _OutageDetector:
    """Notices when the provider fails `limit` trials in a row. From then on, `is_down` stays true."""

    def __init__(self, limit: int) -> None:
        self.errors: list[str] = []
        self._limit = limit

    @property
    def is_down(self) -> bool:
        return len(self.errors) >= self._limit

    def add(self, trial: Trial) -> None:
        if trial.provider_error:
            self.errors.append(trial.provider_error)
        elif not self.is_down:
            self.errors.clear()
