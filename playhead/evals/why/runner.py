"""Replays recordings several times from a step, and scores each replay. A proof and the trial of a fix both use it.

    runner = ScoredReplayRunner(failed, replay_options, ScoringOptions(), context, purpose=["fix"])
    series = runner.prepare(failed, replace(replay_options, live_from=14), arm="after")
    runner.check_budget(runner.estimate({series: 10}))
    with runner.start() as session:
        session.confirm_failure()
        replays = session.replay({series: 10})[series]
    runner.finish()

No tool really runs, and the recording is repeated exactly up to the step.
"""

import asyncio
import contextlib
import itertools
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from msgspec.structs import replace

from playhead.analysis.formatting import shorten
from playhead.evals.batch import BatchLoop, open_batch_loop, raise_if_stopped
from playhead.evals.compare_checks import RunChecker, estimate_judging, read_recorded_sample
from playhead.evals.compare_replays import (
    BatchOptions,
    PlayedRun,
    Replayer,
    ReplayResources,
    check_prices,
    create_replayer,
)
from playhead.evals.evaluators.registry import create_evaluator
from playhead.evals.resume import find_comparison_progress, fingerprint_replay
from playhead.evals.scorers import Sample, ScoreResult
from playhead.evals.why.criteria import PassCriteria, choose_criteria
from playhead.evals.why.results import SavedReplays, ScoredReplay
from playhead.formats.recording import Recording
from playhead.journal.writer import JournalWriter
from playhead.proxy.admission import LocalServer
from playhead.proxy.transports.upstream import UpstreamTransport
from playhead.replay.answers import has_finished
from playhead.replay.budget import BUDGET_SPENT, ReservingBudget, TotalCost
from playhead.replay.engine.costs import CallEstimate, CostEstimate, sum_estimates
from playhead.replay.engine.engine import live_config
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.progress_file import ProgressLedger
from playhead.replay.recordings import with_recorded_rules
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import WHY_TAG

_MAX_NOTE_LENGTH = 500

_JobT = TypeVar("_JobT")
_ResultT = TypeVar("_ResultT")


@dataclass(frozen=True, kw_only=True)
class ScoringOptions(BatchOptions):
    """How replays are scored and paid for. With no check and no evaluators, those that failed the run score them."""

    read_runs: Callable[[Sequence[str]], Mapping[str, Recording]] | None = None
    """Reads stored runs by id. With it, resuming scores a replay whose judge failed, and does not repeat the replay."""


@dataclass(frozen=True, eq=False)
class ReplaySeries:
    """One way of replaying one recording. It is read and checked once, however many replays follow."""

    key: str
    recording: Recording
    replayer: Replayer
    estimates: list[CallEstimate]
    """The model calls of one replay, and those of its judges."""
    has_finished: bool
    """Whether the recorded run got to its last answer."""


