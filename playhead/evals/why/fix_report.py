"""What the trial of a fix found, and the rule that turns its counts into a verdict."""

import math
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from playhead.analysis.formatting import format_count, format_list
from playhead.analysis.statistics import Interval, wilson_interval
from playhead.evals.why.results import ReplayTally, ScoredReplay
from playhead.replay.budget import TotalCost

FixVerdict = Literal["helps", "harms", "not_established"]
SimilarResult = Literal["passes", "broken", "unclear", "unchecked"]

# With fewer, even all against none happens by chance in more than 5% of trials, which the interval would not show.
_MIN_VERDICTS = 4

_EXIT_STATUSES: dict[FixVerdict, int] = {"helps": 0, "harms": 1, "not_established": 3}


class SimilarRunCheck(Struct, frozen=True, kw_only=True):
    """What the change did to a similar run that had passed."""

    run: str
    """The run's id."""
    title: str = ""
    """Its first user message."""
    result: SimilarResult
    """It still `passes`, or the change has `broken` it. It is `unclear` if a replay failed and chance can explain that,
    and `unchecked` if no replay got a verdict."""
    text: str
    """The result, in words."""
    after: ReplayTally | None = None
    """Its replays with the change. Null if none could start."""
    before: ReplayTally | None = None
    """Its replays without the change. They are made only once a replay with the change has failed."""


class PassingReplay(Struct, frozen=True):
    """A replay that passed with the change, and so can become a test."""

    run: str
    """The id of the replay's own run."""
    simulated: bool
    """Whether a model made up one of its tool results or user's turns."""


class FixReport(Struct, frozen=True, kw_only=True):
    """Whether a change fixes a failed run."""

    id: str
    """The trial's id, which its replays carry in a tag."""
    run: str
    """The id of the failed run."""
    change: tuple[str, ...]
    """Each part of the change, in words."""
    from_step: int
    """The number of the model call at which the replays went live."""
    start: str
    """Why they went live there, in words."""
    verdict: FixVerdict
    """`helps` or `harms` if chance cannot explain the difference, and otherwise `not_established`. A change that breaks
    a similar run `harms`, whatever it does for this one."""
    summary: str
    """The verdict and its counts, in plain words."""
    before: ReplayTally
    """The replays without the change."""
    after: ReplayTally
    """The replays with the change."""
    difference: Interval | None
    """The 95% interval of the change in the pass rate, from -1 to 1. It allows for any outcome of a replay that ended
    with no verdict. Null if one side has fewer than four verdicts."""
    similar: tuple[SimilarRunCheck, ...]
    """The similar runs that had passed."""
    similar_summary: str
    """What the change did to them, in plain words."""
    simulated: bool
    """Whether any verdict rests on a tool result or a user's turn that a model made up."""
    unfinished: int
    """How many replays the budget, a provider's error or the timeout ended. The same options resume with those."""
    test: PassingReplay | None
    """The replay to save as a test. Null if none passed, or if the change harms."""
    scored_by: str
    """What scored the replays, in words."""
    evaluators: tuple[str, ...] = ()
    """The names of the evaluators among that."""
    spent_usd: float | None
    """What the trial cost, in US dollars. Null if that is not known."""
    spent_at_least_usd: float = 0.0
    """The part of that cost which is known."""
    notes: tuple[str, ...] = ()
    """What limits the result, and what to do about it."""

    @property
    def spending(self) -> TotalCost:
        return TotalCost(self.spent_usd, self.spent_at_least_usd)

    @property
    def exit_status(self) -> int:
        return _EXIT_STATUSES[self.verdict]


def estimate_difference(before: Sequence[ScoredReplay], after: Sequence[ScoredReplay]) -> Interval | None:
    """Return Newcombe's 95% interval for the change in the pass rate, or None if one side has too few verdicts.

    A replay that left the recording has no verdict because of what the model did, so leaving it out would bias the
    rate. Each end of the interval counts such replays in the way that moves that end outwards.
    """
    if min(ReplayTally.of(before).total, ReplayTally.of(after).total) < _MIN_VERDICTS:
        return None
    return _least_gain(before, after), -_least_gain(after, before)


