"""Runs `playhead compare`: replays each recording on a new model and, as a control, on its original model."""

import asyncio
import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import asdict, replace

from playhead.analysis.formatting import format_count
from playhead.evals.batch import BatchProcesses, run_batch
from playhead.evals.comparison import ComparedRun, Comparison, ComparisonTrial, build_comparison
from playhead.evals.resume import append_progress, find_comparison_progress, read_progress
from playhead.evals.scorers import CommandScorer, Sample, ScoreResult
from playhead.formats.recording import Recording
from playhead.journal.entries import EventEntry, Sink
from playhead.journal.environment import secrets_in_environment
from playhead.journal.scrub import Scrubber
from playhead.journal.writer import JournalWriter
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.budget import BUDGET_SPENT, ReservingBudget
from playhead.replay.engine.costs import CostEstimate, sum_estimates
from playhead.replay.engine.engine import EngineAgent, live_config
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.recordings import check_playable, find_task
from playhead.replay.report import ReplayReport
from playhead.replay.run import store_report
from playhead.replay.verdict import verdict
from playhead.schemas.errors import PlayheadError
from playhead.schemas.exchange import new_id, now
from playhead.schemas.jsontext import replace_surrogates
from playhead.session.process import task_as_variable

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class CompareOptions:
    """The options of `playhead compare` that a single replay does not have."""

    control: bool = False
    check: Sequence[str] = ()
    budget: float | None = None
    jobs: int = 4
    fresh: bool = False
    selection: Sequence[object] = ()
    """The filters that chose the runs, unless they were named. The comparison then resumes even after new runs."""


class Estimate(CostEstimate, frozen=True, kw_only=True):
    """What `playhead compare --dry-run --report` writes.

    It covers the replays that are left, and assumes the recorded number of turns and tokens, with none cached.
    """

    runs: int
    """How many runs the comparison has."""
    resumed: int
    """How many of them are already done."""


class _TrialKey(NamedTuple):
    run: str
    is_control: bool


@dataclass(frozen=True)
class _Job:
    """A replay that still has to run."""

    key: _TrialKey
    agent: EngineAgent
    task: str  # the run's first message


@dataclass(frozen=True)
class _Resources:
    """What the replays share while a comparison runs."""

    upstream: UpstreamTransport
    journal: Sink
    budget: ReservingBudget
    processes: BatchProcesses

    async def close(self) -> None:
        self.processes.stop()
        await self.upstream.close()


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

        selection = options.selection or sorted(recording.run for recording in recordings)
        path = find_comparison_progress(
            context.home.comparisons, replay_options, selection, options.check, self._config
        )
        self._progress = CompareProgress(path, options.fresh)

        self._titles = {recording.run: "" for recording in recordings}
        self._trials: dict[_TrialKey, ComparisonTrial] = {}
        self._jobs: list[_Job] = []
        self._resumed = 0
        for recording in recordings:
            self._prepare(recording, is_control=False)
            if options.control:
                self._prepare(recording, is_control=True)

        if reason := self._why_none_can_start(is_control=False):
            raise PlayheadError(reason)
        if reason := self._why_none_can_start(is_control=True):
            raise PlayheadError(f"--control: {reason}")

    def _prepare(self, recording: Recording, is_control: bool) -> None:
        """Queue one replay, unless it cannot start or was done before the comparison was interrupted."""
        key = _TrialKey(recording.run, is_control)
        tags = {"comparison": self._progress.id, "arm": "candidate"}
        options = self._replay_options
        if is_control:
            tags["arm"] = "control"
            options = _control_options(options)
        try:
            check_playable(recording)
            agent = EngineAgent(recording, options, self._context, self._config, tags)
        except PlayheadError as error:
            self._trials[key] = _unstarted_trial(str(error))
            return

        self._titles[recording.run] = agent.redacted_run.title[:200]
        if key not in self._progress.done:
            self._jobs.append(_Job(key, agent, task_as_variable(find_task(recording))))
            return
        self._trials[key] = self._progress.done[key]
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

    def estimate(self) -> Estimate:
        calls = []
        for job in self._jobs:
            calls += job.agent.estimate_calls()
        return Estimate(**asdict(sum_estimates(calls)), runs=len(self._titles), resumed=self._resumed)

    def check_budget(self, estimate: Estimate) -> None:
        """Raise PlayheadError if there is a budget, and a model has no price to enforce it with."""
        if self._options.budget is not None and estimate.unpriced:
            model = estimate.unpriced[0]
            raise PlayheadError(
                f'--budget cannot be enforced, because no price is known for {model}. Add it under [prices."{model}"].'
            )

    def run(self, on_replay: Callable[[], None]) -> Comparison:
        """Run the replays that are left and store the report. `on_replay` is called as each replay ends."""
        home = self._context.home
        self._progress.begin()
        budget = ReservingBudget(self._options.budget, self._progress)
        with JournalWriter(home, self._config.journal.max_bytes) as journal:
            resources = _Resources(UpstreamTransport(LocalServer.find(home)), journal, budget, BatchProcesses())
            trials = run_batch(
                self._jobs,
                functools.partial(self._run_trial, resources),
                concurrency=self._options.jobs,
                on_result=lambda _: on_replay(),
                cleanup=resources.close,
            )
            self._trials |= {job.key: trial for job, trial in zip(self._jobs, trials, strict=True)}

            comparison = self._build_report()
            unfinished = sum(trial.unfinished for trial in trials)
            if unfinished:
                comparison = replace(comparison, notes=[_how_to_resume(unfinished, budget), *comparison.notes])
            journal.append(EventEntry(comparison.as_event(None, now(), comparison.id)))
        if not unfinished:
            self._progress.remove()
        return comparison

    async def _run_trial(self, resources: _Resources, job: _Job) -> ComparisonTrial:
        budget = resources.budget
        likely_cost = 0.0
        if budget.ceiling:
            likely_cost = sum(call.cost_usd or 0.0 for call in job.agent.estimate_calls())
        async with budget.room_for(likely_cost) as may_start:
            if not may_start:
                return _unstarted_trial(BUDGET_SPENT)
            result = await job.agent.replay_async(resources.journal, upstream=resources.upstream, budget=budget)

        report = await asyncio.to_thread(verdict, result)
        store_report(resources.journal, report, self._config)
        trial = _to_trial(report, job.agent.separate_conversations > 1, result.is_unfinished)
        if self._options.check and not job.key.is_control:
            if report.verdict != "inconclusive":
                trial = replace(trial, passed=await self._check(job, report.text, resources.processes))
            trial = replace(trial, recorded_passed=await self._check(job, report.recorded_text, resources.processes))
        if not trial.unfinished:
            self._progress.save_trial(job.key, trial)
        return trial

    async def _check(self, job: _Job, answer: str, processes: BatchProcesses) -> bool | None:
        """Return whether an answer passes `--check`, or None after a warning if the check is broken."""
        environment = {**self._context.environment, "PLAYHEAD_REPLAY_OF": job.key.run}
        scrubber = Scrubber(secrets_in_environment(environment))
        scorer = CommandScorer(self._options.check, environment, processes, scrubber, may_leave_children=True)
        try:
            score = await scorer.score(Sample(answer=replace_surrogates(answer).encode(), task=job.task))
        except PlayheadError as error:
            score = ScoreResult.error(str(error))
        if score.passed is None:
            log.warning("the check gave no verdict: %r", score.note)
        return score.passed

    def _build_report(self) -> Comparison:
        results = []
        for run, title in self._titles.items():
            trial = self._trials[_TrialKey(run, is_control=False)]
            control = self._trials.get(_TrialKey(run, is_control=True))
            results.append(ComparedRun(run, title, trial, control))

        # Under a budget, a call of unknown cost counts as all that was reserved for it. Without one, nothing is.
        has_unknown_cost = bool(self._progress.unknown_calls)
        has_budget = self._options.budget is not None
        return build_comparison(
            results,
            id=self._progress.id,
            model=self._replay_options.model or "",
            mode=self._replay_options.mode,
            has_check=bool(self._options.check),
            spent_usd=None if has_unknown_cost and not has_budget else round(self._progress.spent, 10),
            spent_is_a_bound=has_unknown_cost and has_budget,
            resumed=self._resumed,
        )


