"""Tries a change on a failed run, and on similar runs that had passed.

The failed run is replayed from its deciding step, as often without the change as with it. The recording itself is no
baseline, because it was picked for having failed.

A similar run is replayed from its start, a few times with the change. Only if one of those replays fails is it replayed
more often, with and without the change, to tell the change from chance.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from playhead.analysis.formatting import format_count, shorten
from playhead.evals.why.fix_change import ChangeReach, FixStart, describe_change, find_start, is_change, without_change
from playhead.evals.why.fix_report import (
    FixReport,
    PassingReplay,
    SimilarRunCheck,
    check_similar_run,
    estimate_difference,
    judge_difference,
    summarize_similar_runs,
    summarize_trial,
)
from playhead.evals.why.results import ReplayTally, ScoredReplay
from playhead.evals.why.runner import ReplaySeries, ScoredReplayRunner, ScoringOptions, ScoringSession
from playhead.formats.recording import Recording
from playhead.replay.budget import TotalCost
from playhead.replay.engine.costs import CostEstimate, sum_estimates
from playhead.replay.engine.turns import RecordedTurn, read_turns
from playhead.replay.options import RECORDED, ReplayContext, ReplayOptions
from playhead.replay.recordings import read_ended_run, with_recorded_rules
from playhead.schemas.errors import PlayheadError
from playhead.schemas.runs import Run
from playhead.schemas.why import Explanation

__all__ = ["MAX_SIMILAR_RUNS", "FixEstimate", "FixOptions", "FixProgress", "FixTrial", "is_change"]

MAX_SIMILAR_RUNS = 5
"""How many similar runs a caller should hand in."""

_FIRST_TRIES_OF_SIMILAR = 3
_ALL_TRIES_OF_SIMILAR = 10
_MAX_TITLE_LENGTH = 200

_Replays = Mapping[ReplaySeries, Sequence[ScoredReplay]]


@dataclass(frozen=True, kw_only=True)
class FixOptions(ScoringOptions):
    """How a change is tried."""

    tries: int = 20
    """How often the failed run is replayed with the change, and how often without it."""


class FixEstimate(Struct, frozen=True, kw_only=True):
    """What the trial of a fix will take."""

    expected: CostEstimate
    """The live calls, if every similar run still passes."""
    at_most: CostEstimate
    """The live calls, if every similar run needs more replays."""
    replays: int
    """How many replays `expected` stands for."""
    max_replays: int
    """How many replays `at_most` stands for."""
    resumed: int
    """How many more replays are done already."""
    from_step: int
    """The number of the model call at which the failed run's replays go live."""
    similar_runs: int
    """How many similar runs will be replayed."""
    scored_by: str
    """What scores the replays, in words."""


class FixProgress(NamedTuple):
    """How far a trial has got. `total` grows if a similar run needs more replays."""

    done: int
    total: int
    spending: TotalCost

    @property
    def text(self) -> str:
        text = f"{self.done} of {format_count(self.total, 'replay')}"
        if self.spending.is_partly_known:
            text += f", {self.spending.text} spent"
        return text


@dataclass(eq=False)
class _SimilarRun:
    """A run that had passed, and the two ways of replaying it."""

    recording: Recording
    title: str
    before: ReplaySeries
    after: ReplaySeries


@dataclass
class _ProgressCounter:
    """Counts the replays of one call of `FixTrial.run`."""

    runner: ScoredReplayRunner
    on_progress: Callable[[FixProgress], None] | None
    done: int = 0
    total: int = 0
    replays: dict[ReplaySeries, list[ScoredReplay]] = field(default_factory=dict)

    def replay(self, session: ScoringSession, wanted: Mapping[ReplaySeries, int]) -> None:
        self.total += sum(self.runner.count_left(wanted).values())
        self._report()
        self.replays |= session.replay(wanted)

    def count(self, _: ScoredReplay) -> None:
        self.done += 1
        self._report()

    def _report(self) -> None:
        if self.on_progress:
            self.on_progress(FixProgress(self.done, self.total, self.runner.spending(is_running=True)))


