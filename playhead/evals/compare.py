"""Runs `playhead compare`: replays each recording on a new model and, as a control, on its original model."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import asdict, replace

from playhead.analysis.formatting import format_count
from playhead.evals.batch import raise_if_stopped, run_batch
from playhead.evals.compare_checks import RunChecker, estimate_judging, read_recorded_sample
from playhead.evals.compare_plan import CompareOptions, Destinations, build_plan, name_edits
from playhead.evals.compare_progress import CompareProgress, ComparisonStatus, ComparisonTrialKey, lock_comparison
from playhead.evals.compare_replays import Replayer, ReplayResources, check_prices, create_replayer, unstarted_trial
from playhead.evals.comparison import ComparedRun, Comparison, ComparisonTrial, build_comparison
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.resume import find_comparison_progress
from playhead.formats.recording import Recording
from playhead.journal.entries import EventEntry
from playhead.journal.writer import JournalWriter
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.budget import BUDGET_SPENT, ReservingBudget
from playhead.replay.engine.costs import CallEstimate, CostEstimate, sum_estimates
from playhead.replay.engine.engine import live_config
from playhead.replay.matching.unmatched_paths import describe_unmatched_path, find_unmatched_paths
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.progress_file import ProgressLedger
from playhead.replay.recordings import read_ended_run
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import now
from playhead.schemas.projects import DEFAULT_PROJECT, project_of


class Estimate(CostEstimate, frozen=True, kw_only=True):
    """What `playhead compare --dry-run --report` writes.

    It covers the replays that are left, and assumes the recorded number of turns and tokens, with no cached tokens.
    """

    runs: int
    """How many runs the comparison has."""
    resumed: int
    """How many of them are already done."""


@dataclass(frozen=True)
class _Job:
    """A replay that still has to run."""

    key: ComparisonTrialKey
    recording: Recording
    replayer: Replayer
    estimates: list[CallEstimate]
    """The replay's model calls, and those of its judges."""