class ScoredReplayRunner:
    """Prepares and estimates the scored replays that one failed run calls for.

    Creating it sends nothing, and raises PlayheadError if there is nothing to score a replay with. Work resumes if the
    run, `replay_options`, the criteria, the upstreams and `purpose` are the same as before. The first item of `purpose`
    is `proof` or `fix`, which the replays get as their `WHY_TAG`.
    """

    def __init__(
        self,
        failed: Recording,
        replay_options: ReplayOptions,
        options: ScoringOptions,
        context: ReplayContext,
        *,
        purpose: Sequence[object],
    ) -> None:
        self.config = live_config(context)
        self.criteria = choose_criteria(
            failed, self.config, options.check, options.evaluators, has_command=bool(replay_options.command)
        )
        self._failed = failed
        self._kind = str(purpose[0])
        self._options = options
        self._context = context
        # These only estimate. Those that score are made once there is a journal for their calls.
        self._evaluators = [
            create_evaluator(name, self.config, context.environment, None) for name in self.criteria.evaluators
        ]
        self._samples: dict[str, Sample] = {}

        path = find_comparison_progress(
            context.home.comparisons,
            _seal(replay_options),
            [*purpose, failed.run, len(failed)],  # a run that has grown is another run
            self.criteria.check,
            self.config,
            self.criteria.evaluators,
        )
        self._saved = SavedReplays(path, options.fresh)
        self._ledger = ProgressLedger(path)

    @property
    def id(self) -> str:
        """The work's id, which its replays have as the tag `why`."""
        return self._saved.id

    def spending(self, is_running: bool = False) -> TotalCost:
        """Return what the work has cost. While it `is_running`, its calls in flight do not count yet."""
        return self._ledger.spending(is_running)

    def prepare(self, recording: Recording, replay_options: ReplayOptions, arm: str) -> ReplaySeries:
        """Prepare replays of any recording, tagged with `arm`. With no model in the options, they use the recorded one.

        Raises PlayheadError if they cannot start, or if a tool could really run.
        """
        replay_options = _seal(replay_options)
        replay_options.check()
        tags = {WHY_TAG: self._kind, "why": self.id, "arm": arm}
        timeout = self._options.timeout_seconds
        replayer = create_replayer(recording, replay_options, self._context, self.config, tags, timeout)
        sample = self.recorded_sample(recording)
        return ReplaySeries(
            key=fingerprint_replay(recording.run, replay_options),
            recording=recording,
            replayer=replayer,
            estimates=[*replayer.estimate_calls(), *self.estimate_scoring(recording)],
            has_finished=bool(sample.run and has_finished(sample.run)),
        )

    def recorded_sample(self, recording: Recording) -> Sample:
        """Return a recorded run as the criteria see it."""
        if recording.run not in self._samples:
            config = with_recorded_rules(self.config, recording)
            self._samples[recording.run] = read_recorded_sample(recording, config)
        return self._samples[recording.run]

    def find_done(self, recording: Recording, replay_options: ReplayOptions) -> list[ScoredReplay]:
        """Return the saved replays of a series, without preparing it."""
        return self._saved.find(fingerprint_replay(recording.run, _seal(replay_options)))

    def count_left(self, wanted: Mapping[ReplaySeries, int]) -> dict[ReplaySeries, int]:
        """Return how many replays each series still needs to have as many as are wanted."""
        return {series: max(0, count - len(self._saved.find(series.key))) for series, count in wanted.items()}

    def estimate_scoring(self, recording: Recording) -> list[CallEstimate]:
        """Estimate the judges' calls for scoring a run once."""
        return estimate_judging(self._evaluators, self.recorded_sample(recording))

    def estimate(self, wanted: Mapping[ReplaySeries, int]) -> CostEstimate:
        """Estimate the replays that are left, their scoring, and the scoring of the failed run."""
        calls = self.estimate_scoring(self._failed)
        for series, count in self.count_left(wanted).items():
            calls += count * series.estimates
        return sum_estimates(calls)

    def check_budget(self, estimate: CostEstimate) -> None:
        """Raise PlayheadError if there is a budget, but a model has no known price."""
        check_prices(estimate, self._options.budget)

    @contextlib.contextmanager
    def start(
        self, on_replay: Callable[[ScoredReplay], None] | None = None, stop: threading.Event | None = None
    ) -> Iterator["ScoringSession"]:
        """Open the journal and the connections, in any thread that has no running event loop.

        `on_replay` is called as each replay ends. Once `stop` is set, the session raises ReplaysCancelledError.
        """
        home = self._context.home
        self._saved.begin()
        unscored: dict[str | None, Recording] = {}
        if self._options.read_runs and (run_ids := self._saved.list_unscored_runs()):
            unscored |= self._options.read_runs(run_ids).items()
        budget = ReservingBudget(self._options.budget, self._ledger)
        with JournalWriter(home, self.config.journal.max_bytes) as journal:
            resources = ReplayResources(UpstreamTransport(LocalServer.find(home)), journal, budget, self._saved.path)
            criteria = self.criteria
            checker = RunChecker(criteria.check, criteria.evaluators, self._context, self.config, journal, budget)

            async def close() -> None:
                await resources.close()
                await checker.close()

            with open_batch_loop(self._options.jobs, close) as loop:
                yield ScoringSession(
                    self, self._failed, self._saved, unscored, loop, resources, checker, on_replay, stop
                )

    def finish(self) -> None:
        """Forget the saved replays, once the work has its answer. The same options then start afresh."""
        self._saved.remove()


def _seal(options: ReplayOptions) -> ReplayOptions:
    return replace(options, model=options.model or RECORDED, is_sealed=True)