class FixTrial:
    """Prepares the trial of a change, estimates its cost and runs it.

    `replay_options` hold the change, along with any mocks, simulation and command. Creating the trial sends nothing,
    and raises PlayheadError if it cannot start, or if a part of the change would reach no request.
    """

    def __init__(
        self,
        recording: Recording,
        explanation: Explanation,
        replay_options: ReplayOptions,
        similar_recordings: Sequence[Recording],
        options: FixOptions,
        context: ReplayContext,
    ) -> None:
        if not is_change(replay_options):
            raise PlayheadError("there is no change to try. Give one with --replace, --system, --describe or --model.")
        if options.tries < 1:
            raise PlayheadError("--tries takes a number of replays, starting at 1.")
        if replay_options.mode != "loop":
            raise PlayheadError("a fix is tried on whole replays, which --mode steps does not make. Drop --mode.")
        if replay_options.simulate and replay_options.simulator is None:
            # By default the simulator follows --model, and the two sides would differ in more than the change.
            replay_options = replace(replay_options, simulator=RECORDED)
        self._recording = recording
        self._change = replay_options
        self._tries = options.tries
        self._runner = ScoredReplayRunner(recording, replay_options, options, context, purpose=["fix"])

        run, turns = self._read(recording)
        self._start = self._keep_earlier_start(find_start(run, turns, explanation), turns)
        live_turns = [turn for turn in turns if turn.step.n >= self._start.n]
        ChangeReach(replay_options, live_turns, self._runner.config).check(self._start.n)
        self._before, self._after = self._prepare_both(recording, replace(replay_options, live_from=self._start.n))

        self._similar: list[_SimilarRun] = []
        self._unchecked: list[SimilarRunCheck] = []
        for similar in similar_recordings:
            self._prepare_similar(similar)
        self._resumed = sum(self._wanted_at_most().values()) - self._count_left(self._wanted_at_most())

    def _read(self, recording: Recording) -> tuple[Run, list[RecordedTurn]]:
        run = read_ended_run(recording, with_recorded_rules(self._runner.config, recording))
        return run, read_turns(recording, run.steps, self._change)

    def _keep_earlier_start(self, start: FixStart, turns: Sequence[RecordedTurn]) -> FixStart:
        """Go on where the saved replays went live. Those that passed may since have changed the explanation."""
        for number in (start.n, *(turn.step.n for turn in turns)):
            if self._runner.find_done(self._recording, replace(self._change, live_from=number)):
                return start if number == start.n else FixStart(number, "where the earlier try went live")
        return start

    def _prepare_both(self, recording: Recording, options: ReplayOptions) -> tuple[ReplaySeries, ReplaySeries]:
        """Prepare the replays without the change, and those with it."""
        after = self._runner.prepare(recording, options, arm="after")
        return self._runner.prepare(recording, without_change(options), arm="before"), after

    def _prepare_similar(self, recording: Recording) -> None:
        run, turns = self._read(recording)
        title = shorten(self._runner.recorded_sample(recording).task or run.id, _MAX_TITLE_LENGTH)
        reach = ChangeReach(self._change, turns, self._runner.config)
        if not reach.changes_anything:
            self._unchecked.append(_unchecked(recording, title, "the change alters none of its requests"))
            return
        try:
            before, after = self._prepare_both(recording, replace(reach.reaching_options(), live_from=turns[0].step.n))
        except PlayheadError as error:
            self._unchecked.append(_unchecked(recording, title, f"it cannot be replayed: {error}"))
            return
        self._similar.append(_SimilarRun(recording, title, before, after))

    @property
    def warnings(self) -> list[str]:
        """What the user should know before the replays start."""
        all_series = [self._after, *(similar.after for similar in self._similar)]
        return list(dict.fromkeys(warning for series in all_series for warning in series.replayer.warnings))

    def _wanted_first(self, similar_runs: Sequence[_SimilarRun]) -> dict[ReplaySeries, int]:
        wanted = {self._before: self._tries, self._after: self._tries}
        return wanted | {similar.after: _FIRST_TRIES_OF_SIMILAR for similar in similar_runs}

    def _wanted_at_most(self) -> dict[ReplaySeries, int]:
        return self._wanted_first(()) | _wanted_for_doubtful(self._similar)

    def _count_left(self, wanted: Mapping[ReplaySeries, int]) -> int:
        return sum(self._runner.count_left(wanted).values())

    def estimate(self) -> FixEstimate:
        first = self._wanted_first(self._similar)
        at_most = self._wanted_at_most()
        return FixEstimate(
            expected=self._estimate_cost(first),
            at_most=self._estimate_cost(at_most),
            replays=self._count_left(first),
            max_replays=self._count_left(at_most),
            resumed=self._resumed,
            from_step=self._start.n,
            similar_runs=len(self._similar),
            scored_by=self._runner.criteria.describe(),
        )

    def _estimate_cost(self, wanted: Mapping[ReplaySeries, int]) -> CostEstimate:
        """Estimate the replays that are left, and the scoring of each recording."""
        calls = self._runner.estimate_scoring(self._recording)
        for similar in self._similar:
            calls += self._runner.estimate_scoring(similar.recording)
        for series, count in self._runner.count_left(wanted).items():
            calls += count * series.estimates
        return sum_estimates(calls)

    def check_budget(self, estimate: FixEstimate) -> None:
        """Raise PlayheadError if there is a budget, but a model has no known price."""
        self._runner.check_budget(estimate.at_most)

    def run(
        self, on_progress: Callable[[FixProgress], None] | None = None, stop: threading.Event | None = None
    ) -> FixReport:
        """Run the replays that are left. This blocks, and raises ReplaysCancelledError once `stop` is set.

        The replays stay saved if some are unfinished or a test is on offer, so that going on costs nothing twice.
        """
        self.check_budget(self.estimate())
        counter = _ProgressCounter(self._runner, on_progress)
        with self._runner.start(counter.count, stop) as session:
            session.confirm_failure()
            similar_runs, unscorable = self._find_scorable(session)
            counter.replay(session, self._wanted_first(similar_runs))
            doubtful = [similar for similar in similar_runs if _has_failure(counter.replays[similar.after])]
            counter.replay(session, _wanted_for_doubtful(doubtful))
            is_out_of_budget = session.is_out_of_budget

        replays = counter.replays
        checks = [
            check_similar_run(run.recording.run, run.title, replays.get(run.before, ()), replays[run.after])
            for run in similar_runs
        ]
        report = self._build_report(replays, [*checks, *unscorable, *self._unchecked], is_out_of_budget)
        if not report.unfinished and not report.test:
            self.finish()
        return report

    def finish(self) -> None:
        """Forget the saved replays, so that the same trial starts afresh."""
        self._runner.finish()

    def _find_scorable(self, session: ScoringSession) -> tuple[list[_SimilarRun], list[SimilarRunCheck]]:
        """Split the similar runs by whether they pass the criteria as recorded. A check may fit only one task."""
        scorable = []
        unscorable = []
        criteria = self._runner.criteria.describe()
        for similar in self._similar:
            result = session.score_recorded(similar.recording)
            if result.passed:
                scorable.append(similar)
                continue
            reason = f"as recorded, it does not pass {criteria}"
            if result.passed is None:
                reason = f"as recorded, it got no verdict: {shorten(result.note, 200)}"
            unscorable.append(_unchecked(similar.recording, similar.title, reason))
        return scorable, unscorable

    def _build_report(self, replays: _Replays, similar: Sequence[SimilarRunCheck], is_out_of_budget: bool) -> FixReport:
        before = ReplayTally.of(replays[self._before])
        after = ReplayTally.of(replays[self._after])
        difference = estimate_difference(replays[self._before], replays[self._after])
        own_verdict = judge_difference(difference)
        verdict = own_verdict
        if any(check.result == "broken" for check in similar):
            verdict = "harms"

        all_replays = [replay for series in replays.values() for replay in series]
        unfinished = [replay for replay in all_replays if replay.unfinished]
        notes = _explain_missing_verdicts([*replays[self._after], *replays[self._before]])
        if unfinished:
            action = "with a higher --budget" if is_out_of_budget else "again"
            notes.append(
                f"{format_count(len(unfinished), 'replay')} could not finish: {unfinished[0].note.removesuffix('.')}. "
                f"Run the same command {action} to do only those."
            )
        elif verdict == "not_established" and not notes:
            notes.append(_advise_on_doubt(before, after, self._tries))
        if self._resumed:
            notes.append(f"{format_count(self._resumed, 'replay')} came from an earlier try. --fresh starts over.")

        spending = self._runner.spending()
        return FixReport(
            id=self._runner.id,
            run=self._recording.run,
            change=describe_change(self._change),
            from_step=self._start.n,
            start=self._start.reason,
            verdict=verdict,
            summary=summarize_trial(own_verdict, before, after, similar),
            before=before,
            after=after,
            difference=difference,
            similar=tuple(similar),
            similar_summary=summarize_similar_runs(similar),
            simulated=ReplayTally.of(all_replays).simulated,
            unfinished=len(unfinished),
            test=None if verdict == "harms" else _choose_test(replays[self._after]),
            scored_by=self._runner.criteria.describe(),
            evaluators=tuple(self._runner.criteria.evaluators),
            spent_usd=spending.usd,
            spent_at_least_usd=spending.at_least_usd,
            notes=tuple(notes),
        )