class CompareRunner:
    """Prepares a comparison, estimates its cost and runs it.

    Creating it sends nothing, and raises PlayheadError if none of the runs can be replayed.
    """

    def __init__(
        self,
        recordings: Sequence[Recording],
        replay_options: ReplayOptions,
        options: CompareOptions,
        context: ReplayContext,
    ) -> None:
        replay_options.check()
        self._replay_options = replay_options
        self._options = options
        self._context = context
        self._config = live_config(context)
        # These only estimate. Those that score are made once there is a journal for their calls.
        self._evaluators = [
            create_evaluator(name, self._config, context.environment, None) for name in options.evaluators
        ]

        project = _find_common_project(recordings)
        self.file_of_runs = self._find_progress_file(sorted(recording.run for recording in recordings))
        """The progress file that the comparison has if its runs are named, and not chosen by filters."""
        path = self.file_of_runs
        if options.progress_file:
            path = options.progress_file
        elif options.selection and project == DEFAULT_PROJECT:
            path = self._find_progress_file(options.selection)
        elif options.selection:  # the same filters may find another project's runs next time
            path = self._find_progress_file([*options.selection, project])
        self.progress = CompareProgress(path, options.fresh, project)

        self._titles = {recording.run: "" for recording in recordings}
        self._trials: dict[ComparisonTrialKey, ComparisonTrial] = {}
        self._jobs: list[_Job] = []
        self._resumed = 0
        recorded_steps = (step for each in recordings for step in read_ended_run(each, self._config).steps)
        self._unmatched_paths = find_unmatched_paths(replay_options.ignore_paths, recordings, recorded_steps)
        for recording in recordings:
            self._prepare(recording, is_control=False)
            if options.control:
                self._prepare(recording, is_control=True)

        if reason := self._why_none_can_start(is_control=False):
            raise PlayheadError(reason)
        if reason := self._why_none_can_start(is_control=True):
            raise PlayheadError(f"--control: {reason}")
        self.destinations = Destinations(recordings, replay_options, options, self._config)

    def _find_progress_file(self, selection: Sequence[object]) -> Path:
        folder = self._context.home.comparisons
        options = self._options
        return find_comparison_progress(
            folder, self._replay_options, selection, options.check, self._config, options.evaluators
        )

    def _prepare(self, recording: Recording, is_control: bool) -> None:
        """Queue one replay, unless it cannot start or was done before the comparison was interrupted."""
        key = ComparisonTrialKey(recording.run, is_control)
        tags = {"comparison": self.progress.id, "arm": "candidate"}
        options = self._replay_options
        if is_control:
            tags["arm"] = "control"
            options = _control_options(options)
        try:
            replayer = create_replayer(
                recording, options, self._context, self._config, tags, self._options.timeout_seconds
            )
        except PlayheadError as error:
            self._trials[key] = unstarted_trial(str(error))
            return

        self._titles[recording.run] = replayer.title[:200]
        if key not in self.progress.done:
            estimates = list(replayer.estimate_calls())
            if self._evaluators and not is_control:
                judging = estimate_judging(self._evaluators, read_recorded_sample(recording, replayer.config))
                estimates += 2 * judging  # for the recording and for its replay
            self._jobs.append(_Job(key, recording, replayer, estimates))
            return
        self._trials[key] = self.progress.done[key]
        if not is_control:
            self._resumed += 1

    def _why_none_can_start(self, is_control: bool) -> str | None:
        refused = [trial for key, trial in self._trials.items() if key.is_control == is_control and not trial.replay]
        if len(refused) < len(self._titles):
            return None
        return refused[0].reason

    @property
    def replays_left(self) -> int:
        return len(self._jobs)

    @property
    def warnings(self) -> list[str]:
        """What the user should know before the replays start, such as which tools will really run."""
        return list(dict.fromkeys(warning for job in self._jobs for warning in job.replayer.warnings))

    @property
    def refusals(self) -> list[str]:
        """Why each of the runs that cannot be replayed with the change cannot."""
        return [trial.reason for key, trial in self._trials.items() if not key.is_control and not trial.replay]

    def estimate(self) -> Estimate:
        calls = []
        for job in self._jobs:
            calls += job.estimates
        return Estimate(**asdict(sum_estimates(calls)), runs=len(self._titles), resumed=self._resumed)

    def check_budget(self, estimate: Estimate) -> None:
        """Raise PlayheadError if there is a budget, but a model has no known price."""
        check_prices(estimate, self._options.budget)

    def status(self) -> ComparisonStatus:
        """Return how far `run` has got."""
        return self.progress.status(is_running=True)

    def run(
        self,
        on_replay: Callable[[], None],
        stop: threading.Event | None = None,
        on_start: Callable[[], None] | None = None,
    ) -> Comparison:
        """Run the replays that are left and store the report.

        `on_start` is called before the first replay, and `on_replay` as each one ends. Raises
        ComparisonRunningError if the comparison is running elsewhere, and ReplaysCancelledError once `stop` is set.
        """
        with contextlib.ExitStack() as locks:
            # The second lock also keeps out a start that chose the same runs in another way.
            for path in dict.fromkeys([self.progress.path, self.file_of_runs]):
                locks.enter_context(lock_comparison(path))
            self._begin()
            if on_start:
                on_start()
            return self._run_trials(on_replay, stop)

    def _begin(self) -> None:
        done = sum(trial.replay is not None for trial in self._trials.values())
        plan = build_plan(
            self._replay_options,
            self._options,
            self._config,
            self._context.environment,
            replays=done + self.replays_left,
            destinations=self.destinations,
        )
        self.progress.begin(plan, self._titles)

    def _run_trials(self, on_replay: Callable[[], None], stop: threading.Event | None) -> Comparison:
        home = self._context.home
        ledger = self.progress.ledger
        budget = ReservingBudget(self._options.budget, ledger)
        with JournalWriter(home, self._config.journal.max_bytes) as journal:
            resources = ReplayResources(UpstreamTransport(LocalServer.find(home)), journal, budget, self.progress.path)
            checker = RunChecker(
                self._options.check, self._options.evaluators, self._context, self._config, journal, budget
            )

            async def close() -> None:
                await resources.close()
                await checker.close()

            trials = run_batch(
                self._jobs,
                functools.partial(self._run_trial, resources, checker),
                concurrency=self._options.jobs,
                on_result=lambda _: on_replay(),
                on_poll=lambda running: raise_if_stopped(stop),
                cleanup=close,
            )
            self._trials |= {job.key: trial for job, trial in zip(self._jobs, trials, strict=True)}

            if all(map(self.progress.was_deleted, self._titles)):
                self.progress.remove()
                raise PlayheadError("the comparison has no result, because all of its runs were deleted.")
            comparison = self._build_report(ledger)
            path_notes = map(describe_unmatched_path, self._unmatched_paths)
            comparison = replace(comparison, notes=[*comparison.notes, *path_notes])
            unfinished = sum(trial.unfinished for trial in trials)
            if unfinished:
                advice = _how_to_resume(unfinished, budget, self._options.invocation is not None)
                comparison = replace(comparison, notes=[advice, *comparison.notes])
            journal.append(EventEntry(comparison.as_event(None, now(), comparison.id)))
        if not unfinished:
            self.progress.remove()
        return comparison

    async def _run_trial(self, resources: ReplayResources, checker: RunChecker, job: _Job) -> ComparisonTrial:
        likely_cost = sum(call.cost_usd or 0.0 for call in job.estimates)
        async with resources.budget.room_for(likely_cost) as may_start:
            if not may_start:
                return unstarted_trial(BUDGET_SPENT)
            if self.progress.was_deleted(job.key.run):
                return ComparisonTrial(verdict="inconclusive", reason="the run was deleted")
            played = await job.replayer.replay(resources)
            trial = played.trial
            if not job.key.is_control:
                trial = await checker.check_trial(job.recording, played, job.replayer.config)
        if not trial.unfinished and not self.progress.was_deleted(job.key.run):
            self.progress.save_trial(job.key, trial)
        return trial

    def _build_report(self, ledger: ProgressLedger) -> Comparison:
        results = []
        for run, title in self._titles.items():
            if self.progress.was_deleted(run):
                continue
            trial = self._trials[ComparisonTrialKey(run, is_control=False)]
            control = self._trials.get(ComparisonTrialKey(run, is_control=True))
            results.append(ComparedRun(run, title, trial, control))

        # Under a budget, a call of unknown cost counts as its whole reservation. Without a budget, nothing is reserved.
        spending = ledger.spending()
        has_upper_bound = spending.usd is None and self._options.budget is not None
        return build_comparison(
            results,
            id=self.progress.id,
            model=self._replay_options.model or "",
            edited=name_edits(self._replay_options),
            mode=self._replay_options.mode,
            has_check=bool(self._options.check or self._options.evaluators),
            spent_usd=round(ledger.spent, 10) if has_upper_bound else spending.usd,
            spent_is_a_bound=has_upper_bound,
            spent_at_least_usd=spending.at_least_usd,
            resumed=self._resumed,
        )


def _find_common_project(recordings: Sequence[Recording]) -> str:
    """Return the project of the runs. Its members can read the report, so that must not cover another project."""
    projects = sorted({project_of(recording.run) for recording in recordings})
    if len(projects) > 1:
        raise PlayheadError(
            f"a comparison covers one project, but these runs are from {', '.join(projects)}. "
            f"Filter them by project, as with --project {projects[-1]}."
        )
    return next(iter(projects), DEFAULT_PROJECT)


def _control_options(options: ReplayOptions) -> ReplayOptions:
    """Return the options of the control: the recorded model, without the edits that the new model gets.

    It keeps the new model's simulator, so that the two sides differ only in the model under test.
    """
    if options.simulate and not options.simulator:
        options = replace(options, simulator=options.model)
    return replace(options, model=RECORDED, system=None, replacements=(), descriptions={}, parameters={})


def _how_to_resume(unfinished: int, budget: ReservingBudget, has_command_line: bool) -> str:
    if has_command_line:
        action = "run the same command " + ("with a higher --budget" if budget.has_run_out else "again")
    else:
        action = "resume it with a higher budget" if budget.has_run_out else "resume it"
    return f"{format_count(unfinished, 'replay')} could not finish; {action} to do only those"