@dataclass(frozen=True)
class ScoringSession:
    """Runs and scores replays, within the budget. `ScoredReplayRunner.start` opens it."""

    _runner: ScoredReplayRunner
    _failed: Recording
    _saved: SavedReplays
    _unscored: dict[str | None, Recording]  # the recordings of the replays that wait for their score, by run
    _loop: BatchLoop
    _resources: ReplayResources
    _checker: RunChecker
    _on_replay: Callable[[ScoredReplay], None] | None
    _stop: threading.Event | None

    @property
    def is_out_of_budget(self) -> bool:
        """Whether the budget has refused a replay or a call."""
        return self._resources.budget.has_run_out

    @property
    def _criteria(self) -> PassCriteria:
        return self._runner.criteria

    def score_recorded(self, recording: Recording) -> ScoreResult:
        """Score a recorded run as its replays are scored. The run's own scores stay as they are."""
        sample = self._runner.recorded_sample(recording)
        [result] = self._run([sample], lambda sample: self._criteria.score(self._checker, sample, recording, None))
        return result

    def confirm_failure(self) -> None:
        """Raise PlayheadError unless the criteria fail the recorded run. Otherwise a pass would show nothing."""
        result = self.score_recorded(self._failed)
        criteria = self._criteria.describe()
        if result.passed:
            raise PlayheadError(
                f"nothing was replayed, because the recorded run passes {criteria}, so a replay that passes would show "
                "nothing. Give a --check or an --evaluator that fails this run."
            )
        if result.passed is None:
            advice = "Raise --budget." if self.is_out_of_budget else "Correct that, and try again."
            reason = shorten(result.note, _MAX_NOTE_LENGTH).removesuffix(".")
            raise PlayheadError(
                f"nothing was replayed, because {criteria} gave the recorded run no verdict: {reason}. {advice}"
            )

    def replay(self, wanted: Mapping[ReplaySeries, int]) -> dict[ReplaySeries, list[ScoredReplay]]:
        """Bring each series up to the wanted number of replays, and return all of its replays, saved ones included.

        The series take turns, so that a short budget is shared. An `unfinished` replay is returned but does not count,
        so the next call tries it again.
        """
        queues = [[series] * count for series, count in self._runner.count_left(wanted).items()]
        jobs = [series for turn in itertools.zip_longest(*queues) for series in turn if series]
        replays = {series: self._saved.find(series.key) for series in wanted}

        def collect(series: ReplaySeries, replay: ScoredReplay) -> None:
            replays[series].append(replay)
            if self._on_replay:
                self._on_replay(replay)

        self.replay_each(jobs, collect)
        return replays

    def replay_each(
        self, jobs: Sequence[ReplaySeries], on_replay: Callable[[ReplaySeries, ScoredReplay], None]
    ) -> None:
        """Make one more replay for each item, and hand each to `on_replay` as it ends."""

        async def run_job(series: ReplaySeries) -> tuple[ReplaySeries, ScoredReplay]:
            return series, await self._replay_once(series)

        self._run(jobs, run_job, lambda ended: on_replay(*ended))

    def _run(
        self,
        jobs: Sequence[_JobT],
        run_job: Callable[[_JobT], Coroutine[Any, Any, _ResultT]],
        on_result: Callable[[_ResultT], None] | None = None,
    ) -> list[_ResultT]:
        raise_if_stopped(self._stop)
        return self._loop.run(jobs, run_job, on_result=on_result, on_poll=lambda _: raise_if_stopped(self._stop))

    async def _replay_once(self, series: ReplaySeries) -> ScoredReplay:
        waiting = self._saved.pop_unscored(series.key)
        if waiting and (recording := self._unscored.pop(waiting.run, None)):
            return await self._score_again(series, waiting, recording)

        likely_cost = sum(call.cost_usd or 0.0 for call in series.estimates)
        async with self._resources.budget.room_for(likely_cost) as may_start:
            if not may_start:
                return ScoredReplay(note=BUDGET_SPENT, unfinished=True)
            played = await series.replayer.replay(self._resources)
            result = await self._score_replay(series, played)

        trial = played.trial
        report = played.report
        calls = sum(step.kind == "model" and step.source == "live" for step in report.steps) if report else 0
        # One that never got to its step cost nothing, and another try may get there once the user has fixed the cause.
        never_went_live = not calls and result.passed is None
        replay = ScoredReplay(
            run=trial.replay,
            passed=result.passed,
            note=shorten(result.note, _MAX_NOTE_LENGTH),
            calls=calls,
            simulated=trial.simulated,
            left_recording=bool(report and report.lacks_tool_result),
            unfinished=trial.unfinished or result.may_retry or never_went_live,
        )
        self._save(series, replay, played.recording if result.may_retry else None)
        return replay

    async def _score_again(self, series: ReplaySeries, waiting: ScoredReplay, recording: Recording) -> ScoredReplay:
        sample = await _read_replay(series, recording)
        result = await self._criteria.score(self._checker, sample, series.recording, waiting.run)
        note = shorten(result.note, _MAX_NOTE_LENGTH)
        replay = replace(waiting, passed=result.passed, note=note, unfinished=result.may_retry)
        self._save(series, replay, recording if result.may_retry else None)
        return replay

    def _save(self, series: ReplaySeries, replay: ScoredReplay, to_score_again: Recording | None) -> None:
        if to_score_again and replay.run:
            self._unscored[replay.run] = to_score_again
            self._saved.add_unscored(series.recording.run, series.key, replay)
        elif not replay.unfinished:
            self._saved.add(series.recording.run, series.key, replay)

    async def _score_replay(self, series: ReplaySeries, played: PlayedRun) -> ScoreResult:
        """Score a replay, unless something other than the agent ended it."""
        trial = played.trial
        # A command's replay has no figures if Playhead refused one of its calls, or if none of them went live.
        if trial.verdict == "inconclusive" or trial.after is None or played.recording is None:
            return ScoreResult.inconclusive(trial.reason)

        sample = await _read_replay(series, played.recording)
        assert sample.run
        # If the recorded run stopped short too, then stopping short is part of what the criteria judge.
        if series.has_finished and not has_finished(sample.run):
            return ScoreResult.inconclusive(f"the replay did not get to a last answer: {trial.reason}")
        return await self._criteria.score(self._checker, sample, series.recording, trial.replay)


async def _read_replay(series: ReplaySeries, recording: Recording) -> Sample:
    return await asyncio.to_thread(Sample.of, recording, series.replayer.config, source=series.recording)