def _wanted_for_doubtful(similar_runs: Sequence[_SimilarRun]) -> dict[ReplaySeries, int]:
    return {series: _ALL_TRIES_OF_SIMILAR for similar in similar_runs for series in (similar.before, similar.after)}


def _has_failure(replays: Sequence[ScoredReplay]) -> bool:
    return any(replay.passed is False for replay in replays)


def _unchecked(recording: Recording, title: str, reason: str) -> SimilarRunCheck:
    return SimilarRunCheck(run=recording.run, title=title, result="unchecked", text=reason)


def _choose_test(replays: Sequence[ScoredReplay]) -> PassingReplay | None:
    """Pick a replay that passed, and one with nothing simulated if there is one."""
    passing = [PassingReplay(replay.run, replay.simulated) for replay in replays if replay.passed and replay.run]
    return min(passing, key=lambda replay: replay.simulated, default=None)


def _explain_missing_verdicts(replays: Sequence[ScoredReplay]) -> list[str]:
    """Say why replays that ran to their end have no verdict."""
    unjudged = [replay for replay in replays if replay.passed is None and not replay.unfinished]
    if not unjudged:
        return []
    example = next((replay for replay in unjudged if replay.left_recording), unjudged[0])
    note = f"{format_count(len(unjudged), 'replay')} got no verdict: {example.note.removesuffix('.')}."
    if example.left_recording:
        note += " Add --simulate tools or --mock TOOL=RESULT to let such replays go on."
    return [note]


def _advise_on_doubt(before: ReplayTally, after: ReplayTally, tries: int) -> str:
    if not after.passed:
        return "No replay passed with the change. Try another change."
    if before.passed == before.total:
        return "Every replay passed without the change, so the failure is too rare to measure with so few replays."
    return f"Chance can explain a difference of this size. --tries {2 * tries} can show a smaller one."