def _control_options(options: ReplayOptions) -> ReplayOptions:
    """Return the options of the control: the recorded model, without the edits that the new model gets."""
    return ReplayOptions(
        model=RECORDED, only=options.only, mode=options.mode, mocks=options.mocks, ignore=options.ignore
    )


def _unstarted_trial(reason: str) -> ComparisonTrial:
    return ComparisonTrial(verdict="inconclusive", reason=reason, unfinished=True)


def _to_trial(report: ReplayReport, is_a_chain: bool, unfinished: bool) -> ComparisonTrial:
    return ComparisonTrial(
        verdict=report.verdict,
        reason=report.reason,
        replay=report.run,
        answer_changed=report.answer_changed,
        turns=report.turns,
        turns_agreed=report.turns_agreed,
        changed_calls=report.changed_calls,
        before=report.before,
        after=report.after,
        changes=report.changes,
        unfired_mocks=report.unfired_mocks,
        is_a_chain=is_a_chain,
        unfinished=unfinished,
    )


def _how_to_resume(unfinished: int, budget: ReservingBudget) -> str:
    action = "with a higher --budget" if budget.has_run_out else "again"
    return f"{format_count(unfinished, 'replay')} could not finish; run the same command {action} to do only those"


class _CompareProgressLine(Struct, omit_defaults=True):
    """A line of the progress file: the comparison's id, a change in its spending, or a finished replay."""

    id: str = ""
    spent: float = 0.0
    unknown: int = 0
    run: str = ""
    is_control: bool = False
    trial: ComparisonTrial | None = None


class CompareProgress:
    """What a comparison has done and spent so far. It is saved as it happens, so that the same command can resume."""

    def __init__(self, path: Path, is_fresh: bool) -> None:
        self._path = path
        lines = [] if is_fresh else list(read_progress(path, _CompareProgressLine))
        self.id = next((line.id for line in lines if line.id), None) or new_id()
        self.spent = sum(line.spent for line in lines)
        self.unknown_calls = sum(line.unknown for line in lines)
        self.done = {_TrialKey(line.run, line.is_control): line.trial for line in lines if line.trial}

    def begin(self) -> None:
        """Start saving. An old file is removed unless this comparison resumes from it."""
        if not (self.done or self.spent or self.unknown_calls):
            self.remove()
        append_progress(self._path, _CompareProgressLine(id=self.id))

    def note_spending(self, amount: float, unknown: int) -> None:
        """Add to the amount spent, and to the number of calls whose cost is unknown. Either may be negative."""
        self.spent += amount
        self.unknown_calls += unknown
        append_progress(self._path, _CompareProgressLine(spent=amount, unknown=unknown))

    def save_trial(self, key: _TrialKey, trial: ComparisonTrial) -> None:
        append_progress(self._path, _CompareProgressLine(run=key.run, is_control=key.is_control, trial=trial))

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