def _least_gain(baseline: Sequence[ScoredReplay], other: Sequence[ScoredReplay]) -> float:
    """Return the lower end of the interval for the pass rate of `other` minus that of `baseline`."""
    baseline_passes = [replay.passed is not False for replay in baseline if not replay.unfinished]
    other_passes = [replay.passed is True for replay in other if not replay.unfinished]
    baseline_rate = sum(baseline_passes) / len(baseline_passes)
    other_rate = sum(other_passes) / len(other_passes)
    _, baseline_high = wilson_interval(baseline_rate, len(baseline_passes))
    other_low, _ = wilson_interval(other_rate, len(other_passes))
    return other_rate - baseline_rate - math.hypot(other_rate - other_low, baseline_high - baseline_rate)


def judge_difference(difference: Interval | None) -> FixVerdict:
    """Return the verdict for an interval from `estimate_difference`."""
    if difference and difference[0] > 0:
        return "helps"
    if difference and difference[1] < 0:
        return "harms"
    return "not_established"


def check_similar_run(
    run: str, title: str, before: Sequence[ScoredReplay], after: Sequence[ScoredReplay]
) -> SimilarRunCheck:
    """Decide what the change did to a similar run. A failure that chance can explain is not blamed on the change."""
    tally_after = ReplayTally.of(after)
    tally_before = ReplayTally.of(before) if before else None
    counts = _describe_counts(tally_before, tally_after)

    result: SimilarResult
    if not tally_after.total:
        result, text = "unchecked", f"no replay got a verdict: {after[0].note}"
    elif tally_after.passed == tally_after.total:
        result, text = "passes", f"still passes: {counts}"
    elif judge_difference(estimate_difference(before, after)) == "harms":
        result, text = "broken", f"now fails: {counts}"
    else:
        result, text = "unclear", f"fails at times, which may be chance: {counts}"
    if tally_after.simulated or (tally_before and tally_before.simulated):
        text += " (simulated)"
    return SimilarRunCheck(run=run, title=title, result=result, text=text, after=tally_after, before=tally_before)


def _describe_counts(before: ReplayTally | None, after: ReplayTally) -> str:
    if not after.total:
        return "no replay with the change got a verdict"
    text = f"{after.passed} of {format_count(after.total, 'replay')} passed with the change"
    if before and before.total:
        text += f", and {before.passed} of {before.total} without it"
    unjudged = after.unjudged + (before.unjudged if before else 0)
    if unjudged:
        text += f"; {unjudged} more got no verdict"
    return text


def summarize_trial(
    verdict: FixVerdict, before: ReplayTally, after: ReplayTally, similar: Sequence[SimilarRunCheck]
) -> str:
    """Put the result into words. `verdict` is that of the failed run alone."""
    openings: dict[FixVerdict, str] = {
        "helps": "The change helps this run",
        "harms": "The change harms this run",
        "not_established": "It is not established that the change helps this run",
    }
    summary = f"{openings[verdict]}: {_describe_counts(before, after)}."
    broken = [check for check in similar if check.result == "broken"]
    if broken:
        summary = f"The change breaks {format_count(len(broken), 'run')} that had passed. {summary}"
    if before.simulated or after.simulated:
        summary += " That rests on simulated steps."
    return summary


def summarize_similar_runs(similar: Sequence[SimilarRunCheck]) -> str:
    """Say what the change did to the similar runs, and name each that now fails."""
    if not similar:
        return "The change was not checked on other runs, because no similar run has passed."
    results = [check.result for check in similar]
    runs = format_count(len(similar), "similar run")
    if set(results) == {"unchecked"}:
        return f"The change was not checked on other runs: none of the replays of {runs} got a verdict."

    parts = [f"{results.count('passes')} of {runs} still passed"]
    if broken := [check.run for check in similar if check.result == "broken"]:
        parts.append(f"the change broke {', '.join(broken)}")
    if unclear := [check.run for check in similar if check.result == "unclear"]:
        parts.append(f"{format_list(unclear)} failed at times, which may be chance")
    if "unchecked" in results:
        parts.append(f"{results.count('unchecked')} could not be checked")
    return "; ".join(parts) + "."
